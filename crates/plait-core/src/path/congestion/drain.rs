//! Sends slower than the bottleneck until its queue is gone, and checks that the queue answers to that.

use super::cruise::{Cruise, RESTING};
use super::history::{History, WINDOW};

/// The pace aims to be rid of the queue in this time, or in this many round trips if that is longer.
const SHORTEST_DRAIN: f64 = 0.15;
const DRAIN_ROUND_TRIPS: f64 = 3.0;
/// The pace stays above this share of the measured rate.
const DEEPEST: f64 = 0.5;
/// The same two, for a bottleneck that has fallen under this share of the pace.
const COLLAPSED: f64 = 0.75;
const SHORTEST_URGENT_DRAIN: f64 = 0.08;
const DEEPEST_URGENT: f64 = 0.25;
/// A queue that does not answer gets a second trial, this much deeper, in case the rate was measured too high.
const DEEPER: f64 = 0.2;
/// A trial lasts until the queue should have shrunk by this many times the delay that is tolerated.
const TRIAL: f64 = 3.0;
/// The queue answers if it shrinks by this share of what it should. Other traffic on the link slows its fall.
const ANSWER: f64 = 0.15;
/// A queue that answers by less than this is shared with other traffic.
const FULL_ANSWER: f64 = 0.7;
/// If traffic fills less than this share of the pace, the rate is measured again. On a longer round
/// trip than the window, that would measure one of TCP's bursts.
const UNFILLED: f64 = 0.96;

pub enum Outcome {
    Drained {
        capacity: f64,
    },
    /// The delay stayed level, whatever was sent, as that of a longer route does.
    Level,
    /// The delay went its own way.
    Contested,
}

#[derive(Debug)]
pub struct Drain {
    capacity: f64,
    share: f64,
    most: f64,
    interrupted: Option<Cruise>,
    began: f64,
    trial_began: f64,
    unanswered_since: Option<f64>,
    first_answer: Option<f64>,
    remeasured: bool,
}

impl Drain {
    pub fn new(capacity: f64, interrupted: Option<Cruise>, history: &History, now: f64) -> Self {
        let mut drain = Self {
            capacity,
            share: RESTING,
            interrupted,
            began: now,
            trial_began: now,
            most: RESTING,
            unanswered_since: None,
            first_answer: None,
            remeasured: false,
        };
        drain.steer(history);
        drain
    }

    pub fn pace(&self) -> f64 {
        self.capacity * self.share
    }

    /// The pace from before the queue.
    pub fn interrupted(&self) -> Option<Cruise> {
        self.interrupted
    }

    pub fn advance(&mut self, history: &History, now: f64) -> Option<Outcome> {
        if history.queue() < history.tolerance(self.capacity) / 2.0 {
            return Some(Outcome::Drained { capacity: self.capacity });
        }
        if history.latest() <= self.began {
            // Probes from before the pace fell still measure the bottleneck, over a longer time than the first ones.
            self.capacity = history.busy_rate(self.capacity).unwrap_or(self.capacity);
        } else if let Some(outcome) = self.evaluate(history, now) {
            return Some(outcome);
        }
        self.steer(history);
        None
    }

    fn steer(&mut self, history: &History) {
        let has_collapsed = self.interrupted.is_some_and(|cruise| self.capacity < COLLAPSED * cruise.pace());
        let (shortest, deepest) =
            if has_collapsed { (SHORTEST_URGENT_DRAIN, DEEPEST_URGENT) } else { (SHORTEST_DRAIN, DEEPEST) };
        let time = shortest.max(DRAIN_ROUND_TRIPS * history.round_trip());
        self.share = (RESTING - history.queue() / time).clamp(deepest, self.most);
    }

    fn evaluate(&mut self, history: &History, now: f64) -> Option<Outcome> {
        let trial = history.since(self.trial_began).filter(|trial| trial.duration() >= WINDOW)?;
        // TCP sends only what arrives, so a pace that it does not fill was measured before the bottleneck shrank.
        if !self.remeasured
            && self.interrupted.is_some()
            && history.round_trip() < WINDOW
            && trial.send_rate() < UNFILLED * self.pace()
            && let Some(rate) = history.delivery_rate(trial).filter(|rate| *rate < self.pace())
        {
            (self.capacity, self.trial_began, self.remeasured) = (rate, now, true);
            return None;
        }
        let tolerance = history.tolerance(self.capacity);
        let sent = trial.send_rate().min(self.pace() / RESTING);
        let expected_fall = trial.duration() * (1.0 - sent / self.capacity).max(1.0 - RESTING);
        if expected_fall < TRIAL * tolerance && !history.is_full_since(self.trial_began) {
            return None;
        }
        let answer = trial.relief(self.capacity) * trial.duration() / expected_fall;
        let first_answer = *self.first_answer.get_or_insert(answer);
        if answer >= ANSWER {
            (self.trial_began, self.unanswered_since) = (history.latest(), None);
        } else if let Some(since) = self.unanswered_since {
            // A longer route shows at once, or after a queue that was all ours has gone.
            let alone = first_answer.abs() < ANSWER || first_answer >= FULL_ANSWER;
            let level = alone && history.since(since).is_some_and(|trials| trials.wander() < tolerance);
            return Some(if level { Outcome::Level } else { Outcome::Contested });
        } else {
            (self.unanswered_since, self.trial_began) = (Some(self.trial_began), now);
            self.most = DEEPEST.max(self.share - DEEPER);
            // The bottleneck may have shrunk since the drain began.
            let arriving = history
                .delivery_rate(trial)
                .filter(|rate| self.interrupted.is_some() && *rate < COLLAPSED * self.capacity);
            self.capacity = self.capacity.min(arriving.unwrap_or(self.capacity));
        }
        None
    }
}
