//! A crypto card, reached through its OpenSSL 3 provider.
//!
//! This module decides whether the card serves at all: it is tested, calibrated, dropped at its
//! first fault and tried again later. The others do the work:
//!
//! ```text
//! split (the caller's thread: filter, copy, work on the rest, check) -> pool (reserve slots on the card)
//!     -> driver (a few threads: start jobs, collect completions) -> openssl -> the provider
//! ```

mod cache;
mod calibration;
mod counters;
mod device;
mod driver;
mod openssl;
mod pool;
mod request;
mod round_trip;
mod share;
mod split;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use self::calibration::TrialSealer;
pub use self::calibration::{Calibration, Trial};
use self::counters::AtomicCounters;
pub use self::counters::Counters;
use self::device::Device;
use self::openssl::Provider;
use self::pool::DriverPool;
use self::request::Fault;
pub(crate) use self::request::Secret;
use self::share::Shares;
use self::split::Split;
use crate::cpu::{Cpu, CpuKey};
use crate::job::Direction;
use crate::{Cipher, Error, Job, Plan, Settings, Tuning, lock};

/// The wait before a retry stops doubling here, and starts afresh once the card has served this long.
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(300);

/// A hung card keeps its drivers and their buffers. With this many kept, no retry adds to them.
const MAX_STRANDED: isize = 8;

pub(crate) struct Card {
    pub device: Device,
    cache: Option<PathBuf>,
    /// For each cipher, the smallest message that the card takes now. It spares small ones the lock.
    thresholds: [AtomicUsize; Cipher::ALL.len()],
    shares: Shares,
    state: Mutex<State>,
    counters: Arc<AtomicCounters>,
}

struct State {
    /// `None` while the card is dropped, and when it is of no use.
    pool: Option<Arc<DriverPool>>,
    calibration: Option<Calibration>,
    fault: Option<Fault>,
    retry_after: Duration,
    serving_since: Instant,
}

impl Card {
    pub fn start(name: &str, cpu: Arc<Cpu>, settings: &Settings, tuning: Tuning) -> Result<Arc<Self>, Error> {
        let provider = Provider::load(name).map_err(|reason| Error::Provider { name: name.to_owned(), reason })?;
        let card = Arc::new(Self {
            cache: settings.cache.clone(),
            thresholds: [const { AtomicUsize::new(usize::MAX) }; _],
            shares: Shares::default(),
            state: Mutex::new(State {
                pool: None,
                calibration: None,
                fault: None,
                retry_after: tuning.retry_after,
                serving_since: Instant::now(),
            }),
            device: Device { provider, cpu, tuning, cores: settings.cores() },
            counters: Arc::default(),
        });
        if let Err(fault) = card.enable() {
            card.disable(fault, &mut card.state());
        }
        Ok(card)
    }

    /// Does every job, on the card or on the CPU.
    pub fn run(
        self: &Arc<Self>,
        secret: &Arc<Secret>,
        cpu: &CpuKey,
        direction: Direction,
        buffer: &mut [u8],
        jobs: &mut [Job],
    ) {
        let threshold = self.thresholds[secret.cipher.index()].load(Relaxed);
        let wanted = threshold != usize::MAX && jobs.iter().any(|job| job.size() >= threshold);
        let Some((pool, plan)) = wanted.then(|| self.pool_and_plan(secret.cipher)).flatten() else {
            return cpu.run(direction, buffer, jobs);
        };
        let tuning = &self.device.tuning;
        let adaptive = tuning.plan.is_none() && tuning.overflow && tuning.aggregate;
        let split =
            Split { pool: &pool, plan, shares: adaptive.then_some(&self.shares), tuning, secret, cpu, direction };
        if let Err(fault) = split.run(buffer, jobs) {
            let mut state = self.state();
            // Every caller that was waiting meets the same fault, perhaps after the card is back.
            if state.pool.as_ref().is_some_and(|current| Arc::ptr_eq(current, &pool)) {
                self.disable(fault, &mut state);
            }
        }
    }

    /// The card with nothing left to the CPU and a pool of its own, to be measured.
    pub fn alone(&self, cipher: Cipher) -> Option<TrialSealer> {
        let concurrency = {
            let state = self.state();
            let calibration = state.calibration.as_ref().filter(|_| state.fault.is_none())?;
            calibration.ciphers.contains(&cipher).then_some(calibration.concurrency)?
        };
        Some(TrialSealer::alone(&self.device, self.device.test_pool(concurrency).ok()?, cipher))
    }

    /// What the card is given of `cipher` now.
    pub fn plan(&self, cipher: Cipher) -> Option<Plan> {
        self.pool_and_plan(cipher).map(|(_, plan)| plan)
    }

    /// The threads that drive the card now.
    pub fn threads(&self) -> usize {
        self.state().pool.as_ref().map_or(0, |pool| pool.concurrency().threads)
    }

    pub fn status(&self) -> CardStatus {
        let state = self.state();
        CardStatus {
            name: self.device.name(),
            serving: state.pool.is_some(),
            fault: state.fault.as_ref().map(Fault::to_string),
            calibration: state.calibration.clone(),
            counters: self.counters.snapshot(),
        }
    }

    fn pool_and_plan(&self, cipher: Cipher) -> Option<(Arc<DriverPool>, Plan)> {
        let state = self.state();
        let plan = self.tuned_plan(state.calibration.as_ref()?, cipher)?;
        Some((state.pool.clone()?, plan))
    }

    /// The calibrated plan, less the mechanisms that are switched off.
    fn tuned_plan(&self, calibration: &Calibration, cipher: Cipher) -> Option<Plan> {
        let mut plan = calibration.plan(cipher);
        if !self.device.tuning.filter && calibration.ciphers.contains(&cipher) {
            plan = Some(Plan { percent: plan.map_or(50, |plan| plan.percent), ..Plan::EVERYTHING });
        }
        plan.map(|plan| if self.device.tuning.overflow { plan } else { Plan { percent: 100, ..plan } })
    }

    /// Tests the card, calibrates it unless that is done, and puts it to work.
    fn enable(&self) -> Result<(), Fault> {
        let ciphers = self.device.self_test()?;
        let known = self.state().calibration.clone();
        let calibration = match known {
            Some(known) if known.ciphers.iter().all(|cipher| ciphers.contains(cipher)) => known,
            Some(_) => return Err(Fault::KnownAnswers),
            None => cache::load_or_calibrate(self.cache.as_deref(), &self.device, &ciphers)?,
        };
        let plans = Cipher::ALL.map(|cipher| self.tuned_plan(&calibration, cipher));
        let start =
            || DriverPool::start(self.device.provider, calibration.concurrency, &self.device.tuning, &self.counters);
        let pool = if plans.iter().any(Option::is_some) { Some(start()?) } else { None };

        let mut state = self.state();
        if pool.is_none() {
            tracing::info!("{} is slower than the CPU, and will not be used", self.device.name());
        } else if state.fault.is_some() {
            tracing::info!("{} passed its tests, and serves again", self.device.name());
        }
        for (threshold, plan) in self.thresholds.iter().zip(plans) {
            threshold.store(plan.map_or(usize::MAX, |plan| plan.min_size), Relaxed);
        }
        state.pool = pool.map(Arc::new);
        state.calibration = Some(calibration);
        state.fault = None;
        state.serving_since = Instant::now();
        Ok(())
    }

    fn disable(self: &Arc<Self>, fault: Fault, state: &mut State) {
        tracing::warn!("{} is dropped, and the CPU does its work: {fault}", self.device.name());
        self.thresholds.iter().for_each(|threshold| threshold.store(usize::MAX, Relaxed));
        self.counters.faults.fetch_add(1, Relaxed);
        state.pool = None;
        state.fault = Some(fault);
        if state.serving_since.elapsed() >= MAX_RETRY_INTERVAL {
            state.retry_after = self.device.tuning.retry_after;
        }
        let card = Arc::downgrade(self);
        let retrier = thread::Builder::new().name("plait-card-retry".to_owned());
        if let Err(error) = retrier.spawn(move || retry(&card)) {
            tracing::warn!("{} will not be tried again: {error}", self.device.name());
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

/// Tries a dropped card until it serves, or until its engine is gone.
fn retry(card: &Weak<Card>) -> Option<()> {
    loop {
        let wait = {
            let card = card.upgrade()?;
            let mut state = card.state();
            let wait = state.retry_after;
            state.retry_after = wait.saturating_mul(2).min(MAX_RETRY_INTERVAL);
            wait
        };
        thread::sleep(wait);
        let card = card.upgrade()?;
        if card.device.provider.stranded.load(Relaxed) < MAX_STRANDED {
            match card.enable() {
                Ok(()) => return Some(()),
                Err(fault) => card.state().fault = Some(fault),
            }
        }
    }
}

/// The state of a card.
#[derive(Clone, Debug, Serialize)]
pub struct CardStatus {
    /// Its name as a back end.
    pub name: String,
    /// False while it is dropped, and when calibration found no use for it.
    pub serving: bool,
    /// Why it is dropped.
    pub fault: Option<String>,
    /// `None` until it has passed its tests once.
    pub calibration: Option<Calibration>,
    pub counters: Counters,
}
