//! Finds the largest packet that a path carries, with no help from ICMP (RFC 8899), and whether UDP GSO works on it.
//!
//! Each round sends its trials and then a small marker. A trial is lost only if the marker comes back without it, so
//! neither a queue nor an outage is taken for a small MTU. Sizes are of inner packets, and so two short of a multiple of four.

use std::time::{Duration, Instant};

/// What fits the 576 bytes that every IPv4 host takes.
pub const FLOOR: usize = 514;
/// What fits IPv6's 1280 bytes; used while nothing better is known.
pub const SAFE: usize = 1198;

const SEARCH_TRIES: u8 = 3;
const VERIFY_TRIES: u8 = 5;
const BATCH_TRIES: u8 = 8;
/// For a trial that the marker overtook.
const LINGER: Duration = Duration::from_millis(10);
const VERIFY_INTERVAL: Duration = Duration::from_secs(1);

pub enum Step {
    /// Find the MTU of the local route, and pass it to [`MtuProber::handle_ceiling`].
    QueryCeiling,
    Probe(Round),
}

/// The probes to send now, in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Round {
    pub sizes: [Option<usize>; 4],
    /// Two probes in one GSO send.
    pub batch: bool,
    pub marker: u32,
}

pub struct MtuProber {
    mtu: usize,
    ceiling: usize,
    /// The answer to [`Step::QueryCeiling`], until a search uses it.
    new_ceiling: Option<usize>,
    state: State,
    tries: u8,
    batches: bool,
    /// Whether their failure has been taken.
    failure_taken: bool,
    /// The rounds in which a batch has gone unanswered, while one is on trial.
    batch_tries: Option<u8>,
    marker: u32,
    /// When the round under way ends, and whether its marker came back.
    round: Option<(Instant, bool)>,
    rested_since: Instant,
    raised_at: Instant,
    suspect: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    /// The MTU is at least `low`, if that is not zero, and at most `high`.
    Search {
        low: usize,
        high: usize,
        sizes: [Option<usize>; 4],
    },
    Rest,
    /// Packets were lost: does the MTU still hold?
    Verify,
    /// Does more fit now?
    Raise,
}

impl MtuProber {
    pub fn new(now: Instant) -> Self {
        Self {
            mtu: SAFE,
            ceiling: SAFE,
            new_ceiling: None,
            state: State::Start,
            tries: 0,
            batches: true,
            failure_taken: false,
            batch_tries: Some(0),
            marker: 0,
            round: None,
            rested_since: now,
            raised_at: now,
            suspect: false,
        }
    }

    /// Goes by what an earlier process found, while it searches again.
    pub fn resume(mtu: usize, batches: bool, now: Instant) -> Self {
        Self { mtu: align(mtu).max(FLOOR), batches, failure_taken: !batches, ..Self::new(now) }
    }

    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// The MTU that a new TCP connection should plan for. During a search it is the best case: segments can be cut
    /// smaller later, but never made larger.
    pub fn hoped_mtu(&self) -> usize {
        match self.state {
            State::Search { high, .. } => high,
            _ => self.mtu,
        }
    }

    /// False while GSO batches are refused, or vanish where single packets do not. Each try for more tries them again.
    pub fn batches_work(&self) -> bool {
        self.batches
    }

    /// Whether batches have failed, the first time that this is asked afterwards.
    pub fn take_batch_failure(&mut self) -> bool {
        !std::mem::replace(&mut self.failure_taken, !self.batches) && !self.batches
    }

    pub fn handle_ceiling(&mut self, ceiling: usize) {
        self.new_ceiling = Some(align(ceiling).max(FLOOR));
    }

    /// The kernel would not send a batch.
    pub fn handle_batch_refused(&mut self) {
        (self.batches, self.batch_tries) = (false, None);
    }

    pub fn handle_loss(&mut self) {
        self.suspect = true;
    }

    pub fn handle_size_echo(&mut self, size: usize) {
        if size > self.ceiling {
            return;
        }
        self.mtu = self.mtu.max(size);
        match &mut self.state {
            State::Search { low, high, .. } => (*low, *high) = (size.max(*low), size.max(*high)),
            State::Verify if size == self.mtu => self.state = State::Rest,
            State::Raise if size == self.mtu => self.search(size, self.ceiling),
            _ => {}
        }
    }

    pub fn handle_batch_echo(&mut self) {
        (self.batches, self.batch_tries) = (true, None);
    }

    pub fn handle_marker_echo(&mut self, marker: u32, now: Instant) {
        if marker == self.marker && self.round.is_some() {
            self.round = Some((now + LINGER, true));
        }
    }

    /// `timeout` is how long an answer may take, and `raise_every` how often to try for more.
    pub fn poll(&mut self, timeout: Duration, raise_every: Duration, now: Instant) -> Option<Step> {
        if now < self.poll_timeout(raise_every) {
            return None;
        }
        match (self.round.take(), self.new_ceiling.take()) {
            (Some((_, answered)), _) => self.finish_round(answered, now),
            (None, Some(ceiling)) => self.begin(ceiling, raise_every, now),
            (None, None) => return Some(Step::QueryCeiling),
        }
        let sizes = match self.state {
            State::Search { low, sizes, .. } => sizes.map(|size| size.filter(|size| *size > low)),
            State::Verify => [Some(self.mtu), None, None, None],
            State::Raise => [Some(self.mtu + 4), None, None, None],
            State::Start | State::Rest if self.batch_tries.is_some() => [None; 4],
            State::Start | State::Rest => {
                self.rested_since = now;
                return None;
            }
        };
        self.marker = self.marker.wrapping_add(1);
        self.round = Some((now + 2 * timeout, false));
        Some(Step::Probe(Round { sizes, batch: self.batch_tries.is_some(), marker: self.marker }))
    }

    pub fn poll_timeout(&self, raise_every: Duration) -> Instant {
        match self.round {
            Some((end, _)) => end,
            None if self.state != State::Rest => self.rested_since,
            None if self.suspect => self.rested_since + VERIFY_INTERVAL,
            None => self.raised_at + raise_every,
        }
    }

    fn begin(&mut self, ceiling: usize, raise_every: Duration, now: Instant) {
        (self.ceiling, self.mtu, self.tries) = (ceiling, self.mtu.min(ceiling), 0);
        let suspect = std::mem::take(&mut self.suspect);
        if self.state == State::Start {
            // Most paths carry what the interface does, and then one probe is enough.
            self.state = State::Search { low: 0, high: ceiling, sizes: [Some(ceiling), None, None, None] };
        } else if now >= self.raised_at + raise_every {
            self.raised_at = now;
            self.state = if self.mtu < ceiling { State::Raise } else { State::Rest };
            self.batch_tries = (!self.batches).then_some(BATCH_TRIES - 1);
            self.suspect = suspect;
        } else if suspect {
            self.state = State::Verify;
            self.batch_tries = self.batches.then_some(0);
        }
    }

    fn finish_round(&mut self, answered: bool, now: Instant) {
        if !answered {
            return;
        }
        self.batch_tries = self.batch_tries.map(|tries| tries + 1);
        if self.batch_tries == Some(BATCH_TRIES) {
            (self.batches, self.batch_tries) = (false, None);
        }
        self.tries = self.tries.saturating_add(1);
        match self.state {
            State::Search { low, high, .. } if low >= high => self.finish_search(low, now),
            State::Search { low, high, sizes } if self.tries >= SEARCH_TRIES => {
                let failed = sizes.into_iter().flatten().filter(|size| *size > low).min();
                let high = failed.map_or(high, |failed| failed - 4);
                self.mtu = self.mtu.min(high).max(FLOOR);
                if high <= low.max(FLOOR) { self.finish_search(low, now) } else { self.search(low, high) }
            }
            State::Verify if self.tries >= VERIFY_TRIES => {
                self.mtu = if self.mtu > SAFE { SAFE } else { FLOOR };
                self.search(0, self.ceiling);
            }
            State::Raise => self.state = State::Rest,
            _ => {}
        }
    }

    fn search(&mut self, low: usize, high: usize) {
        let from = low.max(FLOOR).min(high);
        let sizes = [4, 3, 2, 1].map(|quarter| Some(align(from + (high - from) * quarter / 4)));
        (self.state, self.tries) = (State::Search { low, high, sizes }, 0);
    }

    fn finish_search(&mut self, mtu: usize, now: Instant) {
        (self.state, self.mtu, self.raised_at) = (State::Rest, mtu.max(FLOOR), now);
    }
}

fn align(size: usize) -> usize {
    ((size + 2) / 4 * 4).saturating_sub(2)
}

#[cfg(test)]
mod tests;
