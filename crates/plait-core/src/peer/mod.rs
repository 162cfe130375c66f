//! One peer: its channels' queues, its paths, and the scheduler between them.

mod channel;
mod direct;
mod handover;
mod keys;
mod repair;
mod select;
mod snapshot;
pub mod transmit;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use self::{channel::Channel, direct::DirectState, repair::Residue};
use crate::{
    api::{Event, Feature, MAX_PATHS, PeerConfig},
    context::Context,
    io::{Action, Io, SocketId},
    path::{Path, Remote},
    policy::{
        classify::{Classifier, Connections},
        fragments::Fragments,
        route::PeerId,
    },
    rx::{
        News, Notice,
        reorder::Reorder,
        shared::{InboundSa, lock},
    },
    tx::{demote::Demoter, queue::Queue, resend::Memory, schedule::Scheduler},
    wire::frame::Control,
};

/// The longest between two of a peer's timeouts.
const MAX_SLEEP: Duration = Duration::from_secs(5);
/// Between checks of the keys' limits and of idle memory, and before an event that found no room is repeated.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// A TCP connection that is idle for this long may be forgotten; it is above Linux's keepalive time.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(3 * 60 * 60);

pub struct Peer {
    pub id: PeerId,
    name: String,
    port_ranges: bool,
    repairs: bool,
    packs: bool,
    memory: Memory,
    residue: Residue,
    direct: DirectState,
    /// `None` until the peer has a table.
    pub classifier: Option<Classifier>,
    fragments: Fragments,
    connections: Connections,
    /// In the table's order.
    channels: Vec<Channel>,
    paths: Vec<Path>,
    scheduler: Scheduler,
    /// The path that is asked first for a turn.
    first_path: usize,
    /// By SPI.
    inbound: BTreeMap<u32, Arc<InboundSa>>,
    /// Each numbered channel's buffer, and the epoch of the peer's numbers.
    reorders: BTreeMap<String, (u32, Arc<Mutex<Reorder>>)>,
    /// What the control plane was last told of it; `None` if that was lost.
    reported_up: Option<bool>,
    /// When [`handle_timeout`](Self::handle_timeout) is due.
    pub timeout: Instant,
    housekeeping_at: Instant,
    connections_age_at: Instant,
}

impl Peer {
    pub fn new(id: PeerId, cx: &Context, now: Instant) -> Self {
        Self {
            id,
            name: String::new(),
            port_ranges: false,
            repairs: false,
            packs: false,
            memory: Memory { peer: Arc::default(), site: cx.shared.kept_bytes.clone() },
            residue: Residue::default(),
            direct: DirectState::new(now),
            classifier: None,
            fragments: Fragments::default(),
            connections: Connections::default(),
            channels: Vec::new(),
            paths: Vec::new(),
            scheduler: Scheduler::default(),
            first_path: 0,
            inbound: BTreeMap::new(),
            reorders: BTreeMap::new(),
            reported_up: Some(false),
            timeout: now,
            housekeeping_at: now + HOUSEKEEPING,
            connections_age_at: now + CONNECTION_LIFETIME,
        }
    }

    pub fn is_up(&self) -> bool {
        self.paths.iter().any(Path::is_up)
    }

    pub fn configure(&mut self, config: PeerConfig, cx: &mut Context, now: Instant) {
        (self.repairs, self.packs) = (config.features.has(Feature::Repair), config.features.has(Feature::Pack));
        let mut old = std::mem::take(&mut self.paths);
        let same_names = old.iter().map(|path| &path.config.name).eq(config.paths.iter().map(|path| &path.name));
        for path in config.paths.into_iter().take(MAX_PATHS) {
            let remote = Remote { id: self.id, name: config.name.clone(), dials: config.dials, repairs: self.repairs };
            let mut kept = match old.iter().position(|old| old.config.name == path.name) {
                Some(index) => old.swap_remove(index),
                None => Path::new(remote.clone(), &path.name, cx, now),
            };
            kept.configure(remote, path, cx, now);
            self.paths.push(kept);
        }
        old.into_iter().for_each(|path| path.close(cx));
        (self.name, self.port_ranges) = (config.name, config.features.has(Feature::PortRanges));
        if same_names {
            self.reindex(cx, now)
        } else {
            self.rebuild(cx, now)
        }
        cx.shared.prune_paths(self.id);
    }

    pub fn handle_carrier(&mut self, path: &str, channel: &str, socket: SocketId, cx: &mut Context, now: Instant) {
        let Some(path) = self.paths.iter_mut().find(|it| it.config.name == path) else {
            return cx.act(Action::Close(socket));
        };
        path.handle_carrier(channel, socket, cx, now);
        self.handle_timeout(cx, now);
    }

    pub fn handle_notice(&mut self, notice: &Notice, cx: &mut Context, now: Instant) {
        let mut lanes = self.paths.iter().enumerate().filter_map(|(path, it)| Some((path, it.find_lane(notice.lane)?)));
        let Some((path, lane)) = lanes.next() else { return };
        let channel = self.table().and_then(|table| table.position(&self.paths[path].lanes[lane].channel));
        match (&notice.news, channel) {
            (News::Link(segment), _) => self.handle_link(segment, cx, now),
            (News::Missing(gaps), Some(channel)) => self.send_control(channel, Control::Request(*gaps), cx, now),
            (News::Heard { frame: Some(Control::Request(gaps)), .. }, Some(channel)) => {
                self.handle_request(channel, gaps, cx, now)
            }
            _ => {}
        }
        if let News::Heard { frame, from, arrival } = notice.news {
            self.paths[path].handle_heard(lane, (frame, from, arrival), cx, now);
            // Not at once: the rest of this batch of notices may hold the proof that another path is alive.
            self.timeout = now;
        }
    }

    pub fn handle_io(&mut self, io: &Io, cx: &mut Context, now: Instant) {
        self.paths.iter_mut().for_each(|path| path.handle_io(io, cx));
        match io {
            Io::OpenFailed { .. } | Io::RouteMtu { .. } | Io::Closed(_) => self.timeout = now,
            // The other events are repeated until they have had their effect.
            Io::EventLost(Event::Reachable { .. }) => {
                (self.reported_up, self.timeout) = (None, self.timeout.min(now + HOUSEKEEPING));
            }
            _ => {}
        }
    }

    /// Probes the paths, and chooses among them again.
    pub fn handle_timeout(&mut self, cx: &mut Context, now: Instant) {
        self.timeout = self.poll_paths(cx, now);
        let rest = self.table().map_or(0, |table| table.channels()[table.rest()].priority);
        for (index, channel) in self.channels.iter_mut().enumerate() {
            channel.repairs = self.repairs && channel.spec.repair.is_auto();
            channel.select_paths(index, channel.spec.priority < rest, &self.paths, cx, now);
        }
        let up = self.is_up();
        if self.reported_up.replace(up) != Some(up) {
            cx.reached.set(self.id, up);
            cx.emit(Event::Reachable { peer: self.id, up });
        }
        self.watch_idleness(cx, now);
        if now >= self.housekeeping_at {
            self.housekeeping_at = now + HOUSEKEEPING;
            self.ask_for_rekeys(cx);
            self.report(cx, now);
            self.trim(now);
        }
    }

    /// Returns when the paths next need it.
    fn poll_paths(&mut self, cx: &mut Context, now: Instant) -> Instant {
        let (up, site_rate) = (self.paths.iter().filter(|path| path.is_up()).count(), cx.site.rate.map(|rate| rate.0));
        let mut due = now + MAX_SLEEP;
        for (index, path) in self.paths.iter_mut().enumerate() {
            let in_use = self.channels.iter().any(|channel| channel.active.contains(&index));
            path.activity.held_back |= self.scheduler.take_held_back(index);
            due = due.min(path.handle_timeout(up > usize::from(path.is_up()), in_use, cx, now).unwrap_or(due));
            self.scheduler.set_rate(index, path.finder.path_rate(), site_rate, now);
            path.finder.set_yielding(self.scheduler.yields(index));
            self.scheduler.charge_path(index, std::mem::take(&mut path.activity.unscheduled), now);
        }
        due
    }

    /// Gives back the memory that a burst of flows has left behind.
    fn trim(&mut self, now: Instant) {
        self.fragments.trim(now);
        for channel in &mut self.channels {
            channel.queues.iter_mut().for_each(Queue::trim);
            channel.demoter.iter_mut().for_each(|demoter| demoter.trim(now));
            lock(&channel.shared.fragments).trim(now);
        }
        self.reorders.values().for_each(|(_, reorder)| lock(reorder).trim());
        if now >= self.connections_age_at {
            self.connections_age_at = now + CONNECTION_LIFETIME;
            self.connections.age();
        }
    }

    /// The memory of its tables of flows, fragments and connections.
    pub fn footprint(&self) -> usize {
        let channel = |channel: &Channel| {
            let flows =
                channel.queues.iter().map(Queue::table_bytes).chain(channel.demoter.iter().map(Demoter::footprint));
            flows.sum::<usize>() + lock(&channel.shared.fragments).footprint()
        };
        self.channels.iter().map(channel).sum::<usize>() + self.fragments.footprint() + self.connections.footprint()
    }
}
