//! Keeps a repeated message from flooding the log.

use std::time::{Duration, Instant};

/// Allows so many lines in each period.
pub struct Throttle {
    most: u32,
    period: Duration,
    /// When the present period ends.
    end: Option<Instant>,
    left: u32,
    /// What [`Throttle::allow_distinct`] has let through in it.
    logged: Vec<String>,
}

impl Throttle {
    pub const fn new(most: u32, period: Duration) -> Self {
        Self { most, period, end: None, left: most, logged: Vec::new() }
    }

    /// If a line may be logged now, how many more this period allows.
    pub fn allow(&mut self, now: Instant) -> Option<u32> {
        if self.is_over(now) {
            *self = Self { end: Some(now + self.period), ..Self::new(self.most, self.period) };
        }
        self.left = self.left.checked_sub(1)?;
        Some(self.left)
    }

    /// Whether `line` may be logged now. A repeat waits for the next period, and uses up nothing.
    pub fn allow_distinct(&mut self, line: &str, now: Instant) -> bool {
        let is_repeat = !self.is_over(now) && self.logged.iter().any(|logged| logged == line);
        let allowed = !is_repeat && self.allow(now).is_some();
        if allowed {
            self.logged.push(line.to_owned());
        }
        allowed
    }

    fn is_over(&self, now: Instant) -> bool {
        self.end.is_none_or(|end| now >= end)
    }
}

/// Suits failures that are retried for as long as they last.
impl Default for Throttle {
    fn default() -> Self {
        Self::new(16, Duration::from_secs(10 * 60))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_repeated_rarely_and_variety_is_no_way_round() {
        let (mut same, mut varied, start) = (Throttle::default(), Throttle::default(), Instant::now());
        let mut logged = [0, 0];
        for second in 0..3600 {
            let now = start + Duration::from_secs(second);
            logged[0] += u32::from(same.allow_distinct("refused", now));
            logged[1] += u32::from(varied.allow_distinct(&second.to_string(), now));
        }
        assert_eq!(logged, [6, 6 * 16]);
    }
}
