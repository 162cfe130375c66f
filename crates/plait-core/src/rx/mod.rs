//! The way in. Each receiving thread has a [`Pipeline`], which works on the state that it [`shared`] with the tunnel.

pub mod coalesce;
mod pipeline;
pub mod reassemble;
pub mod reorder;
pub mod shared;

pub(crate) use pipeline::News;
pub use pipeline::{Notice, Pipeline};
