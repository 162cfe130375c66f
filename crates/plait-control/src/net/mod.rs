//! The rim: sockets, timers and tasks.

mod connect;
mod join;

pub use self::{connect::proxy_answer, join::join};

/// Why a peer could not be reached.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    is_final: bool,
}

impl Error {
    /// Whether trying again is useless: the peer is unknown, or the channel is refused or revoked.
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    fn passing(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_final: false }
    }

    fn lasting(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_final: true }
    }
}
