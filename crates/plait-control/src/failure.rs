//! Why a link, a channel or a stream is not there: a kind for programs, and a message for people.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure<Kind> {
    pub kind: Kind,
    pub message: String,
}

pub type LinkFailure = Failure<LinkFailureKind>;
pub type ChannelRefusal = Failure<RefusalKind>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkFailureKind {
    /// Nobody answered, or the connection broke.
    Unreachable,
    /// The endpoint's name did not resolve.
    Dns,
    /// One of the two sites does not accept the other's certificate, or the authority will not renew it.
    Certificate,
    /// The peer or a proxy answered, and one side said no.
    Refused,
    /// One of the two sites stopped, or took the other out of its file.
    Closed,
    /// The peer broke the protocol, or a channel's handshake failed.
    Protocol,
    /// This site could not store what the peer sent.
    Store,
    #[serde(other)]
    Unknown,
}

/// Why one of two sites will not key a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    Revoked,
    BelowMinCipher,
    /// The channel's `paths` and the paths' `channels` have nothing in common.
    NoPath,
    #[serde(other)]
    Unknown,
}

/// Why a peer cannot be asked, or a stream opened.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unavailable {
    #[error("{0}")]
    Temporary(String),
    /// Trying again is useless: the peer is unknown, or the channel is refused or revoked.
    #[error("{0}")]
    Permanent(String),
}

impl<Kind> Failure<Kind> {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }
}
