//! What every peer uses of the site, and where its outputs wait.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_crypto::Engine;
use rustc_hash::FxHashSet;

use crate::{
    api::{Bind, Event, SiteConfig},
    io::{Action, SocketId, Transmit},
    policy::{
        access::{Direction, Gate},
        route::{PeerId, Reached},
    },
    rx::shared::Shared,
    tx::{layout::Layout, pool::Pool, schedule::Pacer},
    units::Rate,
};

/// The memory of all outbound packets together. Past it, the largest queue loses its oldest.
const POOL_BYTES: usize = 24 << 20;

/// The most of the site's rate that probes take from traffic, and the time over which that is judged. They wait for no
/// turn and every one is echoed, so without a limit one peer's probes could stop all traffic.
const PROBE_SHARE: f64 = 0.5;
const PROBE_BURST: Duration = Duration::from_millis(100);

/// What is fixed while a tunnel runs.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// If there is none, the tunnel may ask for one.
    pub listen_port: Option<u16>,
    /// Whether to use UDP GSO.
    pub offload: bool,
    /// No path need carry more than this.
    pub interface_mtu: usize,
}

pub struct Context {
    pub options: Options,
    pub site: SiteConfig,
    /// The peers that share a route with another, which could take over their traffic.
    pub replaceable: FxHashSet<PeerId>,
    /// Those of them that are gateways of one network.
    pub standbys: FxHashSet<PeerId>,
    pub reached: Reached,
    /// What the port for direct links is bound to, once a site with no `listen` has asked for one.
    pub direct_port: Option<Option<Bind>>,
    pub peer_count: usize,
    pub site_pace: Option<Pacer>,
    probe_pace: Option<Pacer>,
    pub shared: Arc<Shared>,
    pub gate: Gate,
    pub engine: Engine,
    pub pool: Pool,
    pub random: fastrand::Rng,
    /// The driver empties both after each input, so they hold no more than one input or one turn makes.
    pub transmits: VecDeque<Transmit>,
    pub actions: VecDeque<Action>,
    spare_layouts: Vec<Layout>,
    last_serial: u64,
}

impl Context {
    pub fn new(engine: Engine, options: Options, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let shared = Arc::new(Shared::new(random.fork()));
        Self {
            options,
            site: SiteConfig::default(),
            replaceable: FxHashSet::default(),
            standbys: FxHashSet::default(),
            reached: Reached::default(),
            direct_port: None,
            peer_count: 0,
            site_pace: None,
            probe_pace: None,
            gate: Gate::new(shared.firewall.clone(), Direction::Outbound),
            shared,
            engine,
            pool: Pool::new(POOL_BYTES),
            random,
            transmits: VecDeque::new(),
            actions: VecDeque::new(),
            spare_layouts: Vec::new(),
            last_serial: 0,
        }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn emit(&mut self, event: Event) {
        self.act(Action::Event(event));
    }

    pub fn set_site_rate(&mut self, rate: Option<Rate>, now: Instant) {
        Pacer::set(&mut self.site_pace, rate.map(|rate| rate.0 as f64), now);
        Pacer::set(&mut self.probe_pace, rate.map(|rate| rate.0 as f64 * PROBE_SHARE), now);
    }

    /// Counts a probe against the site's rate, up to their share of it.
    pub fn charge_probe(&mut self, bytes: usize, now: Instant) {
        if let Some(pace) = self.probe_pace.as_mut().filter(|pace| pace.blocked_until(now + PROBE_BURST).is_none()) {
            pace.charge(bytes, now);
            self.charge_site(bytes, now);
        }
    }

    /// Counts outer bytes against the site's rate.
    pub fn charge_site(&mut self, bytes: usize, now: Instant) {
        if let Some(pace) = &mut self.site_pace {
            pace.charge(bytes, now);
        }
    }

    pub fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn socket_id(&mut self, peer: PeerId) -> SocketId {
        SocketId { peer, serial: self.serial() }
    }

    pub fn layout(&mut self) -> Layout {
        self.spare_layouts.pop().unwrap_or_default()
    }

    pub fn recycle(&mut self, mut layout: Layout) {
        layout.clear(&mut self.pool);
        self.spare_layouts.push(layout);
    }

    /// Frees the buffers that have not been needed since this was last called.
    pub fn trim(&mut self) {
        self.pool.trim();
        self.spare_layouts.truncate(16);
    }
}
