//! Every decision of the data plane, with no socket, thread, clock or global random number.
//!
//! ```text
//! out:  TUN read -> classify -> access -> queue -> schedule -> lay out | segment -> seal -> UDP send
//!                   `--------------------- Tunnel --------------------'  `-- Encoder --'
//! in:   UDP receive -> open -> reassemble -> filter -> reorder -> access -> coalesce -> TUN write
//!                      `---------------------- rx::Pipeline ----------------------'
//! ```
//!
//! Each module uses only those before it: `wire`, `policy`, `api`, `tx`, `rx`, `io`, `context`,
//! `path`, `peer`, `tunnel`. The small files beside them serve any, and other crates too.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

pub mod api;
mod context;
pub mod drops;
pub mod framing;
pub mod io;
pub mod path;
mod peer;
pub mod policy;
pub mod rx;
pub mod text;
pub mod throttle;
mod top_flows;
mod tunnel;
pub mod tx;
pub mod units;
pub mod wire;

#[cfg(test)]
mod testing;

pub use context::Options;
pub use tunnel::Tunnel;
