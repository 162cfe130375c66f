//! The data plane.

#![forbid(unsafe_code)]

mod command;
pub mod config;
mod snapshot;

pub use command::*;
pub use snapshot::*;

/// The size asked for each UDP socket's buffers.
pub const SOCKET_BUFFER: usize = 4 << 20;
