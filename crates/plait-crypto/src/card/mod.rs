//! A crypto card, reached through its OpenSSL 3 provider.
//!
//! This module decides whether the card serves at all: it is tested, calibrated, dropped at its
//! first fault and tried again later. The others do the work:
//!
//! ```text
//! split (the caller's thread: filter, copy, work on the rest, check) -> crew (room on the card)
//!     -> driver (a few threads: start jobs, collect completions) -> openssl -> the provider
//! ```

mod cache;
mod crew;
mod driver;
mod openssl;
mod search;
mod share;
mod split;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use zeroize::Zeroizing;

use self::crew::Crew;
pub use self::crew::Staffing;
use self::openssl::Provider;
use self::search::Probe;
pub use self::search::{Calibration, Trial};
use self::share::Shares;
pub use self::split::Plan;
use self::split::Split;
use crate::cpu::{Cpu, CpuKey};
use crate::job::Direction;
use crate::settings::PROVIDER_PREFIX;
use crate::{Cipher, Error, Job, Settings, Tuning, known_answers, lock};

/// The wait before a retry stops doubling here, and starts afresh once the card has served this long.
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// A hung card keeps its drivers and their buffers. With this many kept, no retry adds to them.
const MOST_STRANDED: isize = 8;

pub(crate) struct Card {
    provider: &'static Provider,
    cpu: Arc<Cpu>,
    tuning: Tuning,
    cores: usize,
    cache: Option<PathBuf>,
    /// For each cipher, the smallest message that the card takes now. It spares small ones the lock.
    thresholds: [AtomicUsize; Cipher::ALL.len()],
    shares: Shares,
    state: Mutex<State>,
    tally: Arc<Tally>,
}

struct State {
    /// `None` while the card is dropped, and when it is of no use.
    crew: Option<Arc<Crew>>,
    calibration: Option<Calibration>,
    fault: Option<Fault>,
    retry_after: Duration,
    serving_since: Instant,
}

impl Card {
    pub fn start(name: &str, cpu: Arc<Cpu>, settings: &Settings, tuning: Tuning) -> Result<Arc<Self>, Error> {
        let provider = Provider::load(name).map_err(|reason| Error::Provider { name: name.to_owned(), reason })?;
        let card = Arc::new(Self {
            provider,
            cpu,
            cores: settings.cores(),
            cache: settings.cache.clone(),
            thresholds: [const { AtomicUsize::new(usize::MAX) }; _],
            shares: Shares::default(),
            state: Mutex::new(State {
                crew: None,
                calibration: None,
                fault: None,
                retry_after: tuning.retry_after,
                serving_since: Instant::now(),
            }),
            tuning,
            tally: Arc::default(),
        });
        if let Err(fault) = card.commission() {
            card.drop_for(fault, &mut card.state());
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
        let Some((crew, plan)) = wanted.then(|| self.service(secret.cipher)).flatten() else {
            return cpu.run(direction, buffer, jobs);
        };
        let follow = self.tuning.plan.is_none() && self.tuning.overflow && self.tuning.aggregate;
        let split = Split {
            crew: &crew,
            plan,
            shares: follow.then_some(&self.shares),
            tuning: &self.tuning,
            secret,
            cpu,
            direction,
        };
        if let Err(fault) = split.run(buffer, jobs) {
            let mut state = self.state();
            // Every caller that was waiting meets the same fault, perhaps after the card is back.
            if state.crew.as_ref().is_some_and(|current| Arc::ptr_eq(current, &crew)) {
                self.drop_for(fault, &mut state);
            }
        }
    }

    /// The card with nothing left to the CPU and a crew of its own, to be measured.
    pub fn alone(&self, cipher: Cipher) -> Option<Probe> {
        let staffing = {
            let state = self.state();
            let calibration = state.calibration.as_ref().filter(|_| state.fault.is_none())?;
            calibration.ciphers.contains(&cipher).then_some(calibration.staffing)?
        };
        Some(Probe::alone(self, self.spare_crew(staffing).ok()?, cipher))
    }

    /// What the card is given of `cipher` now.
    pub fn plan(&self, cipher: Cipher) -> Option<Plan> {
        self.service(cipher).map(|(_, plan)| plan)
    }

    pub fn name(&self) -> String {
        format!("{PROVIDER_PREFIX}{}", self.provider.name())
    }

    pub fn version(&self) -> &str {
        self.provider.version()
    }

    /// The threads that drive the card now.
    pub fn threads(&self) -> usize {
        self.state().crew.as_ref().map_or(0, |crew| crew.staffing().threads)
    }

    pub fn status(&self) -> CardStatus {
        let state = self.state();
        CardStatus {
            name: self.name(),
            serving: state.crew.is_some(),
            fault: state.fault.as_ref().map(Fault::to_string),
            calibration: state.calibration.clone(),
            counters: self.tally.read(),
        }
    }

    fn service(&self, cipher: Cipher) -> Option<(Arc<Crew>, Plan)> {
        let state = self.state();
        let plan = self.tuned_plan(state.calibration.as_ref()?, cipher)?;
        Some((state.crew.clone()?, plan))
    }

    /// The calibrated plan, less the mechanisms that are switched off.
    fn tuned_plan(&self, calibration: &Calibration, cipher: Cipher) -> Option<Plan> {
        let mut plan = calibration.plan(cipher);
        if !self.tuning.filter && calibration.ciphers.contains(&cipher) {
            plan = Some(Plan { percent: plan.map_or(50, |plan| plan.percent), ..Plan::EVERYTHING });
        }
        plan.map(|plan| if self.tuning.overflow { plan } else { Plan { percent: 100, ..plan } })
    }

    /// Tests the card, calibrates it unless that is done, and puts it to work.
    fn commission(&self) -> Result<(), Fault> {
        let ciphers = self.sound_ciphers()?;
        let known = self.state().calibration.clone();
        let calibration = match known {
            Some(known) if known.ciphers.iter().all(|cipher| ciphers.contains(cipher)) => known,
            Some(_) => return Err(Fault::KnownAnswers),
            None => cache::get_or_make(self, &ciphers, || search::calibrate(self, &ciphers))?,
        };
        let plans = Cipher::ALL.map(|cipher| self.tuned_plan(&calibration, cipher));
        let crew = plans
            .iter()
            .any(Option::is_some)
            .then(|| Crew::start(self.provider, calibration.staffing, &self.tuning, &self.tally))
            .transpose()?;

        let mut state = self.state();
        if crew.is_none() {
            tracing::info!("{} is slower than the CPU, and will not be used", self.name());
        } else if state.fault.is_some() {
            tracing::info!("{} passed its tests, and serves again", self.name());
        }
        for (threshold, plan) in self.thresholds.iter().zip(plans) {
            threshold.store(plan.map_or(usize::MAX, |plan| plan.min_size), Relaxed);
        }
        state.crew = crew.map(Arc::new);
        state.calibration = Some(calibration);
        state.fault = None;
        state.serving_since = Instant::now();
        Ok(())
    }

    /// The ciphers for which the card gives the known answers. Some cards do GCM, but not with no text.
    fn sound_ciphers(&self) -> Result<Vec<Cipher>, Fault> {
        let crew = self.spare_crew(Staffing { threads: 1, depth: 8 })?;
        let (mut sound, mut unsound) = (Vec::new(), Vec::new());
        for &cipher in self.tuning.ciphers.iter().filter(|&&cipher| self.provider.has(cipher)) {
            let secret = Secret::new(cipher, &known_answers::secret(cipher));
            let mut fault = None;
            let passed = known_answers::check(cipher, |direction, batch| {
                let done = crew.submit_to_first(&secret, direction, batch).wait();
                done.map_err(|met| fault = Some(met)).ok()
            });
            match fault {
                Some(hung @ Fault::Hung(_)) => return Err(hung),
                _ if passed => sound.push(cipher),
                fault => unsound.push((cipher, fault.unwrap_or(Fault::KnownAnswers))),
            }
        }
        if sound.is_empty()
            && let Some((_, fault)) = unsound.pop()
        {
            return Err(fault);
        }
        for (cipher, fault) in unsound {
            tracing::warn!("{} will not serve {cipher}: {fault}", self.name());
        }
        Ok(sound)
    }

    /// A crew for tests and measurements, whose work is not counted as service.
    fn spare_crew(&self, staffing: Staffing) -> Result<Arc<Crew>, Fault> {
        let tuning = Tuning { timeout: self.tuning.timeout, ..Tuning::default() };
        Crew::start(self.provider, staffing, &tuning, &Arc::default()).map(Arc::new)
    }

    fn drop_for(self: &Arc<Self>, fault: Fault, state: &mut State) {
        tracing::warn!("{} is dropped, and the CPU does its work: {fault}", self.name());
        self.thresholds.iter().for_each(|threshold| threshold.store(usize::MAX, Relaxed));
        self.tally.faults.fetch_add(1, Relaxed);
        state.crew = None;
        state.fault = Some(fault);
        if state.serving_since.elapsed() >= LONGEST_RETRY {
            state.retry_after = self.tuning.retry_after;
        }
        let card = Arc::downgrade(self);
        let retrier = thread::Builder::new().name("plait-card-retry".to_owned());
        if let Err(error) = retrier.spawn(move || retry(&card)) {
            tracing::warn!("{} will not be tried again: {error}", self.name());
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
            state.retry_after = wait.saturating_mul(2).min(LONGEST_RETRY);
            wait
        };
        thread::sleep(wait);
        let card = card.upgrade()?;
        if card.provider.stranded.load(Relaxed) < MOST_STRANDED {
            match card.commission() {
                Ok(()) => return Some(()),
                Err(fault) => card.state().fault = Some(fault),
            }
        }
    }
}

/// A key as the card needs it.
pub(crate) struct Secret {
    /// Unique, so that a driver can tell whether a context holds this key already.
    id: u64,
    cipher: Cipher,
    bytes: Zeroizing<Vec<u8>>,
}

impl Secret {
    pub fn new(cipher: Cipher, bytes: &[u8]) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        assert_eq!(bytes.len(), cipher.key_len(), "the provider reads a whole key");
        Arc::new(Self { id: NEXT.fetch_add(1, Relaxed), cipher, bytes: Zeroizing::new(bytes.to_vec()) })
    }
}

/// Why a card is dropped.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it reported an error: {0}")]
    Failed(String),
    #[error("it did not answer within {0:?}")]
    Hung(Duration),
    #[error("it failed the known-answer tests")]
    KnownAnswers,
    #[error("it gave a wrong result")]
    WrongResult,
    #[error("it accepted a forged message")]
    AcceptedForgery,
    #[error("it refused a sound message")]
    RefusedSound,
    #[error("no thread could be started for it: {0}")]
    NoThread(String),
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

/// What a card has done in service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Messages given to the card.
    pub requests: u64,
    /// The groups in which they were given.
    pub submissions: u64,
    /// The groups in which their completions were collected.
    pub collections: u64,
    /// Messages that the CPU took because the card was full.
    pub overflowed: u64,
    /// Messages that the CPU did again after a fault.
    pub redone: u64,
    /// How often the card was dropped.
    pub faults: u64,
}

/// [`Counters`], as they are counted.
#[derive(Default)]
struct Tally {
    requests: AtomicU64,
    submissions: AtomicU64,
    collections: AtomicU64,
    overflowed: AtomicU64,
    redone: AtomicU64,
    faults: AtomicU64,
}

impl Tally {
    fn read(&self) -> Counters {
        Counters {
            requests: self.requests.load(Relaxed),
            submissions: self.submissions.load(Relaxed),
            collections: self.collections.load(Relaxed),
            overflowed: self.overflowed.load(Relaxed),
            redone: self.redone.load(Relaxed),
            faults: self.faults.load(Relaxed),
        }
    }
}
