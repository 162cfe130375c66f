//! Chooses the fastest library for each cipher and size, and sends messages to it.

use std::time::Duration;

use crate::backend::{BatchKey, LIBRARIES, Library};
use crate::job::Direction;
use crate::workload::{Workload, blank_secret, compare_rates, fastest};
use crate::{Cipher, Job};

/// The message sizes that are measured. Any other size goes with the nearest of them, by ratio.
pub const SIZES: [usize; 5] = [64, 256, 576, 1408, 16_384];

const ROUNDS: usize = 7;

/// Each library that a cipher uses adds a schedule to every key, and a narrow lead may only last
/// while the core is shared. So the library of one size keeps the next, unless another wins clearly.
const CLEAR_WIN: f64 = 1.05;

/// For each size class, a place in the list of libraries.
type Route = [u8; SIZES.len()];

pub(crate) struct Cpu {
    libraries: Vec<&'static dyn Library>,
    routes: [Route; Cipher::ALL.len()],
}

impl Cpu {
    /// Measures `ciphers`, for a millisecond or two each. Any other goes to the first library that
    /// has it.
    pub fn calibrate(libraries: Vec<&'static dyn Library>, ciphers: &[Cipher]) -> Self {
        let routes = Cipher::ALL.map(|cipher| {
            let (places, keys): (Vec<u8>, Vec<_>) = (0..)
                .zip(&libraries)
                .filter_map(|(place, library)| Some((place, library.key(cipher, blank_secret(cipher))?)))
                .unzip();
            if keys.len() == 1 || !ciphers.contains(&cipher) {
                return [places[0]; _];
            }
            choose(&SIZES.map(|size| rates(cipher, size, &keys))).map(|candidate| places[candidate])
        });
        Self { libraries, routes }
    }

    pub fn libraries(&self) -> &[&'static dyn Library] {
        &self.libraries
    }

    pub fn library(&self, cipher: Cipher, size: usize) -> &'static dyn Library {
        self.libraries[usize::from(self.routes[cipher.index()][class(size)])]
    }

    /// `secret` must have the cipher's length.
    pub fn key(&self, cipher: Cipher, secret: &[u8]) -> CpuKey {
        let route = self.routes[cipher.index()];
        let mut keys = [const { None }; LIBRARIES.len()];
        for place in route.map(usize::from) {
            if keys[place].is_none() {
                keys[place] = self.libraries[place].key(cipher, secret);
            }
        }
        CpuKey { route, keys }
    }
}

fn rates(cipher: Cipher, size: usize, keys: &[Box<dyn BatchKey>]) -> Vec<f64> {
    // A turn of a few microseconds is long enough for the clock, and too short to be interrupted often.
    let mut workload = Workload::new(cipher, size, (16_384 / size).min(32));
    compare_rates(keys.len(), ROUNDS, |candidate| {
        workload.rate(&|buffer, jobs| keys[candidate].run(Direction::Seal, buffer, jobs), Duration::ZERO)
    })
}

/// The candidate for each size class, from every candidate's rate in each.
fn choose(rates: &[Vec<f64>; SIZES.len()]) -> [usize; SIZES.len()] {
    let mut chosen = [fastest(&rates[0]); _];
    for (class, rates) in rates.iter().enumerate().skip(1) {
        let (previous, best) = (chosen[class - 1], fastest(rates));
        chosen[class] = if rates[best] > rates[previous] * CLEAR_WIN { best } else { previous };
    }
    chosen
}

/// The place in [`SIZES`] that stands for `size`.
#[inline]
fn class(size: usize) -> usize {
    const BOUNDS: [usize; SIZES.len() - 1] = {
        let (mut bounds, mut place) = ([0; _], 0);
        while place < SIZES.len() - 1 {
            bounds[place] = (SIZES[place] * SIZES[place + 1]).isqrt();
            place += 1;
        }
        bounds
    };
    BOUNDS.iter().filter(|&&bound| size > bound).count()
}

/// A key in the form of each library on its cipher's route.
pub(crate) struct CpuKey {
    route: Route,
    keys: [Option<Box<dyn BatchKey>>; LIBRARIES.len()],
}

impl CpuKey {
    /// Passes each run of jobs that share a library to it in one call.
    pub fn run(&self, direction: Direction, buffer: &mut [u8], mut jobs: &mut [Job]) {
        while let Some(first) = jobs.first() {
            let (size, place) = (first.size(), self.place(first.size()));
            // Most batches are of one size, and the first test spares them the second.
            let other = |job: &Job| job.size() != size && self.place(job.size()) != place;
            let (run, rest) = jobs.split_at_mut(jobs.iter().position(other).unwrap_or(jobs.len()));
            let key = self.keys[place].as_ref().expect("a route names only libraries with the cipher");
            key.run(direction, buffer, run);
            jobs = rest;
        }
    }

    /// The place in [`Cpu::libraries`] of the one that serves `size`.
    #[inline]
    pub fn place(&self, size: usize) -> usize {
        usize::from(self.route[class(size)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_goes_with_the_nearest_measured_one() {
        assert_eq!(SIZES.map(class), [0, 1, 2, 3, 4]);
        assert_eq!([0, 128, 129, 1448, 8900, usize::MAX].map(class), [0, 0, 1, 3, 4, 4]);
    }

    #[test]
    fn a_second_library_serves_only_where_it_wins_clearly() {
        let rates = [[150.0, 100.0], [98.0, 100.0], [90.0, 100.0], [102.0, 100.0], [110.0, 100.0]];
        assert_eq!(choose(&rates.map(Vec::from)), [0, 0, 1, 1, 0]);
    }

    /// Writes its number where a tag would go.
    struct Stamp(u8);

    impl BatchKey for Stamp {
        fn run(&self, _: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
            jobs.iter().for_each(|job| buffer[job.text.end] += self.0);
        }
    }

    #[test]
    fn each_job_of_a_mixed_batch_goes_once_to_the_library_for_its_size() {
        let keys = [1, 2, 3].map(|number| Some(Box::new(Stamp(number)) as Box<dyn BatchKey>));
        let key = CpuKey { route: [1, 1, 0, 2, 0], keys };
        let mut batch = crate::job::Batch::default();
        for size in [1400, 1400, 60, 200, 1300, 9000, 600, 0] {
            batch.push([0; 12], &[], &vec![0; size + crate::TAG_LEN]);
        }
        key.run(Direction::Seal, &mut batch.buffer, &mut batch.jobs);
        let stamps: Vec<u8> = batch.jobs.iter().map(|job| batch.buffer[job.text.end]).collect();
        assert_eq!(stamps, [3, 3, 2, 2, 3, 1, 1, 2]);
    }
}
