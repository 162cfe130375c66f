//! The key that goes to the card with a request, and the fault that may come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use zeroize::Zeroizing;

use crate::Cipher;

/// A key as the card needs it.
pub(crate) struct Secret {
    /// Unique, so that a driver can tell whether a context holds this key already.
    pub(super) id: u64,
    pub(super) cipher: Cipher,
    pub(super) bytes: Zeroizing<Vec<u8>>,
}

impl Secret {
    pub fn new(cipher: Cipher, bytes: &[u8]) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        assert_eq!(bytes.len(), cipher.key_len(), "the provider reads a whole key");
        Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), cipher, bytes: Zeroizing::new(bytes.to_vec()) })
    }
}

/// Why a card is dropped.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it reported an error: {0}")]
    Failed(String),
    #[error("it did not answer within {0:?}")]
    Hung(Duration),
    #[error("it failed the known-answer tests")]
    KnownAnswers,
    #[error("it gave a wrong result")]
    WrongResult,
    #[error("it accepted a forged message")]
    AcceptedForgery,
    #[error("it refused a sound message")]
    RefusedSound,
    #[error("no thread could be started for it: {0}")]
    NoThread(String),
}
