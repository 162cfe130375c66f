//! One way to reach a peer.

pub mod congestion;
pub mod monitor;
pub mod mtu;
