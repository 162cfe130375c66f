//! The data plane: plain threads that move packets in batches.
//!
//! ```text
//! out:  TUN read -> classify -> queue -> schedule | segment -> seal -> UDP send
//!       `------------- dispatcher -------------'  `-------- send ----------'
//! in:   UDP receive -> open -> police -> reorder -> coalesce -> TUN write
//!       `---------------------------- receive ---------------------------'
//! ```
//!
//! The dispatcher is one thread, and alone owns the peers: their queues, schedulers, sequence numbers and probes.
//! With one worker it also sends and receives. With more, each worker is a sending and a receiving thread.

#![forbid(unsafe_code)]

mod carrier;
mod config;
mod context;
mod dispatcher;
mod path;
mod peer;
mod plane;
mod poller;
mod receive;
mod send;
mod shared;
mod stream;
mod workers;

pub use carrier::Carrier;
pub use config::*;
pub use plane::Plane;
pub use stream::StreamFlow;

/// The size asked for each UDP socket's buffers.
pub const SOCKET_BUFFER: usize = 4 << 20;
