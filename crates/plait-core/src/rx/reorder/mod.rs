//! Puts a channel's numbered packets back in order, lets each through once, and asks again for those that were lost.
//!
//! A gap is first waited for as long as the paths' delays may differ. It then counts as lost, and is either given up or,
//! with repair, requested.

mod flows;
mod handover;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use self::flows::Flows;
use crate::{
    drops::Dropped,
    wire::{esp::ORDER_CYCLE, frame::Gap, headers::Headers, replay::Window},
};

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
/// How often gaps are looked at that may yet fill by themselves.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);
/// Requests go in pairs, this far apart at least, so that one more loss does not cost a round trip.
const PAIR_SPACING: Duration = Duration::from_millis(3);
/// A short path has time for more tries before TCP's timers notice.
const LEAST_PATIENCE: Duration = Duration::from_millis(80);
const MOST_PATIENCE: Duration = Duration::from_secs(3);
const MAX_REQUESTS: u32 = 8;

/// How a buffer waits.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// The most by which the paths' delays may differ.
    pub hold: Duration,
    /// How long a request takes to be answered; `None` with no repair.
    pub round_trip: Option<Duration>,
    /// Whether each flow keeps to one lane, so that it need not wait for the others.
    pub by_flow: bool,
}

/// What became of the packets that counted as lost.
#[derive(Default)]
pub struct Tally {
    pub repaired: AtomicU64,
    pub given_up: AtomicU64,
}

pub struct Reorder {
    /// The next packet due, on a count that does not wrap.
    next: u64,
    /// From `next` on. An empty packet only fills its place.
    held: VecDeque<Option<Vec<u8>>>,
    /// Oldest first. Any may have filled since.
    holes: VecDeque<Hole>,
    /// These two are made at the first packet, since most channels of most peers are idle.
    seen: Option<Box<Window<1024>>>,
    flows: Option<Box<Flows>>,
    lanes: Vec<Lane>,
    spare: Vec<Vec<u8>>,
    bytes: usize,
    site_bytes: Arc<AtomicUsize>,
    tally: Arc<Tally>,
    pub terms: Terms,
    /// Added to the hold after packets came too late, and when that last was.
    extra: (Duration, Option<Instant>),
    request_at: Option<Instant>,
    /// All that is missing before this has been requested.
    requested: u64,
}

struct Hole {
    numbers: Range<u64>,
    opened: Instant,
    /// When it was first requested, and how often it has been.
    lost: Option<Instant>,
    requests: u32,
}

struct Lane {
    id: u64,
    last: u64,
    at: Instant,
}

/// One packet, as it came.
#[derive(Clone, Copy)]
pub struct Numbered<'a> {
    pub order: u32,
    pub lane: u64,
    /// Empty if it was filtered out.
    pub packet: &'a [u8],
    pub headers: Option<&'a Headers>,
}

impl Reorder {
    /// `first` is the sender's next order number.
    pub fn new(first: u32, site_bytes: Arc<AtomicUsize>, tally: Arc<Tally>) -> Self {
        Self {
            next: ORDER_CYCLE + u64::from(first.max(1)),
            held: VecDeque::new(),
            holes: VecDeque::new(),
            seen: None,
            flows: None,
            lanes: Vec::new(),
            spare: Vec::new(),
            bytes: 0,
            site_bytes,
            tally,
            terms: Terms::default(),
            extra: (Duration::ZERO, None),
            request_at: None,
            requested: 0,
        }
    }

    pub fn push(
        &mut self,
        arrival: Numbered<'_>,
        now: Instant,
        deliver: &mut impl FnMut(&[u8]),
    ) -> Result<(), Dropped> {
        let Numbered { order, lane, packet, headers } = arrival;
        let number = self.unwrap(order);
        self.note_lane(lane, number, now);
        let fresh = self.seen.get_or_insert_default().insert(number);
        if fresh && number < self.next {
            if self.terms.round_trip.is_none() {
                self.extra = ((self.extra.0 + Duration::from_millis(2)).min(MAX_HOLD), Some(now));
            }
            deliver(packet);
        } else if fresh {
            self.skip_to((number + 1).saturating_sub(MAX_SPAN), deliver);
            if number < self.requested {
                self.tally.repaired.fetch_add(1, Relaxed);
            }
            let passes = headers
                .filter(|_| self.terms.by_flow)
                .is_some_and(|headers| self.flows.get_or_insert_default().may_pass(packet, headers, number, self.next));
            let passes = passes || number == self.next;
            if passes {
                deliver(packet);
            }
            self.place(number, if passes { &[] } else { packet }, now, deliver);
        }
        self.handle_timeout(now, deliver);
        if fresh { Ok(()) } else { Err(Dropped::Duplicate) }
    }

    /// The sender will not fill this gap.
    pub fn handle_skip(&mut self, Gap { first, count }: Gap, deliver: &mut impl FnMut(&[u8])) {
        let first = self.unwrap(first);
        for place in self.held.range_mut(self.places(&(first..first + u64::from(count)))).filter(|it| it.is_none()) {
            *place = Some(Vec::new());
            self.tally.given_up.fetch_add(1, Relaxed);
        }
        self.skip_to(self.next, deliver);
    }

    /// Gives up the gaps that will not fill, or that cannot be waited for.
    pub fn handle_timeout(&mut self, now: Instant, deliver: &mut impl FnMut(&[u8])) {
        if self.extra.1.is_some_and(|late| now > late + LANE_MEMORY) {
            self.extra = (self.extra.0 / 2, (!self.extra.0.is_zero()).then_some(now));
        }
        if !self.held.is_empty() && self.terms.round_trip.is_none() {
            self.skip_to(self.passed(), deliver);
        }
        while let Some(hole) = self.holes.front() {
            let full = self.bytes > CHANNEL_BYTES || self.site_bytes.load(Relaxed) > SITE_BYTES;
            if hole.numbers.end > self.next && !full && now < self.give_up_at(hole) {
                return;
            }
            self.skip_to(hole.numbers.end, deliver);
            self.holes.pop_front();
        }
        self.request_at = None;
    }

    /// Adds what is to be requested now to `gaps`.
    pub fn poll_requests(&mut self, gaps: &mut Vec<Gap>, now: Instant) {
        let Some(round_trip) = self.request_at.take_if(|due| *due <= now).and(self.terms.round_trip) else { return };
        let (passed, patience) = (self.passed(), self.patience());
        let due = |lost: Instant, requests: u32| {
            let after = round_trip * (requests / 2) + PAIR_SPACING.max(round_trip / 8) * (requests % 2);
            (requests < MAX_REQUESTS && (requests < 2 || after + round_trip <= patience)).then(|| lost + after)
        };
        for index in 0..self.holes.len() {
            let hole = &self.holes[index];
            let is_lost = || hole.numbers.end <= passed || now >= self.overdue_at(hole);
            let Some(lost) = hole.lost.or_else(|| is_lost().then_some(now)) else {
                // No later one can be lost yet either.
                self.request_at = self.request_at.into_iter().chain([now + CHECK_INTERVAL]).min();
                return;
            };
            let mut requests = hole.requests;
            if due(lost, requests).is_some_and(|due| due <= now) {
                requests = if self.list_missing(&hole.numbers, gaps) { requests + 1 } else { MAX_REQUESTS };
                self.requested = self.requested.max(hole.numbers.end);
            }
            (self.holes[index].lost, self.holes[index].requests) = (Some(lost), requests);
            let again = due(lost, requests).map(|due| due.max(now + CHECK_INTERVAL));
            self.request_at = self.request_at.into_iter().chain(again).min();
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let give_up = self.give_up_at(self.holes.front()?);
        Some(self.request_at.map_or(give_up, |request| request.min(give_up)))
    }

    /// Frees what a gap has left behind.
    pub fn trim(&mut self) {
        if self.held.is_empty() {
            (self.held, self.spare) = Default::default();
        }
    }

    fn unwrap(&self, order: u32) -> u64 {
        let ahead = (u64::from(order) + ORDER_CYCLE - self.next % ORDER_CYCLE) % ORDER_CYCLE;
        if ahead < ORDER_CYCLE / 2 { self.next + ahead } else { self.next + ahead - ORDER_CYCLE }
    }

    /// Where those of `numbers` lie in `held` that it spans.
    fn places(&self, numbers: &Range<u64>) -> Range<usize> {
        let place = |number: u64| number.saturating_sub(self.next).min(self.held.len() as u64) as usize;
        place(numbers.start)..place(numbers.end)
    }

    /// Says whether any is.
    fn list_missing(&self, numbers: &Range<u64>, gaps: &mut Vec<Gap>) -> bool {
        let (before, mut previous) = (gaps.len(), None);
        for place in self.places(numbers).filter(|place| self.held[*place].is_none()) {
            match gaps.last_mut().filter(|_| previous.is_some_and(|previous| previous + 1 == place)) {
                Some(gap) => gap.count += 1,
                None => gaps.push(Gap { first: ((self.next + place as u64 - 1) % ORDER_CYCLE + 1) as u32, count: 1 }),
            }
            previous = Some(place);
        }
        gaps.len() > before
    }

    /// Each lane keeps its own order, so a number that all have passed is lost. Where a flow may take any lane, one
    /// alone proves nothing: the sender may just have begun to use another.
    fn passed(&self) -> u64 {
        let is_proof = (self.lanes.len() > 1 || self.terms.by_flow) && self.extra.0.is_zero();
        self.lanes.iter().map(|lane| lane.last).min().filter(|_| is_proof).unwrap_or(0)
    }

    /// A lane that is behind but still delivering has a queue, and the missing packets may be in it.
    fn overdue_at(&self, hole: &Hole) -> Instant {
        let behind = self.lanes.iter().filter(|lane| lane.last < hole.numbers.end).map(|lane| lane.at);
        (behind.fold(hole.opened, Instant::max) + self.terms.hold + self.extra.0).min(hole.opened + MAX_HOLD)
    }

    fn give_up_at(&self, hole: &Hole) -> Instant {
        hole.lost.unwrap_or_else(|| self.overdue_at(hole)) + self.patience()
    }

    fn patience(&self) -> Duration {
        self.terms.round_trip.map_or(Duration::ZERO, patience)
    }

    fn note_lane(&mut self, id: u64, number: u64, at: Instant) {
        // A packet that is sent again has an old number.
        let last = self.lanes.iter().find(|lane| lane.id == id).map_or(number, |lane| lane.last.max(number));
        self.lanes.retain(|lane| lane.id != id && at < lane.at + LANE_MEMORY);
        if self.lanes.len() < MAX_LANES {
            self.lanes.push(Lane { id, last, at });
        }
    }

    fn place(&mut self, number: u64, packet: &[u8], now: Instant, deliver: &mut impl FnMut(&[u8])) {
        let index = (number - self.next) as usize;
        if index == 0 {
            self.held.pop_front();
            self.next += 1;
            return self.skip_to(self.next, deliver);
        }
        if index > self.held.len() {
            let numbers = self.next + self.held.len() as u64..number;
            self.holes.push_back(Hole { numbers, opened: now, lost: None, requests: 0 });
            let request_at = self.terms.round_trip.map(|_| now + CHECK_INTERVAL);
            self.request_at = self.request_at.into_iter().chain(request_at).min();
        }
        if self.held.len() <= index {
            self.held.resize(index + 1, None);
        }
        let mut copy = if packet.is_empty() { Vec::new() } else { self.spare.pop().unwrap_or_default() };
        copy.extend_from_slice(packet);
        self.bytes += copy.capacity();
        self.site_bytes.fetch_add(copy.capacity(), Relaxed);
        self.held[index] = Some(copy);
    }

    /// Delivers what is held before `number`, and all that follows it without a gap.
    fn skip_to(&mut self, number: u64, deliver: &mut impl FnMut(&[u8])) {
        while self.held.front().is_some_and(|front| front.is_some() || self.next < number) {
            self.next += 1;
            let Some(mut packet) = self.held.pop_front().flatten() else {
                self.tally.given_up.fetch_add(1, Relaxed);
                continue;
            };
            if packet.is_empty() {
                continue;
            }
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

/// How long a gap is waited for after its first request: time for a second pair, and for its answer.
pub fn patience(round_trip: Duration) -> Duration {
    (round_trip * 5 / 2).clamp(LEAST_PATIENCE, MOST_PATIENCE)
}

impl Drop for Reorder {
    fn drop(&mut self) {
        self.site_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
