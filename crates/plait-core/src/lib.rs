//! Every decision of the data plane, with no socket, thread, clock or global random number.
//!
//! ```text
//! out:  TUN read -> classify -> queue -> schedule -> segment -> seal -> UDP send
//! in:   UDP receive -> open -> filter -> reorder -> coalesce -> TUN write
//! ```

pub mod api;
pub mod drops;
pub mod path;
pub mod policy;
pub mod rx;
pub mod top_flows;
pub mod tx;
pub mod units;
pub mod wire;

#[cfg(test)]
mod testing;
