//! The first exchange on a stream: its opener says what it is for, and the other side accepts or refuses.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::{Duplex, Text, frame};

/// A fixed field of both messages. Nothing here reads it, but release 0.1.0 refuses a message without it.
const VERSION: u32 = 1;
/// Longer than a service may take to accept its connection.
pub const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Service(String),
    Share(String),
    Speedtest(Role),
}

/// What the serving side does on a speed test's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Sends without end.
    Source,
    /// Discards what it gets. Every 10 ms or more it says how much that was, as 8 big-endian bytes.
    Sink,
    /// Returns what it gets.
    Echo,
}

/// What a command asks of its own site, on the control socket.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LocalRequest {
    /// The connection becomes a stream to the peer. Only a speed test chooses its channel.
    Stream { peer: String, purpose: Purpose, channel: Option<String> },
    /// One more message follows the answer: a list of [`ShareInfo`].
    Shares { peer: String },
    /// One more message follows the answer: the key that names the partial files of this user's downloads.
    PartialKey,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShareInfo {
    pub name: Text,
    pub read: bool,
    pub write: bool,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{reason}")]
pub struct Refusal {
    pub reason: Text,
    /// Whether the same request may succeed a little later.
    #[serde(rename = "passing")]
    pub temporary: bool,
}

impl Refusal {
    pub fn temporary(reason: impl ToString) -> Self {
        Self { reason: Text(reason.to_string().into()), temporary: true }
    }

    pub fn permanent(reason: impl ToString) -> Self {
        Self { temporary: false, ..Self::temporary(reason) }
    }
}

#[derive(Serialize, Deserialize)]
struct Request<T> {
    #[serde(skip_deserializing)]
    version: u32,
    open: T,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    #[serde(skip_deserializing)]
    version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refused: Option<Refusal>,
}

/// Asks for `what` and waits for the answer. `early` is the start of the stream's data, sent without that wait.
pub async fn ask(stream: &mut impl Duplex, what: &impl Serialize, early: &[u8]) -> Result<(), Refusal> {
    let exchange = async {
        frame::send(stream, &Request { version: VERSION, open: what }).await?;
        stream.write_all(early).await?;
        stream.flush().await?;
        frame::receive::<Answer>(stream, TIMEOUT).await
    };
    exchange.await.map_err(Refusal::temporary)?.refused.map_or(Ok(()), Err)
}

/// Reads what the opener asks for. Follow it with [`answer`].
pub async fn read_request<T: serde::de::DeserializeOwned>(stream: &mut impl Duplex) -> Result<T, Refusal> {
    match frame::receive::<Request<T>>(stream, TIMEOUT).await {
        Ok(request) => Ok(request.open),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(Refusal::permanent(format_args!("this release of Plait does not understand the request: {error}")))
        }
        Err(error) => Err(Refusal::temporary(error)),
    }
}

/// After a refusal this waits briefly for the opener to hang up: closing on unread data would reset the connection,
/// and could lose the reason.
pub async fn answer(stream: &mut impl Duplex, refused: Option<Refusal>) -> io::Result<()> {
    let answer = Answer { version: VERSION, refused };
    frame::send(stream, &answer).await?;
    if answer.refused.is_some() {
        let _ = tokio::time::timeout(Duration::from_secs(2), tokio::io::copy(stream, &mut tokio::io::sink())).await;
    }
    Ok(())
}
