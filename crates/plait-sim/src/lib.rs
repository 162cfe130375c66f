//! Whole sites on virtual time, from a seed.
//!
//! A site is the real `Node`, `Tunnel` and `rx::Pipeline`, with real certificates, handshakes and ESP. What is
//! simulated is around them:
//!
//! ```text
//! hosts -> site -> NAT -> its link -> (the internet) -> the listener's link -> site -> hosts
//! ```
//!
//! - Hosts send real IPv4 packets: CUBIC over TCP, or steady UDP.
//! - A link is plait-lab's wire, once each way.
//! - A TCP connection between sites is a queue with its links' delay, rate and loss. It has no congestion control, and
//!   does not share the links' queues.
//! - The CPU takes no time, and there are no workers and no streams.
//!
//! The `invariants` are checked at every step. A failure panics, and the [`World`] then prints its seed.

mod agenda;
mod host;
mod invariants;
mod link;
mod nat;
mod packet;
pub mod schedule;
mod site;
mod tcp;
mod world;

pub use host::{FlowId, Stats, Traffic};
pub use link::{DOWN, Link, UP};
pub use nat::{Nat, NatKind};
pub use plait_lab::{Policer, Shape};
pub use site::{Gso, Site, path, table};
pub use world::{
    CLOUD, DAY, OFFICE, World,
    takeover::{Mishap, Survivor},
};
