//! One way to reach a peer: its lanes, over UDP or over TCP, and what is known of it.

mod fallback;
mod lane;
mod probing;
mod sending;

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use fallback::Carried;
use lane::Lane;
use plait_core::{
    path::{congestion::RateFinder, monitor::Monitor, mtu::MtuProber},
    policy::{
        route::PeerId,
        table::{Channel, Table},
    },
    wire::{esp::Sealer, headers::Headers},
};
use plait_sys::udp::Origin;
pub use sending::Parcel;

use crate::{context::Context, shared::PathShared};
use plait_core::api::{PathConfig, PathSnapshot};

/// Over TCP any size fits; this one also fits UDP, to which the path may return.
const TCP_MTU: usize = 1438;

#[derive(Clone)]
pub struct Role {
    pub peer: PeerId,
    pub peer_name: String,
    pub dials: bool,
}

pub struct Path {
    role: Role,
    pub config: PathConfig,
    pub shared: Arc<PathShared>,
    pub lanes: Vec<Lane>,
    /// For each channel of the table.
    channels: Vec<Lanes>,
    carried: Vec<Carried>,
    udp: Way,
    tcp: Way,
    /// Whether data takes the carriers.
    pub over_tcp: bool,
    prober: MtuProber,
    finder: RateFinder,
    /// Whether the pace has delayed traffic since the last probe.
    pub held_back: bool,
    /// The bytes of probes that the pace has yet to be charged with.
    pub unscheduled: usize,
    /// When the path last came up, and whether it had died before.
    up_since: Option<Instant>,
    died: bool,
    /// When UDP last came up or went down, and whether it had lasted only a moment.
    udp_changed: Instant,
    udp_flaps: bool,
    udp_was_up: bool,
    /// When the dialler next tries new source ports, and the wait after that.
    redial: (Instant, Duration),
    traffic: Traffic,
    standby: bool,
    /// Whether the listener has asked the dialler to probe every lane, and when the dialler last did.
    wants_refresh: bool,
    refreshed: Option<Instant>,
    gso_warned: bool,
    /// The changes of state logged in the minute that began then.
    logged: (u32, Instant),
    error: Option<String>,
    part_id: u32,
}

/// One channel's lanes that have a sending key, as indices of `Path::lanes`.
#[derive(Default)]
struct Lanes {
    keyed: Vec<usize>,
    /// Those that data takes over UDP.
    open: Vec<usize>,
}

/// The path over one transport.
struct Way {
    monitor: Monitor,
    data_received: u64,
}

#[derive(Default)]
struct Traffic {
    last: Option<Instant>,
    /// The streams' counts when they were last read.
    streams: (u64, u64),
    /// Data bytes sent since the last probe.
    since_probe: usize,
    /// Whether there were many before it.
    bulk: bool,
}

impl Path {
    pub fn new(role: Role, shared: Arc<PathShared>, now: Instant) -> Self {
        let way = || Way { monitor: Monitor::new(fastrand::u32(..), now), data_received: 0 };
        Self {
            role,
            config: PathConfig::default(),
            shared,
            lanes: Vec::new(),
            channels: Vec::new(),
            carried: Vec::new(),
            udp: way(),
            tcp: way(),
            over_tcp: false,
            prober: MtuProber::new(now),
            finder: RateFinder::new(),
            held_back: false,
            unscheduled: 0,
            up_since: None,
            died: false,
            udp_changed: now,
            udp_flaps: false,
            udp_was_up: false,
            redial: (now, Duration::ZERO),
            traffic: Traffic::default(),
            standby: false,
            wants_refresh: false,
            refreshed: None,
            gso_warned: false,
            logged: (0, now),
            error: None,
            part_id: fastrand::u32(..),
        }
    }

    pub fn configure(&mut self, role: Role, config: PathConfig, cx: &mut Context, now: Instant) {
        let way_there =
            |role: &Role, config: &PathConfig| (role.dials, config.endpoint, config.bind.clone(), config.transport);
        let moved = way_there(&self.role, &self.config) != way_there(&role, &config);
        if self.config.rate != config.rate {
            self.finder = RateFinder::new();
        }
        (self.role, self.config) = (role, config);
        if moved {
            self.reconnect(cx, now);
            self.udp.monitor.retry(now);
        }
    }

    /// The lane, made if need be.
    pub fn lane(&mut self, channel: &str, number: u8, cx: &mut Context, now: Instant) -> &mut Lane {
        let index =
            self.lanes.iter().position(|lane| lane.channel == channel && lane.number == number).unwrap_or_else(|| {
                self.lanes.push(Lane::new(channel, number, self.role.peer, &self.shared, cx, now));
                self.lanes.len() - 1
            });
        &mut self.lanes[index]
    }

    pub fn key_lane(&mut self, channel: &Channel, number: u8, sealer: Sealer, cx: &mut Context, now: Instant) {
        if self.channels.iter().all(|lanes| lanes.keyed.is_empty()) {
            (self.udp_changed, self.redial) = (now, (now + probing::FIRST_REDIAL, probing::FIRST_REDIAL));
        }
        self.lane(&channel.name, number, cx, now).key(sealer, channel.priority, cx);
        self.connect_lanes(cx);
        self.udp.monitor.retry(now);
        self.carried.iter_mut().for_each(|carried| carried.retry(now));
    }

    /// Drops the lanes that have no key in either direction, and sorts the others by the channels of `table`.
    pub fn index_lanes(&mut self, table: Option<&Table>, receiving: &[u64]) {
        self.lanes.iter_mut().for_each(|lane| lane.receives = receiving.contains(&lane.shared.id));
        self.lanes.retain(|lane| lane.receives || lane.sealer.is_some());
        // So the first is the one that probes the path.
        self.lanes.sort_by_key(|lane| (lane.priority, lane.number));
        self.carried.retain(|carried| self.lanes.iter().any(|lane| lane.channel == carried.channel));
        let lanes_of = |channel: &Channel| {
            let keyed =
                self.lanes.iter().enumerate().filter(|(_, lane)| lane.channel == channel.name && lane.sealer.is_some());
            Lanes { keyed: keyed.map(|(index, _)| index).collect(), ..Lanes::default() }
        };
        self.channels = table.map_or(&[][..], Table::channels).iter().map(lanes_of).collect();
    }

    pub fn is_up(&self) -> bool {
        self.up_since.is_some()
    }

    /// Whether the path has died, and has not yet been well for `failback`.
    pub fn on_probation(&self, failback: Duration, now: Instant) -> bool {
        self.died && self.up_since.is_none_or(|since| now < since + failback)
    }

    /// Ends the probation of a path that had to be used all the same.
    pub fn trust(&mut self) {
        self.died = false;
    }

    pub fn has_keys(&self, channel: usize) -> bool {
        !self.channels[channel].keyed.is_empty()
    }

    pub fn can_receive(&self, channel: usize) -> bool {
        self.channels[channel].keyed.iter().any(|lane| self.lanes[*lane].receives)
    }

    /// Whether the dispatcher is probing the path as one that has traffic.
    pub fn is_busy(&self) -> bool {
        self.traffic.last.is_some()
    }

    /// Whether these are the headers of one of this path's own outer packets.
    pub fn sent(&self, headers: &Headers, listen_port: Option<u16>) -> bool {
        self.origin().is_some_and(|Origin { remote, .. }| {
            let ours = |lane: &Lane| lane.port == Some(headers.ports.0) && remote.port() == headers.ports.1;
            remote.ip() == headers.destination
                && if self.role.dials { self.lanes.iter().any(ours) } else { listen_port == Some(headers.ports.0) }
        })
    }

    /// The peer's UDP address.
    pub fn origin(&self) -> Option<Origin> {
        self.lanes.iter().find_map(|lane| lane.origin)
    }

    pub fn mtu(&self) -> usize {
        if self.over_tcp { TCP_MTU } else { self.prober.mtu() }
    }

    pub fn hoped_mtu(&self) -> usize {
        if self.over_tcp { TCP_MTU } else { self.prober.hoped_mtu() }
    }

    /// In bits per second.
    pub fn pace(&self) -> Option<u64> {
        self.config.rate.map(|rate| rate.0).or(self.finder.rate())
    }

    pub fn rtt(&self) -> Duration {
        self.monitor().rtt().unwrap_or_default()
    }

    pub fn base_rtt(&self) -> Duration {
        self.monitor().base_rtt().unwrap_or_default()
    }

    pub fn outward_loss(&self) -> f64 {
        self.monitor().outward.loss()
    }

    pub fn snapshot(&self) -> PathSnapshot {
        let (monitor, up) = (self.monitor(), self.is_up());
        let ms = |delay: Duration| delay.as_micros() as f64 / 1e3;
        let (tx_loss, rx_loss) = if up { (monitor.outward.loss(), monitor.inward.loss()) } else { (1.0, 1.0) };
        PathSnapshot {
            name: self.config.name.clone(),
            up,
            transport: if self.over_tcp || !self.tries_udp() {
                plait_core::api::Encapsulation::Tcp
            } else {
                plait_core::api::Encapsulation::Udp
            },
            remote: self.origin().map(|origin| origin.remote).or(self.config.endpoint),
            mtu: self.mtu(),
            rtt_ms: monitor.rtt().filter(|_| up).map(ms),
            base_rtt_ms: monitor.base_rtt().map(ms),
            tx_delay_ms: ms(monitor.outward.queue()),
            rx_delay_ms: ms(monitor.inward.queue()),
            loss: tx_loss.max(rx_loss),
            tx_loss,
            rx_loss,
            rate_bps: self.pace(),
            metered: self.config.metered,
            offload_fallback: !self.gso_works(),
            last_error: self.last_error(),
        }
    }

    fn last_error(&self) -> Option<String> {
        let sending = Some(self.shared.error.load(Relaxed)).filter(|code| *code != 0).map(io::Error::from_raw_os_error);
        let error = self.error.clone().or(sending.map(|error| format!("cannot send: {error}")));
        match self.is_up() {
            true if !self.over_tcp || !self.tries_udp() => None,
            true => error.or(Some("no answer over UDP".to_owned())),
            false if self.lanes.is_empty() => None,
            false => error.or(Some("no answer to probes".to_owned())),
        }
    }

    fn gso_works(&self) -> bool {
        self.prober.batches_work() && !self.shared.gso_refused.load(Relaxed)
    }

    fn monitor(&self) -> &Monitor {
        if self.over_tcp { &self.tcp.monitor } else { &self.udp.monitor }
    }

    fn way(&mut self, tcp: bool) -> &mut Way {
        if tcp { &mut self.tcp } else { &mut self.udp }
    }
}
