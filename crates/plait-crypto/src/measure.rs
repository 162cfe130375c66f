//! How fast an engine seals, for `plait engine` and the benchmarks.
//!
//! The CPU alone is an engine with no provider, the card alone is one whose back end is
//! `provider:NAME`, and adaptive dispatch is one with a provider. [`crate::Tuning`] switches each
//! mechanism, and [`Engine::card`] gives what calibration found.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::backend::{self, LIBRARIES};
pub use crate::cpu::SIZES;
use crate::job::Direction;
pub use crate::workload::BATCH;
use crate::workload::{Sealer, Workload, blank_secret, compare_rates};
use crate::{BackendInfo, Cipher, Engine, Error, Key};

/// The dispatcher's name among the back ends of a [`Row`].
pub const AUTO: &str = "auto";

/// Work to be timed.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub cipher: Cipher,
    /// The bytes in a message.
    pub size: usize,
    /// The messages in a batch.
    pub batch: usize,
    /// The threads that seal at once.
    pub threads: usize,
    pub duration: Duration,
}

/// The bytes a second that `engine` seals under `load`: the mean over its whole duration.
pub fn throughput(engine: &Engine, load: &Load) -> f64 {
    let key = blank_key(engine, load.cipher);
    Workload::new(load.cipher, load.size, load.batch).parallel_rate(
        &|buffer, jobs| key.seal(buffer, jobs),
        load.threads,
        load.duration,
    )
}

/// Every back end's speed for one cipher and size.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub cipher: Cipher,
    pub size: usize,
    /// As [`Engine::chosen`].
    pub chosen: String,
    /// Millions of bytes a second, by back end. One that lacks the cipher, or fails, is left out.
    pub mb_per_s: BTreeMap<String, u64>,
}

/// Each library that Plait knows, or why it cannot be used here.
pub fn libraries() -> Vec<Result<BackendInfo, Error>> {
    LIBRARIES.into_iter().map(|name| backend::load(name).map(BackendInfo::of)).collect()
}

/// Measures the dispatcher, and directly its card and every library on the machine, from one thread.
///
/// They take turns of half a millisecond for about `duration` each, and the median turn counts.
pub fn row(engine: &Engine, cipher: Cipher, size: usize, duration: Duration) -> Row {
    const TURN: Duration = Duration::from_micros(500);
    let key = blank_key(engine, cipher);
    let alone = engine.card.as_ref().and_then(|card| Some((card.device.name(), card.alone(cipher)?)));

    let mut candidates: Vec<(&str, Box<Sealer<'_>>)> = Vec::new();
    candidates.push((AUTO, Box::new(|buffer, jobs| key.seal(buffer, jobs))));
    for library in LIBRARIES.into_iter().flat_map(backend::load) {
        if let Some(key) = library.key(cipher, blank_secret(cipher)) {
            let seal = move |buffer: &mut _, jobs: &mut _| key.run(Direction::Seal, buffer, jobs);
            candidates.push((library.name(), Box::new(seal)));
        }
    }
    if let Some((name, alone)) = &alone {
        candidates.push((name, Box::new(|buffer, jobs| alone.seal(buffer, jobs))));
    }

    let mut workload = Workload::new(cipher, size, BATCH);
    let rounds = duration.div_duration_f64(TURN).ceil().max(1.0) as usize;
    let rates = compare_rates(candidates.len(), rounds, |candidate| workload.rate(&candidates[candidate].1, TURN));
    let mut mb_per_s: BTreeMap<_, _> = candidates
        .iter()
        .zip(rates)
        .map(|((name, _), rate)| ((*name).to_owned(), (rate / 1e6).ceil() as u64))
        .collect();
    if let Some((name, alone)) = &alone
        && alone.fault().is_some()
    {
        mb_per_s.remove(name);
    }
    Row { cipher, size, chosen: engine.chosen(cipher, size), mb_per_s }
}

fn blank_key(engine: &Engine, cipher: Cipher) -> Key {
    engine.key(cipher, blank_secret(cipher)).expect("the secret has the cipher's length")
}
