//! What every peer uses of the site, and where its outputs wait.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use plait_crypto::Engine;

use crate::{
    api::{Event, SiteConfig},
    io::{Action, SocketId, Transmit},
    policy::route::PeerId,
    rx::shared::Shared,
    tx::{layout::Layout, pool::Pool, schedule::Pacer},
};

/// The memory of all outbound packets together. Past it, the largest queue loses its oldest.
const POOL_BYTES: usize = 24 << 20;

/// What is fixed while a tunnel runs.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub listen_port: Option<u16>,
    /// Whether to use UDP GSO.
    pub offload: bool,
    /// No path need carry more than this.
    pub interface_mtu: usize,
}

pub struct Context {
    pub options: Options,
    pub site: SiteConfig,
    pub site_pace: Option<Pacer>,
    pub shared: Arc<Shared>,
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
        Self {
            options,
            site: SiteConfig::default(),
            site_pace: None,
            shared: Arc::new(Shared::new(random.fork())),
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
