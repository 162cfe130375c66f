//! Certificates that order and renew themselves by ACME (RFC 8555), proved with TLS-ALPN-01 (RFC 8737).
//!
//! A process has one [`Client`]. For each [`Managed`] certificate it runs a task, `renewal`, which asks `schedule` what
//! is due, talks to the CA through `order` and `https`, and has a [`Store`] keep the [`State`]. Meanwhile the server
//! answers handshakes for [`PROTOCOL`] with what [`Client::challenge`] gives it.

#![forbid(unsafe_code)]

mod certificate;
mod challenge;
mod client;
mod https;
mod managed;
mod order;
mod renewal;
pub mod response;
mod schedule;
mod settings;
mod state;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use self::certificate::KeyLoader;
pub use self::challenge::PROTOCOL;
pub use self::client::Client;
pub use self::managed::{Managed, Report};
pub use self::settings::{Contact, Directory, Name, Names, Settings};
pub use self::state::{MAX_CERTIFICATES, State};
pub use self::store::{Folder, Store};

/// Seconds since 1970. Certificates expire by the wall clock, so the schedule follows it too.
type Time = u64;

fn now() -> Time {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

fn shown(time: Time) -> impl std::fmt::Display {
    const END_OF_9999: Time = 253_402_300_799;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(END_OF_9999)))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
