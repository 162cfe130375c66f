//! The crypto engine, and files sealed with it.
//!
//! No library is fastest for every cipher and size, and a card can be slower than the CPU, so an
//! [`Engine`] measures what the machine has and a [`Key`] sends each message to the best of it:
//!
//! ```text
//! Key -> card (a share of the large messages, if a provider is set) -> driver threads -> provider
//!     -> cpu  (all the rest, by size)                               -> aws-lc | ring | ipsec-mb
//! ```
//!
//! A TLS server has many keys with a little work each, and must not block. It uses a [`RecordKey`] for each direction of
//! a connection, [`Engine::signing_key`] for its certificates, and a [`pool::Pool`] for its handshakes.

mod backend;
mod card;
mod cipher;
mod cpu;
mod engine;
mod error;
mod job;
mod known_answers;
pub mod measure;
pub mod pool;
mod record_key;
pub mod scheme;
pub mod sealed;
mod settings;
mod signing;
pub mod tls;
mod usage;
mod workload;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use card::{Calibration, CardStatus, Counters, Trial};
pub use cipher::{Cipher, UnknownCipher};
pub use engine::{BackendInfo, Engine, Key};
pub use error::Error;
pub use job::{Job, TAG_LEN};
pub use record_key::RecordKey;
pub use settings::{Concurrency, Plan, Settings, Tuning};
pub use usage::Usage;

/// No lock in this crate guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
