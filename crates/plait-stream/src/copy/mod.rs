//! File copies.
//!
//! Both ends of a copy are a [`Folder`] that answers the same idempotent requests, either in this process or through a
//! pool of streams. One engine reads from the one and writes to the other, whichever is remote:
//!
//! ```text
//! walk:  list source -> prepare destination -> small files: read a batch -> put
//!                                           -> large file:  begin -> compare -> (read -> write)* -> commit
//! ```
//! The serving side keeps no state but the partial file, so any request may be repeated on any stream.

mod endpoint;
mod folder;
mod hash;
mod message;
mod path;
mod plan;
mod progress;
mod remote;
mod server;
mod transfer;
mod tuner;
mod walk;

pub use folder::Folder;
use hash::Hash;
pub use message::{Cause, Entry, Fault, Kind, Time, decode};
pub use path::{Name, RelativePath};
pub use plan::{Location, copy, list};
pub use progress::{Event, Progress};
pub use remote::{Dial, Remote};
pub use server::{Access, serve};
pub use walk::{Excludes, Options};
