//! The name of a key in a token (RFC 7512).
//!
//! No error quotes a value, since one that is out of place may be a PIN.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const SCHEME: &str = "pkcs11:";
const MAX_LENGTH: usize = 2048;

/// Section 2.3.
const PATH: [&str; 13] = [
    "token",
    "manufacturer",
    "serial",
    "model",
    "object",
    "id",
    "type",
    "slot-id",
    "slot-description",
    "slot-manufacturer",
    "library-description",
    "library-manufacturer",
    "library-version",
];
const QUERY: [&str; 3] = ["module-path", "module-name", "pin-source"];

/// It holds no PIN, so it may be shown.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Uri {
    text: String,
    /// Decoded, with numbers in their shortest form.
    path: Attributes,
    module: PathBuf,
    pin_file: Option<PathBuf>,
}

type Attributes = BTreeMap<&'static str, Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidUri {
    #[error("a key in a token is named by a URI that starts with `{SCHEME}`")]
    Scheme,
    #[error("the PKCS#11 URI is longer than {MAX_LENGTH} bytes, or has a control character")]
    Unprintable,
    #[error("`pin-value` would show the PIN to others: put the PIN in a file, and give `pin-source=file:/PATH`")]
    PinValue,
    #[error("a part of the PKCS#11 URI is not NAME=VALUE; `;` parts those before the `?`, and `&` those after it")]
    Syntax,
    #[error("the PKCS#11 URI has the unknown attribute `{0}`; there are {path}, and after `?`, module-path and pin-source", path = PATH.join(", "))]
    Unknown(String),
    #[error("in the PKCS#11 URI, `{0}` {1}")]
    Attribute(&'static str, &'static str),
}

impl Uri {
    /// Whether this is meant as a URI, and not as a file's name. A mistyped one with a PIN in it is, since errors quote a
    /// file's name.
    pub fn is_uri(text: &str) -> bool {
        has_pin(text) || text.trim_start().get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME))
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn module(&self) -> &Path {
        &self.module
    }

    pub fn pin_file(&self) -> Option<&Path> {
        self.pin_file.as_deref()
    }

    /// The value of an attribute that stands before the `?`.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.path.get(name).map(Vec::as_slice)
    }
}

impl FromStr for Uri {
    type Err = InvalidUri;

    fn from_str(text: &str) -> Result<Self, InvalidUri> {
        let text = text.trim();
        // Wherever it stands: after the wrong separator it would be part of another value, and be shown with it.
        if has_pin(text) {
            return Err(InvalidUri::PinValue);
        }
        if !Self::is_uri(text) {
            return Err(InvalidUri::Scheme);
        }
        if text.len() > MAX_LENGTH || text.contains(char::is_control) {
            return Err(InvalidUri::Unprintable);
        }
        let rest = &text[SCHEME.len()..];
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut path, mut query) = (attributes(path, ';', &PATH)?, attributes(query, '&', &QUERY)?);
        if path.get("type").is_some_and(|kind| !kind.eq_ignore_ascii_case(b"private")) {
            return Err(InvalidUri::Attribute("type", "must be `private`"));
        }
        normalise(&mut path, "slot-id", |id| Some(id.parse::<u64>().ok()?.to_string()))?;
        normalise(&mut path, "library-version", |version| {
            let (major, minor) = version.split_once('.').unwrap_or((version, "0"));
            Some(format!("{}.{}", major.parse::<u8>().ok()?, minor.parse::<u8>().ok()?))
        })?;
        let module = (query.remove("module-path").and_then(absolute))
            .ok_or(InvalidUri::Attribute("module-path", "must give the full path of the token's library, after `?`"))?;
        let pin_file = query.remove("pin-source").map(|source| {
            let path =
                ["file://localhost", "file://", "file:"].iter().find_map(|start| source.strip_prefix(start.as_bytes()));
            absolute(path.unwrap_or(&source).to_vec())
                .ok_or(InvalidUri::Attribute("pin-source", "must be `file:/PATH`"))
        });
        Ok(Self { text: text.to_owned(), path, module, pin_file: pin_file.transpose()? })
    }
}

fn has_pin(text: &str) -> bool {
    percent_decode_str(text).decode_utf8_lossy().to_ascii_lowercase().contains("pin-value")
}

fn attributes(text: &str, separator: char, known: &[&'static str]) -> Result<Attributes, InvalidUri> {
    let mut found = Attributes::new();
    for part in text.split(separator).filter(|part| !part.is_empty()) {
        let (name, value) = part.split_once('=').ok_or(InvalidUri::Syntax)?;
        let is_named = |known: &&'static str| known.eq_ignore_ascii_case(name.trim());
        let Some(name) = known.iter().copied().find(is_named) else {
            return Err(match (PATH.into_iter().find(is_named), QUERY.into_iter().find(is_named)) {
                (Some(name), _) => InvalidUri::Attribute(name, "belongs before the `?`"),
                (_, Some(name)) => InvalidUri::Attribute(name, "belongs after the `?`"),
                _ if name.chars().all(|c| c.is_ascii_alphabetic() || "-_".contains(c)) => {
                    InvalidUri::Unknown(name.into())
                }
                _ => InvalidUri::Syntax,
            });
        };
        if value.split([';', '&', '?']).skip(1).any(|rest| rest.contains('=')) {
            return Err(InvalidUri::Syntax);
        }
        let is_escape = |rest: &str| rest.get(..2).is_some_and(|digits| digits.chars().all(|c| c.is_ascii_hexdigit()));
        if !value.split('%').skip(1).all(is_escape) {
            return Err(InvalidUri::Attribute(name, "has a `%` without two hex digits; write a percent sign as %25"));
        }
        if found.insert(name, percent_decode_str(value).collect()).is_some() {
            return Err(InvalidUri::Attribute(name, "is given twice"));
        }
    }
    Ok(found)
}

fn normalise(path: &mut Attributes, name: &'static str, read: fn(&str) -> Option<String>) -> Result<(), InvalidUri> {
    if let Some(value) = path.get_mut(name) {
        let number = str::from_utf8(value).ok().and_then(read);
        *value = number.ok_or(InvalidUri::Attribute(name, "must be a decimal number"))?.into_bytes();
    }
    Ok(())
}

/// A relative path would mean another file to the daemon than to a command.
fn absolute(path: Vec<u8>) -> Option<PathBuf> {
    (path.starts_with(b"/") && !path.contains(&0)).then(|| OsString::from_vec(path).into())
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
