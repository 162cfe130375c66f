//! Counts what each holder has of a limited table, and says whose entry gives way.

use std::collections::{BTreeMap, BTreeSet};

pub(super) struct Shares<K> {
    counts: BTreeMap<K, usize>,
    by_size: BTreeSet<(usize, K)>,
    total: usize,
}

impl<K> Default for Shares<K> {
    fn default() -> Self {
        Self { counts: BTreeMap::new(), by_size: BTreeSet::new(), total: 0 }
    }
}

impl<K: Copy + Ord> Shares<K> {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn add(&mut self, holder: K, change: isize) {
        let count = self.counts.entry(holder).or_default();
        self.by_size.remove(&(*count, holder));
        (*count, self.total) = (count.saturating_add_signed(change), self.total.saturating_add_signed(change));
        match *count {
            0 => _ = self.counts.remove(&holder),
            count => _ = self.by_size.insert((count, holder)),
        }
    }

    /// Who makes room for `newcomer` in a full table: itself, once it has `assured`. Until then it is the largest
    /// holder, or those that came first could shut it out.
    pub fn victim(&self, newcomer: Option<K>, assured: usize) -> Option<K> {
        let has_enough = |holder: &K| self.counts.get(holder).is_some_and(|count| *count >= assured);
        newcomer.filter(has_enough).or_else(|| Some(self.by_size.last()?.1))
    }
}
