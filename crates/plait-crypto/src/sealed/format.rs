//! The header of a sealed file, and the key and nonces that follow from it.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hkdf::{HKDF_SHA512, KeyType, Prk};
use zeroize::Zeroizing;

use super::key::{FileKey, fill_randomly};
use super::{Damage, Error};
use crate::{Cipher, TAG_LEN};

pub const CHUNK_LEN: usize = 16_384;
pub const SEALED_CHUNK_LEN: usize = CHUNK_LEN + TAG_LEN;
pub const HEADER_LEN: usize = SALT_LEN + COMMITMENT_LEN;

/// The most chunks under one key.
pub const MAX_CHUNKS: u64 = 1 << 38;

const SALT_LEN: usize = 24;
const COMMITMENT_LEN: usize = 32;
const NONCE_LEN: usize = 12;
const LABEL: &[u8] = b"c2sp.org/chunked-encryption@v1+";

/// What is particular to one file.
pub struct Derived {
    pub cipher: Cipher,
    pub secret: Zeroizing<Vec<u8>>,
    pub header: [u8; HEADER_LEN],
    base_nonce: [u8; NONCE_LEN],
}

impl Derived {
    pub fn fresh(key: &FileKey, context: &[u8]) -> Result<Self, Error> {
        let mut salt = [0; SALT_LEN];
        fill_randomly(&mut salt).map_err(|_| Error::NoRandomness)?;
        Ok(Self::from_salt(key, context, &salt))
    }

    pub fn from_header(key: &FileKey, context: &[u8], header: &[u8; HEADER_LEN]) -> Result<Self, Error> {
        let (salt, theirs) = header.split_at(SALT_LEN);
        let derived = Self::from_salt(key, context, salt);
        let ours = &derived.header[SALT_LEN..];
        if verify_slices_are_equal(ours, theirs).is_ok() {
            return Ok(derived);
        }
        // Under another key, half of a commitment would not be right by chance.
        let same: usize = ours.iter().zip(theirs).map(|(a, b)| usize::from(a == b)).sum();
        Err(if same >= COMMITMENT_LEN / 2 { Error::Damaged(Damage::Header) } else { Error::WrongKey })
    }

    fn from_salt(key: &FileKey, context: &[u8], salt: &[u8]) -> Self {
        let cipher = key.cipher();
        let aead = format!("AEAD_AES_{}_GCM\0", cipher.key_len() * 8);
        let mut expanded = Zeroizing::new(vec![0; cipher.key_len() + NONCE_LEN + COMMITMENT_LEN]);
        Prk::new_less_safe(HKDF_SHA512, key.secret())
            .expand(&[LABEL, aead.as_bytes(), salt, context], Length(expanded.len()))
            .and_then(|output| output.fill(&mut expanded))
            .expect("HKDF gives far more than 76 bytes");

        let (secret, rest) = expanded.split_at(cipher.key_len());
        let mut derived = Self { cipher, secret: Zeroizing::new(secret.to_vec()), header: [0; _], base_nonce: [0; _] };
        derived.base_nonce.copy_from_slice(&rest[..NONCE_LEN]);
        derived.header[..SALT_LEN].copy_from_slice(salt);
        derived.header[SALT_LEN..].copy_from_slice(&rest[NONCE_LEN..]);
        derived
    }

    pub fn nonce(&self, chunk: u64) -> [u8; NONCE_LEN] {
        let mut nonce = self.base_nonce;
        for (byte, counter) in nonce[4..].iter_mut().zip(chunk.to_be_bytes()) {
            *byte ^= counter;
        }
        nonce
    }
}

struct Length(usize);

impl KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}
