//! The node's two clocks, and its deadlines.

use std::time::{Duration, Instant, SystemTime};

/// Timers run on the monotonic clock, and certificates on the wall clock.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub mono: Instant,
    pub wall: SystemTime,
}

impl Now {
    pub fn system() -> Self {
        Self { mono: Instant::now(), wall: SystemTime::now() }
    }

    /// When the wall clock will show `time`, if nobody sets it.
    pub(super) fn at(self, time: SystemTime) -> Instant {
        self.mono + time.duration_since(self.wall).unwrap_or_default()
    }

    pub(super) fn unix_ms(self) -> u64 {
        self.wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }
}

/// The earliest of the times that a peer is waiting for.
#[derive(Default)]
pub(super) struct Alarm(pub Option<Instant>);

impl Alarm {
    /// Whether `at` has come. If not, the alarm will ring for it.
    pub fn passed(&mut self, at: Instant, now: Now) -> bool {
        if at > now.mono {
            self.0 = Some(self.0.map_or(at, |set| set.min(at)));
        }
        at <= now.mono
    }
}

/// `first`, doubled for each failure after the first, up to `most`.
pub(super) fn backoff(first: Duration, failures: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(most)
}
