//! Packet logic with no sockets, clock or threads.

pub mod drops;
pub mod rate;
pub mod route;
pub mod rule;
pub mod table;
pub mod units;
