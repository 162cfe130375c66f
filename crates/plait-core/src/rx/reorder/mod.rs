//! Puts a bonded or duplicated channel's packets back in order, and lets each through once.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::{drops::Dropped, wire::esp::ORDER_CYCLE, wire::replay::Window};

/// The bytes that all of a site's buffers may hold, and one alone. Past either, gaps are given up.
pub const SITE_BYTES: usize = 16 << 20;
pub const CHANNEL_BYTES: usize = 8 << 20;
/// The widest gap that is waited for, in packets.
pub const MAX_SPAN: u64 = 16_384;
pub const MAX_HOLD: Duration = Duration::from_millis(300);

/// A lane counts as in use for this long after its last packet.
const LANE_MEMORY: Duration = Duration::from_secs(1);
const MAX_LANES: usize = 256;
const SPARE_BUFFERS: usize = 256;

pub struct Reorder {
    /// The next packet due, on a count that does not wrap.
    next: u64,
    /// From `next` on.
    held: VecDeque<Option<Vec<u8>>>,
    /// The arrivals of held packets, oldest first.
    arrivals: VecDeque<(u64, Instant)>,
    seen: Box<Window<1024>>,
    lanes: Vec<Lane>,
    spare: Vec<Vec<u8>>,
    bytes: usize,
    site_bytes: Arc<AtomicUsize>,
    hold: Duration,
    /// Added to `hold` after packets came too late, and when that last was.
    extra: (Duration, Option<Instant>),
}

struct Lane {
    id: u64,
    last: u64,
    at: Instant,
}

impl Reorder {
    /// `first` is the sender's next order number.
    pub fn new(first: u32, site_bytes: Arc<AtomicUsize>) -> Self {
        Self {
            next: ORDER_CYCLE + u64::from(first.max(1)),
            held: VecDeque::new(),
            arrivals: VecDeque::new(),
            seen: Box::default(),
            lanes: Vec::new(),
            spare: Vec::new(),
            bytes: 0,
            site_bytes,
            hold: Duration::from_millis(20),
            extra: (Duration::ZERO, None),
        }
    }

    /// Sets how long a packet waits for earlier ones: the most by which the paths' delays may differ.
    pub fn set_hold(&mut self, hold: Duration) {
        self.hold = hold;
    }

    /// Takes the packet that came on `lane`. An empty one only fills its place, for a packet that was filtered out.
    pub fn push(
        &mut self,
        order: u32,
        lane: u64,
        packet: &[u8],
        now: Instant,
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<(), Dropped> {
        let ahead = (u64::from(order) + ORDER_CYCLE - self.next % ORDER_CYCLE) % ORDER_CYCLE;
        let number = if ahead < ORDER_CYCLE / 2 { self.next + ahead } else { self.next + ahead - ORDER_CYCLE };
        self.note_lane(lane, number, now);
        let fresh = self.seen.insert(number);
        if fresh && number < self.next {
            self.extra = ((self.extra.0 + Duration::from_millis(2)).min(MAX_HOLD), Some(now));
            deliver(packet);
        } else if fresh {
            self.skip_to((number + 1).saturating_sub(MAX_SPAN), deliver);
            self.place(number, packet, now, deliver);
        }
        self.handle_timeout(now, deliver);
        if fresh { Ok(()) } else { Err(Dropped::Duplicate) }
    }

    /// Gives up the gaps that will not fill, or that cannot be waited for.
    pub fn handle_timeout(&mut self, now: Instant, deliver: &mut impl FnMut(&[u8])) {
        if self.extra.1.is_some_and(|late| now > late + LANE_MEMORY) {
            self.extra = (self.extra.0 / 2, (!self.extra.0.is_zero()).then_some(now));
        }
        // Each lane keeps its own order, so a number that all have passed is lost. One lane alone proves nothing:
        // the sender may just have begun to use another.
        if !self.held.is_empty() && self.lanes.len() > 1 && self.extra.0.is_zero() {
            let passed = self.lanes.iter().map(|lane| lane.last).min().unwrap_or(0);
            self.skip_to(passed, deliver);
        }
        while let Some(&(number, at)) = self.arrivals.front() {
            let full = self.bytes > CHANNEL_BYTES || self.site_bytes.load(Relaxed) > SITE_BYTES;
            if number >= self.next && !full && now < self.deadline(number, at) {
                break;
            }
            self.arrivals.pop_front();
            self.skip_to(number, deliver);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.arrivals.front().map(|(number, at)| self.deadline(*number, *at))
    }

    /// A lane that is behind but still delivering has a queue, and the missing packets may be in it.
    fn deadline(&self, number: u64, arrived: Instant) -> Instant {
        let behind = self.lanes.iter().filter(|lane| lane.last < number).map(|lane| lane.at);
        (behind.fold(arrived, Instant::max) + self.hold + self.extra.0).min(arrived + MAX_HOLD)
    }

    fn note_lane(&mut self, id: u64, last: u64, at: Instant) {
        self.lanes.retain(|lane| lane.id != id && at < lane.at + LANE_MEMORY);
        if self.lanes.len() < MAX_LANES {
            self.lanes.push(Lane { id, last, at });
        }
    }

    fn place(&mut self, number: u64, packet: &[u8], now: Instant, deliver: &mut impl FnMut(&[u8])) {
        let index = (number - self.next) as usize;
        if index == 0 {
            deliver(packet);
            return self.skip_to(number + 1, deliver);
        }
        if self.held.len() <= index {
            self.held.resize(index + 1, None);
        }
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.extend_from_slice(packet);
        self.bytes += copy.capacity();
        self.site_bytes.fetch_add(copy.capacity(), Relaxed);
        self.held[index] = Some(copy);
        self.arrivals.push_back((number, now));
    }

    /// Delivers what is held before `number`, and all that follows it without a gap.
    fn skip_to(&mut self, number: u64, deliver: &mut impl FnMut(&[u8])) {
        while self.held.front().is_some_and(|front| front.is_some() || self.next < number) {
            self.next += 1;
            let Some(mut packet) = self.held.pop_front().flatten() else { continue };
            deliver(&packet);
            self.bytes -= packet.capacity();
            self.site_bytes.fetch_sub(packet.capacity(), Relaxed);
            if self.spare.len() < SPARE_BUFFERS {
                packet.clear();
                self.spare.push(packet);
            }
        }
        self.next = self.next.max(number);
    }
}

impl Drop for Reorder {
    fn drop(&mut self) {
        self.site_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests;
