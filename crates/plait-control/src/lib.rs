//! The control plane: links between sites, and the keys, certificates and routes that travel over them.
//!
//! ```text
//! net     sockets and timers on tokio: dial, accept, frame.      `Control` is its handle.
//! node    every decision, with no socket, file or clock.         `handle_*` in, `poll_*` out.
//! store   everything that touches the store, one request at a time.
//! ```
//!
//! docs/protocol.md describes what goes over the wire.

#![forbid(unsafe_code)]

pub mod endpoints;
pub mod failure;
mod follow;
mod key_log;
pub mod message;
mod net;
pub mod node;
pub mod relay;
pub mod routing;
pub mod settings;
mod side_file;
pub mod store;
mod unsigned;
pub mod zone;

pub use key_log::KeyLog;
pub use net::{
    Control, Incoming, NotJoined, PeerStream, Setup, StoreHold, dns_answer, join, listen, listen_beside, name_servers,
    proxy_answer,
};
