//! The way out: a packet waits in a [`queue`] until the [`schedule`] gives its channel a turn. Its [`layout`] as ESP
//! payloads is then fixed, and any thread may [`encode`] it.

pub(crate) mod balance;
pub(crate) mod demote;
pub mod encode;
pub mod frames;
pub mod layout;
pub mod pool;
pub mod queue;
pub(crate) mod ready;
pub mod resend;
pub(crate) mod schedule;
pub mod segment;
