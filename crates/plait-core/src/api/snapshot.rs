//! The data plane's state at one moment, for `status`, `top`, `explain` and the metrics.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use plait_crypto::Cipher;
use serde::{Deserialize, Serialize};
use strum::{Display, FromRepr};

pub use crate::policy::access::Access;
use crate::{drops::Dropped, policy::route::PeerId};

#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub peers: BTreeMap<PeerId, PeerSnapshot>,
    pub site: SiteSnapshot,
    /// The heaviest flows since the start, heaviest first. An estimate: light flows push each other out.
    pub flows: Vec<FlowSnapshot>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteSnapshot {
    pub workers: usize,
    pub tun_offload: bool,
    /// What the kernel granted of the buffers that were asked for, once there is a socket.
    pub socket_buffer: Option<usize>,
    /// The memory of queued and kept packets, reorder buffers and flow tables.
    pub buffer_bytes: usize,
    /// Drops that belong to no channel, by reason.
    pub drops: BTreeMap<Dropped, u64>,
    /// Some destinations that were lately routed into the tunnel, and that no peer may take.
    pub unrouted: Vec<IpAddr>,
}

#[derive(Debug, Clone, Default)]
pub struct PeerSnapshot {
    pub paths: Vec<PathSnapshot>,
    pub channels: Vec<ChannelSnapshot>,
    /// The keys under which its packets are accepted.
    pub inbound_keys: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathSnapshot {
    pub name: String,
    pub up: bool,
    pub transport: Encapsulation,
    /// The peer's address.
    pub remote: Option<SocketAddr>,
    /// The largest inner packet that fits whole.
    pub mtu: usize,
    pub rtt_ms: Option<f64>,
    pub base_rtt_ms: Option<f64>,
    /// The queue that the network holds towards the peer, and from it.
    pub tx_delay_ms: f64,
    pub rx_delay_ms: f64,
    /// The share of packets lost, from 0 to 1: the worse of the next two.
    pub loss: f64,
    pub tx_loss: f64,
    pub rx_loss: f64,
    /// The worse direction's share that repair did not make good. `None` from a site that runs the first release.
    pub loss_after_repair: Option<f64>,
    pub rate_bps: Option<u64>,
    pub pacing: Pacing,
    /// Why channels avoid it, if they have a better one.
    pub degraded: Option<Degraded>,
    /// `None` until the peer has reported, which the first release never does.
    pub far: Option<FarSide>,
    pub metered: bool,
    /// The only channels that may use it; `None` for all.
    pub channels: Option<Vec<String>>,
    /// Whether UDP GSO failed on this path, which now goes without.
    pub offload_fallback: bool,
    pub last_error: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChannelSnapshot {
    pub name: String,
    /// It has keys in both directions, and a path to send on.
    pub up: bool,
    /// It has keys in both directions, and on each path that is up its lanes are ready.
    pub keyed: bool,
    pub cipher: Cipher,
    pub priority: u8,
    pub active_paths: Vec<String>,
    pub tx_bytes: u64,
    pub rx_bytes: u64,
    /// The packets that were too large for their path, and were sent in parts.
    pub tx_split: u64,
    /// The packets sent again, on request or as a second copy.
    pub tx_resent: u64,
    /// The peer's packets that were asked for again and came, and those that were given up.
    pub rx_repaired: u64,
    pub rx_lost: u64,
    pub rekeys: u64,
    pub queue_ms: f64,
    pub limited_by: Limit,
    pub drops: BTreeMap<Dropped, u64>,
}

/// A path as the peer last reported it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FarSide {
    pub pacing: Pacing,
    pub rate_bps: Option<u64>,
    /// The longest wait among its channels on the path.
    pub queue_ms: f64,
    /// The packets for this site that it has dropped from its queues, on all paths.
    pub drops: u64,
}

/// What sets a path's pace. The numbers are those on the wire.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, FromRepr, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum Pacing {
    #[default]
    None = 0,
    /// The bottleneck's queue.
    Queue = 1,
    /// Loss with no queue: a policer, or a shallow buffer.
    Policer = 2,
    /// Another host keeps the bottleneck's queue full.
    Contested = 3,
    Stated = 4,
    #[serde(other)]
    Unknown = 255,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Degraded {
    Loss,
    Delay,
}

/// What a path's ESP packets travel in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Encapsulation {
    #[default]
    Udp,
    Tcp,
}

/// What keeps a channel's traffic waiting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Limit {
    #[default]
    None,
    Path,
    Priority,
    MaxRate,
    Cpu,
}

/// One direction of a flow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FlowSnapshot {
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub channel: String,
    pub outbound: bool,
    pub bytes: u64,
}

/// The way that a new connection would take.
#[derive(Debug, Clone, PartialEq)]
pub struct Explanation {
    pub peer: PeerId,
    /// The peer's route that holds the destination.
    pub route: ipnet::IpNet,
    /// `None` if the peer has no table yet.
    pub channel: Option<String>,
    /// `None` if no rule matched, so that the channel is the one that takes the rest.
    pub rule: Option<String>,
    /// Empty if the traffic would be dropped for want of keys or a path.
    pub paths: Vec<String>,
    /// Whether the source is among this site's addresses and routes (or another peer's, with `transit`).
    /// If not, the peer drops the traffic.
    pub source_is_ours: bool,
    /// Whether it comes from the peer, whose route then holds the source.
    pub inbound: bool,
    pub access: Access,
}
