//! One peer: its channels' queues, its paths, and the scheduler between them.

mod keys;
mod plan;
mod report;
mod transmit;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use plait_core::{
    policy::{
        classify::Fragments,
        route::{PeerId, Routes},
        table::{self, Table},
    },
    rx::reorder::Reorder,
    tx::{balance::Balancer, queue::Queue, schedule::Scheduler},
};
pub use transmit::Want;

use crate::{
    Carrier,
    context::Context,
    path::{Path, Role},
    receive::Line,
    shared::{ChannelShared, Inlet, Notice},
};
use plait_core::api::{Event, MAX_PATHS, PeerConfig};

/// The longest between two looks at a peer.
const MAX_REST: Duration = Duration::from_secs(5);
/// Before an event that found no room, or had no effect, is repeated.
const REPEAT: Duration = Duration::from_secs(1);

pub struct Peer {
    pub id: PeerId,
    name: String,
    table: Option<Arc<Table>>,
    /// In the table's order.
    channels: Vec<Channel>,
    paths: Vec<Path>,
    scheduler: Scheduler,
    fragments: Fragments,
    inlets: HashMap<u32, Arc<Inlet>>,
    /// Each ordered channel's buffer, and the epoch of the peer's numbers.
    reorders: HashMap<String, (u32, Arc<Mutex<Reorder>>)>,
    reported_up: bool,
    watch_at: Instant,
    wear_checked: Instant,
    /// The path that is asked first for a turn.
    first_path: usize,
}

struct Channel {
    spec: table::Channel,
    shared: Arc<ChannelShared>,
    /// One for each path under `balance`; otherwise one, from which every path in use takes.
    queues: Vec<Queue>,
    /// The paths in use, best first.
    active: Vec<usize>,
    /// Under `bond`, how many of them are so alike that they share all traffic. The others take what is left over.
    alike: usize,
    /// The least MTU and the longest round trip among them.
    mtu: usize,
    rtt: Duration,
    /// Under `balance`, with each path's rate.
    balancer: Option<(Balancer, Vec<(usize, f64)>)>,
    /// Under `bond`, the bytes for one lane before the next has its turn.
    stripe: usize,
    /// The bytes sent when the stripe was last set.
    metered: (u64, Instant),
    last_served: Instant,
}

impl Peer {
    pub fn new(id: PeerId, now: Instant) -> Self {
        Self {
            id,
            name: String::new(),
            table: None,
            channels: Vec::new(),
            paths: Vec::new(),
            scheduler: Scheduler::default(),
            fragments: Fragments::default(),
            inlets: HashMap::new(),
            reorders: HashMap::new(),
            reported_up: false,
            watch_at: now,
            wear_checked: now,
            first_path: 0,
        }
    }

    pub fn is_up(&self) -> bool {
        self.paths.iter().any(Path::is_up)
    }

    pub fn table(&self) -> Option<&Table> {
        self.table.as_deref()
    }

    /// When [`watch`](Self::watch) is due.
    pub fn watch_at(&self) -> Instant {
        self.watch_at
    }

    pub fn configure(&mut self, config: PeerConfig, cx: &mut Context, now: Instant) {
        let mut old = std::mem::take(&mut self.paths);
        let same_names = old.iter().map(|path| &path.config.name).eq(config.paths.iter().map(|path| &path.name));
        for path in config.paths.into_iter().take(MAX_PATHS) {
            let role = Role { peer: self.id, peer_name: config.name.clone(), dials: config.dials };
            let mut kept = match old.iter().position(|old| old.config.name == path.name) {
                Some(index) => old.swap_remove(index),
                None => Path::new(role.clone(), cx.shared.path(self.id, &path.name), now),
            };
            kept.configure(role, path, cx, now);
            self.paths.push(kept);
        }
        drop(old);
        cx.shared.prune_paths(self.id);
        self.name = config.name;
        if same_names { self.settle(cx, now) } else { self.rebuild(cx, now) }
    }

    pub fn carry(&mut self, path: &str, channel: &str, carrier: Box<Carrier>, cx: &mut Context, now: Instant) {
        if let Some(path) = self.paths.iter_mut().find(|it| it.config.name == path) {
            path.carry(channel, carrier, cx, now);
            self.watch(cx, now);
        }
    }

    pub fn serve_carriers(&mut self, line: &mut Line, routes: &Routes, cx: &Context) {
        for path in &mut self.paths {
            if !path.serve_carriers(line, routes, cx) {
                self.watch_at = Instant::now();
            }
        }
    }

    pub fn handle_notice(&mut self, notice: &Notice, cx: &mut Context, now: Instant) {
        if let Some(path) = self.paths.iter_mut().find(|path| Arc::ptr_eq(&path.shared, &notice.lane.path)) {
            path.handle_notice(notice, cx, now);
            // Not at once: the rest of this batch of notices may hold the proof that another path is alive.
            self.watch_at = now;
        }
    }

    /// Probes the paths, judges them, and chooses among them again.
    pub fn watch(&mut self, cx: &mut Context, now: Instant) {
        let (up, site_rate) = (self.paths.iter().filter(|path| path.is_up()).count(), cx.site.rate.map(|rate| rate.0));
        let mut due = now + MAX_REST;
        for (index, path) in self.paths.iter_mut().enumerate() {
            let in_use = self.channels.iter().any(|channel| channel.active.contains(&index));
            path.held_back |= self.scheduler.take_held_back(index);
            due = due.min(path.watch(up > usize::from(path.is_up()), in_use, cx, now));
            self.scheduler.set_rate(index, path.pace(), site_rate, now);
            self.scheduler.charge_path(index, std::mem::take(&mut path.unscheduled), now);
        }
        self.plan(cx, now);
        let up = self.is_up();
        if up != self.reported_up && cx.emit(Event::Reachable { peer: self.id, up }) {
            self.reported_up = up;
        }
        if now >= self.wear_checked + REPEAT {
            self.wear_checked = now;
            self.ask_for_rekeys(cx);
        }
        self.watch_at = if up == self.reported_up { due } else { due.min(now + REPEAT) };
    }
}
