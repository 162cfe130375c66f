//! What goes to the card, and the fault that may come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use zeroize::Zeroizing;

use super::openssl::PrivateKey;
use crate::Cipher;
use crate::job::{Batch, Direction};
use crate::scheme::Scheme;

/// A batch, which was filled by [`Batch::push`], and what is to be done to it.
pub(super) struct Request {
    pub operation: Operation,
    pub batch: Batch,
}

pub(super) enum Operation {
    /// Each key comes with the number of jobs, in order, that are under it.
    Cipher { direction: Direction, keys: Vec<(Arc<Secret>, usize)> },
    /// A job's associated data is a digest. Its text is room for the signature, and comes back cut to it.
    Sign { key: Arc<PrivateKey>, scheme: Scheme },
}

impl Request {
    pub fn under(secret: &Arc<Secret>, direction: Direction, batch: Batch) -> Self {
        Self { operation: Operation::Cipher { direction, keys: vec![(Arc::clone(secret), batch.jobs.len())] }, batch }
    }
}

/// A key as the card needs it.
pub(crate) struct Secret {
    /// Unique, so that a driver can tell whether a context holds this key already.
    pub(super) id: u64,
    pub cipher: Cipher,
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
