//! The pace under a policer: it rests just under the measured rate, and now and then looks for more.
//!
//! Each look ends in loss, so they grow rare. A deep bucket lets any rate through for a while, so the pace lingers just
//! above the old one until it has sent more than the bucket held last time.

use super::history::{History, WINDOW};

const RESTING: f64 = 0.97;
/// How long it rests. Each measurement that agrees with the one before doubles that.
const REST_UNCONFIRMED: f64 = 0.1;
const SHORTEST_REST: f64 = 2.0;
const LONGEST_REST: f64 = 8.0;
/// Two measurements this close confirm each other.
const AGREEMENT: f64 = 0.1;
const SHORTEST_ROUND: f64 = 0.1;
const FIRST_STEP: f64 = 0.02;
const STEP_GROWTH: f64 = 1.4;
const LINGERING: f64 = 1.08;
/// A round tests the pace only if traffic filled this share of it.
const FULL: f64 = 0.8;
/// This far past the measured rate with no loss, that policer is gone.
const OUTGROWN: f64 = 2.5;
/// How long an unused pace is kept.
const KEEP_CONFIRMED: f64 = 30.0;
const KEEP_UNCONFIRMED: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub capacity: f64,
    share: f64,
    step: f64,
    rest: f64,
    rested: f64,
    /// What was sent above the capacity, and how much of that the bucket may hide, in seconds at that rate.
    surplus: f64,
    depth: f64,
    last_used: f64,
    round_start: f64,
    held_back: bool,
}

impl Hold {
    /// `earlier` is the pace that ran into the loss. The path has shown that it passes `least`.
    pub fn new(measured: f64, least: f64, earlier: Option<Self>, now: f64) -> Self {
        let capacity = measured.max(least);
        let agreeing = earlier.filter(|earlier| (capacity / earlier.capacity - 1.0).abs() < AGREEMENT);
        let rest = match agreeing {
            Some(earlier) if earlier.share > RESTING => (2.0 * earlier.rest).clamp(SHORTEST_REST, LONGEST_REST),
            // Loss while resting is another host's doing, or the measurement was high.
            Some(earlier) => (earlier.rest / 2.0).max(REST_UNCONFIRMED),
            None => REST_UNCONFIRMED,
        };
        // One measurement is off by a few percent.
        let capacity = agreeing.map_or(capacity, |earlier| capacity.midpoint(earlier.capacity).max(least));
        Self {
            capacity,
            share: RESTING,
            step: FIRST_STEP,
            rest,
            rested: 0.0,
            surplus: 0.0,
            depth: agreeing.map_or(0.0, |earlier| 1.5 * earlier.surplus).min(2.0),
            last_used: now,
            round_start: now,
            held_back: false,
        }
    }

    pub fn pace(&self) -> f64 {
        self.capacity * self.share
    }

    pub fn is_confirmed(&self) -> bool {
        self.rest > REST_UNCONFIRMED
    }

    pub fn ease(&mut self) {
        (self.capacity, self.rested, self.rest) = (RESTING * self.capacity, 0.0, self.rest.max(SHORTEST_REST));
    }

    pub fn is_climbing(&self) -> bool {
        self.share > RESTING
    }

    /// Returns whether the path should still be paced.
    pub fn advance(&mut self, history: &History, held_back: bool, now: f64) -> bool {
        self.held_back |= held_back;
        let round = SHORTEST_ROUND.max(history.round_trip() + WINDOW);
        if now - self.round_start >= round {
            let rate = history.last(round).map_or(0.0, |span| span.send_rate());
            self.surplus = (self.surplus + (rate / self.capacity - 1.0) * round).max(0.0);
            if self.held_back && rate >= FULL * self.pace() {
                (self.last_used, self.rested) = (now, self.rested + round);
                let lingers = self.share >= LINGERING && self.surplus < self.depth;
                if self.rested >= self.rest && !lingers {
                    (self.share, self.step) = (self.share + self.step, self.step * STEP_GROWTH);
                }
            }
            (self.round_start, self.held_back) = (now, false);
        }
        let keep = if self.is_confirmed() { KEEP_CONFIRMED } else { KEEP_UNCONFIRMED };
        self.share < OUTGROWN && now - self.last_used < keep
    }
}
