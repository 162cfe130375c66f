//! Keeps a repeated failure from flooding the log.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const REPEAT_AFTER: Duration = Duration::from_secs(10 * 60);
/// Past this many different complaints in that time, further ones wait too.
const MAX_KINDS: usize = 16;

#[derive(Default)]
pub(crate) struct Complaints(HashMap<String, Instant>);

impl Complaints {
    /// Whether `complaint` is worth a line in the log now.
    pub fn is_news(&mut self, complaint: &str, now: Instant) -> bool {
        self.0.retain(|_, made| now < *made + REPEAT_AFTER);
        self.0.len() < MAX_KINDS && !self.0.contains_key(complaint) && self.0.insert(complaint.into(), now).is_none()
    }

    pub fn clear(&mut self) {
        self.0 = HashMap::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_is_repeated_rarely_and_variety_is_no_way_round() {
        let (mut complaints, start) = (Complaints::default(), Instant::now());
        let logged = (0..3600).filter(|second| complaints.is_news("refused", start + Duration::from_secs(*second)));
        assert_eq!(logged.count(), 6);
        complaints.clear();
        assert_eq!((0..1000).filter(|n| complaints.is_news(&n.to_string(), start)).count(), MAX_KINDS);
    }
}
