//! The data plane's I/O: plain threads that move packets in batches. Every decision is [`plait_core::Tunnel`]'s.
//!
//! ```text
//! out:  TUN read -> Tunnel -> Encoder -> UDP send
//!       `-- dispatcher --'    `----- send ------'
//! in:   UDP receive -> Pipeline -> TUN write
//!       `------------- receive ------------'
//! ```
//!
//! The dispatcher is one thread, and alone owns the tunnel. With one worker it also sends and receives. With more,
//! each worker is a sending and a receiving thread.

#![forbid(unsafe_code)]

mod carrier;
mod config;
mod dispatcher;
mod mailbox;
mod plane;
mod poller;
mod receive;
mod send;
mod sockets;
mod stream;
mod workers;

pub use carrier::Carrier;
pub use config::*;
pub use plane::Plane;
pub use stream::StreamFlow;
