//! What sites say to each other: JSON, each message after its length in four bytes.
//!
//! Unknown fields and unknown messages are ignored, so that releases can mix. What an earlier release must not
//! ignore is a feature, and is sent only to a peer whose [`Hello`] lists it.

mod limits;

use std::{collections::BTreeMap, io, net::SocketAddr, ops::Not};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use plait_core::{
    api::{Features, OrderMark, PathConfig, Transport},
    framing,
    text::excerpt,
    units::Rate,
};
use plait_pki::{Document, Grant, JoinRequest, Name, Refusal, Request, Updates, Versions, features};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const ALPN_LINK: &[u8] = b"plait/1";
pub const ALPN_JOIN: &[u8] = b"plait-join/1";
pub const ALPN_DIRECT: &[u8] = b"plait-direct/1";
pub const ALPN_KEYS: &[u8] = b"plait-keys/1";
pub const ALPN_STREAM: &[u8] = b"plait-stream/1";

/// The longest message on a link, which a long revocation list or table needs.
pub const MAX_MESSAGE: usize = 8 << 20;
/// The longest first message of a connection, which may come from a stranger.
pub const MAX_FIRST_MESSAGE: usize = 64 << 10;
/// The most routes in one announcement.
pub const MAX_ROUTES: usize = 65_536;
/// The longest segment that a hub relays.
pub const MAX_RELAYED: usize = 8 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    Hello(Hello),
    #[serde(rename = "stance")]
    State(SiteState),
    /// From the dialler, which alone knows them.
    Paths {
        paths: Vec<PathAnnouncement>,
    },
    /// What the sender carries traffic for, in place of its last announcement.
    Routes {
        routes: Vec<IpNet>,
    },
    /// What differs from the sender's last announcement.
    RouteChanges {
        added: Vec<IpNet>,
        removed: Vec<IpNet>,
    },
    /// From one of several hubs: which of its routes it cannot reach now, as changes since the link began.
    Reach {
        lost: Vec<IpNet>,
        found: Vec<IpNet>,
    },
    /// What the receiver lacks of the signed maps.
    Documents {
        updates: Updates,
    },
    /// The changes did not fit: send the signed maps whole.
    Resend,
    Table {
        document: Document,
    },
    Revocations {
        documents: Vec<Document>,
    },
    Ping {
        time_ms: u64,
    },
    Pong {
        time_ms: u64,
    },
    /// This link is to be replaced: the listener asks for that, and either side says it when it has a new one.
    Redial,
    Close {
        reason: Text,
        /// The sender has given up its keys.
        #[serde(default)]
        for_good: bool,
    },

    /// From the listener, which cannot begin a round itself.
    Rekey {
        channels: Vec<String>,
    },
    Offer {
        table: u64,
        channels: Vec<Flight>,
    },
    /// In place of an answer, if the listener has moved on to another table.
    Decline,
    Answer(Step),
    /// The dialler can receive under the new keys.
    Finish(Step),
    /// The listener can receive under the new keys, and sends under them.
    Done(Step),
    /// The dialler sends under the new keys too.
    Switched,

    Join {
        request: JoinRequest,
    },
    Renew {
        request: Request,
    },
    Granted {
        grant: Grant,
    },
    Denied {
        reason: Text,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<DenialCause>,
    },

    /// From a hub: where it sees the member's port for direct links.
    Observed {
        address: SocketAddr,
    },
    /// To a hub: the member wants a direct link with `site`. From a hub: `site` does, and was seen at `address`.
    Meet {
        site: Name,
        attempt: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<SocketAddr>,
    },
    /// To a hub: the member makes no direct link with `site`. From a hub: `site` makes none.
    Unmet {
        site: Name,
        reason: Text,
    },
    /// To a hub: a segment of the control connection with `site`.
    Relay {
        site: Name,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        segment: Vec<u8>,
    },
    /// From a hub: the same, from `site`.
    Relayed {
        site: Name,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        segment: Vec<u8>,
    },

    /// The first message of a connection under a channel's certificates.
    Open(Opening),
    /// From the listener, which wants a stream.
    CallBack {
        id: u64,
        channel: String,
        path: String,
    },
    CallFailed {
        id: u64,
        reason: Text,
    },
    Request {
        id: u64,
        body: Value,
    },
    Reply {
        id: u64,
        body: Value,
    },

    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub release: Text,
    /// Random, and new at each start.
    pub instance: u32,
    pub time_ms: u64,
    #[serde(default, deserialize_with = "features::deserialize", skip_serializing_if = "features::is_empty")]
    pub features: Features,
}

/// What a site holds, and which channels it will not key. Sent at the start of a link, and whenever it changes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteState {
    /// The number of the table that it keys by.
    pub table: u64,
    /// The number of its stored table, which is higher if it cannot obey that one.
    pub stored: u64,
    pub revocations: Vec<u64>,
    pub refused: Reasons,
    /// Channels whose certificates it is waiting for.
    pub pending: Vec<String>,
    /// By name, so that a later release can have a cipher that this one lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_cipher: Option<Text>,
    #[serde(skip_serializing_if = "Versions::is_empty")]
    pub documents: Versions,
    /// Whether its settings follow the directory.
    #[serde(skip_serializing_if = "Not::not")]
    pub managed: bool,
    /// Whether it lacks networks that the directory gives it.
    #[serde(skip_serializing_if = "Not::not")]
    pub departs: bool,
    /// Whether it holds something only in memory.
    #[serde(skip_serializing_if = "Not::not")]
    pub unsaved: bool,
}

/// By channel.
pub type Reasons = BTreeMap<String, Text>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathAnnouncement {
    pub name: Text,
    pub transport: Transport,
    /// The rate towards the dialler.
    pub down_bps: Option<u64>,
    pub channels: Option<Vec<String>>,
    pub metered: bool,
}

impl From<PathAnnouncement> for PathConfig {
    fn from(path: PathAnnouncement) -> Self {
        let PathAnnouncement { name, transport, down_bps, channels, metered } = path;
        let rate = down_bps.filter(|bps| *bps > 0).map(Rate);
        Self { name: name.0, endpoint: None, bind: None, transport, rate, channels, metered, punch: None }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub channels: Vec<Flight>,
    /// Channels whose handshakes end here.
    pub failed: Reasons,
}

/// One turn of one channel's TLS handshake.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Flight {
    pub channel: String,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub tls: Vec<u8>,
    /// In a side's first flight: the SPIs under which it will receive, lane by lane and path by path.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spis: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<OrderMark>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub path: String,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// ESP packets, where UDP does not pass.
    Carrier,
    Stream,
    /// The stream that the listener asked for under this id.
    CallBack(u64),
}

/// A peer's words, cut short and without control characters, so that they are safe in a log or on a terminal.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Text(pub String);

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(excerpt(&text))
    }
}

impl Message {
    pub fn decode(json: &[u8]) -> io::Result<Self> {
        let message: Self = framing::decode(json)?;
        message.check_limits(json.len()).map_err(framing::invalid)?;
        Ok(message)
    }

    /// The message after its length.
    pub fn encode(&self) -> Vec<u8> {
        framing::length_prefixed(self, &[])
    }

    /// Reads one message and not a byte more. Memory grows with what arrives, not with what is promised.
    pub async fn read(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Self> {
        let length = framing::check_length(from.read_u32().await?, limit)?;
        let mut json = Vec::new();
        if from.take(length as u64).read_to_end(&mut json).await? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Self::decode(&json)
    }

    pub async fn write(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        to.write_all(&self.encode()).await?;
        to.flush().await
    }

    /// Whether it tells the peer that this site can receive under new keys, which must then be true.
    pub fn promises_keys(&self) -> bool {
        matches!(self, Self::Finish(_) | Self::Done(_) | Self::Relay { .. })
    }

    /// Whether it is about a direct link. One that a hub passes on may be lost, and must never cost the receiver its link.
    pub fn is_rendezvous(&self) -> bool {
        matches!(
            self,
            Self::Observed { .. } | Self::Meet { .. } | Self::Unmet { .. } | Self::Relay { .. } | Self::Relayed { .. }
        )
    }
}

/// The denials that a site can do something about.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenialCause {
    /// The keys that it showed are revoked.
    Revoked,
    /// The authority has a fault of its own, which may pass.
    Fault,
    #[serde(other)]
    Other,
}

/// What to tell a site whose request failed. This machine's own troubles are not its business.
pub(crate) fn denial(error: &plait_pki::Error) -> Message {
    let (reason, cause) = match error {
        plait_pki::Error::Refused(refusal @ Refusal::Revoked(_)) => (refusal.to_string(), Some(DenialCause::Revoked)),
        plait_pki::Error::Refused(refusal) => (refusal.to_string(), None),
        _ => ("the authority has a fault of its own; see its log".into(), Some(DenialCause::Fault)),
    };
    Message::Denied { reason: Text(reason), cause }
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
