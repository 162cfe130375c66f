//! What goes into a node, and what comes out.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use plait_core::{
    api::{Command, OrderMark},
    policy::route::PeerId,
};
use plait_pki::{Caller, Certificate};
use rustls::NamedGroup;
use zeroize::Zeroizing;

use crate::{
    message::{Hello, Message},
    settings::PathSettings,
    store::StoreRequest,
};

/// Says where the data plane's order numbers stand for a peer's channel.
pub type Orders = Box<dyn Fn(PeerId, &str) -> OrderMark + Send>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId {
    pub peer: PeerId,
    pub(super) serial: u64,
}

/// A connection whose handshake is done and whose other end has said hello.
pub struct Candidate {
    pub caller: Caller,
    /// The certificate that this site showed.
    pub own: Certificate,
    pub hello: Hello,
    /// The connection's exporter value.
    pub secret: Zeroizing<[u8; 32]>,
    /// `None` if the peer dialled.
    pub attempt: Option<Attempt>,
    pub remote: IpAddr,
    /// The connection's key exchange, unless it was post-quantum.
    pub classical: Option<NamedGroup>,
    /// `None` until the node has made the candidate wait.
    pub challenge: Option<Challenge>,
}

/// A ping on the link that a candidate would replace.
#[derive(Debug, Clone, Copy)]
pub struct Challenge {
    pub(super) link: LinkId,
    pub(super) ping: u64,
    pub(super) until: Instant,
}

/// Why a candidate has not become the link.
pub enum NotLinked {
    Refused(String),
    /// The node is finding out whether the present link still works. Offer the candidate again after [`Self::PAUSE`].
    Waiting(Box<Candidate>),
}

impl NotLinked {
    pub const PAUSE: Duration = Duration::from_millis(10);
}

impl<T: Into<String>> From<T> for NotLinked {
    fn from(reason: T) -> Self {
        Self::Refused(reason.into())
    }
}

/// Outputs must be acted on in order.
pub enum Output {
    Plane(Command),
    /// If the message [promises keys](Message::promises_keys), the commands before it must have taken effect first.
    Send(LinkId, Message),
    /// Closes a link once its messages are sent.
    Close(LinkId),
    /// Answered with [`super::Node::handle_link`] or [`super::Node::handle_dial_failure`].
    Dial(Attempt),
    /// Abandons every attempt to dial the peer.
    StopDialling(PeerId),
    /// Answered with [`super::Node::handle_addresses`].
    Resolve {
        peer: PeerId,
        name: String,
    },
    /// Answered with [`super::Node::handle_store_response`].
    Store(Requester, StoreRequest),
    /// [`super::Node::routing`] has changed.
    Routing,
}

/// On whose account a request to the store is made.
#[derive(Debug, Clone, Copy)]
pub enum Requester {
    Own,
    Upkeep,
    /// A member that is not among the peers.
    Unlisted,
    Peer(PeerId),
    /// The peer is told if it fails.
    Renewal(PeerId),
}

/// One try at making a link.
#[derive(Debug, Clone, PartialEq)]
pub struct Attempt {
    pub peer: PeerId,
    /// The peer's name.
    pub site: String,
    pub path: PathSettings,
    /// The address of the path's first hop.
    pub address: SocketAddr,
    pub(super) serial: u64,
}
