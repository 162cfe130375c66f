//! Keeps a repeated message from flooding the log.

use std::time::{Duration, Instant};

/// Allows so many lines in each period.
pub struct Throttle {
    most: u32,
    period: Duration,
    /// When the present period ends, and the lines asked for in it.
    current: Option<(Instant, u32)>,
}

impl Throttle {
    pub fn new(most: u32, period: Duration) -> Self {
        Self { most, period, current: None }
    }

    /// If a line may be logged now, how many more this period allows.
    pub fn allow(&mut self, now: Instant) -> Option<u32> {
        let (end, count) = self.current.filter(|(end, _)| now < *end).unwrap_or((now + self.period, 0));
        self.current = Some((end, count.saturating_add(1)));
        self.most.checked_sub(count)?.checked_sub(1)
    }
}
