//! Which peer and channel a packet belongs to, and whether it may pass.

pub mod access;
pub mod classify;
pub mod filter;
pub mod fragments;
pub mod route;
pub mod rule;
pub mod table;
pub mod translate;
