//! One site: what is on its disk, and what runs on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddrV4},
    time::{Duration, Instant},
};

use plait_control::{
    node::{Attempt, LinkId, Node, Now, Start},
    settings::{PathSettings, Settings},
    store::{NetworkConfig, StoreWorker},
};
use plait_core::{
    Options, Tunnel,
    api::{Bind, Features},
    io::LaneId,
    policy::{route::PeerId, table::Table},
    rx::{Pipeline, coalesce::Coalescer},
};
use plait_crypto::{Cipher, Engine};
use plait_pki::Store;
use tempfile::TempDir;

use crate::{
    agenda::Timer,
    invariants::{Ledger, SpinGuard},
};

pub const LISTEN_PORT: u16 = 7443;

pub struct Site {
    pub name: String,
    pub settings: Settings,
    /// On the authority.
    pub network: Option<NetworkConfig>,
    pub store: Store,
    pub worker: StoreWorker,
    /// Those of the release that it runs from its next start.
    pub features: Features,
    /// How many seconds its wall clock is ahead.
    pub skew: i64,
    /// The share by which its monotonic clock is fast. Set it while the site is stopped.
    pub drift: f64,
    pub gso: Gso,
    /// Whether its file has `listen`.
    pub listens: bool,
    /// Whether the kernel refuses new UDP sockets.
    pub out_of_sockets: bool,
    /// Whether its TLS lacks the post-quantum key exchange.
    pub classical: bool,
    pub(crate) process: Option<Process>,
    pub(crate) starts: u32,
    /// The indices of its links; it listens on the first.
    pub(crate) links: Vec<usize>,
    pub(crate) last_port: u16,
    _folder: TempDir,
}

/// What the kernel does with a UDP GSO send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gso {
    Works,
    Refused,
    Vanishes,
}

/// A running Plait.
pub(crate) struct Process {
    pub node: Node,
    pub tunnel: Tunnel,
    pub pipeline: Pipeline,
    pub frame: Box<[u8]>,
    pub ledger: Ledger,
    pub spin_guard: SpinGuard,
    pub node_timer: Timer,
    pub tunnel_timer: Timer,
    /// Its UDP sockets, by serial.
    pub sockets: BTreeMap<u64, Socket>,
    /// The link and the port of its listening UDP sockets.
    pub listener: Option<(usize, u16)>,
    /// The connection and end of each link, and of each carrier by its serial.
    pub links: BTreeMap<LinkId, (usize, usize)>,
    pub carriers: BTreeMap<u64, (usize, usize)>,
    pub dialling: Vec<Attempt>,
    /// The peers that its control plane knows to be revoked.
    pub revoked: BTreeSet<PeerId>,
}

#[derive(Clone, Copy)]
pub(crate) struct Socket {
    pub lane: LaneId,
    pub link: usize,
    pub port: u16,
    pub remote: SocketAddrV4,
    pub packets: u64,
}

/// A path to a site, over the dialler's link of the same name.
pub fn path(name: &str, to: usize) -> PathSettings {
    let (endpoint, bind) = (format!("{}:{LISTEN_PORT}", listen_address(to)), Some(Bind::Interface(name.into())));
    PathSettings { name: name.into(), endpoint, bind, ..PathSettings::default() }
}

/// A channel table from its JSON.
pub fn table(json: &str) -> Table {
    serde_json::from_str(json).unwrap()
}

pub(crate) fn listen_address(site: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, site as u8)
}

impl Site {
    pub(crate) fn new(name: &str, number: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path().join("pki"));
        let settings = Settings {
            local: vec![format!("10.{number}.0.0/16").parse().unwrap()],
            failback_after: Duration::from_secs(10),
            rekey_after: Duration::from_secs(600),
            min_cipher: Cipher::Aes128Gcm,
            ..Settings::default()
        };
        Self {
            name: name.into(),
            settings,
            network: None,
            worker: StoreWorker::new(store.clone(), None),
            store,
            features: Features::supported(),
            skew: 0,
            drift: 0.0,
            gso: Gso::Works,
            listens: true,
            out_of_sockets: false,
            classical: false,
            process: None,
            starts: 0,
            links: Vec::new(),
            last_port: 40_000,
            _folder: folder,
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Makes every write of its documents and certificates fail, or work again. A folder in the place of a file's
    /// draft does that, even for root.
    pub fn set_disk_full(&self, full: bool) {
        for file in ["site", "table", "revoked", "members", "documents", "endpoints"] {
            let draft = self.store.folder().join(format!("{file}.json.draft"));
            if full { std::fs::create_dir(draft) } else { std::fs::remove_dir(draft) }.unwrap();
        }
    }

    pub(crate) fn start(&mut self, random: &mut fastrand::Rng, now: Now) {
        assert!(!self.is_running(), "{} is already running", self.name);
        self.starts += 1;
        self.process = Some(self.new_process(random, now));
    }

    pub(crate) fn new_process(&mut self, random: &mut fastrand::Rng, now: Now) -> Process {
        self.worker = StoreWorker::new(self.store.clone(), self.network.clone());
        let options = Options { listen_port: self.listens.then_some(LISTEN_PORT), offload: true, interface_mtu: 9000 };
        let mut tunnel = Tunnel::new(Engine::software(), options, random.u64(..), now.mono);
        let shared = tunnel.shared().clone();
        let pipeline = Pipeline::new(shared.clone(), Coalescer::new(false, false), false);
        let start = Start {
            settings: self.settings.clone(),
            snapshot: self.worker.maintain(now.wall).unwrap(),
            features: self.features.clone(),
            learned: BTreeMap::new(),
            endpoints: self.worker.endpoints(),
            confirmed: self.worker.confirmed(),
            seed: random.u64(..),
            orders: Box::new(move |peer, channel| shared.order(peer, channel)),
        };
        Process {
            node: Node::new(start, now),
            frame: tunnel.frame_buffer(),
            tunnel,
            pipeline,
            ledger: Ledger::default(),
            spin_guard: SpinGuard::default(),
            node_timer: Timer::default(),
            tunnel_timer: Timer::default(),
            sockets: BTreeMap::new(),
            listener: self.listens.then_some((self.links[0], LISTEN_PORT)),
            links: BTreeMap::new(),
            carriers: BTreeMap::new(),
            dialling: Vec::new(),
            revoked: BTreeSet::new(),
        }
    }

    /// What its monotonic clock shows at `time`. The two agreed at `origin`.
    pub(crate) fn clock(&self, time: Instant, origin: Instant) -> Instant {
        if self.drift == 0.0 { time } else { origin + (time - origin).mul_f64(1.0 + self.drift) }
    }

    /// A time by which its monotonic clock shows `reading`.
    pub(crate) fn time_of(&self, reading: Instant, origin: Instant) -> Instant {
        origin + reading.saturating_duration_since(origin).div_f64(1.0 + self.drift) + Duration::from_micros(1)
    }
}
