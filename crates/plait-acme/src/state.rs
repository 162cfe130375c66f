//! The stored form of accounts and certificates: one JSON document, with keys and chains in PEM.

use std::io::{self, ErrorKind, Read};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

use crate::{Settings, Time};

const VERSION: u32 = 1;
const MAX_LEN: usize = 16 << 20;
/// Past these, the entries that were written longest ago are forgotten.
pub const MAX_CERTIFICATES: usize = 128;
const MAX_ACCOUNTS: usize = MAX_CERTIFICATES;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub(crate) accounts: Vec<Account>,
    pub(crate) certificates: Vec<Issued>,
}

/// A CA finds the account by its key (RFC 8555, section 7.3.1), so nothing else is kept.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub directory: String,
    pub key: KeyPem,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Issued {
    pub directory: String,
    pub names: Vec<String>,
    pub obtained: Time,
    pub key: KeyPem,
    pub chain: String,
}

/// A private key in PKCS#8.
#[derive(Clone, PartialEq)]
pub(crate) struct KeyPem(pub Zeroizing<String>);

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    #[serde(flatten)]
    state: &'a State,
}

impl State {
    /// Fails with `InvalidData` for a damaged document, and `Unsupported` for another version's. No error quotes it.
    pub fn read(from: impl Read) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let mut json = Zeroizing::new(Vec::new());
        if from.take(MAX_LEN as u64 + 1).read_to_end(&mut json)? > MAX_LEN {
            return Err(too_large());
        }
        let damaged = |error: serde_json::Error| {
            io::Error::new(ErrorKind::InvalidData, format!("it is damaged at line {}", error.line()))
        };
        match serde_json::from_slice::<Header>(&json).map_err(damaged)?.version {
            VERSION => serde_json::from_slice(&json).map_err(damaged),
            other => Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("it has version {other}, and this release reads version {VERSION}; upgrade, or move it away"),
            )),
        }
    }

    pub fn encode(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        let mut json = Zeroizing::new(serde_json::to_vec_pretty(&Document { version: VERSION, state: self })?);
        json.push(b'\n');
        if json.len() > MAX_LEN { Err(too_large()) } else { Ok(json) }
    }

    /// Entries of `newer` take the place of those for the same CA and names.
    pub fn merge(&mut self, newer: &Self) {
        for account in &newer.accounts {
            put(&mut self.accounts, account, MAX_ACCOUNTS, |old| old.directory == account.directory);
        }
        for new in &newer.certificates {
            put(&mut self.certificates, new, MAX_CERTIFICATES, |old| {
                old.directory == new.directory && old.names == new.names
            });
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.accounts.is_empty() && self.certificates.is_empty()
    }
}

impl Issued {
    pub fn is_for(&self, settings: &Settings) -> bool {
        self.directory == settings.directory.as_str() && self.names == settings.names.as_slice()
    }
}

fn put<T: Clone>(entries: &mut Vec<T>, entry: &T, limit: usize, is_replaced: impl Fn(&T) -> bool) {
    entries.retain(|old| !is_replaced(old));
    entries.push(entry.clone());
    entries.drain(..entries.len().saturating_sub(limit));
}

fn too_large() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is larger than {} MiB", MAX_LEN >> 20))
}

impl Serialize for KeyPem {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for KeyPem {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from).map(|text| Self(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(name: &str, obtained: Time) -> State {
        let (key, names) = (KeyPem(String::new().into()), vec![name.into()]);
        let issued = Issued { directory: "ca".into(), names, obtained, key, chain: String::new() };
        State { accounts: Vec::new(), certificates: vec![issued] }
    }

    #[test]
    fn a_renewal_replaces_its_entry_and_the_stalest_makes_room() {
        let mut state = State::default();
        for number in 0..MAX_CERTIFICATES {
            state.merge(&one(&number.to_string(), 1));
        }
        state.merge(&one("0", 2));
        state.merge(&one("new", 3));
        let obtained = |name| state.certificates.iter().find(|entry| entry.names == [name]).map(|entry| entry.obtained);
        assert_eq!(["0", "1", "2", "new"].map(obtained), [Some(2), None, Some(1), Some(3)]);
        assert_eq!(state.certificates.len(), MAX_CERTIFICATES);
    }

    #[test]
    fn an_error_tells_damage_from_a_later_version_and_quotes_nothing() {
        for (json, kind) in [
            (r#"{"version": 1, "accounts": "secret"}"#, ErrorKind::InvalidData),
            (r#"{"version": "secret"}"#, ErrorKind::InvalidData),
            ("", ErrorKind::InvalidData),
            (r#"{"version": 2, "accounts": "secret"}"#, ErrorKind::Unsupported),
        ] {
            let error = State::read(json.as_bytes()).err().unwrap();
            assert!(error.kind() == kind && !error.to_string().contains("secret"), "{error}");
        }
        assert!(State::read(io::repeat(b' ')).err().unwrap().to_string().contains("larger"));
    }
}
