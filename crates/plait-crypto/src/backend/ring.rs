//! ring, which has no AES-192.

use std::hint::black_box;

use ring::aead::{self, Aad, Algorithm, LessSafeKey, Nonce, Tag, UnboundKey};

use super::library::{Aead, BatchKey, Library};
use crate::{Cipher, TAG_LEN};

pub(super) struct Ring;

impl Library for Ring {
    fn name(&self) -> &'static str {
        "ring"
    }

    fn key(&self, cipher: Cipher, secret: &[u8]) -> Option<Box<dyn BatchKey>> {
        let algorithm = match cipher {
            Cipher::Aes128Gcm => &aead::AES_128_GCM,
            Cipher::Aes192Gcm => return None,
            Cipher::IntegrityOnly | Cipher::Aes256Gcm => &aead::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        };
        Some(Box::new(RingKey(expand(algorithm, secret)?)))
    }
}

fn expand(algorithm: &'static Algorithm, secret: &[u8]) -> Option<LessSafeKey> {
    UnboundKey::new(algorithm, secret).ok().map(LessSafeKey::new)
}

pub(crate) struct RingKey(pub LessSafeKey);

impl Aead for RingKey {
    #[inline]
    fn seal(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &mut [u8; TAG_LEN]) {
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let made = self.0.seal_in_place_separate_tag(nonce, Aad::from(aad), text);
        tag.copy_from_slice(made.expect("the text is within the cipher's limit").as_ref());
    }

    #[inline]
    fn open(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &[u8; TAG_LEN]) -> bool {
        let nonce = Nonce::assume_unique_for_key(*nonce);
        self.0.open_in_place_separate_tag(nonce, Aad::from(aad), Tag::from(*tag), text, 0..).is_ok()
    }
}

impl Drop for RingKey {
    /// ring wipes nothing and hides its fields, so the schedule of a blank key is written over ours.
    fn drop(&mut self) {
        let algorithm = self.0.algorithm();
        if let Some(blank) = expand(algorithm, &[0; 32][..algorithm.key_len()]) {
            self.0 = blank;
            black_box(&self.0);
        }
    }
}
