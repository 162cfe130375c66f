//! What the dispatcher shares with the workers and the streams. Locks are taken for a batch, not for a packet.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use crossbeam_channel::Sender;
use plait_core::{
    drops::Drops,
    path::monitor::Arrival,
    policy::{
        classify::Fragments,
        route::{PeerId, Routes},
        table::Table,
    },
    rx::{reassemble::Reassembler, reorder::Reorder},
    top_flows::TopFlows,
    tx::queue::Credit,
    wire::{esp::Opener, frame::Probe},
};
use plait_sys::udp::Origin;
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use crate::dispatcher::Dispatcher;
use plait_core::api::Command;

/// A panic on any of these threads stops them all, so a poisoned lock needs no care of its own.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub enum Input {
    Command(Command),
    /// Runs on the dispatcher, after all earlier input.
    Call(Box<dyn FnOnce(&mut Dispatcher) + Send>),
    Notice(Notice),
    Credit {
        peer: PeerId,
        channel: Arc<ChannelShared>,
        path: Arc<PathShared>,
        credit: Credit,
    },
    /// A stream has begun to write, so the path needs probing.
    Busy(PeerId),
}

/// From a receiver: a probe or an echo came, or a lane's packets come from a new address.
pub struct Notice {
    pub lane: Arc<LaneShared>,
    /// `None` over TCP.
    pub origin: Option<Origin>,
    pub frame: Option<Probe>,
    pub arrival: Arrival,
}

pub struct Shared {
    pub inputs: Sender<Input>,
    /// Readable when the dispatcher has input.
    pub wake: OwnedFd,
    /// Readable for good once the threads are to end.
    pub stop: OwnedFd,
    pub inlets: RwLock<FxHashMap<u32, Arc<Inlet>>>,
    pub routes: RwLock<Arc<Routes>>,
    pub drops: Drops,
    pub reorder_bytes: Arc<AtomicUsize>,
    pub inbound_flows: Mutex<TopFlows>,
    /// Keeps others from choosing flows that share a queue.
    pub seed: u32,
    /// Set once the kernel has refused a joined packet.
    pub tun_joins_fail: AtomicBool,
    peers: Mutex<HashMap<PeerId, PeerShared>>,
}

#[derive(Default)]
struct PeerShared {
    channels: HashMap<String, Arc<ChannelShared>>,
    paths: HashMap<String, Arc<PathShared>>,
}

impl Shared {
    pub fn new(inputs: Sender<Input>) -> io::Result<Self> {
        let signal = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            inputs,
            wake: signal()?,
            stop: signal()?,
            inlets: RwLock::default(),
            routes: RwLock::default(),
            drops: Drops::default(),
            reorder_bytes: Arc::default(),
            inbound_flows: Mutex::default(),
            seed: fastrand::u32(..),
            tun_joins_fail: AtomicBool::new(false),
            peers: Mutex::default(),
        })
    }

    /// Waits only if the dispatcher's queue is full. After it has stopped, input is dropped.
    pub fn send(&self, input: Input) {
        if self.inputs.send(input).is_ok() {
            signal(&self.wake);
        }
    }

    pub fn routes(&self) -> Arc<Routes> {
        self.routes.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn channel(&self, peer: PeerId, name: &str) -> Arc<ChannelShared> {
        let new = || ChannelShared { epoch: fastrand::u32(..), order: AtomicU32::new(1), ..Default::default() };
        lock(&self.peers)
            .entry(peer)
            .or_default()
            .channels
            .entry(name.to_owned())
            .or_insert_with(|| new().into())
            .clone()
    }

    pub fn path(&self, peer: PeerId, name: &str) -> Arc<PathShared> {
        lock(&self.peers).entry(peer).or_default().paths.entry(name.to_owned()).or_default().clone()
    }

    /// Forgets the paths that nothing uses. A channel stays, since a handshake may have stated its order numbers.
    pub fn prune_paths(&self, peer: PeerId) {
        lock(&self.peers).entry(peer).or_default().paths.retain(|_, path| Arc::strong_count(path) > 1);
    }

    pub fn forget(&self, peer: PeerId) {
        lock(&self.peers).remove(&peer);
    }
}

/// Makes an eventfd readable. That fails only if it already is.
pub fn signal(event: &OwnedFd) {
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

/// One channel with one peer.
#[derive(Default)]
pub struct ChannelShared {
    pub tx_bytes: AtomicU64,
    pub rx_bytes: AtomicU64,
    pub keyings: AtomicU64,
    pub drops: Drops,
    pub epoch: u32,
    /// The next order number. Only the dispatcher writes it.
    pub order: AtomicU32,
    /// How long the reorder buffer waits.
    pub hold_micros: AtomicU32,
    /// Whether streams must ask the scheduler.
    pub throttled: AtomicBool,
    pub parts: Mutex<Reassembler>,
    pub fragments: Mutex<Fragments>,
}

#[derive(Default)]
pub struct PathShared {
    pub udp: Received,
    pub tcp: Received,
    /// Inner bytes of streams.
    pub stream_sent: AtomicU64,
    pub stream_received: AtomicU64,
    /// Whether the dispatcher knows that the path has traffic.
    pub busy: AtomicBool,
    /// The number of the last error in sending, or zero.
    pub error: AtomicI32,
    pub gso_refused: AtomicBool,
}

/// Authentic outer packets.
#[derive(Default)]
pub struct Received {
    pub packets: AtomicU64,
    pub bytes: AtomicU64,
    /// Those that were not probes or echoes.
    pub data: AtomicU64,
}

impl PathShared {
    pub fn received(&self, tcp: bool) -> &Received {
        if tcp { &self.tcp } else { &self.udp }
    }

    pub fn arrival(&self, tcp: bool, at: Instant) -> Arrival {
        let (received, streams) = (self.received(tcp), stream_on_wire(self.stream_received.load(Relaxed)));
        Arrival { at, packets: received.packets.load(Relaxed), bytes: received.bytes.load(Relaxed) + streams }
    }
}

/// A stream's bytes with their TLS, TCP and IP headers, near enough.
pub fn stream_on_wire(bytes: u64) -> u64 {
    bytes + bytes / 22
}

/// The IP and UDP headers before an ESP packet. Over TCP, they stand for the like.
pub fn outer_header(origin: Option<&Origin>) -> usize {
    if origin.is_some_and(|origin| origin.remote.is_ipv6()) { 48 } else { 28 }
}

pub struct LaneShared {
    /// Unique in this process.
    pub id: u64,
    pub peer: PeerId,
    pub channel: Arc<ChannelShared>,
    pub path: Arc<PathShared>,
    /// Where its last authentic UDP packet came from, and when.
    pub heard: Mutex<Option<(Origin, Instant)>>,
    /// The ticket of the batch that a worker may send next.
    pub turn: (Mutex<u64>, Condvar),
}

/// A receiving key, with all that its packets need.
pub struct Inlet {
    pub opener: Opener,
    pub lane: Arc<LaneShared>,
    pub table: Arc<Table>,
    pub channel: usize,
    pub reorder: Option<Arc<Mutex<Reorder>>>,
}
