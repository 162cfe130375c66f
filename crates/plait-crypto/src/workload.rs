//! Batches that are sealed only to be timed.

use std::ops::Range;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::job::Batch;
use crate::{Cipher, Job, TAG_LEN};

/// The messages in a batch that is timed.
pub const BATCH: usize = 32;

/// Anything that seals a batch.
pub(crate) type Sealer<'a> = dyn Fn(&mut [u8], &mut [Job]) + Sync + 'a;

/// A key that protects nothing, so that a workload may repeat its nonces.
pub(crate) fn blank_secret(cipher: Cipher) -> &'static [u8] {
    &[0x5a; 32][..cipher.key_len()]
}

/// Messages of one size, laid out as ESP packets are.
#[derive(Clone)]
pub(crate) struct Workload {
    batch: Batch,
    bytes: usize,
}

impl Workload {
    pub fn new(cipher: Cipher, size: usize, count: usize) -> Self {
        let (mut batch, zeros) = (Batch::default(), vec![0; size + TAG_LEN]);
        for _ in 0..count {
            match cipher {
                Cipher::IntegrityOnly => batch.push([0; 12], &zeros[..size], &zeros[size..]),
                _ => batch.push([0; 12], &zeros[..8], &zeros),
            }
        }
        Self { batch, bytes: size * count }
    }

    /// Bytes a second, over at least one batch and at least `duration`.
    pub fn rate(&mut self, seal: &Sealer<'_>, duration: Duration) -> f64 {
        let (bytes, time) = self.run(seal, duration);
        per_second(bytes, time.end - time.start)
    }

    /// Bytes a second, when `threads` threads seal a copy each.
    pub fn parallel_rate(&self, seal: &Sealer<'_>, threads: usize, duration: Duration) -> f64 {
        let ready = Barrier::new(threads);
        let runs: Vec<_> = thread::scope(|scope| {
            let work = || {
                let mut own = self.clone();
                ready.wait();
                own.run(seal, duration)
            };
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            threads.into_iter().map(|thread| thread.join().expect("sealing does not panic")).collect()
        });
        // Threads that share a core run one after another, so their own rates must not be added.
        let start = runs.iter().map(|(_, time)| time.start).min();
        let end = runs.iter().map(|(_, time)| time.end).max();
        let bytes = runs.iter().map(|(bytes, _)| bytes).sum();
        start.zip(end).map_or(0.0, |(start, end)| per_second(bytes, end - start))
    }

    fn run(&mut self, seal: &Sealer<'_>, duration: Duration) -> (usize, Range<Instant>) {
        let Batch { buffer, jobs } = &mut self.batch;
        // The first batch warms the caches and wakes the vector units.
        seal(buffer, jobs);
        let (start, mut bytes) = (Instant::now(), 0);
        loop {
            seal(buffer, jobs);
            bytes += self.bytes;
            let now = Instant::now();
            if now - start >= duration {
                return (bytes, start..now);
            }
        }
    }
}

fn per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.max(Duration::from_nanos(1)).as_secs_f64()
}

/// The typical rate of each of `count` candidates, which take `rounds` turns each.
///
/// A shared core changes speed from one moment to the next, so a turn is compared only with the
/// others of its round. Medians then discard the rounds that were interrupted or saw a change.
pub(crate) fn compare_rates(count: usize, rounds: usize, mut turn: impl FnMut(usize) -> f64) -> Vec<f64> {
    let rounds: Vec<Vec<f64>> = (0..rounds).map(|_| (0..count).map(&mut turn).collect()).collect();
    let top = |round: &Vec<f64>| round[fastest(round)];
    let level = median(rounds.iter().map(top));
    (0..count).map(|candidate| level * median(rounds.iter().map(|round| round[candidate] / top(round)))).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The place of the highest rate.
pub(crate) fn fastest(rates: &[f64]) -> usize {
    (0..rates.len()).max_by(|&a, &b| rates[a].total_cmp(&rates[b])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_change_of_speed_nor_an_interruption_decides_a_comparison() {
        // The first candidate is the faster by a quarter. One of its turns is interrupted.
        for change in 0..14 {
            for interrupted in (0..14).step_by(2) {
                let mut turns = 0..;
                let rates = compare_rates(2, 7, |candidate| {
                    let turn = turns.next().unwrap();
                    let speed = if turn >= change { 2.0 } else { 1.0 };
                    [100.0, 80.0][candidate] * if turn == interrupted { 0.01 } else { speed }
                });
                assert!((rates[0] / rates[1] - 1.25).abs() < 1e-9, "{change} {interrupted} {rates:?}");
            }
        }
    }
}
