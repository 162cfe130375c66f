//! The way in.

pub mod coalesce;
pub mod reassemble;
pub mod reorder;
