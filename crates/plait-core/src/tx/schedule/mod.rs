//! Chooses which of a peer's channels sends next on a path, and how much.
//!
//! Each waiting channel gets 2% of a path; then its `min_rate`; then strict priority decides, with `weight` among
//! equals, and traffic above `priority_rate` last. `max_rate` always wins. A path with no pace has no rate to take a
//! share of, so there a share is counted on the bytes sent: priority then holds when the CPU is the bottleneck too.

mod pacer;
mod yielding;

use std::time::{Duration, Instant};

pub use self::pacer::Pacer;
use self::yielding::{Claim, Yielding};
use crate::{
    api::{Limit, Pacing},
    policy::table::{Channel, PRIORITIES},
    units::Share,
};

pub const FLOOR: f64 = 0.02;
/// A turn when nothing limits the rate: four full UDP GSO sends, with the outer headers of their packets.
pub const MAX_TURN: usize = 4 * 44 * 1500;
const PACKET: f64 = 1500.0;
/// Under `duplicate`, a path that is this far behind its pace gets no copy.
const COPY_BACKLOG: Duration = Duration::from_millis(20);

/// The ranks of turns, first to last: a guarantee, the priorities, and traffic above its `priority_rate`.
pub const RANKS: usize = PRIORITIES as usize + 2;
const GUARANTEED: usize = 0;
const EXCESS: usize = RANKS - 1;

/// Bytes that a channel has earned, by time or as a fraction of its path's traffic.
#[derive(Clone, Copy, Default)]
struct Allowance {
    bytes: f64,
    depth: f64,
    rate: f64,
    fraction: f64,
}

impl Allowance {
    fn set(allowance: &mut Option<Self>, share: Option<Share>, path_bits: Option<f64>, depth: Duration) {
        *allowance = share.map(|share| {
            let rate = share.of(path_bits).map(|bits| bits / 8.0);
            let fraction = if rate.is_none() { share.of(Some(1.0)).unwrap_or(0.0) } else { 0.0 };
            let depth = rate.map_or(4.0 * MAX_TURN as f64, |rate| (rate * depth.as_secs_f64()).max(4.0 * PACKET));
            Self {
                bytes: allowance.map_or(depth, |old| old.bytes.min(depth)),
                depth,
                rate: rate.unwrap_or(0.0),
                fraction,
            }
        });
    }

    fn earn(&mut self, seconds: f64, path_bytes: f64) {
        self.bytes = (self.bytes + self.rate * seconds + self.fraction * path_bytes).min(self.depth);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub channel: usize,
    pub rank: usize,
    /// Outer bytes. One packet may always be sent.
    pub bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next<T = Turn> {
    Idle,
    Wait(Instant),
    Turn(T),
}

/// What is known of a path's rate, in bits per second.
#[derive(Debug, Clone, Copy, Default)]
pub struct PathRate {
    pub pace: Option<u64>,
    pub pacing: Pacing,
    /// As it is stated or was last confirmed, even if no pace is needed now.
    pub capacity: Option<u64>,
}

/// The scheduler of one peer. Sets of channels are bit masks.
#[derive(Default)]
pub struct Scheduler {
    classes: Vec<Class>,
    paths: Vec<PathState>,
    /// The priority and the weight of the channel that takes the rest.
    rest: (u8, u32),
}

struct Class {
    channel: Channel,
    /// A `max_rate` that is a rate holds for all paths together.
    cap: Option<Pacer>,
    limit: Option<(Limit, Instant)>,
    /// Recent bytes that went ahead of this channel's, less its own.
    overtaken: f64,
}

struct PathState {
    pace: Option<Pacer>,
    slots: Vec<Slot>,
    earned_at: Instant,
    /// Start-time fair queueing: each rank's virtual time.
    clocks: [f64; RANKS],
    held_back: bool,
    yielding: Option<Yielding>,
}

/// One channel on one path.
#[derive(Clone, Default)]
struct Slot {
    floor: f64,
    least: Option<Allowance>,
    priority: Option<Allowance>,
    cap: Option<Pacer>,
    /// Where its last turn ended in the virtual time of the guarantees, of its priority, of its demoted flows, and of
    /// the traffic above `priority_rate`.
    finish: [f64; 4],
    /// While only demoted flows wait: the priority and the weight that they have.
    demoted: Option<(u8, u32)>,
    sent: u64,
}

impl Scheduler {
    /// Every path starts with no pace.
    pub fn new(channels: &[Channel], paths: usize, now: Instant) -> Self {
        let class = |channel: &Channel| {
            let mut class = Class { channel: channel.clone(), cap: None, limit: None, overtaken: 0.0 };
            Pacer::set(&mut class.cap, channel.max_rate.and_then(|most| most.of(None)), now);
            class
        };
        let slots = vec![Slot::default(); channels.len()];
        let path = |_| PathState {
            pace: None,
            slots: slots.clone(),
            earned_at: now,
            clocks: [0.0; RANKS],
            held_back: false,
            yielding: None,
        };
        let rest = channels.iter().find(|channel| channel.rules.is_empty());
        let mut scheduler = Self {
            classes: channels.iter().map(class).collect(),
            paths: (0..paths).map(path).collect(),
            rest: rest.map_or((0, 1), |rest| (rest.priority, rest.weight)),
        };
        (0..paths).for_each(|path| scheduler.set_rate(path, PathRate::default(), None, now));
        scheduler
    }

    /// The site's rate is paced elsewhere, but bounds what shares are taken of.
    pub fn set_rate(
        &mut self,
        path: usize,
        PathRate { pace, pacing, capacity }: PathRate,
        site: Option<u64>,
        now: Instant,
    ) {
        let contested = self.contested_pace(path, pacing, now);
        let (path, pace) = (&mut self.paths[path], pace.into_iter().chain(contested).min());
        Pacer::set(&mut path.pace, pace.map(|bits| bits as f64), now);
        path.pace.iter_mut().filter(|_| pacing == Pacing::Policer).for_each(Pacer::smooth);
        let base = pace.into_iter().chain(site).min().map(|bits| bits as f64);
        // A cap taken of a pace that is still a guess would keep the traffic from ever correcting it.
        let whole = capacity.map(|capacity| capacity.min(pace.unwrap_or(capacity))).or(contested);
        let whole = whole.into_iter().chain(site).min().map(|bits| bits as f64);
        for (slot, Class { channel, .. }) in path.slots.iter_mut().zip(&self.classes) {
            Allowance::set(&mut slot.least, channel.min_rate, base, Duration::from_millis(20));
            Allowance::set(&mut slot.priority, channel.priority_rate, base, Duration::from_millis(100));
            let share = channel.max_rate.filter(|most| matches!(most, Share::Percent(_)));
            Pacer::set(&mut slot.cap, share.and_then(|most| most.of(whole)), now);
        }
    }

    fn contested_pace(&mut self, path: usize, pacing: Pacing, now: Instant) -> Option<u64> {
        if pacing != Pacing::Contested {
            self.paths[path].yielding = None;
            return None;
        }
        let claim = |(index, (slot, Class { channel, .. })): (usize, (&Slot, &Class))| Claim {
            sent: slot.sent,
            rank: if channel.priority_rate.is_some() { EXCESS } else { 1 + usize::from(slot.standing(channel).0) },
            weight: slot.standing(channel).1,
            is_capped: self.limited_by(index, now) == Some(Limit::MaxRate),
        };
        let claims: Vec<_> = self.paths[path].slots.iter().zip(&self.classes).enumerate().map(claim).collect();
        let yielding = self.paths[path].yielding.get_or_insert_with(|| Yielding::new(&claims, now));
        yielding.pace(&claims, now).map(|pace| pace as u64)
    }

    /// In bits per second.
    pub fn pace(&self, path: usize) -> Option<u64> {
        self.paths[path].pace.map(|pace| pace.bits())
    }

    /// Whether some channels are held back on a contested path, for the sake of another.
    pub fn yields(&self, path: usize) -> bool {
        self.paths[path].yielding.as_ref().is_some_and(Yielding::is_pacing)
    }

    /// Says whether all that a channel has waiting for a path is of demoted flows.
    pub fn set_demoted(&mut self, path: usize, channel: usize, demoted: bool) {
        let is_ahead = self.classes[channel].channel.priority <= self.rest.0;
        self.paths[path].slots[channel].demoted = (demoted && is_ahead).then_some(self.rest);
    }

    /// What to do on a path for which the channels in `waiting` have traffic.
    pub fn poll(&mut self, path: usize, waiting: u32, now: Instant) -> Next {
        let path = &mut self.paths[path];
        let paced_until = path.pace.and_then(|pace| pace.blocked_until(now));
        let seconds = now.saturating_duration_since(path.earned_at).as_secs_f64();
        path.earned_at = path.earned_at.max(now);
        path.earn(seconds, 0.0);
        let (mut best, mut starved, mut wake) = (None::<(usize, f64, usize)>, None, None::<Instant>);
        for index in members(waiting) {
            let (class, slot) = (&mut self.classes[index], &mut path.slots[index]);
            let capped_until = slot.capped_until(class, now);
            if let Some(until) = capped_until.max(paced_until) {
                wake = Some(wake.map_or(until, |wake| wake.min(until)));
                class.limit = Some((if capped_until >= paced_until { Limit::MaxRate } else { Limit::Path }, now));
                path.held_back |= capped_until < paced_until;
                continue;
            }
            let rank = slot.rank(&class.channel);
            let candidate = (rank, slot.start(rank, &path.clocks), index);
            if best.is_none_or(|best| candidate < best) {
                best = Some(candidate);
            }
            if slot.floor >= PACKET {
                starved = Some(index);
            }
        }
        let Some((rank, _, channel)) = best else { return wake.map_or(Next::Idle, Next::Wait) };
        let (channel, rank, owed) = match starved.filter(|starved| *starved != channel) {
            // The floor is among this peer's channels, so to other peers the turn keeps its rank.
            Some(starved) => (starved, rank, Some(path.slots[starved].floor)),
            None => (channel, rank, None),
        };
        let pacers = [path.pace, self.classes[channel].cap, path.slots[channel].cap];
        let bytes =
            pacers.iter().flatten().map(Pacer::turn).chain(owed.map(|owed| owed as usize)).fold(MAX_TURN, usize::min);
        Next::Turn(Turn { channel, rank, bytes })
    }

    /// Records that a channel sent `bytes` on a path for which those in `waiting` had traffic.
    pub fn charge(&mut self, path: usize, channel: usize, bytes: usize, waiting: u32, now: Instant) {
        let caps = [&mut self.classes[channel].cap, &mut self.paths[path].slots[channel].cap];
        caps.into_iter().flatten().for_each(|cap| cap.charge(bytes, now));
        self.charge_copy(path, channel, bytes, waiting, now);
    }

    /// Whether a copy under `duplicate` may go on a path for which the channels in `waiting` have traffic. A copy cannot
    /// wait for a turn, so it borrows from the pace, but only if no other channel's turn would come first.
    pub fn may_copy(&self, path: usize, channel: usize, waiting: u32, now: Instant) -> bool {
        let PathState { slots, clocks, .. } = &self.paths[path];
        let place = |index: usize| {
            let rank = slots[index].rank(&self.classes[index].channel);
            (rank, slots[index].start(rank, clocks))
        };
        let goes_first = |other: usize| {
            slots[other].capped_until(&self.classes[other], now).is_none()
                && (slots[other].floor >= PACKET || place(other) < place(channel))
        };
        self.backlog(path, now) < COPY_BACKLOG && !members(waiting).any(goes_first)
    }

    /// As [`Self::charge`], but a copy does not count towards `max_rate`.
    pub fn charge_copy(&mut self, path: usize, channel: usize, bytes: usize, waiting: u32, now: Instant) {
        self.charge_path(path, bytes, now);
        let (path, class, amount) = (&mut self.paths[path], &mut self.classes[channel], bytes as f64);
        let slot = &mut path.slots[channel];
        let (rank, memory) = (slot.rank(&class.channel), 32.0 * amount);
        // Guarantees that exceed the path share it in proportion.
        let weight = match slot.least.filter(|_| rank == GUARANTEED) {
            Some(least) => least.rate + least.fraction * 125e6,
            None => slot.standing(&class.channel).1.into(),
        };
        let mut earliest = slot.start(rank, &path.clocks);
        slot.finish[slot.clock(rank)] = earliest + amount / weight;
        slot.sent += bytes as u64;
        // What it sent while the path was free is no debt: on a slow path, that would take seconds to work off.
        slot.floor = (slot.floor - amount).max(-amount);
        for allowance in [&mut slot.least, &mut slot.priority].into_iter().flatten() {
            // What was sent without the allowance is not owed to it.
            allowance.bytes -= if allowance.bytes > 0.0 { amount } else { 0.0 };
        }
        class.overtaken = (class.overtaken - amount).max(-memory);
        for index in members(waiting) {
            let (class, slot) = (&mut self.classes[index], &mut path.slots[index]);
            slot.floor = (slot.floor + FLOOR * amount).min(MAX_TURN as f64);
            if slot.rank(&class.channel) == rank {
                earliest = earliest.min(slot.start(rank, &path.clocks));
            } else if slot.rank(&class.channel) > rank && index != channel {
                class.overtaken = (class.overtaken + amount).min(memory.max(class.overtaken));
                class.limit = class
                    .limit
                    .filter(|(_, at)| now < *at + Duration::from_millis(100))
                    .or(Some((Limit::Priority, now)));
            }
        }
        // A turn from the floor is out of order, and must not carry the clock past those that wait.
        path.clocks[rank] = earliest;
        path.earn(0.0, amount);
    }

    /// Records bytes of no channel, such as probes.
    pub fn charge_path(&mut self, path: usize, bytes: usize, now: Instant) {
        self.paths[path].pace.iter_mut().for_each(|pace| pace.charge(bytes, now));
    }

    /// How long until the path's pace lets anything go.
    pub fn backlog(&self, path: usize, now: Instant) -> Duration {
        self.paths[path]
            .pace
            .map_or(Duration::ZERO, |pace| pace.blocked_until(now).map_or(Duration::ZERO, |free| free - now))
    }

    /// Whether the pace has delayed traffic since this was last asked.
    pub fn take_held_back(&mut self, path: usize) -> bool {
        std::mem::take(&mut self.paths[path].held_back)
    }

    /// What has held the channel back in the last half second.
    pub fn limited_by(&self, channel: usize, now: Instant) -> Option<Limit> {
        let class = &self.classes[channel];
        match class.limit.filter(|(_, at)| now < *at + Duration::from_millis(500))?.0 {
            Limit::MaxRate => Some(Limit::MaxRate),
            _ if class.overtaken > 0.0 => Some(Limit::Priority),
            Limit::Path => Some(Limit::Path),
            _ => None,
        }
    }
}

impl PathState {
    fn earn(&mut self, seconds: f64, bytes: f64) {
        let allowances = self.slots.iter_mut().flat_map(|slot| [&mut slot.least, &mut slot.priority]);
        allowances.flatten().for_each(|allowance| allowance.earn(seconds, bytes));
    }
}

impl Slot {
    fn capped_until(&self, class: &Class, now: Instant) -> Option<Instant> {
        [class.cap, self.cap].iter().flatten().filter_map(|cap| cap.blocked_until(now)).max()
    }

    fn rank(&self, channel: &Channel) -> usize {
        if self.least.is_some_and(|least| least.bytes > 0.0) {
            GUARANTEED
        } else if self.priority.is_some_and(|allowance| allowance.bytes <= 0.0) {
            EXCESS
        } else {
            1 + usize::from(self.standing(channel).0)
        }
    }

    /// The priority and the weight of what waits.
    fn standing(&self, channel: &Channel) -> (u8, u32) {
        self.demoted.unwrap_or((channel.priority, channel.weight))
    }

    fn clock(&self, rank: usize) -> usize {
        match rank {
            GUARANTEED => 0,
            EXCESS => 3,
            _ => 1 + usize::from(self.demoted.is_some()),
        }
    }

    fn start(&self, rank: usize, clocks: &[f64; RANKS]) -> f64 {
        self.finish[self.clock(rank)].max(clocks[rank])
    }
}

/// The indices of the bits that are set.
pub fn members(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

#[cfg(test)]
mod tests;
