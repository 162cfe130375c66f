//! Remembers which recent numbers were seen (RFC 4303 section 3.4.3, in the layout of RFC 6479).

/// A window of `64 * (WORDS - 1)` numbers behind the highest.
pub struct Window<const WORDS: usize> {
    highest: u64,
    seen: [u64; WORDS],
}

impl<const WORDS: usize> Default for Window<WORDS> {
    fn default() -> Self {
        Self { highest: 0, seen: [0; WORDS] }
    }
}

impl<const WORDS: usize> Window<WORDS> {
    pub const SIZE: u64 = 64 * (WORDS as u64 - 1);

    /// Whether `number` is unseen, and recent enough to tell. No sender uses zero.
    pub fn is_fresh(&self, number: u64) -> bool {
        number > self.highest
            || (number > 0
                && self.highest - number < Self::SIZE
                && self.seen[Self::word(number / 64)] >> (number % 64) & 1 == 0)
    }

    /// Records `number` if it is fresh, and says whether it was.
    pub fn insert(&mut self, number: u64) -> bool {
        if !self.is_fresh(number) {
            return false;
        }
        for block in (self.highest / 64 + 1..=number / 64).take(WORDS) {
            self.seen[Self::word(block)] = 0;
        }
        self.highest = self.highest.max(number);
        self.seen[Self::word(number / 64)] |= 1 << (number % 64);
        true
    }

    /// The highest number, and the words from its own downwards.
    pub fn words(&self) -> (u64, impl Iterator<Item = u64>) {
        (self.highest, (0..=self.highest / 64).rev().take(WORDS).map(|block| self.seen[Self::word(block)]))
    }

    /// From [`Self::words`] of a window of any size. What that did not reach counts as seen.
    pub fn from_words(highest: u64, words: impl Iterator<Item = u64>) -> Self {
        let mut window = Self { highest, seen: [u64::MAX; WORDS] };
        for (block, word) in (0..=highest / 64).rev().take(WORDS).zip(words) {
            window.seen[Self::word(block)] = word;
        }
        window
    }

    fn word(block: u64) -> usize {
        (block % WORDS as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn agrees_with_a_set_of_all_numbers(steps in prop::collection::vec(prop_oneof![9 => -210i64..70, 1 => 0i64..900], 1..600)) {
            let (mut window, mut seen) = (Window::<4>::default(), BTreeSet::from([0u64]));
            for step in steps {
                let highest = *seen.last().unwrap();
                let number = highest.saturating_add_signed(step);
                let fresh = number + Window::<4>::SIZE > highest && seen.insert(number);
                prop_assert_eq!((window.is_fresh(number), window.insert(number)), (fresh, fresh));
            }
        }
    }
}
