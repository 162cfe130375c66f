//! The five ciphers, and their names.

use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

/// What protects a channel or a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr, Serialize)]
#[strum(ascii_case_insensitive, parse_err_ty = UnknownCipher, parse_err_fn = unknown)]
#[serde(into = "&str")]
pub enum Cipher {
    /// AES-256-GMAC: AES-256-GCM with no text, and everything in the associated data.
    #[strum(to_string = "integrity-only")]
    IntegrityOnly,
    #[strum(to_string = "aes-128-gcm")]
    Aes128Gcm,
    #[strum(to_string = "aes-192-gcm")]
    Aes192Gcm,
    #[default]
    #[strum(to_string = "aes-256-gcm")]
    Aes256Gcm,
    #[strum(to_string = "chacha20-poly1305")]
    ChaCha20Poly1305,
}

impl Cipher {
    /// Every cipher, weakest first.
    pub const ALL: [Self; 5] =
        [Self::IntegrityOnly, Self::Aes128Gcm, Self::Aes192Gcm, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    /// The name that users type and read.
    pub fn name(self) -> &'static str {
        self.into()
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

impl<'de> Deserialize<'de> for Cipher {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A name that is not one of [`Cipher::ALL`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown cipher {:?}; the ciphers are {}", .0, Cipher::ALL.map(Cipher::name).join(", "))]
pub struct UnknownCipher(String);

fn unknown(name: &str) -> UnknownCipher {
    UnknownCipher(name.to_owned())
}
