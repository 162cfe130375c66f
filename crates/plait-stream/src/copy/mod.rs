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
mod entry;
mod excludes;
mod folder;
mod hash;
mod large;
mod location;
mod merge;
mod message;
mod partial_key;
mod path;
mod plan;
mod progress;
mod remote;
mod server;
mod shares;
mod transfer;
mod tuner;
mod walk;
mod window;

pub use entry::{Entry, Kind, NotKept, Time};
pub use excludes::Excludes;
pub use folder::{Folder, Hidden};
use hash::Hash;
pub use location::Location;
pub use message::{Cause, Fault, decode};
pub use partial_key::PartialKey;
pub use path::{Name, RelativePath};
pub use plan::{copy, list};
pub use progress::{Event, Progress};
pub use remote::{Dial, Remote};
pub use server::{Access, serve};
pub use shares::Shares;
pub use walk::Options;
