//! Names and paths that cannot point out of their folder. They are checked as they are parsed, on both sides.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use crate::Text;

const MAX_PATH: usize = 4095;
pub(super) const PARTIAL_START: &str = ".plait-";
pub(super) const PARTIAL_END: &str = ".part";

/// One component of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Text")]
pub struct Name(Text);

impl Name {
    pub fn new(bytes: &[u8]) -> Result<Self, String> {
        Text(bytes.to_vec()).try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }

    /// A fresh file system has this folder, and still counts as empty.
    pub(super) fn is_lost_and_found(&self) -> bool {
        self.as_bytes() == b"lost+found"
    }
}

pub(super) fn is_partial(name: &[u8]) -> bool {
    let inner = name.strip_prefix(PARTIAL_START.as_bytes()).and_then(|rest| rest.strip_suffix(PARTIAL_END.as_bytes()));
    inner.is_some_and(|inner| inner.len() == 32)
}

impl TryFrom<Text> for Name {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        let bytes = &text.0[..];
        if is_partial(bytes) {
            return Err(format!("\"{text}\" is the name of an unfinished copy"));
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.len() > MAX_PATH || bytes.iter().any(|b| matches!(b, b'/' | 0))
        {
            return Err(format!("\"{text}\" is not allowed as a file's name"));
        }
        Ok(Self(text))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Names joined by `/`. The empty path is the folder itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Text")]
pub struct RelativePath(Text);

impl RelativePath {
    /// Drops `.` and needless slashes, and refuses `..`.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > MAX_PATH {
            return Err(format!("a path is longer than {MAX_PATH} bytes"));
        }
        let mut parts = bytes.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
        parts.try_fold(Self::default(), |path, part| path.join(&Name::new(part)?))
    }

    pub fn join(&self, name: &Name) -> Result<Self, String> {
        let joined = if self.is_empty() { name.as_bytes().to_vec() } else { [&self.0.0, name.as_bytes()].join(&b'/') };
        if joined.len() > MAX_PATH {
            return Err(format!("the path is longer than {MAX_PATH} bytes"));
        }
        Ok(Self(Text(joined)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        self.0.0.split(|&byte| byte == b'/').filter_map(|part| Name::new(part).ok())
    }

    /// The parent and the last name.
    pub fn split(&self) -> Option<(Self, Name)> {
        let name = self.names().last()?;
        let parent = &self.0.0[..(self.0.0.len() - name.as_bytes().len()).saturating_sub(1)];
        Some((Self(Text(parent.to_vec())), name))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }

    pub(super) fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(if self.is_empty() { b"." } else { &self.0.0 })
    }
}

impl TryFrom<Text> for RelativePath {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        Self::parse(&text.0)
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_tidied_and_never_climbs() {
        let path = RelativePath::parse(b"/a//./b c/").unwrap();
        assert_eq!(path.to_string(), "a/b c");
        assert_eq!(path.split().unwrap(), (RelativePath::parse(b"a").unwrap(), Name::new(b"b c").unwrap()));
        for json in [r#""a/../b""#, r#"".." "#, r#""a\u0000""#, "[46,46]"] {
            assert!(serde_json::from_str::<RelativePath>(json).is_err(), "{json}");
        }
    }

    #[test]
    fn a_name_is_one_component_and_no_partial_file() {
        let partial = crate::copy::PartialKey::random().name_for(&Name::new(b"x").unwrap());
        for name in ["", ".", "..", "a/b", "/", &partial] {
            assert!(serde_json::from_value::<Name>(name.into()).is_err(), "{name}");
        }
        assert!(Name::new(b".plait-notes.part").is_ok());
    }
}
