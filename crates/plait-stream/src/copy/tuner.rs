//! Finds how many streams a copy needs, and how much to keep in flight on them.
//!
//! It doubles the streams for as long as that raises the rate, then goes back one step, so that a link with no cap on
//! each flow is not crowded for nothing. Links change, so it tries again now and then.

use std::time::{Duration, Instant};

use super::message::BLOCK;

pub const MAX_STREAMS: usize = 64;
const MAX_AUTOMATIC_STREAMS: usize = 32;
/// In blocks: 64 MiB, which fills 5 Gbit/s over 100 ms.
const MAX_WINDOW: usize = 256;
const BLOCKS_PER_STREAM: usize = 4;

const MIN_GAIN: f64 = 1.2;
const MIN_PERIOD: Duration = Duration::from_millis(250);
/// About what a new stream takes to connect and leave slow start.
const PERIOD_IN_ROUND_TRIPS: u32 = 8;
const HOLD_TIME: Duration = Duration::from_secs(30);
/// Added to the round trip, for the time that disks and queues take.
const SLACK: Duration = Duration::from_millis(5);
/// A peer this far away is likely behind a cap on each flow.
const DISTANT_ROUND_TRIP: Duration = Duration::from_millis(5);

pub struct Tuner {
    streams: usize,
    phase: Phase,
    /// Bytes that the link holds at the last rate measured.
    in_flight: f64,
    period_start: (Instant, u64),
}

enum Phase {
    Fixed,
    /// One stream does until there is enough to send.
    Idle,
    Probing {
        rate_before: f64,
        warmed_up: bool,
    },
    Holding {
        until: Instant,
    },
}

impl Tuner {
    pub fn new(fixed: Option<usize>, now: Instant) -> Self {
        let (streams, phase) = fixed.map_or((1, Phase::Idle), |count| (count.clamp(1, MAX_STREAMS), Phase::Fixed));
        Self { streams, phase, in_flight: 0.0, period_start: (now, 0) }
    }

    /// `sent` counts all bytes delivered so far; `backlogged` says that more are waiting for the window.
    pub fn handle_progress(&mut self, now: Instant, sent: u64, backlogged: bool, round_trip: Duration) {
        let (elapsed, bytes) = (now - self.period_start.0, sent - self.period_start.1);
        if let Phase::Idle = self.phase {
            if backlogged {
                self.streams = if round_trip < DISTANT_ROUND_TRIP { 2 } else { 4 };
                self.phase = Phase::Holding { until: now };
            }
            self.period_start = (now, sent);
            return;
        }
        // Progress comes in whole blocks, so a rate taken over a few of them would be mostly noise.
        let enough = bytes >= 2 * BLOCK * self.streams as u64;
        if elapsed < MIN_PERIOD.max(round_trip * PERIOD_IN_ROUND_TRIPS) || !enough {
            return;
        }
        let rate = bytes as f64 / elapsed.as_secs_f64();
        self.period_start = (now, sent);
        self.in_flight = rate * (round_trip + SLACK).as_secs_f64();
        match self.phase {
            Phase::Holding { until } if now >= until && backlogged => self.double(rate, now),
            Phase::Probing { rate_before, .. } if rate >= rate_before * MIN_GAIN => self.double(rate, now),
            Phase::Probing { rate_before, warmed_up: false } => {
                self.phase = Phase::Probing { rate_before, warmed_up: true }
            }
            Phase::Probing { .. } => {
                (self.streams, self.phase) = (self.streams / 2, Phase::Holding { until: now + HOLD_TIME })
            }
            _ => {}
        }
    }

    fn double(&mut self, rate: f64, now: Instant) {
        if self.streams < MAX_AUTOMATIC_STREAMS {
            (self.streams, self.phase) = (self.streams * 2, Phase::Probing { rate_before: rate, warmed_up: false });
        } else {
            self.phase = Phase::Holding { until: now + HOLD_TIME };
        }
    }

    pub fn streams(&self) -> usize {
        self.streams
    }

    /// In blocks. Twice what the link holds, so that the rate can grow.
    pub fn window(&self) -> usize {
        ((2.0 * self.in_flight / BLOCK as f64) as usize).max(self.streams * BLOCKS_PER_STREAM).min(MAX_WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs 20 simulated seconds on a link, with rates in bytes a second. Gives the streams and rate at the end.
    fn simulate(fixed: Option<usize>, per_flow: f64, link: f64, round_trip_ms: u64) -> (usize, f64) {
        let (start, round_trip) = (Instant::now(), Duration::from_millis(round_trip_ms));
        let (mut tuner, mut sent, mut rate) = (Tuner::new(fixed, start), 0.0, 0.0);
        for tick in 1..=1000 {
            let windowed = (tuner.window() as u64 * BLOCK) as f64 / round_trip.as_secs_f64();
            rate = link.min(per_flow * tuner.streams() as f64).min(windowed);
            sent += rate * 0.02;
            tuner.handle_progress(
                start + Duration::from_millis(20 * tick),
                sent as u64 / BLOCK * BLOCK,
                true,
                round_trip,
            );
        }
        (tuner.streams(), rate)
    }

    #[test]
    fn streams_are_added_until_the_link_is_full_and_no_further() {
        assert_eq!(simulate(None, 5e6, 75e6, 50), (16, 75e6));
        assert_eq!(simulate(None, 1e9, 12e6, 50), (4, 12e6));
        assert_eq!(simulate(None, 1e9, 1e9, 1), (2, 1e9));
        assert_eq!(simulate(None, 1e6, 1e9, 50).0, MAX_AUTOMATIC_STREAMS);
    }

    #[test]
    fn a_fixed_number_stays_while_the_window_grows_to_fit() {
        assert_eq!(simulate(Some(1), 1e9, 400e6, 100), (1, 400e6));
    }
}
