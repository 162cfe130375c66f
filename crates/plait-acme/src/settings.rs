//! The `acme` table of a `[[proxy]]`.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// What Let's Encrypt allows in one certificate.
const MAX_NAMES: usize = 100;
const MAX_URL: usize = 1024;

/// Whoever makes one has the operator's agreement to the CA's terms.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Table")]
pub struct Settings {
    pub names: Names,
    pub directory: Directory,
    /// The roots of the directory's own certificate, in place of the system's.
    pub directory_ca: Option<PathBuf>,
    pub contact: Vec<Contact>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { names = [\"example.com\"], agree = true }")]
struct Table {
    names: Names,
    #[serde(default)]
    agree: bool,
    #[serde(default)]
    directory: Directory,
    directory_ca: Option<PathBuf>,
    #[serde(default, deserialize_with = "contacts")]
    contact: Vec<Contact>,
}

impl TryFrom<Table> for Settings {
    type Error = String;

    fn try_from(Table { names, agree, directory, directory_ca, contact }: Table) -> Result<Self, String> {
        if !agree {
            return Err(format!("`agree = true` is needed, to accept the terms of service of the CA at {directory}"));
        }
        Ok(Self { names, directory, directory_ca, contact })
    }
}

/// The names of one certificate, sorted and each once, so that writing them another way orders nothing.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Vec<Name>")]
pub struct Names(Vec<String>);

impl Names {
    pub fn as_slice(&self) -> &[String] {
        &self.0
    }
}

impl TryFrom<Vec<Name>> for Names {
    type Error = String;

    fn try_from(names: Vec<Name>) -> Result<Self, String> {
        let mut names: Vec<_> = names.into_iter().map(|name| name.0).collect();
        names.sort();
        names.dedup();
        match names.len() {
            1..=MAX_NAMES => Ok(Self(names)),
            count => Err(format!("a certificate has 1 to {MAX_NAMES} names, not {count}")),
        }
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

/// A host's name in the DNS, in lower case and with no trailing dot.
#[derive(Clone, Debug)]
pub struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        let labels = || name.split('.');
        let problem = if name.contains('*') {
            "a wildcard needs a DNS challenge, and the proxy answers only TLS-ALPN-01; list each name".into()
        } else if name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
            "it is an address, and the proxy orders only for DNS names".into()
        } else if name.contains([':', '/']) {
            "give the name alone, with no scheme, port or path".into()
        } else if name.contains([',', ' ']) {
            "give each name as an item of its own".into()
        } else if !name.is_ascii() {
            "write an international name in its ASCII form, with xn--".into()
        } else if let Some(odd) = name.chars().find(|&c| !c.is_ascii_alphanumeric() && c != '-' && c != '.') {
            format!("a host's name has only letters, digits, hyphens and dots, not {odd:?}")
        } else if name.len() > 253 || labels().any(|label| !(1..=63).contains(&label.len())) {
            "a name has up to 253 characters, and each part between dots has 1 to 63".into()
        } else if labels().any(|label| label.starts_with('-') || label.ends_with('-')) {
            "no part of a name starts or ends with a hyphen".into()
        } else if labels().next_back().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit())) {
            "the last part of a name cannot be a number".into()
        } else {
            return Ok(Self(name));
        };
        Err(format!("no certificate can be ordered for {text:?}: {problem}"))
    }
}

/// The URL at which a CA lists its services.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory(String);

impl Directory {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for Directory {
    fn default() -> Self {
        Self(instant_acme::LetsEncrypt::Production.url().into())
    }
}

impl FromStr for Directory {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = |problem| format!("the directory is a URL such as \"https://ca.example.com/directory\"{problem}");
        let url: Uri = text.trim().parse().ok().filter(|_| text.len() <= MAX_URL).ok_or_else(|| refuse(""))?;
        let (host, port) = crate::https::server(&url).map_err(|_| refuse(", with https and no user or password"))?;
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_ascii_lowercase() };
        let port = if port == 443 { String::new() } else { format!(":{port}") };
        Ok(Self(format!("https://{host}{port}{}", crate::https::target(&url))))
    }
}

impl fmt::Display for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An email address at which the CA may reach the operator, as a `mailto:` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contact(String);

impl Contact {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Contact {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = match text.trim().split_once(':') {
            Some((scheme, address)) if scheme.eq_ignore_ascii_case("mailto") => address,
            _ => text.trim(),
        };
        // RFC 8555, section 7.3: one address, and no header fields.
        let is_plain = |user: &str| user.chars().all(|c| c.is_ascii_graphic() && !",;:<>?".contains(c));
        match address.split_once('@') {
            Some((user, host)) if (1..=64).contains(&user.len()) && is_plain(user) => {
                host.parse::<Name>().ok().map(|host| Self(format!("mailto:{user}@{}", host.0)))
            }
            _ => None,
        }
        .ok_or_else(|| format!("a contact is one email address, such as \"ops@example.com\", not {text:?}"))
    }
}

plait_core::deserialize_from_str!(Name, Directory);

fn contacts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Contact>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`contact` is an email address, or a list of them")]
    enum Written {
        One(String),
        Several(Vec<String>),
    }
    let texts = match Written::deserialize(from)? {
        Written::One(text) => vec![text],
        Written::Several(texts) => texts,
    };
    texts.iter().map(|text| text.parse().map_err(D::Error::custom)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings, String> {
        toml::from_str(text).map_err(|error| error.message().to_owned())
    }

    #[test]
    fn the_same_wish_may_be_written_in_many_ways() {
        let plain = "names = ['a.test', 'b.test']\ndirectory = 'https://ca.test/Dir'\ncontact = 'ops@a.test'";
        let odd = "names = [' B.Test.', 'a.test', 'A.TEST']\ndirectory = 'HTTPS://CA.test:443/Dir '\n\
            contact = ['MAILTO:ops@A.test']";
        let [plain, odd] = [plain, odd].map(|text| read(&format!("agree = true\n{text}")).unwrap());
        assert_eq!(plain, odd);
        assert_eq!((odd.names.to_string(), odd.directory.as_str()), ("a.test,b.test".into(), "https://ca.test/Dir"));
        assert_eq!(odd.contact[0].as_str(), "mailto:ops@a.test");
    }

    #[test]
    fn a_bad_name_is_refused_with_the_reason() {
        for (name, reason) in [
            ("*.a.test", "wildcard"),
            ("192.0.2.1", "an address"),
            ("[2001:db8::1]", "an address"),
            ("https://a.test", "no scheme"),
            ("a.test:443", "no scheme"),
            ("a.test, b.test", "of its own"),
            ("bücher.test", "xn--"),
            ("a_b.test", "not '_'"),
            ("a..test", "1 to 63"),
            ("", "1 to 63"),
            (&"a".repeat(64), "1 to 63"),
            (&["a"; 128].join("."), "253"),
            ("a-.test", "hyphen"),
            ("192.0.2", "a number"),
        ] {
            let error = name.parse::<Name>().unwrap_err();
            assert!(error.contains(reason), "{error}");
        }
    }

    #[test]
    fn a_bad_table_is_refused_with_the_reason() {
        let many: Vec<_> = (0..=MAX_NAMES).map(|number| format!("n{number}.test")).collect();
        for (text, reason) in [
            ("names = ['a.test']", "`agree = true` is needed"),
            ("names = ['a.test']\nagree = false", "terms of service"),
            ("names = []", "not 0"),
            (&format!("names = {many:?}"), "not 101"),
            ("directory = 'http://ca.test/dir'", "with https"),
            ("directory = 'https://me:secret@ca.test/dir'", "no user"),
            ("directory = 'https://ca.test:99999/dir'", "a URL such as"),
            ("directory = 'staging'", "a URL such as"),
            ("contact = 'ops'", "one email address"),
            ("contact = 'a@a.test,b@a.test'", "one email address"),
            ("email = 'ops@a.test'", "unknown field"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(reason), "{text}: {error}");
        }
    }
}
