//! CoDel (RFC 8289), for one flow.

use std::time::{Duration, Instant};

use super::Budget;

#[derive(Default)]
pub struct Codel {
    /// When the delay will have been above the target for a whole interval.
    above_until: Option<Instant>,
    signalling: bool,
    next: Option<Instant>,
    count: u32,
    earlier_count: u32,
}

impl Codel {
    /// Whether the segment at the head is to be dropped or marked (RFC 8289 section 5.5).
    pub fn signals(&mut self, waited: Duration, has_backlog: bool, &Budget { rtt, slack, now, .. }: &Budget) -> bool {
        // A flow's queue delays only that flow, and CUBIC needs a third of a round trip in it to keep a link full.
        let target = (rtt / 3).clamp(Duration::from_millis(5), Duration::from_millis(100)) + slack;
        let interval = (rtt * 3 / 2).max(Duration::from_millis(100)) + 2 * slack;
        if waited < target || !has_backlog {
            (self.above_until, self.signalling) = (None, false);
            return false;
        }
        if now < *self.above_until.get_or_insert(now + interval) {
            return false;
        }
        let from = match self.next {
            Some(next) if self.signalling && now < next => return false,
            Some(next) if self.signalling => {
                self.count += 1;
                next
            }
            next => {
                let recent = next.is_some_and(|next| now < next + interval * 16);
                self.count = if recent { (self.count - self.earlier_count).max(1) } else { 1 };
                (self.earlier_count, self.signalling) = (self.count, true);
                now
            }
        };
        self.next = Some(from + interval.div_f64(f64::from(self.count).sqrt()));
        true
    }
}
