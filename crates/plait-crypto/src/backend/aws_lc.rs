//! AWS-LC, which has every cipher and wipes a key when it is freed.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};

use super::library::{Aead, BatchKey, Library};
use crate::{Cipher, TAG_LEN};

pub(crate) struct AwsLc;

impl Library for AwsLc {
    fn name(&self) -> &'static str {
        "aws-lc"
    }

    fn key(&self, cipher: Cipher, secret: &[u8]) -> Option<Box<dyn BatchKey>> {
        let algorithm = match cipher {
            Cipher::Aes128Gcm => &aead::AES_128_GCM,
            Cipher::Aes192Gcm => &aead::AES_192_GCM,
            Cipher::IntegrityOnly | Cipher::Aes256Gcm => &aead::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        };
        Some(Box::new(LessSafeKey::new(UnboundKey::new(algorithm, secret).ok()?)))
    }
}

impl Aead for LessSafeKey {
    #[inline]
    fn seal(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &mut [u8; TAG_LEN]) {
        self.seal_in_place_scatter(Nonce::from(nonce), Aad::from(aad), text, &[], tag)
            .expect("the text is within the cipher's limit");
    }

    #[inline]
    fn open(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &[u8; TAG_LEN]) -> bool {
        self.open_in_place_separate_tag(Nonce::from(nonce), Aad::from(aad), tag, text).is_ok()
    }
}
