//! How many packets a path loses, from the counts in its probes.
//!
//! A probe may be read before packets that arrived ahead of it, which then seem lost for a moment. So a packet counts as
//! lost only once later probes agree.

use std::collections::VecDeque;

use super::history::{Feedback, History};

/// The probes that must agree for a pace to act on a loss, and for the path to count as lossy.
const SETTLE: usize = 3;
const CONFIRM: usize = 8;
const KEPT: usize = 160;
/// The seconds over which the share lost is averaged.
const SHARE_MEMORY: f64 = 2.0;
/// A loss with no queue fades over so many packets, or so many seconds.
const CALM_PACKETS: f64 = 30e3;
const CALM_SECONDS: f64 = 180.0;

/// The totals at one probe.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub sent_at: f64,
    pub arrived_at: f64,
    pub packets: f64,
    pub lost: f64,
    pub delivered_bits: f64,
    /// The longest queue around that time.
    pub queue: f64,
}

impl Point {
    pub fn delivery_rate(&self, since: &Self) -> f64 {
        (self.delivered_bits - since.delivered_bits) / (self.arrived_at - since.arrived_at).max(1e-3)
    }

    pub fn share_lost(&self, since: &Self) -> f64 {
        ((self.lost - since.lost) / (self.packets - since.packets).max(1.0)).clamp(0.0, 1.0)
    }
}

#[derive(Debug, Default)]
pub struct LossMeter {
    last: Option<Feedback>,
    raw: VecDeque<Point>,
    settled: VecDeque<Point>,
    /// Fading sums.
    packets: f64,
    lost: f64,
    bits: f64,
    calm_lost: f64,
    confirmed: f64,
}

impl LossMeter {
    /// Call it once `history` has the feedback. Returns the last two points, if a new one has settled.
    pub fn record(&mut self, feedback: Feedback, history: &History) -> Option<(Point, Point)> {
        let last = self.last.replace(feedback)?;
        let more = |count: u32, before: u32| f64::from(count.wrapping_sub(before).cast_signed());
        let (sent, received) =
            (more(feedback.sent_packets, last.sent_packets), more(feedback.received_packets, last.received_packets));
        // A peer that has restarted counts anew.
        let bytes =
            feedback.received_bytes.checked_sub(last.received_bytes).filter(|_| sent >= 0.0 && received >= 0.0)?;
        let previous = self.raw.back().copied().unwrap_or_default();
        self.raw.drain(..self.raw.len().saturating_sub(CONFIRM));
        self.raw.push_back(Point {
            sent_at: history.latest(),
            arrived_at: history.latest_arrival(),
            packets: previous.packets + sent,
            lost: previous.lost + sent - received,
            delivered_bits: previous.delivered_bits + 8.0 * bytes as f64,
            queue: history.queue(),
        });

        let (confirmed, seconds) = (self.agreed(CONFIRM)?, history.latest() - previous.sent_at);
        self.calm_lost *= (-sent / CALM_PACKETS - seconds / CALM_SECONDS).exp();
        if confirmed.lost > self.confirmed && confirmed.queue < history.tolerance(history.send_rate()) {
            self.calm_lost += (confirmed.lost - self.confirmed).min(2.0);
        }
        // Packets that turn up after all were waiting for the peer's CPU.
        self.calm_lost = (self.calm_lost - (self.confirmed - confirmed.lost).max(0.0)).max(0.0);
        self.confirmed = confirmed.lost;

        let (before, point) = (self.settled.back().copied(), self.agreed(SETTLE)?);
        self.settled.drain(..self.settled.len().saturating_sub(KEPT));
        self.settled.push_back(point);
        let before = before?;
        let fade = ((before.sent_at - point.sent_at) / SHARE_MEMORY).exp();
        self.packets = self.packets * fade + point.packets - before.packets;
        self.lost = self.lost * fade + point.lost - before.lost;
        self.bits = self.bits * fade + point.delivered_bits - before.delivered_bits;
        Some((before, point))
    }

    /// Whether it has lately lost packets while it had no queue.
    pub fn is_lossy(&self) -> bool {
        self.calm_lost >= 0.5
    }

    /// As if it had just lost a packet with no queue.
    pub fn assume_lossy(&mut self) {
        self.calm_lost = 1.0;
    }

    pub fn share(&self) -> f64 {
        (self.lost / self.packets.max(1.0)).clamp(0.0, 1.0)
    }

    /// The mean of those lately delivered, in bytes.
    pub fn packet_size(&self) -> f64 {
        self.bits / 8.0 / (self.packets - self.lost).max(1.0)
    }

    /// Over at least the last `seconds`, as far as they are remembered.
    pub fn delivery_rate(&self, seconds: f64) -> f64 {
        let Some(last) = self.settled.back() else { return 0.0 };
        let first = self.settled.partition_point(|point| point.sent_at <= last.sent_at - seconds);
        last.delivery_rate(&self.settled[first.saturating_sub(1)])
    }

    /// The earliest of the last `count` probes, with the least loss that any of them shows.
    fn agreed(&self, count: usize) -> Option<Point> {
        let first = self.raw.len().saturating_sub(count);
        let lost = self.raw.range(first..).map(|point| point.lost).reduce(f64::min)?;
        let queue =
            self.raw.range(first.saturating_sub(1)..).take(SETTLE + 1).map(|point| point.queue).reduce(f64::max)?;
        Some(Point { lost, queue, ..self.raw[first] })
    }
}
