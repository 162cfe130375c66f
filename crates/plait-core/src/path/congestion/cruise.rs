//! The pace between queues: it rests just under the measured rate, then climbs ever faster in search of more.

use super::history::{History, WINDOW};

/// The share of the measured rate at which the pace rests.
pub const RESTING: f64 = 0.96;
/// How long it rests. One measurement alone may have been a passing disturbance, and is soon put to the test.
const REST_CONFIRMED: f64 = 1.5;
const REST_UNCONFIRMED: f64 = 0.2;
/// The pace climbs once a round, which is long enough to see what the last step did.
const SHORTEST_ROUND: f64 = 0.1;
const FIRST_STEP: f64 = 0.01;
const STEP_GROWTH: f64 = 1.25;
/// Where the rate keeps changing, as a radio's does, it climbs like this, and does not rest.
const EAGER_STEP: f64 = 0.03;
const EAGER_GROWTH: f64 = 1.5;
const EAGER_OUTGROWN: f64 = 2.0;
const LARGEST_STEP: f64 = 0.12;
/// A round tests the pace only if traffic filled this share of it.
const FULL: f64 = 0.8;
/// This far past the measured rate with no queue, that bottleneck is gone.
const OUTGROWN: f64 = 1.4;
/// How long an unused pace is kept, so that the next burst does not fill the bottleneck's buffer.
const KEEP_CONFIRMED: f64 = 30.0;
const KEEP_UNCONFIRMED: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Cruise {
    capacity: f64,
    share: f64,
    step: f64,
    growth: f64,
    outgrown: f64,
    rest_left: f64,
    keep: f64,
    last_used: f64,
    began: f64,
    round_start: f64,
    held_back: bool,
}

impl Cruise {
    pub fn new(capacity: f64, confirmed: bool, is_changeable: bool, now: f64) -> Self {
        let (rest_left, keep) =
            if confirmed { (REST_CONFIRMED, KEEP_CONFIRMED) } else { (REST_UNCONFIRMED, KEEP_UNCONFIRMED) };
        Self {
            capacity,
            share: RESTING,
            step: if is_changeable { EAGER_STEP } else { FIRST_STEP },
            growth: if is_changeable { EAGER_GROWTH } else { STEP_GROWTH },
            outgrown: if is_changeable { EAGER_OUTGROWN } else { OUTGROWN },
            rest_left: if is_changeable { 0.0 } else { rest_left },
            keep,
            last_used: now,
            began: now,
            round_start: now,
            held_back: false,
        }
    }

    pub fn pace(&self) -> f64 {
        self.capacity * self.share
    }

    /// Whether the queue stayed away for a good while.
    pub fn was_calm(&self, now: f64) -> bool {
        now - self.began >= REST_CONFIRMED
    }

    /// Whether the queue stayed away until the pace was above the measured rate.
    pub fn has_climbed(&self) -> bool {
        self.share > 1.0
    }

    /// Returns whether the path should still be paced.
    pub fn advance(&mut self, history: &History, held_back: bool, now: f64) -> bool {
        self.held_back |= held_back;
        let round = SHORTEST_ROUND.max(history.round_trip() + WINDOW);
        if now - self.round_start >= round {
            if self.held_back && history.send_rate() >= FULL * self.pace() {
                self.last_used = now;
                self.rest_left -= round;
                if self.rest_left < 0.0 {
                    self.climb(history);
                }
            }
            (self.round_start, self.held_back) = (now, false);
        }
        self.share < self.outgrown && now - self.last_used < self.keep
    }

    fn climb(&mut self, history: &History) {
        // At the first sign of a queue, creep: the less the pace overshoots, the shorter the queue that says so.
        if history.queue() > history.tolerance(self.capacity) / 2.0 {
            self.step = FIRST_STEP;
        }
        self.share += self.step;
        self.step = (self.step * self.growth).min(LARGEST_STEP);
    }
}
