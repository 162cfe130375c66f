//! The data plane's I/O: plain threads that move packets in batches. Every decision is [`plait_core::Tunnel`]'s.
//!
//! ```text
//! out:  TUN read ---> Tunnel ---> Encoder -> UDP send
//!       `receiver'  `dispatcher'  `----- sender ----'
//! in:   UDP receive -> Pipeline -> TUN write
//!       `------------ receiver ------------'
//! ```
//!
//! The dispatcher is one thread, and alone owns the tunnel. With one worker it also does all the rest. With more, each
//! worker is a sending and a receiving thread, and the dispatcher only decides.

#![forbid(unsafe_code)]

mod carrier;
mod config;
mod dispatcher;
mod mailbox;
mod moderation;
mod pause;
mod plane;
mod poller;
mod read;
mod receive;
mod relay;
mod send;
mod sockets;
mod stream;
mod tickets;
mod workers;

pub use carrier::Carrier;
pub use config::*;
pub use dispatcher::{Exported, Frozen};
pub use plane::Plane;
pub use stream::StreamFlow;
