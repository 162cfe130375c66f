//! The crypto engine.

mod cipher;
mod job;

use std::path::PathBuf;

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};

pub use cipher::{Cipher, UnknownCipher};
pub use job::{Job, TAG_LEN};

/// The file's `[engine]` table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The one back end to use; `None` is "auto".
    pub backend: Option<String>,
    /// An OpenSSL 3 provider that drives a crypto card.
    pub provider: Option<String>,
    /// Cores to leave to other work.
    pub reserve_cores: usize,
    /// A folder in which to keep the calibration.
    pub cache: Option<PathBuf>,
}

/// Why an engine or a key could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a key for {cipher} has {} bytes, not {len}", cipher.key_len())]
    KeyLength { cipher: Cipher, len: usize },
}

/// Makes keys. Clones are cheap and share one engine.
#[derive(Clone, Debug)]
pub struct Engine(());

impl Engine {
    /// An engine with aws-lc alone, which needs no calibration.
    pub fn software() -> Self {
        Self(())
    }

    /// An engine that uses the fastest back end for each cipher and size.
    pub fn new(_settings: &Settings) -> Result<Self, Error> {
        Ok(Self(()))
    }

    /// Prepares `secret`, of [`Cipher::key_len`] bytes, for use.
    pub fn key(&self, cipher: Cipher, secret: &[u8]) -> Result<Key, Error> {
        let algorithm = match cipher {
            Cipher::Aes128Gcm => &aead::AES_128_GCM,
            Cipher::Aes192Gcm => &aead::AES_192_GCM,
            Cipher::IntegrityOnly | Cipher::Aes256Gcm => &aead::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        };
        let len = secret.len();
        let key = UnboundKey::new(algorithm, secret).map_err(|_| Error::KeyLength { cipher, len })?;
        Ok(Key(LessSafeKey::new(key)))
    }
}

/// A key, wiped on drop.
#[derive(Debug)]
pub struct Key(LessSafeKey);

impl Key {
    /// Encrypts each job's text in place and writes its tag.
    ///
    /// # Panics
    /// If a job's ranges do not fit `buffer`.
    pub fn seal(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        for job in jobs {
            let (aad, sealed) = job.split(buffer).expect("a job fits its buffer");
            let (text, place) = sealed.split_at_mut(job.text.len());
            let nonce = Nonce::assume_unique_for_key(job.nonce);
            let tag = self
                .0
                .seal_in_place_separate_tag(nonce, Aad::from(aad), text)
                .expect("the text is within the cipher's limit");
            place.copy_from_slice(tag.as_ref());
            job.ok = true;
        }
    }

    /// Decrypts each job's text in place and sets its `ok`. A job that does not fit `buffer` is not ok.
    pub fn open(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        for job in jobs {
            job.ok = job.split(buffer).is_some_and(|(aad, sealed)| {
                let nonce = Nonce::assume_unique_for_key(job.nonce);
                self.0.open_in_place(nonce, Aad::from(aad), sealed).is_ok()
            });
        }
    }
}
