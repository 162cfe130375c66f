//! Moves the card's share of a batch to where the card and the CPU finish together.
//!
//! Calibration finds that point for one size, on one day. It moves with the size, the load and the
//! number of callers, so each batch nudges it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::Cipher;

/// About one message of a batch, in percent.
const STEP: usize = 3;

/// A smaller share would not repay a submission.
const MIN_PERCENT: usize = 25;

/// A share for each cipher and each power of two in size.
#[derive(Default)]
pub(super) struct Shares([[Share; 18]; Cipher::ALL.len()]);

impl Shares {
    pub fn get(&self, cipher: Cipher, size: usize) -> &Share {
        let shares = &self.0[cipher.index()];
        &shares[(size.max(1).ilog2() as usize).min(shares.len() - 1)]
    }
}

/// In percent; zero until it first moves. Callers may overwrite one another's steps, harmlessly.
#[derive(Default)]
pub(super) struct Share(AtomicUsize);

impl Share {
    pub fn percent_or(&self, calibrated: usize) -> usize {
        Some(self.0.load(Relaxed)).filter(|&percent| percent > 0).unwrap_or(calibrated)
    }

    pub fn raise(&self, calibrated: usize) {
        self.0.store((self.percent_or(calibrated) + STEP).min(100), Relaxed);
    }

    /// With `percent` on the card, a caller `worked` on the rest and then `waited`.
    pub fn adjust(&self, percent: usize, worked: Duration, waited: Duration) {
        // Even a finished submission takes a moment to collect, so a short wait counts as none.
        if waited < worked / 8 {
            self.0.store((percent + STEP).min(100), Relaxed);
        } else if waited > worked / 4 {
            self.0.store(percent.saturating_sub(STEP).max(MIN_PERCENT), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the share converges when a message takes the CPU 100 µs, and the card `card_us`.
    fn converged(start: usize, card_us: usize) -> usize {
        let share = Share::default();
        for _ in 0..40 {
            let percent = share.percent_or(start);
            let (cpu, card) = ((100 - percent) * 100, percent * card_us);
            let [worked, waited] = [cpu, card.saturating_sub(cpu)].map(|time| Duration::from_micros(time as u64));
            share.adjust(percent, worked, waited);
        }
        share.percent_or(start)
    }

    #[test]
    fn the_share_converges_where_both_finish_together_from_any_start() {
        for start in [25, 50, 100] {
            assert!((50..=56).contains(&converged(start, 100)));
            assert!((80..=85).contains(&converged(start, 25)));
            assert_eq!(converged(start, 10_000), MIN_PERCENT);
        }
    }
}
