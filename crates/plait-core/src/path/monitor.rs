//! Liveness, delay and loss of one path over one transport.
//!
//! Every frame carries its sender's count of packets received. A count that has moved proves both directions at once,
//! however long the queues are; so a deep queue is not death, and a path that works one way only is.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    api::handover::{self, Reader, Writer, count, duration},
    path::congestion::Feedback,
    rx::shared::Arrival,
    wire::frame::{Probe, Purpose},
};

/// Between probes under traffic, and while an answer is overdue.
pub const BUSY_INTERVAL: Duration = Duration::from_millis(50);
/// How long data may keep arriving with no frame among it: a full queue can drop many in a row.
const DATA_GRACE: Duration = Duration::from_secs(5);
const MIN_UNANSWERED: u32 = 4;
const MAX_PENDING: usize = 256;
/// A least delay is forgotten after two of these, so that a longer route becomes the base.
const BASE_WINDOW: Duration = Duration::from_secs(30);

/// How often a path is probed just now, and how soon it is given up.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    /// Between probes while it is up.
    pub interval: Duration,
    /// The most between probes while it is down.
    pub retry: Duration,
    /// The silence that is death.
    pub timeout: Duration,
    /// While the peer's probes stand in for this site's: the most between its own, which measure the round trip.
    pub passive: Option<Duration>,
}

pub struct Monitor {
    epoch: u32,
    started: Instant,
    up: bool,
    /// When `up` last changed.
    since: Instant,
    sent_packets: u64,
    sent_bytes: u64,
    next_id: u32,
    pending: VecDeque<Pending>,
    last_probe: Option<Instant>,
    last_frame: Instant,
    last_echo: Instant,
    last_data: Instant,
    last_proof: Instant,
    /// The first probe since the last proof, and how many there have been.
    unanswered: Option<(Instant, u32)>,
    /// The peer's epoch, and its count of packets received.
    peer: Option<(u32, u32)>,
    rtt: Option<Duration>,
    round_trip: Delay,
    pub outward: Direction,
    pub inward: Direction,
}

struct Pending {
    id: u32,
    sent: Instant,
    packets: u64,
    bytes: u64,
    held_back: bool,
}

impl Monitor {
    /// `epoch` should be random.
    pub fn new(epoch: u32, now: Instant) -> Self {
        Self {
            epoch,
            started: now,
            up: false,
            since: now,
            sent_packets: 0,
            sent_bytes: 0,
            next_id: 0,
            pending: VecDeque::new(),
            last_probe: None,
            last_frame: now,
            last_echo: now,
            last_data: now,
            last_proof: now,
            unanswered: None,
            peer: None,
            rtt: None,
            round_trip: Delay::default(),
            outward: Direction::default(),
            inward: Direction::default(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.up
    }

    /// When the path last came up or went down, or was last [retried](Self::retry).
    pub fn since(&self) -> Instant {
        self.since
    }

    pub fn last_echo(&self) -> Instant {
        self.last_echo
    }

    pub fn rtt(&self) -> Option<Duration> {
        self.rtt
    }

    pub fn base_rtt(&self) -> Option<Duration> {
        self.round_trip.least().map(|micros| Duration::from_micros(micros.max(0) as u64))
    }

    /// Counts outer packets, probes among them.
    pub fn count_sent(&mut self, packets: usize, bytes: usize) {
        self.sent_packets += packets as u64;
        self.sent_bytes += bytes as u64;
    }

    pub fn handle_data(&mut self, now: Instant) {
        self.last_data = now;
    }

    /// Something has changed, so a path that is down is probed at once, and as if it had just gone down.
    pub fn retry(&mut self, now: Instant) {
        if !self.up {
            (self.since, self.last_probe, self.unanswered) = (now, None, None);
        }
    }

    /// The path cannot carry anything, as when it has no keys.
    pub fn declare_down(&mut self, now: Instant) {
        if self.up {
            (self.up, self.since, self.unanswered) = (false, now, None);
        }
    }

    /// A frame with the path's counts as they were at `arrival`.
    pub fn frame(&self, purpose: Purpose, id: u32, arrival: Arrival) -> Probe {
        Probe {
            is_echo: false,
            purpose,
            refresh: false,
            idle_seconds: 0,
            id,
            epoch: self.epoch,
            clock: self.micros(arrival.at) as u64,
            sent_packets: self.sent_packets as u32,
            received_packets: arrival.packets as u32,
            received_bytes: arrival.bytes,
        }
    }

    /// Records a probe of the path, and returns its id.
    pub fn start_probe(&mut self, held_back: bool, now: Instant) -> u32 {
        let (first, count) = self.unanswered.unwrap_or((now, 0));
        (self.unanswered, self.last_probe) = (Some((first, count.saturating_add(1))), Some(now));
        self.next_id = self.next_id.wrapping_add(1);
        if self.pending.len() == MAX_PENDING {
            self.pending.pop_front();
        }
        let (id, packets, bytes) = (self.next_id, self.sent_packets, self.sent_bytes);
        self.pending.push_back(Pending { id, sent: now, packets, bytes, held_back });
        id
    }

    /// Takes any probe or echo. The echo of a path probe gives feedback for the rate finder.
    pub fn handle_frame(&mut self, frame: &Probe, arrival: Arrival) -> Option<Feedback> {
        let now = arrival.at;
        (self.last_frame, self.last_echo) = (now, if frame.is_echo { now } else { self.last_echo });
        let known = self.peer.filter(|(epoch, _)| *epoch == frame.epoch);
        if known.is_none() {
            (self.outward, self.inward) = Default::default();
        }
        let moved = known.is_some_and(|(_, count)| frame.received_packets.wrapping_sub(count) as i32 > 0);
        if moved || known.is_none() {
            self.peer = Some((frame.epoch, frame.received_packets));
        }
        if self.up && (moved || frame.is_echo) {
            (self.last_proof, self.unanswered) = (now, None);
        }
        if !self.up && !frame.is_echo && self.last_probe.is_some_and(|last| now > last + BUSY_INTERVAL) {
            self.last_probe = None;
        }
        if frame.purpose != Purpose::PATH {
            return None;
        }
        self.inward.delay.add(self.micros(now).wrapping_sub(frame.clock as i64), now);
        self.inward.count(frame.sent_packets, arrival.packets as u32, now);
        let position = self.pending.iter().position(|pending| frame.is_echo && pending.id == frame.id)?;
        let held_back = self.pending.iter().take(position + 1).any(|pending| pending.held_back);
        let probe = self.pending.drain(..=position).next_back()?;
        let rtt = now.saturating_duration_since(probe.sent);
        if !self.up {
            (self.up, self.since, self.last_proof, self.unanswered, self.rtt) = (true, now, now, None, None);
            (self.outward, self.inward) = Default::default();
        }
        self.rtt = Some(self.rtt.map_or(rtt, |smoothed| (smoothed * 3 + rtt) / 4));
        self.round_trip.add(rtt.as_micros() as i64, now);
        self.outward.delay.add((frame.clock as i64).wrapping_sub(self.micros(probe.sent)), now);
        self.outward.count(probe.packets as u32, frame.received_packets, now);
        let (received, received_bytes) = (Duration::from_micros(frame.clock), frame.received_bytes);
        let (sent_bytes, sent_packets, received_packets) = (probe.bytes, probe.packets as u32, frame.received_packets);
        Some(Feedback {
            sent: probe.sent,
            received,
            sent_bytes,
            received_bytes,
            sent_packets,
            received_packets,
            held_back,
        })
    }

    pub fn handle_timeout(&mut self, timing: &Timing, now: Instant) {
        if self.deadline(timing).is_some_and(|deadline| now >= deadline) {
            self.declare_down(now);
        }
    }

    /// When the next probe is due.
    pub fn next_probe(&self, timing: &Timing) -> Instant {
        let Some(last) = self.last_probe else { return self.since };
        match self.unanswered {
            _ if !self.up => last + (last.saturating_duration_since(self.since) / 4).clamp(BUSY_INTERVAL, timing.retry),
            Some((first, _)) => (last + timing.interval).min((last + BUSY_INTERVAL).max(first + self.answer_time())),
            None => (last.max(self.last_proof) + timing.interval).min(last + timing.passive.unwrap_or(timing.interval)),
        }
    }

    /// When the path dies, unless something is heard.
    pub fn deadline(&self, timing: &Timing) -> Option<Instant> {
        let (first, _) = self.unanswered.filter(|(_, count)| self.up && *count >= MIN_UNANSWERED)?;
        // While proofs came in a stream, more were on their way. After a pause, the first takes a round trip.
        let streaming = first < self.last_proof + 2 * BUSY_INTERVAL && timing.interval <= BUSY_INTERVAL;
        let deadline = first + timing.timeout + if streaming { Duration::ZERO } else { self.answer_time() };
        // Jitter grows with the queue, and so must the timeout.
        let queue = self.rtt.zip(self.base_rtt()).map_or(Duration::ZERO, |(rtt, base)| rtt.saturating_sub(base));
        let deadline = (deadline + queue / 2).max(self.last_proof + self.answer_time());
        let only_data = self.last_data > self.last_frame + timing.timeout / 2;
        Some(if only_data {
            deadline.max(self.last_data + timing.timeout).min(deadline + DATA_GRACE)
        } else {
            deadline
        })
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.up && self.unanswered.is_some_and(|(first, _)| now >= first + self.answer_time())
    }

    /// After this, an answer is overdue.
    pub fn answer_time(&self) -> Duration {
        self.rtt.unwrap_or(Duration::from_millis(100)) * 5 / 4 + BUSY_INTERVAL
    }

    pub(crate) fn export(&self, writer: &Writer) -> handover::Monitor {
        handover::Monitor {
            epoch: self.epoch,
            started: writer.moment(self.started),
            up: self.up,
            since: writer.moment(self.since),
            sent_packets: self.sent_packets,
            sent_bytes: self.sent_bytes,
            next_id: self.next_id,
            peer: self.peer,
            rtt_micros: self.rtt.map(handover::micros),
            least_micros: [&self.round_trip, &self.outward.delay, &self.inward.delay].map(Delay::least),
            losses: [&self.outward, &self.inward].map(|direction| (direction.sent as f32, direction.lost as f32)),
        }
    }

    /// The probes that were under way are forgotten: their answers have waited for the takeover, and not in the path.
    pub(crate) fn import(state: &handover::Monitor, reader: &Reader<'_>, now: Instant) -> Self {
        let delay =
            |least: Option<i64>| Delay { latest: least.unwrap_or(0), window: least.map(|it| (it, now)), earlier: None };
        let direction = |least, (sent, lost): (f32, f32)| Direction {
            delay: delay(least),
            sent: sent.clamp(0.0, 1e12).into(),
            lost: lost.clamp(-1e12, 1e12).into(),
            ..Direction::default()
        };
        let [round_trip, outward, inward] = state.least_micros;
        Self {
            started: reader.instant(state.started),
            up: state.up,
            since: reader.instant(state.since).min(now),
            sent_packets: count(state.sent_packets),
            sent_bytes: count(state.sent_bytes),
            next_id: state.next_id,
            peer: state.peer,
            rtt: state.rtt_micros.map(duration),
            round_trip: delay(round_trip.map(|least| least.clamp(0, u32::MAX.into()))),
            outward: direction(outward, state.losses[0]),
            inward: direction(inward, state.losses[1]),
            ..Self::new(state.epoch, now)
        }
    }

    fn micros(&self, at: Instant) -> i64 {
        at.saturating_duration_since(self.started).as_micros() as i64
    }
}

/// Delay and loss one way.
#[derive(Default)]
pub struct Direction {
    delay: Delay,
    /// The counts of packets sent and received at the last report.
    last: Option<(u32, u32, Instant)>,
    /// Sums that fade.
    sent: f64,
    lost: f64,
    newly_lost: bool,
}

impl Direction {
    /// The share of packets lost, over the last two seconds or two hundred packets, whichever is more.
    pub fn loss(&self) -> f64 {
        if self.sent > 0.0 { (self.lost / self.sent).clamp(0.0, 1.0) } else { 0.0 }
    }

    /// The same, once there have been enough packets to judge by.
    pub fn settled_loss(&self) -> f64 {
        if self.sent >= 40.0 { self.loss() } else { 0.0 }
    }

    /// The delay above the least seen; the clocks need not agree.
    pub fn queue(&self) -> Duration {
        let above = self.delay.least().map_or(0, |least| self.delay.latest.saturating_sub(least));
        Duration::from_micros(above.max(0) as u64)
    }

    /// Whether a packet has been lost since this was last asked.
    pub fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.newly_lost)
    }

    fn count(&mut self, sent: u32, received: u32, now: Instant) {
        let Some((was_sent, was_received, at)) = self.last.replace((sent, received, now)) else { return };
        let more = |count: u32, before: u32| f64::from(count.wrapping_sub(before) as i32);
        let (sent, received) = (more(sent, was_sent), more(received, was_received));
        let fade = (-(now.saturating_duration_since(at).as_secs_f64() / 2.0).min(sent.max(0.0) / 200.0)).exp();
        (self.sent, self.lost) = (self.sent * fade + sent, self.lost * fade + sent - received);
        self.newly_lost |= sent > received;
    }
}

/// Microseconds, with any offset.
#[derive(Default)]
struct Delay {
    latest: i64,
    /// The least in the present window, which began at the time given, and in the one before.
    window: Option<(i64, Instant)>,
    earlier: Option<i64>,
}

impl Delay {
    fn add(&mut self, micros: i64, now: Instant) {
        self.latest = micros;
        match &mut self.window {
            Some((least, start)) if now < *start + BASE_WINDOW => *least = micros.min(*least),
            window => self.earlier = window.replace((micros, now)).map(|(least, _)| least),
        }
    }

    fn least(&self) -> Option<i64> {
        self.window.map(|(least, _)| least).into_iter().chain(self.earlier).min()
    }
}
