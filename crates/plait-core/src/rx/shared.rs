//! What the tunnel shares with the pipelines and the streams. Locks are taken for a batch, not for a packet.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use rustc_hash::FxHashMap;

use super::{
    reassemble::Reassembler,
    reorder::{Reorder, Tally},
};
use crate::{
    api::{Encapsulation, OrderMark},
    drops::Drops,
    policy::{
        access::Firewall,
        classify::Classifier,
        fragments::Fragments,
        route::{PeerId, Routes},
    },
    top_flows::TopFlows,
    wire::{
        esp::Opener,
        outer::{Endpoints, stream_on_wire},
    },
};

/// A panic on any of the data plane's threads stops them all, so a poisoned lock needs no care of its own.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Shared {
    /// Those that belong to no channel.
    pub drops: Drops,
    pub firewall: Arc<Firewall>,
    pub(crate) reorder_bytes: Arc<AtomicUsize>,
    pub(crate) kept_bytes: Arc<AtomicUsize>,
    pub(crate) inbound_flows: Mutex<TopFlows>,
    /// Keeps others from choosing flows that share a queue.
    pub(crate) flow_seed: u32,
    associations: RwLock<FxHashMap<u32, Arc<InboundSa>>>,
    routes: Mutex<Arc<Routes>>,
    peers: Mutex<FxHashMap<PeerId, PeerShared>>,
    random: Mutex<fastrand::Rng>,
}

#[derive(Default)]
struct PeerShared {
    channels: BTreeMap<String, Arc<ChannelShared>>,
    paths: BTreeMap<String, Arc<PathShared>>,
}

impl Shared {
    pub(crate) fn new(mut random: fastrand::Rng) -> Self {
        Self {
            drops: Drops::default(),
            firewall: Arc::new(Firewall::new(random.get_seed())),
            reorder_bytes: Arc::default(),
            kept_bytes: Arc::default(),
            inbound_flows: Mutex::default(),
            flow_seed: random.u32(..),
            associations: RwLock::default(),
            routes: Mutex::default(),
            peers: Mutex::default(),
            random: Mutex::new(random),
        }
    }

    /// Where a channel's order numbers stand, for a handshake to tell the peer.
    pub fn order(&self, peer: PeerId, channel: &str) -> OrderMark {
        let channel = self.channel(peer, channel);
        OrderMark { epoch: channel.epoch.load(Relaxed), next: channel.order.load(Relaxed) }
    }

    pub fn channel(&self, peer: PeerId, name: &str) -> Arc<ChannelShared> {
        let new =
            || ChannelShared { epoch: self.random().into(), order: AtomicU32::new(1), ..Default::default() }.into();
        lock(&self.peers).entry(peer).or_default().channels.entry(name.to_owned()).or_insert_with(new).clone()
    }

    pub fn path(&self, peer: PeerId, name: &str) -> Arc<PathShared> {
        lock(&self.peers).entry(peer).or_default().paths.entry(name.to_owned()).or_default().clone()
    }

    pub fn random(&self) -> u32 {
        lock(&self.random).u32(..)
    }

    /// A peer's channels, those of earlier and coming tables included.
    pub(crate) fn channels(&self, peer: PeerId) -> BTreeMap<String, Arc<ChannelShared>> {
        lock(&self.peers).get(&peer).map(|peer| peer.channels.clone()).unwrap_or_default()
    }

    /// The keys whose reorder buffers hold packets.
    pub(crate) fn holding(&self) -> Vec<Arc<InboundSa>> {
        let holds = |sa: &&Arc<InboundSa>| sa.reorder.as_ref().is_some_and(|it| lock(it).poll_timeout().is_some());
        self.associations.read().unwrap_or_else(PoisonError::into_inner).values().filter(holds).cloned().collect()
    }

    /// Forgets the paths that nothing uses. A channel stays, since a handshake may have stated its order numbers.
    pub(crate) fn prune_paths(&self, peer: PeerId) {
        lock(&self.peers).entry(peer).or_default().paths.retain(|_, path| Arc::strong_count(path) > 1);
    }

    pub(crate) fn remove_peer(&self, peer: PeerId) {
        lock(&self.peers).remove(&peer);
    }

    pub(crate) fn routes(&self) -> Arc<Routes> {
        lock(&self.routes).clone()
    }

    pub(crate) fn set_routes(&self, routes: Arc<Routes>) {
        *lock(&self.routes) = routes;
    }

    pub(crate) fn association(&self, spi: u32) -> Option<Arc<InboundSa>> {
        self.associations.read().unwrap_or_else(PoisonError::into_inner).get(&spi).cloned()
    }

    pub(crate) fn set_association(&self, spi: u32, association: Option<Arc<InboundSa>>) {
        let mut all = self.associations.write().unwrap_or_else(PoisonError::into_inner);
        match association {
            Some(association) => all.insert(spi, association),
            None => all.remove(&spi),
        };
    }
}

/// One channel with one peer.
#[derive(Default)]
pub struct ChannelShared {
    pub tx_bytes: AtomicU64,
    pub rx_bytes: AtomicU64,
    /// Whether streams must ask the scheduler.
    pub throttled: AtomicBool,
    pub(crate) tx_split: AtomicU64,
    pub(crate) tx_resent: AtomicU64,
    pub(crate) rx_numbered: AtomicU64,
    pub(crate) tally: Arc<Tally>,
    pub(crate) keyings: AtomicU64,
    pub(crate) drops: Drops,
    pub(crate) epoch: AtomicU32,
    /// The next order number. Only the tunnel writes it.
    pub(crate) order: AtomicU32,
    /// How long the reorder buffer waits.
    pub(crate) hold_micros: AtomicU32,
    /// How long a request takes to be answered; zero on a channel with no repair.
    pub(crate) repair_micros: AtomicU32,
    pub(crate) parts: Mutex<Reassembler>,
    pub(crate) fragments: Mutex<Fragments>,
}

#[derive(Default)]
pub struct PathShared {
    /// Inner bytes of streams.
    pub stream_sent: AtomicU64,
    pub stream_received: AtomicU64,
    /// Whether the tunnel knows that the path has traffic.
    pub busy: AtomicBool,
    pub(crate) inner_received: AtomicU64,
    received: [Received; 2],
}

/// Authentic outer packets.
#[derive(Default)]
pub(crate) struct Received {
    pub packets: AtomicU64,
    pub bytes: AtomicU64,
    /// Those that carried traffic.
    pub data: AtomicU64,
}

/// What had been received on a path when a frame arrived.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub at: Instant,
    pub packets: u64,
    pub bytes: u64,
}

impl PathShared {
    pub(crate) fn received(&self, over: Encapsulation) -> &Received {
        &self.received[over as usize]
    }

    pub(crate) fn arrival(&self, over: Encapsulation, at: Instant) -> Arrival {
        let (received, streams) = (self.received(over), stream_on_wire(self.stream_received.load(Relaxed)));
        Arrival { at, packets: received.packets.load(Relaxed), bytes: received.bytes.load(Relaxed) + streams }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneId {
    pub peer: PeerId,
    /// Unique in the tunnel.
    pub serial: u64,
}

pub(crate) struct LaneShared {
    pub id: LaneId,
    pub channel: Arc<ChannelShared>,
    pub path: Arc<PathShared>,
    /// Where its last authentic UDP packet came from, and when.
    pub heard: Mutex<Option<(Endpoints, Instant)>>,
}

/// A receiving security association: a key, with all that its packets need.
pub(crate) struct InboundSa {
    pub opener: Opener,
    pub lane: Arc<LaneShared>,
    /// By the table that the key was made under; `channel` is the key's place in it.
    pub classifier: Classifier,
    pub channel: usize,
    pub reorder: Option<Arc<Mutex<Reorder>>>,
}

impl InboundSa {
    pub fn channel_name(&self) -> &str {
        &self.classifier.table.channels()[self.channel].name
    }
}
