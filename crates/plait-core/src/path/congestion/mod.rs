//! Finds a path's bottleneck from the one-way delay of its probes, for `rate = "auto"`.
//!
//! One finder runs at the sender of each path. While a queue stands at the bottleneck, bytes arrive at exactly its
//! rate, so a queue both calls for a pace and measures it.
//!
//! ```text
//!              a queue stands                  it has gone
//!   Unpaced ------------------> Draining -------------------> Cruising: just under the measured rate, then ever faster
//!      ^                         |  |  ^----------------------'   |
//!      |                         |  |      a queue stands         | far past that rate with no queue, or long unused
//!      |<------------------------'  | another host's queue        |
//!      |    a longer route          v                             |
//!      |<---------------------- Contested: unpaced for a while    |
//!      '<---------------------------------------------------------'
//! ```
//! Delay that does not answer to a slower pace is not ours to cure, and yielding to it would only starve the path.
//! Loss is never a signal, so random loss costs nothing. Inside this module, times are seconds and rates are bit/s.

mod contest;
mod cruise;
mod drain;
mod history;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use contest::{Contest, End};
use cruise::Cruise;
use drain::{Drain, Outcome};
pub use history::Feedback;
use history::{History, probe_interval};

/// No pace is slower than this.
const LEAST_RATE: f64 = 100e3;

/// Two measurements this close confirm each other.
const AGREEMENT: f64 = 0.1;
/// A measurement under this share of the one before is a step down.
const STEP_DOWN: f64 = 0.98;
/// So many retreats with no calm between them mean that someone takes whatever we give up. A bottleneck that shrinks
/// takes one or two.
const MOST_RETREATS: u32 = 6;
/// Routes do not grow longer twice in this time; another host's queue does.
const ROUTE_LIFE: f64 = 10.0;
/// A contest lasts no longer than a time that doubles between these bounds.
const SHORTEST_CONTEST: f64 = 15.0;
const LONGEST_CONTEST: f64 = 120.0;

#[derive(Debug, Default)]
pub struct RateFinder {
    history: History,
    state: State,
    /// The bottleneck's rate, as the last queue measured it.
    capacity: Option<f64>,
    retreats: u32,
    route_changed: Option<f64>,
    /// How long the last contest could have lasted; zero once the path has been calm again.
    contest_length: f64,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Unpaced,
    Draining(Drain),
    Cruising(Cruise),
    Contested(Contest),
}

impl RateFinder {
    pub fn new() -> Self {
        Self::default()
    }

    /// The pace, in bit/s of outer IP bytes. `None` is unpaced.
    pub fn rate(&self) -> Option<u64> {
        let pace = match &self.state {
            State::Unpaced => return None,
            State::Draining(drain) => drain.pace(),
            State::Cruising(cruise) => cruise.pace(),
            State::Contested(contest) => contest.pace()?,
        };
        Some(pace.max(LEAST_RATE) as u64)
    }

    /// How often to probe while the path carries traffic.
    pub fn probe_interval(&self) -> Duration {
        let rate = self.rate().map_or(0.0, |rate| rate as f64).max(self.history.send_rate());
        Duration::from_secs_f64(probe_interval(rate))
    }

    /// Answers may be lost, repeated or out of order, and the peer may restart its clock and its count.
    pub fn handle_feedback(&mut self, feedback: Feedback, now: Instant) {
        let Some(now) = self.history.record(feedback, now) else { return };
        let history = &self.history;
        match &mut self.state {
            State::Unpaced => match history.standing_queue(false) {
                Some(_) if history.was_crowded() => self.compete(now),
                Some(capacity) => self.state = State::Draining(Drain::new(capacity, None, history, now)),
                None => {}
            },
            State::Cruising(cruise) => {
                if let Some(capacity) = history.standing_queue(true) {
                    self.state = State::Draining(Drain::new(capacity, Some(*cruise), history, now));
                } else if !cruise.advance(history, feedback.held_back, now) {
                    self.start_over(State::Unpaced);
                }
            }
            State::Draining(drain) => {
                let interrupted = drain.interrupted();
                match drain.advance(history, now) {
                    Some(Outcome::Drained { capacity }) => self.handle_capacity(capacity, interrupted, now),
                    Some(Outcome::Level) => self.handle_longer_route(interrupted, now),
                    Some(Outcome::Contested) => self.compete(now),
                    None => {}
                }
            }
            State::Contested(contest) => match contest.advance(history, now) {
                Some(End::Over) => self.state = State::Unpaced,
                Some(End::LongerRoute) => self.handle_longer_route(None, now),
                None => {}
            },
        }
    }

    fn handle_capacity(&mut self, capacity: f64, interrupted: Option<Cruise>, now: f64) {
        let change = self.capacity.replace(capacity).map_or(0.0, |previous| capacity / previous);
        if change >= STEP_DOWN && interrupted.is_some_and(|cruise| cruise.was_calm(now)) {
            (self.retreats, self.contest_length) = (0, 0.0);
        } else {
            self.retreats += 1;
        }
        if self.retreats > MOST_RETREATS {
            self.compete(now);
        } else {
            self.state = State::Cruising(Cruise::new(capacity, (change - 1.0).abs() < AGREEMENT, now));
        }
    }

    fn handle_longer_route(&mut self, interrupted: Option<Cruise>, now: f64) {
        if self.route_changed.is_some_and(|then| now - then < ROUTE_LIFE) {
            return self.compete(now);
        }
        self.history.accept_delay();
        (self.state, self.route_changed) = (interrupted.map_or(State::Unpaced, State::Cruising), Some(now));
    }

    fn compete(&mut self, now: f64) {
        self.contest_length = (2.0 * self.contest_length).clamp(SHORTEST_CONTEST, LONGEST_CONTEST);
        self.start_over(State::Contested(Contest::new(self.contest_length, now)));
    }

    fn start_over(&mut self, state: State) {
        (self.state, self.capacity, self.retreats) = (state, None, 0);
    }
}
