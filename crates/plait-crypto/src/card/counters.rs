//! What a card has done in service.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters<T = u64> {
    /// Messages given to the card.
    pub requests: T,
    /// The groups in which they were given.
    pub submissions: T,
    /// The groups in which their completions were collected.
    pub collections: T,
    /// Messages that the CPU took because the card was full.
    pub overflowed: T,
    /// Messages that the CPU did again after a fault.
    pub redone: T,
    /// How often the card was dropped.
    pub faults: T,
}

pub(super) type AtomicCounters = Counters<AtomicU64>;

impl AtomicCounters {
    pub(super) fn count_submission(&self, requests: usize) {
        self.submissions.fetch_add(1, Relaxed);
        self.requests.fetch_add(requests as u64, Relaxed);
    }

    pub(super) fn snapshot(&self) -> Counters {
        let Self { requests, submissions, collections, overflowed, redone, faults } = self;
        let [requests, submissions, collections, overflowed, redone, faults] =
            [requests, submissions, collections, overflowed, redone, faults].map(|counter| counter.load(Relaxed));
        Counters { requests, submissions, collections, overflowed, redone, faults }
    }
}
