//! A simulated path on virtual time: senders, Plait's queue and pace, a drop-tail bottleneck, and another host.
//!
//! Above 50 Mbit/s packets grow with the rate, so that every rate costs the same to simulate.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::path::congestion::{RateFinder, Report};

const TICK: f64 = 250e-6;
const PROBE_BITS: f64 = 800.0;
const IDLE_PROBE_INTERVAL: f64 = 1.0;

pub struct Network {
    pub rate: f64,
    /// One way.
    pub delay: f64,
    pub buffer: f64,
    pub loss: f64,
    /// Each probe is timed late by up to this much.
    pub jitter: f64,
    pub drift: f64,
    /// What the peer counts, for each byte that arrives.
    pub counted: f64,
    pub ours: Vec<Sender>,
    pub theirs: Vec<Sender>,
    pub finder: RateFinder,
    /// Without it, the finder hears nothing: the yardstick for what TCP gets by itself.
    pub probing: bool,

    packet: f64,
    now: f64,
    clock_offset: f64,
    epoch: Instant,
    random: fastrand::Rng,
    /// Plait's queue: when each packet came, and from which sender.
    queue: VecDeque<(f64, usize)>,
    codel: Codel,
    credit: f64,
    held_back: bool,
    busy_until: f64,
    last_probe: f64,
    last_packet: f64,
    sent: f64,
    received: f64,
    reports: VecDeque<(f64, Report)>,
    seen: Seen,
}

/// What happened during one [`Network::run`].
#[derive(Default)]
pub struct Seen {
    /// Our share of the bottleneck's rate.
    pub share: f64,
    /// The share of the time with a pace.
    pub paced: f64,
    /// The wait at the bottleneck, at every tick, sorted.
    waits: Vec<f64>,
}

impl Seen {
    pub fn wait_ms(&self, percentile: usize) -> f64 {
        1e3 * self.waits[(self.waits.len() - 1) * percentile / 100]
    }
}

impl std::fmt::Debug for Seen {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (median, high) = (self.wait_ms(50), self.wait_ms(95));
        write!(formatter, "share {:.2}, paced {:.2}, wait {median:.1} ms, p95 {high:.1} ms", self.share, self.paced)
    }
}

impl Network {
    /// An idle path with a buffer of 200 ms, which has been probed for a few seconds.
    pub fn new(mbit: f64, round_trip_ms: f64) -> Self {
        let mut network = Self {
            rate: mbit * 1e6,
            delay: round_trip_ms / 2e3,
            buffer: 0.2,
            loss: 0.0,
            jitter: 0.0005,
            drift: 0.0,
            counted: 1.0,
            ours: Vec::new(),
            theirs: Vec::new(),
            finder: RateFinder::new(),
            probing: true,
            packet: 12e3 * (mbit / 50.0).max(1.0),
            now: 0.0,
            clock_offset: 123_456.0,
            epoch: Instant::now(),
            random: fastrand::Rng::with_seed(1),
            queue: VecDeque::new(),
            codel: Codel::default(),
            credit: 0.0,
            held_back: false,
            busy_until: 0.0,
            last_probe: f64::MIN,
            last_packet: f64::MIN,
            sent: 0.0,
            received: 0.0,
            reports: VecDeque::new(),
            seen: Seen::default(),
        };
        network.run(4.0);
        network
    }

    pub fn with(mut self, senders: Vec<Sender>) -> Self {
        self.ours = senders;
        self
    }

    /// The bottleneck does nothing for this long, as a radio or a busy CPU may.
    pub fn stall(&mut self, seconds: f64) {
        self.busy_until = self.busy_until.max(self.now) + seconds;
    }

    /// The peer counts from zero again, and its clock jumps.
    pub fn restart_peer(&mut self, clock_offset: f64) {
        (self.received, self.clock_offset) = (0.0, clock_offset);
    }

    pub fn run(&mut self, seconds: f64) -> Seen {
        for _ in 0..(seconds / TICK) as usize {
            self.now += TICK;
            while let Some((_, report)) = self.reports.pop_front_if(|(due, _)| *due <= self.now) {
                self.finder.handle_report(report, self.epoch + Duration::from_secs_f64(self.now));
            }
            // Or one side would always find the buffer's last free place taken.
            let mut steps = [Self::send_theirs, Self::send_probe, Self::send_ours];
            self.random.shuffle(&mut steps);
            steps.iter().for_each(|step| step(self));
            self.seen.waits.push((self.busy_until - self.now).max(0.0));
            self.seen.paced += f64::from(self.finder.rate().is_some()) * TICK / seconds;
        }
        let mut seen = std::mem::take(&mut self.seen);
        seen.share /= seconds;
        seen.waits.sort_by(f64::total_cmp);
        seen
    }

    fn send_theirs(&mut self) {
        for sender in 0..self.theirs.len() {
            for _ in 0..self.theirs[sender].poll(self.packet, self.now) {
                let arrived = self.cross(self.packet).is_some();
                let heard = self.busy_until.max(self.now) + 2.0 * self.delay;
                self.theirs[sender].handle_fate(arrived, heard);
            }
        }
    }

    fn send_ours(&mut self) {
        for (index, sender) in self.ours.iter_mut().enumerate() {
            self.queue.extend((0..sender.poll(self.packet, self.now)).map(|_| (self.now, index)));
        }
        let pace = self.finder.rate().map_or(f64::MAX, |rate| rate as f64);
        self.credit = (self.credit + pace * TICK).min(pace * 1e-3);
        while self.credit > 0.0
            && let Some((came, sender)) = self.queue.pop_front()
        {
            let wait = if self.queue.is_empty() { 0.0 } else { self.now - came };
            let mut arrived = false;
            if !self.codel.drops(wait, self.now) {
                (self.credit, self.sent, self.last_packet) =
                    (self.credit - self.packet, self.sent + self.packet, self.now);
                arrived = self.cross(self.packet).is_some();
            }
            if arrived {
                self.received += self.packet * self.counted;
                self.seen.share += self.packet / self.rate;
            }
            if let Some(sender) = self.ours.get_mut(sender) {
                sender.handle_fate(arrived, self.busy_until.max(self.now) + 2.0 * self.delay);
            }
        }
        self.held_back |= !self.queue.is_empty();
        if self.finder.rate().is_none() {
            self.credit = 0.0;
        }
    }

    fn send_probe(&mut self) {
        let busy = self.now - self.last_packet < IDLE_PROBE_INTERVAL;
        let interval = if busy { self.finder.probe_interval().as_secs_f64() } else { IDLE_PROBE_INTERVAL };
        // Timers are not exact. If they were, probes could fall in step with a flood and never find room.
        if !self.probing || self.now - self.last_probe < interval + self.random.f64() * 2.0 * TICK {
            return;
        }
        let held_back = std::mem::take(&mut self.held_back);
        (self.last_probe, self.sent, self.credit) = (self.now, self.sent + PROBE_BITS, self.credit - PROBE_BITS);
        let Some(arrival) = self.cross(PROBE_BITS) else { return };
        self.received += PROBE_BITS;
        let timed = arrival + self.jitter * self.random.f64();
        let report = Report {
            sent: self.epoch + Duration::from_secs_f64(self.now),
            received: Duration::from_secs_f64(self.clock_offset + timed * (1.0 + self.drift)),
            sent_bytes: self.sent as u64 / 8,
            received_bytes: self.received as u64 / 8,
            held_back,
        };
        if self.random.f64() >= self.loss {
            self.reports.push_back((timed + self.delay, report));
        }
    }

    /// When a packet arrives, if it does.
    fn cross(&mut self, bits: f64) -> Option<f64> {
        if self.busy_until - self.now > self.buffer {
            return None;
        }
        self.busy_until = self.busy_until.max(self.now) + bits / self.rate;
        (self.random.f64() >= self.loss).then_some(self.busy_until + self.delay)
    }
}

/// RFC 8289 in outline, with a hard limit for traffic that ignores it.
#[derive(Default)]
struct Codel {
    next_drop: Option<f64>,
    drops: u32,
}

impl Codel {
    fn drops(&mut self, wait: f64, now: f64) -> bool {
        if wait < 0.005 {
            *self = Self::default();
        } else if now >= *self.next_drop.get_or_insert(now + 0.1) {
            self.drops += 1;
            self.next_drop = Some(now + 0.1 / f64::from(self.drops).sqrt());
            return true;
        }
        wait > 0.5
    }
}

pub enum Sender {
    /// Sends at a rate in bit/s, come what may.
    Steady {
        rate: f64,
        owed: f64,
    },
    Tcp(Cubic),
}

pub fn steady(mbit: f64) -> Vec<Sender> {
    vec![Sender::Steady { rate: mbit * 1e6, owed: 0.0 }]
}

pub fn tcp(flows: usize) -> Vec<Sender> {
    (0..flows).map(|_| Sender::Tcp(Cubic { window: 10.0, ..Cubic::default() })).collect()
}

impl Sender {
    /// How many packets to send in this tick.
    fn poll(&mut self, packet: f64, now: f64) -> usize {
        match self {
            Self::Steady { rate, owed } => {
                let due = *owed + *rate * TICK / packet;
                *owed = due.fract();
                due as usize
            }
            Self::Tcp(cubic) => cubic.poll(now),
        }
    }

    fn handle_fate(&mut self, arrived: bool, heard: f64) {
        if let Self::Tcp(cubic) = self {
            cubic.fates.push_back((heard, arrived));
        }
    }
}

/// RFC 9438 in outline, with a slow start that ends only in loss.
#[derive(Default)]
pub struct Cubic {
    window: f64,
    in_flight: usize,
    /// When the sender hears of each packet, and whether it arrived.
    fates: VecDeque<(f64, bool)>,
    /// The time of the last reduction, and the window before it.
    reduced: Option<(f64, f64)>,
    reno: f64,
    /// Packets that were in flight at the last reduction, whose loss is no news.
    recovering: usize,
}

impl Cubic {
    fn poll(&mut self, now: f64) -> usize {
        while let Some((_, arrived)) = self.fates.pop_front_if(|(heard, _)| *heard <= now) {
            self.in_flight = self.in_flight.saturating_sub(1);
            if self.recovering > 0 {
                self.recovering -= 1;
            } else if !arrived {
                (self.reduced, self.recovering) = (Some((now, self.window)), self.in_flight);
                self.window = (0.7 * self.window).max(2.0);
                self.reno = self.window;
            } else if let Some((then, peak)) = self.reduced {
                self.reno += 0.53 / self.window;
                let cubic = peak + 0.4 * (now - then - (0.75 * peak).cbrt()).powi(3);
                self.window += ((cubic.max(self.reno) - self.window) / self.window).clamp(0.0, 0.5);
            } else {
                self.window += 1.0;
            }
        }
        let room = (self.window as usize).saturating_sub(self.in_flight);
        self.in_flight += room;
        room
    }
}
