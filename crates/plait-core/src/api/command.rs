//! Commands, keys and events.

use std::{net::SocketAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::config::{PeerConfig, SiteConfig};
use crate::policy::{access::AccessPolicy, route::PeerId, table::Table};
pub use crate::wire::frame::MAX_LINK_SEGMENT;

/// Commands take effect in the order given. One that names an unknown peer or path does nothing.
pub enum Command {
    SetSite(SiteConfig),
    /// With `None`, every connection is allowed.
    SetAccess(Option<Arc<AccessPolicy>>),
    /// Adds a peer or changes it. Paths that keep their name keep their keys; a new path needs a new handshake.
    SetPeer(PeerId, PeerConfig),
    RemovePeer(PeerId),
    /// Accepts packets under these keys from now on, beside any earlier ones, and filters them by `table`.
    ReceiveWith {
        peer: PeerId,
        table: Arc<Table>,
        keys: ChannelKeys,
        order: OrderMark,
    },
    /// Sends under these keys from now on, and classifies by `table`, in one step. If `table` differs from the one in
    /// force, the channels that are not listed lose their sending keys; otherwise they keep them.
    /// With no keys, this tells the data plane the table of a peer that has not been reached yet.
    SendWith {
        peer: PeerId,
        table: Arc<Table>,
        keys: Vec<ChannelKeys>,
    },
    /// Stops accepting packets under these keys.
    Forget {
        peer: PeerId,
        spis: Vec<u32>,
    },
    /// Drops the keys of both directions, for one channel or for all.
    DropKeys {
        peer: PeerId,
        channel: Option<String>,
    },
    /// Shows a hub the port that direct links use, so that it has [`Event::Observed`]. A site with no `listen` opens
    /// that port first, on the uplink of this path. It is one try.
    Observe {
        hub: PeerId,
        path: String,
        /// Whether to replace that port, in case its interface has gone and come back.
        anew: bool,
    },
    /// Sends up to [`MAX_LINK_SEGMENT`] bytes of a direct link's control connection, past every queue. They may be lost.
    SendLink {
        peer: PeerId,
        segment: Vec<u8>,
    },
}

/// One direction of a channel's keys: one for each of its `lanes` on each path that `carries` it.
#[derive(Clone)]
pub struct ChannelKeys {
    pub channel: String,
    pub lanes: Vec<LaneKey>,
}

#[derive(Clone)]
pub struct LaneKey {
    pub path: String,
    pub lane: u8,
    /// Chosen by the receiver, with [`super::Spis`].
    pub spi: u32,
    /// A key for the channel's cipher, followed by four bytes of salt.
    pub secret: Zeroizing<Vec<u8>>,
}

/// Where a sender's order numbers stand. Each handshake carries this to the peer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OrderMark {
    /// Random, and new whenever the numbers start again.
    pub epoch: u32,
    pub next: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    /// The peer's first path came up, or its last went down. A peer starts down.
    Reachable { peer: PeerId, up: bool },
    /// A lane has reached the limit of its key. Repeated each second until the channel is rekeyed.
    RekeyDue { peer: PeerId, channel: String },
    /// To the dialler: a path has keys but gets no answer, so resolve its name again. Repeated every few seconds.
    /// If every path is silent, the peer may have restarted.
    Silent { peer: PeerId, path: String },
    /// To the dialler: open a TCP carrier. Repeated, ever less often, while one is missing; failures need no answer.
    WantCarrier { peer: PeerId, path: String, channel: String },
    /// Traffic for this network goes through this hub, and could go direct. Repeated every few seconds while it does.
    InTransit { peer: PeerId, network: IpNet },
    /// To a hub: the peer's port for direct links is seen at this address, and has answered there.
    Observed { peer: PeerId, address: SocketAddr },
    /// What the other end of a direct link gave to [`Command::SendLink`].
    Link { peer: PeerId, segment: Vec<u8> },
    /// A direct link has long had no traffic. Repeated every few seconds.
    Idle { peer: PeerId },
}

impl Event {
    pub fn peer(&self) -> PeerId {
        let (Self::Reachable { peer, .. }
        | Self::RekeyDue { peer, .. }
        | Self::Silent { peer, .. }
        | Self::WantCarrier { peer, .. }
        | Self::InTransit { peer, .. }
        | Self::Observed { peer, .. }
        | Self::Link { peer, .. }
        | Self::Idle { peer }) = self;
        *peer
    }
}
