//! A timer for retries.

use std::time::{Duration, Instant};

/// Each wait is twice the one before.
#[derive(Clone, Copy)]
pub struct Backoff {
    pub due: Instant,
    /// The wait after the next try.
    pub wait: Duration,
}

impl Backoff {
    pub fn new(due: Instant, wait: Duration) -> Self {
        Self { due, wait }
    }

    /// Whether to try now. No wait grows past `longest`.
    pub fn poll(&mut self, longest: Duration, now: Instant) -> bool {
        let due = now >= self.due;
        if due {
            let wait = self.wait.min(longest);
            *self = Self::new(now + wait, 2 * wait);
        }
        due
    }
}
