//! Batches that are sealed only to be timed.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::job::Batch;
use crate::{Cipher, Job, TAG_LEN};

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
        let (bytes, start, end) = self.run(seal, duration);
        per_second(bytes, end - start)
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
        let start = runs.iter().map(|run| run.1).min();
        let end = runs.iter().map(|run| run.2).max();
        let bytes = runs.iter().map(|run| run.0).sum();
        start.zip(end).map_or(0.0, |(start, end)| per_second(bytes, end - start))
    }

    fn run(&mut self, seal: &Sealer<'_>, duration: Duration) -> (usize, Instant, Instant) {
        let Batch { buffer, jobs } = &mut self.batch;
        // The first batch warms the caches and wakes the vector units.
        seal(buffer, jobs);
        let (start, mut bytes) = (Instant::now(), 0);
        loop {
            seal(buffer, jobs);
            bytes += self.bytes;
            let now = Instant::now();
            if now - start >= duration {
                return (bytes, start, now);
            }
        }
    }
}

fn per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.max(Duration::from_nanos(1)).as_secs_f64()
}

/// The best rate of each of `count` rivals. They take turns, so that a change of clock speed meets
/// all alike, and since other work can only slow a turn, the best turn is the truest.
pub(crate) fn race(count: usize, rounds: usize, mut turn: impl FnMut(usize) -> f64) -> Vec<f64> {
    let mut best = vec![0.0_f64; count];
    for _ in 0..rounds {
        for (rival, best) in best.iter_mut().enumerate() {
            *best = best.max(turn(rival));
        }
    }
    best
}

/// The place of the highest rate.
pub(crate) fn winner(rates: &[f64]) -> usize {
    (0..rates.len()).max_by(|&a, &b| rates[a].total_cmp(&rates[b])).unwrap_or(0)
}
