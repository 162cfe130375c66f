//! The five ciphers, and their names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What protects a channel or a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Cipher {
    /// AES-256-GMAC: AES-256-GCM with no text, and everything in the associated data.
    IntegrityOnly,
    Aes128Gcm,
    Aes192Gcm,
    #[default]
    Aes256Gcm,
    ChaCha20Poly1305,
}

impl Cipher {
    /// Every cipher, weakest first.
    pub const ALL: [Self; 5] =
        [Self::IntegrityOnly, Self::Aes128Gcm, Self::Aes192Gcm, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    /// The name that users type and read.
    pub const fn name(self) -> &'static str {
        match self {
            Self::IntegrityOnly => "integrity-only",
            Self::Aes128Gcm => "aes-128-gcm",
            Self::Aes192Gcm => "aes-192-gcm",
            Self::Aes256Gcm => "aes-256-gcm",
            Self::ChaCha20Poly1305 => "chacha20-poly1305",
        }
    }

    /// The length of a key in bytes.
    pub const fn key_len(self) -> usize {
        match self {
            Self::Aes128Gcm => 16,
            Self::Aes192Gcm => 24,
            Self::IntegrityOnly | Self::Aes256Gcm | Self::ChaCha20Poly1305 => 32,
        }
    }

    /// The place in [`Self::ALL`].
    pub(crate) const fn index(self) -> usize {
        self as usize
    }

    /// The rank that `min_cipher` compares: higher is stronger.
    pub const fn strength(self) -> u8 {
        match self {
            Self::IntegrityOnly => 0,
            Self::Aes128Gcm => 1,
            Self::Aes192Gcm => 2,
            Self::Aes256Gcm | Self::ChaCha20Poly1305 => 3,
        }
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Cipher {
    type Err = UnknownCipher;

    fn from_str(name: &str) -> Result<Self, UnknownCipher> {
        Self::ALL
            .into_iter()
            .find(|cipher| cipher.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| UnknownCipher(name.to_owned()))
    }
}

impl Serialize for Cipher {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Cipher {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A name that is not one of [`Cipher::ALL`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown cipher {:?}; the ciphers are {}", .0, Cipher::ALL.map(Cipher::name).join(", "))]
pub struct UnknownCipher(String);
