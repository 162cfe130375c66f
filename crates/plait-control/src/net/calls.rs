//! The requests and call-backs that are under way, and the streams that come of them.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use plait_core::policy::route::PeerId;
use plait_data::StreamFlow;
use serde_json::Value;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::{accept::MAX_PENDING_PER_SOURCE, connect::Connection};
use crate::node::LinkId;

/// The most calls to one peer that are under way. The rest of a burst waits here, since a listener drops what is past
/// its own limit.
const MAX_CALLING: usize = MAX_PENDING_PER_SOURCE / 2;

/// A mutually authenticated connection under a channel's certificates, with nothing read from it yet.
pub struct PeerStream {
    pub tls: Connection,
    pub peer: String,
    pub channel: String,
    pub path: String,
    pub flow: StreamFlow,
    /// Cancelled when the channel loses its keys, as on revocation; not by a rekey or the loss of the link.
    pub cancelled: CancellationToken,
}

#[derive(Default)]
pub(super) struct Calls {
    pub last_id: u64,
    /// This site's calls that await an answer.
    pub waiting: HashMap<u64, (LinkId, oneshot::Sender<Answer>)>,
    /// How many of each peer's calls are being worked on.
    pub serving: HashMap<PeerId, usize>,
    calling: HashMap<PeerId, Weak<Semaphore>>,
    /// The carriers being dialled.
    pub carriers: HashSet<CarrierKey>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CarrierKey {
    pub peer: PeerId,
    pub path: String,
    pub channel: String,
}

pub(super) enum Answer {
    Reply(Value),
    Stream(Box<PeerStream>),
    Failed(String),
}

impl Calls {
    pub fn turns(&mut self, peer: PeerId) -> Arc<Semaphore> {
        self.calling.get(&peer).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(MAX_CALLING));
            self.calling.retain(|_, others| others.strong_count() > 0);
            self.calling.insert(peer, Arc::downgrade(&turns));
            turns
        })
    }

    pub fn handle_closed(&mut self, closed: LinkId) {
        self.waiting.retain(|_, (link, _)| *link != closed);
    }

    pub fn answer(&mut self, peer: PeerId, id: u64, answer: Answer) {
        if self.waiting.get(&id).is_some_and(|(link, _)| link.peer == peer)
            && let Some((_, caller)) = self.waiting.remove(&id)
        {
            _ = caller.send(answer);
        }
    }
}
