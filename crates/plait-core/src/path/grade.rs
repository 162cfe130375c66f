//! Whether a path that is up is bad enough to leave for another.

use std::time::{Duration, Instant};

use super::monitor::Monitor;
use crate::api::{
    Degraded,
    handover::{self, duration, micros},
};

/// The loss from which a path is lossy, with repair and without. It is well again under half of that.
const LOSS_REPAIRED: f64 = 0.06;
const LOSS: f64 = 0.02;
/// The same for the queue that the network holds, both ways together.
const QUEUE: Duration = Duration::from_millis(30);
/// Longer than a pace takes to cure what Plait's own traffic has caused.
const SUSTAINED: Duration = Duration::from_secs(2);
/// A path that goes bad again within this time of recovering must then stay well for twice as long, up to so many times.
const RELAPSE: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub struct Grade {
    lossy: Latch,
    crowded: Latch,
    /// The round trip of the empty path, from before it was crowded: a queue that never empties would pass for it.
    base: Duration,
    /// The longest recent round trip. It falls slowly, since another host's TCP lets its queue down now and then.
    peak: Option<(Duration, Instant)>,
}

impl Grade {
    /// `is_policed` is whether either end has found that its own traffic causes the loss.
    pub fn update(&mut self, monitor: &Monitor, repairs: bool, is_policed: bool, failback: Duration, now: Instant) {
        let Some((rtt, base)) = monitor.rtt().zip(monitor.base_rtt()).filter(|_| monitor.is_up()) else { return };
        self.base = if self.crowded.is_on { self.base.min(base) } else { base };
        let queue = rtt.saturating_sub(self.base);
        self.crowded.update(queue > QUEUE, queue < QUEUE / 2, failback, now);
        let faded = |(peak, at): (Duration, Instant)| peak.mul_f64((-(now - at).as_secs_f64() / 20.0).exp());
        self.peak = Some((self.peak.map_or(rtt, faded).max(rtt), now));

        let loss = monitor.outward.settled_loss().max(monitor.inward.settled_loss());
        let limit = if repairs { LOSS_REPAIRED } else { LOSS };
        self.lossy.update(loss > limit && queue < QUEUE && !is_policed, loss < limit / 2.0, failback, now);
    }

    pub fn is_lossy(&self) -> bool {
        self.lossy.is_on
    }

    /// If it is crowded, the round trip to expect.
    pub fn crowded_rtt(&self) -> Option<Duration> {
        self.peak.filter(|_| self.crowded.is_on).map(|(peak, _)| peak)
    }

    pub fn degraded(&self) -> Option<Degraded> {
        self.lossy.is_on.then_some(Degraded::Loss).or(self.crowded.is_on.then_some(Degraded::Delay))
    }

    pub fn export(&self) -> handover::Grade {
        handover::Grade { is_lossy: self.lossy.is_on, is_crowded: self.crowded.is_on, base_micros: micros(self.base) }
    }

    pub fn import(state: &handover::Grade) -> Self {
        let [lossy, crowded] = [state.is_lossy, state.is_crowded].map(|is_on| Latch { is_on, ..Latch::default() });
        Self { lossy, crowded, base: duration(state.base_micros), peak: None }
    }
}

#[derive(Default)]
struct Latch {
    is_on: bool,
    /// Since when it should have been the other way.
    since: Option<Instant>,
    released: Option<Instant>,
    doublings: u32,
}

impl Latch {
    fn update(&mut self, is_bad: bool, is_well: bool, failback: Duration, now: Instant) {
        let (disagrees, wait) =
            if self.is_on { (is_well, failback * (1 << self.doublings)) } else { (is_bad, SUSTAINED) };
        self.since = disagrees.then(|| self.since.unwrap_or(now));
        if self.since.take_if(|since| now >= *since + wait).is_none() {
            return;
        }
        self.is_on = !self.is_on;
        if self.is_on {
            let relapsed = self.released.is_some_and(|released| now < released + RELAPSE);
            self.doublings = if relapsed { MAX_DOUBLINGS.min(self.doublings + 1) } else { 0 };
        } else {
            self.released = Some(now);
        }
    }
}
