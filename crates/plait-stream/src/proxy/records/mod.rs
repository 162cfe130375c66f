//! The records of a connection whose handshake is done, sealed and opened by the engine.
//!
//! rustls protects one record at a time, and waits for each. So it hands over the traffic keys, as it would to a kernel,
//! and keeps only the schedule from which new ones come.
//!
//! ```text
//! stream (the socket, and waiting for a card) -> session (alerts, key updates) -> protection (one direction's bytes)
//! ```

mod protection;
mod session;
mod stream;
#[cfg(test)]
mod tests;

pub use self::protection::{HEADER_LEN, Protection, Records, record_len};
pub use self::session::{KeySchedule, Session};
pub use self::stream::RecordStream;
