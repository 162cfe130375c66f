//! Sends a path's probes, answers the peer's, and acts on what they show.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use plait_core::{
    path::{
        congestion::RateFinder,
        monitor::{BUSY_INTERVAL, Watch},
        mtu::{self, MtuProber},
    },
    wire::{
        esp,
        frame::{Probe, Purpose},
    },
};
use plait_sys::tun;

use super::{Path, sending::Errand};
use crate::{
    context::Context,
    shared::{Notice, outer_header, stream_on_wire},
};
use plait_core::api::Event;

/// The silence that kills a path: short if another can take over, longer for the last, and longest over TCP, which
/// falls silent whenever it retransmits.
const TIMEOUT: Duration = Duration::from_millis(250);
const LAST_TIMEOUT: Duration = Duration::from_millis(650);
const TCP_TIMEOUT: Duration = Duration::from_secs(2);
/// A path counts as busy for this long after its last data.
const BUSY: Duration = Duration::from_millis(500);
/// So much data between two probes could build a queue, and the rate finder then sets their pace.
const BULK_BYTES: usize = 1400;
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const METERED_INTERVAL: Duration = Duration::from_secs(20);
/// On a silent path, between new source ports.
pub(super) const FIRST_REDIAL: Duration = Duration::from_secs(1);
const MAX_REDIAL: Duration = Duration::from_secs(5);
/// UDP that died within this time of coming up must last as long before it is used again.
const UDP_FLAP: Duration = Duration::from_secs(3);
const RAISE_MTU: Duration = Duration::from_secs(30);
const METERED_RAISE_MTU: Duration = Duration::from_secs(1800);
const LOGS_PER_MINUTE: u32 = 6;

impl Path {
    pub fn handle_notice(&mut self, notice: &Notice, cx: &mut Context, now: Instant) {
        let Some(index) = self.lanes.iter().position(|lane| lane.shared.id == notice.lane.id) else { return };
        let tcp = notice.origin.is_none();
        if let Some(origin) = notice.origin.filter(|_| !self.role.dials) {
            self.lanes[index].handle_origin(origin, now);
        }
        let Some(frame) = notice.frame else { return };
        let report = self.way(tcp).monitor.handle_frame(&frame, notice.arrival);
        if let Some(report) = report.filter(|_| tcp == self.over_tcp && self.config.rate.is_none()) {
            self.finder.handle_report(report, notice.arrival.at);
        }
        if frame.refresh && self.role.dials && self.refreshed.is_none_or(|at| now >= at + IDLE_INTERVAL) {
            self.refreshed = Some(now);
            self.refresh_lanes();
        }
        match frame.purpose {
            _ if !frame.is_echo => {
                let echo =
                    Probe { is_echo: true, ..self.way(tcp).monitor.frame(frame.purpose, frame.id, notice.arrival) };
                self.send_frame(echo, Errand { to: notice.origin, ..Errand::new(index, tcp) }, cx, now);
            }
            _ if tcp => {}
            Purpose::LANE => self.lanes[index].handle_echo(),
            Purpose::ADDRESS if self.lanes[index].handle_challenge_echo(frame.id) => self.udp.monitor.retry(now),
            Purpose::SIZE => self.prober.handle_size_echo(frame.id as usize),
            Purpose::BATCH => self.prober.handle_batch_echo(),
            Purpose::MARKER => self.prober.handle_marker_echo(frame.id, now),
            _ => {}
        }
    }

    /// Does all that is due, and returns when more will be. `has_spare` is whether another path to the peer is up.
    pub fn watch(&mut self, has_spare: bool, in_use: bool, cx: &mut Context, now: Instant) -> Instant {
        self.note_traffic(now);
        let standby = self.config.metered && has_spare && !in_use;
        if std::mem::replace(&mut self.standby, standby) && !standby {
            // Its NAT mappings were left to lapse.
            self.refresh_lanes();
            self.udp.monitor.retry(now);
        }
        let ways = [false, true].map(|tcp| self.watch_way(tcp, has_spare, cx, now));
        self.judge(now);
        let rest = [
            self.watch_lanes(cx, now),
            self.watch_mtu(cx, now),
            self.watch_silence(cx, now),
            self.watch_carriers(cx, now),
        ];
        let probation = self.up_since.map(|since| since + cx.site.failback_after).filter(|end| self.died && *end > now);
        let quiet = self.traffic.last.map(|last| last + BUSY);
        ways.into_iter().chain(rest).chain([probation, quiet]).flatten().min().unwrap_or(now + METERED_INTERVAL)
    }

    /// On the dialler, gives every lane a new source port; on the listener, forgets the dialler's addresses.
    pub(super) fn reconnect(&mut self, cx: &mut Context, now: Instant) {
        self.lanes.iter_mut().for_each(|lane| lane.disconnect());
        self.connect_lanes(cx);
        self.refresh_lanes();
        self.prober = MtuProber::new(now);
    }

    /// Gives a socket to each of the dialler's lanes that lacks one.
    pub(super) fn connect_lanes(&mut self, cx: &mut Context) {
        let Some(endpoint) = self.config.endpoint.filter(|_| self.role.dials && self.tries_udp()) else { return };
        let mut missing = self.lanes.iter_mut().filter(|lane| lane.socket.is_none());
        let connected = missing.try_for_each(|lane| lane.connect(endpoint, self.config.bind.as_ref(), cx));
        self.error = connected.err().map(|error| format!("cannot reach {endpoint}: {error}"));
    }

    fn refresh_lanes(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.refresh());
    }

    /// Takes in what the receivers and the streams have counted.
    fn note_traffic(&mut self, now: Instant) {
        let streams = (self.shared.stream_sent.load(Relaxed), self.shared.stream_received.load(Relaxed));
        let before = std::mem::replace(&mut self.traffic.streams, streams);
        let sent = (stream_on_wire(streams.0) - stream_on_wire(before.0)) as usize;
        self.way(self.over_tcp).monitor.count_sent(0, sent);
        self.traffic.since_probe += sent;
        let mut any = streams != before;
        for tcp in [false, true] {
            let (received, way) = (self.shared.received(tcp).data.load(Relaxed), self.way(tcp));
            if std::mem::replace(&mut way.data_received, received) != received {
                way.monitor.handle_data(now);
                any = true;
            }
        }
        self.traffic.last = if any { Some(now) } else { self.traffic.last.filter(|last| now < *last + BUSY) };
        self.shared.busy.store(self.is_busy(), Relaxed);
    }

    fn watch_way(&mut self, tcp: bool, has_spare: bool, cx: &mut Context, now: Instant) -> Option<Instant> {
        let Some(lane) = self.probing_lane(tcp) else {
            self.way(tcp).monitor.declare_down(now);
            return None;
        };
        let watch = self.terms(tcp, has_spare);
        self.way(tcp).monitor.handle_timeout(&watch, now);
        if now >= self.way(tcp).monitor.next_probe(&watch) {
            let carries_data = tcp == self.over_tcp;
            let held_back = carries_data && std::mem::take(&mut self.held_back);
            if carries_data {
                self.traffic.bulk = std::mem::take(&mut self.traffic.since_probe) >= BULK_BYTES;
            }
            let id = self.way(tcp).monitor.start_probe(held_back, now);
            self.probe(Purpose::PATH, id, Errand::new(lane, tcp), cx, now);
        }
        let monitor = &self.way(tcp).monitor;
        monitor.deadline(&watch).into_iter().chain([monitor.next_probe(&watch)]).min()
    }

    /// The lane that probes the path: the first of the first priority.
    fn probing_lane(&self, tcp: bool) -> Option<usize> {
        let connected =
            |index: usize| if tcp { self.carrier(index).is_some() } else { self.lanes[index].origin.is_some() };
        (0..self.lanes.len()).find(|index| self.lanes[*index].sealer.is_some() && connected(*index))
    }

    fn terms(&self, tcp: bool, has_spare: bool) -> Watch {
        let busy = self.is_busy() && tcp == self.over_tcp;
        let passive = self.config.metered && !self.role.dials && !busy;
        let interval = match busy {
            true if self.config.rate.is_none() && (self.traffic.bulk || self.traffic.since_probe >= BULK_BYTES) => {
                self.finder.probe_interval().min(BUSY_INTERVAL)
            }
            true => BUSY_INTERVAL,
            false if passive => METERED_INTERVAL * 9 / 4,
            false if self.config.metered => METERED_INTERVAL,
            false => IDLE_INTERVAL,
        };
        let retry = match self.role.dials {
            _ if self.config.metered && (has_spare || self.is_up()) => METERED_INTERVAL,
            true => IDLE_INTERVAL,
            false => 5 * IDLE_INTERVAL,
        };
        let timeout = if tcp {
            TCP_TIMEOUT
        } else if has_spare {
            TIMEOUT
        } else {
            LAST_TIMEOUT
        };
        Watch { interval, retry, timeout, passive }
    }

    fn probe(&mut self, purpose: Purpose, id: u32, errand: Errand, cx: &mut Context, now: Instant) {
        let arrival = self.shared.arrival(errand.tcp, now);
        let probe = self.way(errand.tcp).monitor.frame(purpose, id, arrival);
        self.send_frame(probe, errand, cx, now);
    }

    /// Decides whether the path is up, and over which transport.
    fn judge(&mut self, now: Instant) {
        let (udp, tcp) = (self.udp.monitor.is_up(), self.tcp.monitor.is_up());
        if std::mem::replace(&mut self.udp_was_up, udp) != udp {
            if udp {
                (self.prober, self.error) = (MtuProber::new(now), None);
                self.shared.error.store(0, Relaxed);
                self.refresh_lanes();
            } else {
                self.udp_flaps = now < self.udp_changed + UDP_FLAP;
                self.redial = (now + FIRST_REDIAL, FIRST_REDIAL);
            }
            self.udp_changed = now;
        }
        let over_tcp = tcp && (!udp || (self.over_tcp && self.udp_flaps && now < self.udp_changed + UDP_FLAP));
        if (self.is_up(), self.over_tcp) == (udp || tcp, over_tcp) {
            return;
        }
        self.died |= !udp && !tcp;
        self.up_since = (udp || tcp).then(|| self.up_since.unwrap_or(now));
        (self.over_tcp, self.finder) = (over_tcp, RateFinder::new());
        self.log_state(now);
    }

    fn log_state(&mut self, now: Instant) {
        if now >= self.logged.1 + Duration::from_secs(60) {
            self.logged = (0, now);
        }
        self.logged.0 += 1;
        let (peer, path) = (&self.role.peer_name, &self.config.name);
        match self.logged.0.cmp(&(LOGS_PER_MINUTE + 1)) {
            std::cmp::Ordering::Less if !self.is_up() => tracing::warn!(peer, path, "path is down"),
            std::cmp::Ordering::Less => {
                tracing::info!(peer, path, "path is up, over {}", if self.over_tcp { "TCP" } else { "UDP" })
            }
            std::cmp::Ordering::Equal => {
                tracing::warn!(peer, path, "path keeps changing state; no more of that is logged this minute")
            }
            std::cmp::Ordering::Greater => {}
        }
    }

    fn watch_lanes(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        let (patience, up) = (self.udp.monitor.answer_time(), self.udp.monitor.is_up());
        let keepalive = self.role.dials && !self.standby;
        // When one mapping has changed, the others probably have too.
        let troubled = |lane: &super::Lane| {
            lane.sealer.is_some() && (lane.origin.is_none() || lane.is_suspect() || lane.next_challenge().is_some())
        };
        self.wants_refresh = !self.role.dials && self.lanes.iter().any(troubled);
        for index in 0..self.lanes.len() {
            if let Some((origin, secret)) = self.lanes[index].poll_challenge(patience, now) {
                self.probe(Purpose::ADDRESS, secret, Errand { to: Some(origin), ..Errand::new(index, false) }, cx, now);
            }
            if self.lanes[index].next_probe(patience, keepalive, up).is_some_and(|due| due <= now) {
                self.lanes[index].start_probe(now);
                if self.role.dials && self.lanes[index].wants_new_port() {
                    self.lanes[index].disconnect();
                    self.connect_lanes(cx);
                }
                self.probe(Purpose::LANE, 0, Errand::new(index, false), cx, now);
            }
        }
        for lanes in &mut self.channels {
            let addressed = || lanes.keyed.iter().copied().filter(|lane| self.lanes[*lane].origin.is_some());
            let all_suspect = addressed().all(|lane| self.lanes[lane].is_suspect());
            lanes.open.clear();
            lanes.open.extend(addressed().filter(|lane| all_suspect || !self.lanes[*lane].is_suspect()));
        }
        self.lanes
            .iter()
            .flat_map(|lane| [lane.next_probe(patience, keepalive, up), lane.next_challenge()])
            .flatten()
            .min()
    }

    fn watch_mtu(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        let lane = self.probing_lane(false).filter(|_| self.udp.monitor.is_up())?;
        if self.udp.monitor.outward.take_loss() && self.is_busy() {
            self.prober.handle_loss();
        }
        let (origin, bind) = (self.lanes[lane].origin?, self.config.bind.as_ref());
        let ceiling = || {
            let route = cx.dial(origin.remote, bind).and_then(|socket| socket.route_mtu());
            route.map_or(mtu::SAFE, |route| esp::inner_mtu(route, outer_header(Some(&origin)) - 8)).min(tun::MTU.into())
        };
        let raise_every = if self.config.metered && !self.is_busy() { METERED_RAISE_MTU } else { RAISE_MTU };
        if let Some(round) = self.prober.poll_round(ceiling, self.udp.monitor.answer_time(), raise_every, now) {
            let errand = Errand::new(lane, false);
            for len in round.sizes.into_iter().flatten() {
                self.probe(Purpose::SIZE, len as u32, Errand { len, ..errand }, cx, now);
            }
            if round.batch && cx.offload {
                self.probe(Purpose::BATCH, 0, Errand { len: self.prober.mtu(), copies: 2, ..errand }, cx, now);
            } else if round.batch {
                self.prober.handle_batch_echo();
            }
            self.probe(Purpose::MARKER, round.marker, errand, cx, now);
        }
        if !self.gso_works() && !std::mem::replace(&mut self.gso_warned, true) {
            tracing::warn!(
                peer = self.role.peer_name,
                path = self.config.name,
                "UDP GSO does not work on this path; sending packets singly"
            );
        }
        Some(self.prober.poll_timeout(raise_every))
    }

    /// On silence the dialler tries new source ports, and has the name resolved again.
    fn watch_silence(&mut self, cx: &mut Context, now: Instant) -> Option<Instant> {
        let unconnected = self.tries_udp() && self.lanes.iter().any(|lane| lane.socket.is_none());
        let silent = !self.is_up() || (self.tries_udp() && !self.udp.monitor.is_up());
        if !self.role.dials || !(silent || unconnected) || self.lanes.iter().all(|lane| lane.sealer.is_none()) {
            return None;
        }
        if now >= self.redial.0 {
            let wait = (self.redial.1 * 2)
                .clamp(FIRST_REDIAL, if self.config.metered { 6 * METERED_INTERVAL } else { MAX_REDIAL });
            self.redial = (now + wait, wait);
            if silent {
                self.reconnect(cx, now)
            } else {
                self.connect_lanes(cx)
            }
            if !self.is_up() {
                cx.emit(Event::Silent { peer: self.role.peer, path: self.config.name.clone() });
            }
            return Some(now);
        }
        Some(self.redial.0)
    }
}
