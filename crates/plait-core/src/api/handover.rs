//! What a tunnel hands to the process that takes over from it.
//!
//! Later releases read this, so a field is never removed or changed, and a new one has a default. Keys and packets lie
//! in an [`Annex`] beside it. Peers, paths and channels go by name, and no configuration is carried.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use plait_crypto::Cipher;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{
    io::{LaneId, SocketId},
    policy::table::Table,
    wire::replay,
};

/// Keys outlive their table by seconds, so only a few are ever in use.
const MAX_TABLES: usize = 64;
/// No deadline is further off than ten years.
const MAX_MICROS: u64 = 10 * 366 * 24 * 60 * 60 * 1_000_000;

#[derive(Debug, Serialize, Deserialize)]
pub struct Tunnel {
    pub peers: Vec<Peer>,
    /// The IP packets that were queued, as [records](Writer::record).
    pub queued: Span,
    /// The flows that the access rules have allowed, likewise.
    pub flows: Span,
    /// On a site with no `listen`: the port for direct links, and what it is bound to.
    #[serde(default)]
    pub direct_port: Option<(u16, Option<String>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub paths: Vec<Path>,
    pub channels: Vec<Channel>,
    /// The TCP connections whose ports mislead, and whether the service is at the first address.
    pub connections: Vec<(SocketAddr, SocketAddr, bool)>,
    /// Outbound, each with its channel's place in the table.
    pub fragments: Vec<(FirstFragment, usize)>,
    /// Those that the access rules have let pass, inbound and outbound.
    pub allowed_fragments: [Vec<(FirstFragment, Connection)>; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Channel {
    pub name: String,
    pub epoch: u32,
    pub order: u32,
    /// The paths in use.
    pub active: Vec<String>,
    pub kept: Vec<Kept>,
    pub reorder: Option<Reorder>,
    pub parts: Vec<Parts>,
    /// Inbound.
    pub fragments: Vec<(FirstFragment, usize)>,
}

/// A packet that the peer may ask for again.
#[derive(Debug, Serialize, Deserialize)]
pub struct Kept {
    pub order: u32,
    pub packet: Span,
    /// A place in [`Peer::paths`].
    pub path: u8,
    pub sent: Moment,
    /// Whether it was about to go again.
    pub due: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reorder {
    pub epoch: u32,
    pub next: u64,
    pub seen: Option<Window>,
    /// Each with how far it is ahead of `next`.
    pub held: Vec<(u16, Span)>,
    pub hold_micros: u32,
    pub round_trip_micros: Option<u32>,
    pub by_flow: bool,
}

/// A packet that is half joined.
#[derive(Debug, Serialize, Deserialize)]
pub struct Parts {
    pub id: u32,
    pub count: u8,
    pub missing: u8,
    pub marked: bool,
    pub seen: [u64; 4],
    pub packet: Span,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FirstFragment {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    pub id: u32,
    pub header_len: usize,
}

/// From its opener: the two addresses, the protocol and the two ports.
pub type Connection = (IpAddr, IpAddr, u8, (u16, u16));

#[derive(Debug, Serialize, Deserialize)]
pub struct Path {
    pub name: String,
    /// What the dialler's sockets are bound to: an interface or an address.
    pub bind: Option<String>,
    pub lanes: Vec<Lane>,
    /// Each with its channel.
    pub carriers: Vec<(String, Descriptor)>,
    /// The outer packets and bytes that have been received, over UDP and over TCP.
    pub received: [(u64, u64); 2],
    pub liveness: Liveness,
    pub mtu: u16,
    pub batches_work: bool,
    pub pace: Pace,
    pub grade: Grade,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Lane {
    pub channel: String,
    pub number: u8,
    pub priority: u8,
    pub sending: Option<SendingKey>,
    pub receiving: Vec<ReceivingKey>,
    /// On the dialler: the socket with its port, and the one before it.
    pub socket: Option<(Descriptor, u16)>,
    pub previous: Option<Descriptor>,
    pub remote: Option<SocketAddr>,
    pub local: Option<IpAddr>,
    pub part_id: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Key {
    pub cipher: Cipher,
    pub spi: u32,
    pub secret: Secret,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SendingKey {
    pub key: Key,
    /// Also the last sequence number.
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReceivingKey {
    pub key: Key,
    pub window: Window,
    pub failures: u64,
    pub table: Span,
    /// Whether its packets pass through the channel's reorder buffer.
    pub reorders: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Window {
    pub highest: u64,
    /// Little-endian words of 64 numbers each, from that of `highest` downwards.
    pub seen: Span,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Liveness {
    /// Over UDP and over TCP.
    pub monitors: [Monitor; 2],
    pub over_tcp: bool,
    pub up_since: Option<Moment>,
    pub died: bool,
    pub udp_changed: Moment,
    pub udp_flaps: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Monitor {
    pub epoch: u32,
    /// The zero of the clock in its probes.
    pub started: Moment,
    pub up: bool,
    pub since: Moment,
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub next_id: u32,
    /// The peer's epoch, and its count of packets received.
    pub peer: Option<(u32, u32)>,
    pub rtt_micros: Option<u32>,
    /// The least delays: there and back, outward and inward.
    pub least_micros: [Option<i64>; 3],
    /// Fading sums of the packets sent and lost, outward and inward.
    pub losses: [(f32, f32); 2],
}

/// What has been found of a path's rate, in bit/s.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pace {
    /// As a queue measured it, and whether twice.
    pub bottleneck: Option<(u64, bool)>,
    pub policer: Option<u64>,
    /// What trials have seen of the loss that no pace cures: packets, those lost, and the squares of the bursts.
    pub floor: [u32; 3],
    pub trials: u32,
    pub is_lossy: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Grade {
    pub is_lossy: bool,
    pub is_crowded: bool,
    pub base_micros: u32,
}

/// Microseconds after the export began.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Moment(i64);

/// A place in the list of descriptors that come with the message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor(pub usize);

/// The start and the length of some of [`Annex::bytes`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span(usize, usize);

/// The same in [`Annex::secrets`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Secret(usize, usize);

/// A socket that the new tunnel has taken into use, and that its driver must now read.
#[derive(Debug, Clone, Copy)]
pub struct Adopted {
    pub descriptor: Descriptor,
    pub socket: SocketId,
    /// With its priority; `None` for a carrier.
    pub lane: Option<(LaneId, u8)>,
}

/// What is too secret or too large for JSON.
#[derive(Default)]
pub struct Annex {
    pub secrets: Zeroizing<Vec<u8>>,
    pub bytes: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("the state that was handed over has a bad {0}")]
pub struct Damaged(pub &'static str);

/// Fills an annex.
pub struct Writer {
    pub annex: Annex,
    pub now: Instant,
    tables: Vec<(Arc<Table>, Span)>,
}

impl Writer {
    pub fn new(now: Instant) -> Self {
        Self { annex: Annex::default(), now, tables: Vec::new() }
    }

    pub fn moment(&self, at: Instant) -> Moment {
        let micros = |span: Duration| span.as_micros().min(MAX_MICROS.into()) as i64;
        Moment(micros(at.saturating_duration_since(self.now)) - micros(self.now.saturating_duration_since(at)))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Span {
        self.span(|writer| writer.annex.bytes.extend_from_slice(bytes))
    }

    /// All that `write` adds.
    pub fn span(&mut self, write: impl FnOnce(&mut Self)) -> Span {
        let start = self.annex.bytes.len();
        write(self);
        Span(start, self.annex.bytes.len() - start)
    }

    /// Adds a length in four big-endian bytes, and returns that many bytes to fill in after it.
    pub fn record(&mut self, len: usize) -> &mut [u8] {
        let bytes = &mut self.annex.bytes;
        bytes.extend_from_slice(&(len as u32).to_be_bytes());
        let start = bytes.len();
        bytes.resize(start + len, 0);
        &mut bytes[start..]
    }

    pub fn secret(&mut self, secret: &[u8]) -> Secret {
        let (secrets, start) = (&self.annex.secrets, self.annex.secrets.len());
        // A vector that grows by itself leaves a copy behind.
        if start + secret.len() > secrets.capacity() {
            let mut larger = Zeroizing::new(Vec::with_capacity(2 * (start + secret.len())));
            larger.extend_from_slice(secrets);
            self.annex.secrets = larger;
        }
        self.annex.secrets.extend_from_slice(secret);
        Secret(start, secret.len())
    }

    pub(crate) fn window<const WORDS: usize>(&mut self, window: &replay::Window<WORDS>) -> Window {
        let (highest, words) = window.words();
        Window { highest, seen: self.span(|writer| writer.annex.bytes.extend(words.flat_map(u64::to_le_bytes))) }
    }

    /// Writes each table once, as JSON.
    pub fn table(&mut self, table: &Arc<Table>) -> Span {
        if let Some((_, span)) = self.tables.iter().find(|(known, _)| is_same(known, table)) {
            return *span;
        }
        let span = self.bytes(&serde_json::to_vec(&**table).expect("a table is plain data"));
        self.tables.push((table.clone(), span));
        span
    }
}

/// Reads an annex, whose spans it checks.
pub struct Reader<'a> {
    annex: &'a Annex,
    exported: Instant,
    tables: Vec<(Span, Arc<Table>)>,
}

impl<'a> Reader<'a> {
    /// `exported` is the writer's `now`, on this process's clock.
    pub fn new(annex: &'a Annex, exported: Instant) -> Self {
        Self { annex, exported, tables: Vec::new() }
    }

    pub fn instant(&self, Moment(micros): Moment) -> Instant {
        let span = Duration::from_micros(micros.unsigned_abs().min(MAX_MICROS));
        if micros < 0 { self.exported.checked_sub(span).unwrap_or(self.exported) } else { self.exported + span }
    }

    pub fn bytes(&self, Span(start, len): Span) -> Result<&'a [u8], Damaged> {
        self.annex.bytes.get(start..).and_then(|rest| rest.get(..len)).ok_or(Damaged("span"))
    }

    pub fn secret(&self, Secret(start, len): Secret) -> Result<&'a [u8], Damaged> {
        self.annex.secrets.get(start..).and_then(|rest| rest.get(..len)).ok_or(Damaged("secret"))
    }

    pub(crate) fn window<const WORDS: usize>(&self, window: &Window) -> Result<replay::Window<WORDS>, Damaged> {
        let words = self.bytes(window.seen)?.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        Ok(replay::Window::from_words(window.highest, words))
    }

    /// `usual` is shared if it is the same.
    pub fn table(&mut self, span: Span, usual: Option<&Arc<Table>>) -> Result<Arc<Table>, Damaged> {
        if let Some((_, table)) = self.tables.iter().find(|(known, _)| *known == span) {
            return Ok(table.clone());
        }
        let table = serde_json::from_slice(self.bytes(span)?).ok().filter(|_| self.tables.len() < MAX_TABLES);
        let table = Arc::new(table.ok_or(Damaged("table"))?);
        let table = usual.filter(|usual| **usual == table).cloned().unwrap_or(table);
        self.tables.push((span, table.clone()));
        Ok(table)
    }
}

/// The [records](Writer::record) in `bytes`, as far as they are whole.
pub fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        let record;
        (record, bytes) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        Some(record)
    })
}

pub(crate) fn micros(span: Duration) -> u32 {
    span.as_micros().try_into().unwrap_or(u32::MAX)
}

pub(crate) fn duration(micros: u32) -> Duration {
    Duration::from_micros(micros.into())
}

/// A count that is far from overflowing.
pub(crate) fn count(count: u64) -> u64 {
    count.min(u64::MAX / 4)
}

fn is_same(one: &Arc<Table>, other: &Arc<Table>) -> bool {
    Arc::ptr_eq(one, other) || one.channels() == other.channels()
}
