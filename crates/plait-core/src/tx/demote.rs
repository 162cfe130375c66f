//! Finds the flows that have sent a channel's `demote_after` with no pause.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

/// Longer than a starved TCP flow's first timeouts, and than a packet may wait in a queue.
const PAUSE: Duration = Duration::from_secs(2);
/// Past this many, new flows are not counted, and so keep their priority.
const MAX_FLOWS: usize = 16_384;

pub struct Demoter {
    limit: u64,
    /// The bytes since each flow's last pause, and when it last sent.
    flows: FxHashMap<u32, (u64, Instant)>,
}

#[derive(Debug, PartialEq)]
pub enum Standing {
    Usual,
    JustDemoted,
    Demoted,
}

impl Demoter {
    pub fn new(limit: u64) -> Self {
        Self { limit, flows: FxHashMap::default() }
    }

    pub fn count(&mut self, flow: u32, bytes: usize, now: Instant) -> Standing {
        if self.flows.len() >= MAX_FLOWS && !self.flows.contains_key(&flow) {
            return Standing::Usual;
        }
        let (sent, last) = self.flows.entry(flow).or_insert((0, now));
        let before = if now < *last + PAUSE { *sent } else { 0 };
        (*sent, *last) = (before.saturating_add(bytes as u64), now);
        match (before > self.limit, *sent > self.limit) {
            (true, _) => Standing::Demoted,
            (false, true) => Standing::JustDemoted,
            (false, false) => Standing::Usual,
        }
    }

    pub fn trim(&mut self, now: Instant) {
        self.flows.retain(|_, (_, last)| now < *last + PAUSE);
        self.flows.shrink_to(2 * self.flows.len());
    }

    pub fn footprint(&self) -> usize {
        self.flows.capacity() * size_of::<(u32, u64, Instant)>()
    }
}
