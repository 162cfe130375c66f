//! Finds how to drive a card, and what it is worth giving it.
//!
//! The first step is the MM search ("maximise utilisation with minimal management cost") of the
//! Adaptive Crypto System with Accelerators: each thread that drives the card is a core lost to
//! software, so it takes the number of threads at which the card's lead over as many cores is
//! greatest. The second step times whole batches through the real dispatcher against the CPU alone.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::caller::Caller;
use super::device::Device;
use super::pool::DriverPool;
use super::request::{Fault, Secret};
use super::split::Split;
use crate::cpu::{CpuKey, SIZES};
use crate::job::Direction;
use crate::workload::{BATCH, Workload, blank_secret, compare_rates, fastest};
use crate::{Cipher, Concurrency, Job, Plan, Tuning};

const LARGE: usize = SIZES[SIZES.len() - 1];

/// Fewer may keep a card busy, but a caller hands over its whole share at once, and submits no more
/// until its own part is done. So there is always room for a batch.
const DEPTHS: [usize; 3] = [BATCH, 2 * BATCH, 4 * BATCH];

const PERCENTS: [usize; 7] = [25, 37, 50, 62, 75, 87, 100];
const TURN: Duration = Duration::from_millis(3);
const ROUNDS: usize = 5;

/// A smaller gain than this may be noise, and is not worth a thread or a card.
pub(super) const GAIN: f64 = 1.05;

/// What was measured of a card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// The ciphers for which it gave the known answers.
    pub ciphers: Vec<Cipher>,
    /// The MM search's result.
    #[serde(rename = "staffing")]
    pub concurrency: Concurrency,
    /// Each step of that search; none if the concurrency was given.
    pub trials: Vec<Trial>,
    /// What it is given. For a cipher that is not here, the answer is "never".
    pub plans: Vec<(Cipher, Plan)>,
}

impl Calibration {
    pub fn plan(&self, cipher: Cipher) -> Option<Plan> {
        self.plans.iter().find(|(planned, _)| *planned == cipher).map(|&(_, plan)| plan)
    }
}

/// One step of the MM search, on messages of 16 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    #[serde(rename = "staffing")]
    pub concurrency: Concurrency,
    /// The card alone, at this concurrency.
    pub card_mb_per_s: f64,
    /// Software alone, on as many threads.
    pub cpu_mb_per_s: f64,
}

pub(super) fn calibrate(card: &Device, ciphers: &[Cipher]) -> Result<Calibration, Fault> {
    let typical = ciphers.iter().find(|&&cipher| cipher == Cipher::Aes256Gcm).or(ciphers.last());
    let (concurrency, trials) = match (card.tuning.concurrency, typical) {
        (None, Some(&cipher)) => mm_search(card.cores, |concurrency| trial(card, cipher, concurrency))?,
        (given, _) => (given.unwrap_or(Concurrency { threads: 1, depth: 1 }), Vec::new()),
    };
    let pool = card.test_pool(concurrency)?;
    let mut plans = Vec::new();
    for &cipher in ciphers {
        let plan = match card.tuning.plan {
            Some(given) => Some(given),
            None => find_plan(|size, batch, percents| gains(card, &pool, cipher, size, batch, percents))?,
        };
        plans.extend(plan.map(|plan| (cipher, plan)));
    }
    Ok(Calibration { ciphers: ciphers.to_vec(), concurrency, trials, plans })
}

fn mm_search(
    cores: usize,
    mut try_out: impl FnMut(Concurrency) -> Result<Trial, Fault>,
) -> Result<(Concurrency, Vec<Trial>), Fault> {
    let (mut trials, mut chosen) = (Vec::new(), None::<Trial>);
    for threads in 1..=cores.clamp(1, Concurrency::MAX.threads) {
        let tried = DEPTHS.map(|depth| Concurrency { threads, depth }).into_iter().map(&mut try_out);
        let tried = tried.collect::<Result<Vec<_>, _>>()?;
        let most = tried.iter().map(|trial| trial.card_mb_per_s).fold(0.0, f64::max);
        let enough = tried.iter().find(|trial| trial.card_mb_per_s * GAIN >= most).copied();
        trials.extend(tried);
        let lead = |trial: &Trial| trial.card_mb_per_s - trial.cpu_mb_per_s;
        let better = |new: &Trial| {
            chosen.is_none_or(|old| lead(new) > lead(&old) && new.card_mb_per_s > old.card_mb_per_s * GAIN)
        };
        match enough.filter(better) {
            Some(better) => chosen = Some(better),
            None => break,
        }
    }
    Ok((chosen.map_or(Concurrency { threads: 1, depth: DEPTHS[0] }, |trial| trial.concurrency), trials))
}

fn trial(card: &Device, cipher: Cipher, concurrency: Concurrency) -> Result<Trial, Fault> {
    let sealer = TrialSealer::alone(card, card.test_pool(concurrency)?, cipher);
    // Two callers to a driver, so that the card has the batch of one while the other copies.
    let workload = Workload::new(cipher, LARGE, concurrency.depth / 2);
    let rates = compare_rates(2, ROUNDS, |candidate| match candidate {
        0 => workload.parallel_rate(&|buffer, jobs| sealer.seal(buffer, jobs), 2 * concurrency.threads, TURN),
        _ => workload.parallel_rate(&|buffer, jobs| sealer.seal_on_cpu(buffer, jobs), concurrency.threads, TURN),
    });
    let [card_mb_per_s, cpu_mb_per_s] = [rates[0], rates[1]].map(|rate| (rate / 1e6).round());
    sealer.fault().map_or(Ok(Trial { concurrency, card_mb_per_s, cpu_mb_per_s }), Err)
}

/// `gains(size, batch, percents)` gives the speed with each share on the card, over the CPU's alone.
fn find_plan(mut gains: impl FnMut(usize, usize, &[usize]) -> Result<Vec<f64>, Fault>) -> Result<Option<Plan>, Fault> {
    let first = gains(LARGE, BATCH, &PERCENTS)?;
    let best = fastest(&first);
    let percent = PERCENTS[best];
    let mut pays = |size, batch| Ok(gains(size, batch, &[percent])?[0] >= GAIN);
    // The best of several measurements is biased upwards by noise, so it is measured again.
    if first[best] < GAIN || !pays(LARGE, BATCH)? {
        return Ok(None);
    }
    let (mut min_size, mut batch) = (LARGE, BATCH);
    for size in [8192, 4096].into_iter().chain(SIZES.into_iter().rev().skip(1)) {
        if !pays(size, BATCH)? {
            break;
        }
        min_size = size;
    }
    while batch > 2 && pays(min_size, batch / 2)? {
        batch /= 2;
    }
    Ok(Some(Plan { min_size, min_batch_bytes: min_size * batch, percent }))
}

fn gains(
    card: &Device,
    pool: &Arc<DriverPool>,
    cipher: Cipher,
    size: usize,
    batch: usize,
    percents: &[usize],
) -> Result<Vec<f64>, Fault> {
    let sealers: Vec<_> = percents.iter().map(|&percent| TrialSealer::shared(card, pool, cipher, percent)).collect();
    let workload = Workload::new(cipher, size, batch);
    let workers = card.cores.saturating_sub(pool.concurrency().threads).max(1);
    let mut rates = compare_rates(sealers.len() + 1, ROUNDS, |candidate| match sealers.get(candidate) {
        Some(sealer) => workload.parallel_rate(&|buffer, jobs| sealer.seal(buffer, jobs), workers, TURN),
        None => workload.parallel_rate(&|buffer, jobs| sealers[0].seal_on_cpu(buffer, jobs), card.cores, TURN),
    });
    if let Some(fault) = sealers.iter().find_map(TrialSealer::fault) {
        return Err(fault);
    }
    let cpu = rates.pop().unwrap_or(f64::INFINITY);
    Ok(rates.into_iter().map(|rate| rate / cpu).collect())
}

/// Seals under a blank key by a fixed plan, and remembers the card's first fault.
pub(crate) struct TrialSealer {
    pool: Arc<DriverPool>,
    plan: Plan,
    tuning: Tuning,
    secret: Arc<Secret>,
    cpu: CpuKey,
    fault: OnceLock<Fault>,
}

impl TrialSealer {
    /// The card with no help from the CPU.
    pub(super) fn alone(card: &Device, pool: Arc<DriverPool>, cipher: Cipher) -> Self {
        let tuning = Tuning { overflow: false, spot_check: false, ..Tuning::default() };
        Self { tuning, ..Self::shared(card, &pool, cipher, 100) }
    }

    fn shared(card: &Device, pool: &Arc<DriverPool>, cipher: Cipher, percent: usize) -> Self {
        Self {
            pool: Arc::clone(pool),
            plan: Plan { percent, ..Plan::EVERYTHING },
            tuning: Tuning::default(),
            secret: Secret::new(cipher, blank_secret(cipher)),
            cpu: card.cpu.key(cipher, blank_secret(cipher)),
            fault: OnceLock::new(),
        }
    }

    pub fn seal(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        let Self { pool, plan, tuning, secret, cpu, fault } = self;
        let caller = Caller { secret, cpu, direction: Direction::Seal };
        let split = Split { pool, plan: *plan, shares: None, tuning, caller };
        if fault.get().is_some() {
            self.seal_on_cpu(buffer, jobs);
        } else if let Err(met) = split.run(buffer, jobs) {
            fault.get_or_init(|| met);
        }
    }

    pub fn fault(&self) -> Option<Fault> {
        self.fault.get().cloned()
    }

    fn seal_on_cpu(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.cpu.run(Direction::Seal, buffer, jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A core seals 1,000 MB/s; a driver feeds 3,000 at most, and 50 for each request in flight.
    fn concurrency_for(card_limit: f64, cores: usize) -> Concurrency {
        let model = |concurrency: Concurrency| {
            let threads = concurrency.threads as f64;
            let fed = threads * (50.0 * concurrency.depth as f64).min(3000.0);
            Ok(Trial { concurrency, card_mb_per_s: fed.min(card_limit), cpu_mb_per_s: threads * 1000.0 })
        };
        mm_search(cores, model).unwrap().0
    }

    #[test]
    fn the_search_takes_the_fewest_threads_and_requests_that_fill_the_card() {
        assert_eq!(concurrency_for(1500.0, 16), Concurrency { threads: 1, depth: 32 });
        assert_eq!(concurrency_for(9000.0, 16), Concurrency { threads: 3, depth: 64 });
    }

    #[test]
    fn a_thread_that_would_do_more_in_software_is_left_to_it() {
        assert_eq!(concurrency_for(6800.0, 16).threads, 2);
    }

    #[test]
    fn the_search_keeps_to_the_cores_it_may_use() {
        assert_eq!(concurrency_for(90_000.0, 4).threads, 4);
    }

    /// A card as fast as the CPU, at a cost to the caller for each request and each submission,
    /// both given as the bytes that the CPU would seal in that time.
    fn plan_for(per_request: usize, per_submission: usize) -> Option<Plan> {
        let gain = |size: usize, batch: usize, percent: usize| {
            let offloaded = (batch * percent).div_ceil(100);
            let caller = (batch - offloaded) * size + offloaded * per_request + per_submission;
            (batch * size) as f64 / caller.max(offloaded * size) as f64
        };
        find_plan(|size, batch, percents| Ok(percents.iter().map(|&percent| gain(size, batch, percent)).collect()))
            .unwrap()
    }

    #[test]
    fn the_thresholds_lie_where_the_card_stops_paying() {
        assert_eq!(plan_for(600, 4000), Some(Plan { min_size: 1408, min_batch_bytes: 16 * 1408, percent: 50 }));
        assert_eq!(plan_for(2000, 4000).unwrap().min_size, 4096);
    }

    #[test]
    fn a_card_that_costs_more_than_the_cipher_is_never_used() {
        assert_eq!(plan_for(20_000, 0), None);
    }
}
