//! The data plane of one site, as a state machine: `handle_*` in, `poll_*` out.
//!
//! After each input, its driver carries out every [`Tunnel::poll_action`], and sends what [`Tunnel::poll_transmit`]
//! gives for as long as it has room. Work for one peer never visits the others.

mod handover;
mod outbound;
mod route;
mod snapshot;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_crypto::Engine;
use rustc_hash::FxHashMap;

use self::route::{Demand, Unrouted, Way};
use crate::{
    api::{Command, PeerConfig, SiteConfig},
    context::{Context, Options},
    drops::Dropped,
    io::{Action, Io, SendErrors, SocketId, StreamRequest},
    peer::Peer,
    policy::{
        access::AccessPolicy,
        route::{PeerId, Routes},
    },
    rx::{Notice, shared::Shared},
    top_flows::TopFlows,
    tx::ready::ReadyPeers,
    wire::virtio::MAX_FRAME,
};

/// A packet buffer that is not needed for this long is freed.
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

pub struct Tunnel {
    cx: Context,
    routes: Arc<Routes>,
    /// The last lookup, which mostly serves again. Any input but a frame forgets it.
    last_route: Option<Way>,
    demand: Demand,
    unrouted: Unrouted,
    peers: FxHashMap<PeerId, Entry>,
    /// The peers whose state has changed since they were last asked what they want.
    changed: Vec<PeerId>,
    ready: ReadyPeers<PeerId>,
    timers: BTreeSet<(Instant, PeerId)>,
    /// Until when the site's rate holds traffic back, and when it last did.
    site_paced_until: Option<Instant>,
    site_paced_at: Option<Instant>,
    trim_at: Instant,
    /// When the firewall next looks through its flows; `None` while there are no access rules.
    sweep_at: Option<Instant>,
    /// The peer that seems to hold the most memory, and how much that was.
    largest: Option<(PeerId, usize)>,
    flows: TopFlows,
}

struct Entry {
    peer: Peer,
    changed: bool,
    /// Its rank among the ready peers. It may also stand at a worse one, which is skipped.
    listed: Option<usize>,
    timer: Option<Instant>,
}

impl Tunnel {
    /// `seed` should be random. No key depends on it.
    pub fn new(engine: Engine, options: Options, seed: u64, now: Instant) -> Self {
        Self {
            cx: Context::new(engine, options, seed),
            routes: Arc::default(),
            last_route: None,
            demand: Demand::default(),
            unrouted: Unrouted::default(),
            peers: FxHashMap::default(),
            changed: Vec::new(),
            ready: ReadyPeers::default(),
            timers: BTreeSet::new(),
            site_paced_until: None,
            site_paced_at: None,
            trim_at: now + TRIM_INTERVAL,
            sweep_at: None,
            largest: None,
            flows: TopFlows::default(),
        }
    }

    /// What each [`Pipeline`](crate::rx::Pipeline) and each stream needs.
    pub fn shared(&self) -> &Arc<Shared> {
        &self.cx.shared
    }

    /// The buffer to read into for [`handle_frame`](Self::handle_frame).
    pub fn frame_buffer(&mut self) -> Box<[u8]> {
        self.cx.pool.take(MAX_FRAME)
    }

    pub fn handle_command(&mut self, command: Command, now: Instant) {
        match command {
            Command::SetSite(site) => self.set_site(site, now),
            Command::SetAccess(policy) => self.set_access(policy, now),
            Command::SetPeer(id, config) => {
                let new = || Entry { peer: Peer::new(id, &self.cx, now), changed: false, listed: None, timer: None };
                self.peers.entry(id).or_insert_with(new);
                self.cx.peer_count = self.peers.len();
                self.cx.shared.firewall.set_peer(id, &config.name);
                self.with_peer(id, |peer, cx| peer.configure(config, cx, now));
            }
            Command::RemovePeer(id) => {
                self.with_peer(id, |peer, cx| peer.configure(PeerConfig::default(), cx, now));
                self.peers.remove(&id);
                self.cx.reached.set(id, false);
                self.cx.peer_count = self.peers.len();
                self.cx.shared.remove_peer(id);
                self.cx.shared.firewall.remove_peer(id);
            }
            Command::ReceiveWith { peer, table, keys, order } => {
                self.with_peer(peer, |peer, cx| peer.receive_with(&table, &keys, order, cx, now));
            }
            Command::SendWith { peer, table, keys } => {
                self.with_peer(peer, |peer, cx| peer.send_with(table, &keys, cx, now))
            }
            Command::Forget { peer, spis } => self.with_peer(peer, |peer, cx| peer.forget(&spis, cx, now)),
            Command::DropKeys { peer, channel } => {
                self.with_peer(peer, |peer, cx| peer.drop_keys(channel.as_deref(), cx, now))
            }
            Command::Observe { hub, path, anew } => self.with_peer(hub, |peer, cx| peer.observe(&path, anew, cx, now)),
            Command::SendLink { peer, segment } => self.with_peer(peer, |peer, cx| peer.send_link(&segment, cx, now)),
        }
    }

    /// Takes a TCP connection for a channel's ESP packets on a path, in place of any earlier one, and gives it an id.
    pub fn handle_carrier(&mut self, peer: PeerId, path: &str, channel: &str, now: Instant) -> SocketId {
        let socket = self.cx.socket_id(peer);
        if !self.peers.contains_key(&peer) {
            self.cx.act(Action::Close(socket));
        }
        self.with_peer(peer, |peer, cx| peer.handle_carrier(path, channel, socket, cx, now));
        socket
    }

    pub fn handle_notice(&mut self, notice: Notice, now: Instant) {
        self.with_peer(notice.lane.peer, |peer, cx| peer.handle_notice(&notice, cx, now));
    }

    pub fn handle_stream(&mut self, request: StreamRequest, now: Instant) {
        match request {
            StreamRequest::Busy(peer) => self.with_peer(peer, |peer, cx| peer.handle_timeout(cx, now)),
            StreamRequest::Credit { peer, credit, .. } if !self.peers.contains_key(&peer) => {
                credit.stream.grant(credit.bytes)
            }
            StreamRequest::Credit { peer, channel, path, credit } => {
                self.with_peer(peer, |peer, cx| peer.enqueue_credit(&channel, &path, credit, cx, now));
            }
        }
    }

    pub fn handle_io(&mut self, io: Io, now: Instant) {
        let concerned = match &io {
            Io::Sent(_, errors) if *errors == SendErrors::default() => None,
            Io::Sent(transmit, errors) => {
                if !transmit.batch.is_control() {
                    transmit.channel.drops.add(Dropped::TooBig, errors.too_big);
                    transmit.channel.drops.add(Dropped::Send, errors.failed);
                }
                Some(transmit.lane.peer)
            }
            Io::Opened { socket, .. }
            | Io::OpenFailed { socket, .. }
            | Io::Writable { socket, .. }
            | Io::Closed(socket) => Some(socket.peer),
            Io::Listening(port) => {
                self.cx.options.listen_port = *port;
                None
            }
            Io::RouteMtu { lane, .. } => Some(lane.peer),
            Io::EventLost(event) => Some(event.peer()),
        };
        if let Some(peer) = concerned {
            self.with_peer(peer, |peer, cx| peer.handle_io(&io, cx, now));
        }
        if let Io::Sent(transmit, _) = io {
            self.cx.recycle(transmit.batch.into_layout());
        }
    }

    /// Does what is due. It costs little when nothing is.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.site_paced_until.take_if(|until| *until <= now);
        self.update_ready(now);
        while let Some((_, id)) = self.timers.first().copied().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            let Some(entry) = self.peers.get_mut(&id) else { continue };
            entry.timer = None;
            self.with_peer(id, |peer, cx| {
                if peer.timeout <= now {
                    peer.handle_timeout(cx, now);
                }
            });
        }
        if now >= self.trim_at {
            self.trim_at = now + TRIM_INTERVAL;
            self.cx.trim();
            self.demand = Demand::default();
        }
        if self.sweep_at.is_some_and(|due| due <= now) {
            self.sweep_at = self.cx.shared.firewall.sweep(now);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.cx.actions.pop_front()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout), as of the last [`poll_transmit`](Self::poll_transmit).
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due).into_iter().chain(self.site_paced_until).chain(self.sweep_at).min()
    }

    fn set_site(&mut self, site: SiteConfig, now: Instant) {
        (self.routes, self.last_route) = (Arc::new(Routes::new(&site.routing, self.cx.reached.clone())), None);
        self.cx.shared.set_routes(self.routes.clone());
        self.cx.replaceable = self.routes.sharing_peers().collect();
        self.cx.standbys = self.routes.standby_peers().collect();
        self.cx.set_site_rate(site.rate, now);
        let old = std::mem::replace(&mut self.cx.site, site);
        if old.rate != self.cx.site.rate {
            for id in self.peers.keys().copied().collect::<Vec<_>>() {
                self.with_peer(id, |peer, cx| peer.handle_timeout(cx, now));
            }
        }
    }

    fn set_access(&mut self, policy: Option<Arc<AccessPolicy>>, now: Instant) {
        self.cx.shared.firewall.set_policy(policy, now);
        self.sweep_at = self.cx.shared.firewall.sweep(now);
        for entry in self.peers.values_mut() {
            if entry.peer.drop_refused(&mut self.cx, now) {
                entry.mark(&mut self.changed);
            }
        }
    }

    fn with_peer(&mut self, id: PeerId, change: impl FnOnce(&mut Peer, &mut Context)) {
        if let Some(entry) = self.peers.get_mut(&id) {
            change(&mut entry.peer, &mut self.cx);
            entry.mark(&mut self.changed);
            self.last_route = None;
        }
    }

    fn is_up(&self, peer: PeerId) -> bool {
        self.peers.get(&peer).is_some_and(|entry| entry.peer.is_up())
    }
}

impl Entry {
    fn mark(&mut self, changed: &mut Vec<PeerId>) {
        if !std::mem::replace(&mut self.changed, true) {
            changed.push(self.peer.id);
        }
    }
}
