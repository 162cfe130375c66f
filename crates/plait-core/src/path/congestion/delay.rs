//! Finds a path's bottleneck from the one-way delay of its probes.
//!
//! While a queue stands at the bottleneck, bytes arrive at exactly its rate, so a queue both calls for a pace and
//! measures it.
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

use super::{
    contest::{Contest, End},
    cruise::Cruise,
    drain::{Drain, Outcome},
    history::History,
};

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
const SHORTEST_CONTEST: f64 = 30.0;
const LONGEST_CONTEST: f64 = 120.0;
const CONFIRMED_FOR: f64 = 30.0;
/// A rate that has changed may well do so again within this time.
const CHANGEABLE_FOR: f64 = 6.0;
const RETEST: f64 = 4.0;

#[derive(Debug, Default)]
pub struct DelayFinder {
    state: State,
    /// The bottleneck's rate, as the last queue measured it.
    capacity: Option<f64>,
    /// When two measurements last agreed, and when two last did not.
    confirmed: Option<f64>,
    changed: Option<f64>,
    retreats: u32,
    route_changed: Option<f64>,
    /// How long the last contest could have lasted; zero once the path has been calm again.
    contest_length: f64,
    /// When a contest last ran out of time.
    retested: Option<f64>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Unpaced,
    Draining(Drain),
    Cruising(Cruise),
    Contested(Contest),
}

impl DelayFinder {
    pub fn pace(&self) -> Option<f64> {
        match &self.state {
            State::Unpaced => None,
            State::Draining(drain) => Some(drain.pace()),
            State::Cruising(cruise) => Some(cruise.pace()),
            State::Contested(contest) => contest.pace(),
        }
    }

    pub fn capacity(&self) -> Option<f64> {
        self.capacity
    }

    /// Starts from a measurement that an earlier process made.
    pub fn resume(&mut self, capacity: f64, is_confirmed: bool) {
        (self.capacity, self.confirmed) = (Some(capacity), is_confirmed.then_some(0.0));
        self.state = State::Cruising(Cruise::new(capacity, is_confirmed, false, 0.0));
    }

    /// Whether it drains a queue that may turn out to be another host's.
    pub fn is_tentative(&self) -> bool {
        matches!(&self.state, State::Draining(drain) if drain.interrupted().is_none())
    }

    pub fn is_confirmed(&self, now: f64) -> bool {
        self.capacity.is_some() && self.confirmed.is_some_and(|then| now - then < CONFIRMED_FOR)
    }

    /// A contest is put to the test now and then, and goes on until the queue has answered or gone.
    pub fn is_contested(&self, now: f64) -> bool {
        match self.state {
            State::Contested(_) => true,
            State::Draining(_) | State::Unpaced => self.retested.is_some_and(|since| now - since < RETEST),
            State::Cruising(_) => false,
        }
    }

    pub fn advance(&mut self, history: &mut History, held_back: bool, now: f64) {
        match &mut self.state {
            State::Unpaced => match history.standing_queue(false) {
                Some(_) if history.was_crowded() => self.compete(now),
                Some(capacity) => self.state = State::Draining(Drain::new(capacity, None, history, now)),
                None => {}
            },
            State::Cruising(cruise) => {
                if let Some(capacity) = history.standing_queue(true) {
                    self.state = State::Draining(Drain::new(capacity, Some(*cruise), history, now));
                } else if !cruise.advance(history, held_back, now) {
                    self.changed = cruise.has_climbed().then_some(now);
                    self.start_over(State::Unpaced);
                }
            }
            State::Draining(drain) => {
                let interrupted = drain.interrupted();
                match drain.advance(history, now) {
                    Some(Outcome::Drained { capacity }) => self.handle_capacity(capacity, interrupted, now),
                    Some(Outcome::Level) => self.handle_longer_route(history, interrupted, now),
                    Some(Outcome::Contested) => self.compete(now),
                    None => {}
                }
            }
            State::Contested(contest) => match contest.advance(history, now) {
                Some(End::Over) => (self.state, self.retested) = (State::Unpaced, None),
                Some(End::Retest) => (self.state, self.retested) = (State::Unpaced, Some(now)),
                Some(End::LongerRoute) => self.handle_longer_route(history, None, now),
                None => {}
            },
        }
    }

    fn handle_capacity(&mut self, capacity: f64, interrupted: Option<Cruise>, now: f64) {
        let change = self.capacity.replace(capacity).map_or(0.0, |previous| capacity / previous);
        tracing::debug!(capacity, retreats = self.retreats, "a queue has drained");
        let agrees = (change - 1.0).abs() < AGREEMENT;
        self.confirmed = agrees.then_some(now).or(self.confirmed);
        self.changed = (!agrees && change > 0.0).then_some(now).or(self.changed);
        let is_changeable = self.changed.is_some_and(|then| now - then < CHANGEABLE_FOR);
        if change >= STEP_DOWN && interrupted.is_some_and(|cruise| cruise.was_calm(now)) {
            (self.retreats, self.contest_length) = (0, 0.0);
        } else if change >= STEP_DOWN && interrupted.is_some_and(|cruise| cruise.has_climbed()) {
            self.retreats = self.retreats.saturating_sub(1);
        } else {
            self.retreats += 1;
        }
        if self.retreats > MOST_RETREATS {
            self.compete(now);
        } else {
            self.state = State::Cruising(Cruise::new(capacity, agrees, is_changeable, now));
        }
    }

    fn handle_longer_route(&mut self, history: &mut History, interrupted: Option<Cruise>, now: f64) {
        if self.route_changed.is_some_and(|then| now - then < ROUTE_LIFE) {
            return self.compete(now);
        }
        history.accept_delay();
        (self.state, self.route_changed) = (interrupted.map_or(State::Unpaced, State::Cruising), Some(now));
    }

    fn compete(&mut self, now: f64) {
        tracing::debug!(retreats = self.retreats, "the queue is another host's");
        self.contest_length = (2.0 * self.contest_length).clamp(SHORTEST_CONTEST, LONGEST_CONTEST);
        self.start_over(State::Contested(Contest::new(self.contest_length, now)));
    }

    fn start_over(&mut self, state: State) {
        (self.state, self.capacity, self.retreats) = (state, None, 0);
    }
}
