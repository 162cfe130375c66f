//! Packet logic with no sockets, clock or threads.
//!
//! ```text
//! out:  TUN read -> classify -> queue -> schedule -> segment -> seal -> UDP send
//! in:   UDP receive -> open -> police -> reorder -> coalesce -> TUN write
//! ```

pub mod balance;
mod checksum;
pub mod classify;
pub mod coalesce;
pub mod drops;
pub mod esp;
pub mod frame;
pub mod headers;
pub mod heavy;
pub mod lineup;
pub mod mtu;
pub mod parts;
pub mod police;
pub mod pool;
pub mod probe;
pub mod queue;
pub mod rate;
pub mod reorder;
pub mod replay;
pub mod rewrite;
pub mod route;
pub mod rule;
pub mod schedule;
pub mod segment;
pub mod table;
pub mod units;
pub mod virtio;

#[cfg(test)]
mod testing;
