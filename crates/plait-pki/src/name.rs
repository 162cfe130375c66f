//! Names of sites and channels, and the URI that a certificate carries.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

/// A name that is safe in a URI, a file name, a metric's label and a command line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Name(String);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a name: use 1 to 63 letters, digits, '-', '_' or '.', starting with a letter or a digit")]
pub struct InvalidName(String);

impl Name {
    const MAX_LENGTH: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        let valid = text.len() <= Self::MAX_LENGTH
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if valid { Ok(Self(text)) } else { Err(InvalidName(text.chars().take(2 * Self::MAX_LENGTH).collect())) }
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        text.to_owned().try_into()
    }
}

impl<'de> Deserialize<'de> for Name {
    /// Ignores stray spaces inside a file's quotes.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map_err(serde::de::Error::custom)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        self.0 == other
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// `spiffe://NETWORK/site/SITE[/channel/CHANNEL]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub network: Name,
    pub site: Name,
    pub channel: Option<Name>,
}

impl Identity {
    pub(crate) const SCHEME: &str = "spiffe://";

    pub(crate) fn from_uri(uri: &str) -> Option<Self> {
        let parts: Vec<_> = uri.strip_prefix(Self::SCHEME)?.splitn(6, '/').collect();
        let (network, site, channel) = match parts[..] {
            [network, "site", site] => (network, site, None),
            [network, "site", site, "channel", channel] => (network, site, Some(channel.parse().ok()?)),
            _ => return None,
        };
        Some(Self { network: network.parse().ok()?, site: site.parse().ok()?, channel })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}/site/{}", Self::SCHEME, self.network, self.site)?;
        self.channel.iter().try_for_each(|channel| write!(f, "/channel/{channel}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_place_in_a_uri_or_a_path() {
        for bad in ["", "..", ".a", "-a", "a/channel/b", "a b", "a:b", "büro", &"a".repeat(64)] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
        for good in ["a", "7", "eu-west_1.b", "HQ", &"a".repeat(63)] {
            assert_eq!(good.parse::<Name>().unwrap().as_str(), good);
        }
    }

    #[test]
    fn only_the_two_uri_shapes_are_identities() {
        for good in ["spiffe://n/site/a", "spiffe://n/site/a/channel/b"] {
            assert_eq!(Identity::from_uri(good).unwrap().to_string(), good);
        }
        for bad in ["spiffe://n", "spiffe://n/site/a/", "spiffe://n/site/a/channel/b/c", "https://n/site/a"] {
            assert_eq!(Identity::from_uri(bad), None, "{bad}");
        }
    }
}
