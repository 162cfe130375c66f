//! What the tunnel asks of its driver, which owns the sockets, and what it hears back.

use std::{net::SocketAddr, sync::Arc};

pub use crate::rx::shared::LaneId;
use crate::{
    api::{Bind, Event},
    policy::route::PeerId,
    rx::shared::{ChannelShared, PathShared},
    tx::{encode::TxBatch, queue::Credit},
    wire::outer::Endpoints,
};

/// A dialler's UDP socket, or a TCP carrier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SocketId {
    pub peer: PeerId,
    /// Unique in the tunnel.
    pub serial: u64,
}

/// A batch to seal and send, and then to give back in [`Io::Sent`]. One lane's batches must leave in order.
pub struct Transmit {
    pub lane: LaneId,
    pub target: Target,
    /// Whether several packets may go in one UDP GSO send.
    pub gso: bool,
    pub batch: TxBatch,
    pub(crate) channel: Arc<ChannelShared>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// The lane's own connected socket.
    Dialled(SocketId),
    /// The listening socket of this priority, so that a full send buffer holds up no other.
    Listener {
        priority: u8,
        to: Endpoints,
    },
    Carrier(SocketId),
}

/// Actions must be carried out in order, and before the transmits that wait.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Opens a UDP socket with a new port. Answered with [`Io::Opened`] or [`Io::OpenFailed`].
    Open {
        socket: SocketId,
        remote: SocketAddr,
        bind: Option<Bind>,
        lane: LaneId,
        priority: u8,
    },
    /// On a site with no `listen`: opens listening sockets on a new port, in place of any earlier ones, for direct
    /// links. Answered with [`Io::Listening`].
    Listen(Option<Bind>),
    /// Changes the priority at which a UDP socket is read.
    SetPriority {
        socket: SocketId,
        priority: u8,
    },
    Close(SocketId),
    /// Answered with [`Io::RouteMtu`].
    QueryMtu {
        lane: LaneId,
        remote: SocketAddr,
        bind: Option<Bind>,
    },
    /// For the control plane.
    Event(Event),
}

#[expect(
    clippy::large_enum_variant,
    reason = "`Sent` is the common one, and a box would cost each batch an allocation"
)]
pub enum Io {
    Opened {
        socket: SocketId,
        port: u16,
    },
    OpenFailed {
        socket: SocketId,
        error: String,
    },
    /// The port, if the sockets could be opened.
    Listening(Option<u16>),
    /// The MTU of the local route, if it could be found.
    RouteMtu {
        lane: LaneId,
        mtu: Option<usize>,
    },
    Sent(Transmit, SendErrors),
    /// Whether a carrier has room for more data. It starts with none.
    Writable {
        socket: SocketId,
        writable: bool,
    },
    /// A carrier has ended.
    Closed(SocketId),
    /// The control plane had no room for it.
    EventLost(Event),
}

/// What the kernel would not take of a batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SendErrors {
    /// Packets refused for their size.
    pub too_big: usize,
    /// Packets refused for another cause, and the last such error's number.
    pub failed: usize,
    pub errno: Option<i32>,
    /// Whether a GSO send failed that was neither too big nor without a route.
    pub gso_refused: bool,
}

/// From a TLS stream, which writes as one flow of its channel.
pub enum StreamRequest {
    /// It has begun to write, so the path needs probing.
    Busy(PeerId),
    Credit {
        peer: PeerId,
        channel: Arc<ChannelShared>,
        path: Arc<PathShared>,
        credit: Credit,
    },
}
