//! The checksum of a block or a small file.

use serde::{Deserialize, Serialize};

/// XXH3-128. It detects accidental damage only; TLS prevents tampering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "hex")] pub [u8; 16]);

impl Hash {
    pub fn of(data: &[u8]) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(data).to_be_bytes())
    }
}
