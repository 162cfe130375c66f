//! Which numbers of a series have arrived.

use std::{collections::BTreeMap, ops::Range};

#[derive(Default)]
pub struct Seen {
    /// One past the highest.
    pub end: u64,
    /// What is missing below that: each gap's end, by its start.
    gaps: BTreeMap<u64, u64>,
}

#[derive(Debug, PartialEq)]
pub enum Order {
    Next,
    /// After this gap.
    Early(Range<u64>),
    Late,
}

impl Seen {
    /// # Panics
    /// If any of `numbers` has come before.
    pub fn insert(&mut self, numbers: Range<u64>) -> Order {
        if numbers.start >= self.end {
            let gap = std::mem::replace(&mut self.end, numbers.end)..numbers.start;
            if gap.is_empty() {
                return Order::Next;
            }
            self.gaps.insert(gap.start, gap.end);
            return Order::Early(gap);
        }
        let gap = self.gaps.range(..=numbers.start).next_back().filter(|(_, end)| numbers.end <= **end);
        let (&start, &end) = gap.expect("a packet was delivered twice");
        self.gaps.remove(&start);
        self.gaps.extend([(start, numbers.start), (numbers.end, end)].into_iter().filter(|(start, end)| start < end));
        Order::Late
    }

    pub fn lacks_any_of(&self, numbers: &Range<u64>) -> bool {
        self.gaps.range(numbers.clone()).next().is_some()
    }

    /// The numbers below `sent` that have not come.
    pub fn missing(&self, sent: u64) -> impl Iterator<Item = u64> {
        self.gaps.iter().flat_map(|(start, end)| *start..*end).chain(self.end..sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "delivered twice")]
    fn a_gap_is_filled_once() {
        let mut seen = Seen::default();
        assert_eq!(
            [0..2, 9..10, 4..6].map(|numbers| seen.insert(numbers)),
            [Order::Next, Order::Early(2..9), Order::Late]
        );
        assert!(seen.missing(11).eq([2, 3, 6, 7, 8, 10]));
        seen.insert(5..7);
    }
}
