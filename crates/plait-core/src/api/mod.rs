//! What the control plane tells the tunnel, and what it hears back.

mod command;
mod config;
mod features;
pub mod handover;
mod snapshot;
mod spi;

pub use command::*;
pub use config::*;
pub use features::*;
pub use snapshot::*;
pub use spi::*;
