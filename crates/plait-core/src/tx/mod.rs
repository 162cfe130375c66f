//! The way out.

pub mod balance;
pub mod pool;
pub mod queue;
pub mod ready;
pub mod schedule;
pub mod segment;
