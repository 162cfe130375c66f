//! The engine and its keys: the one way in, whatever does the work.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::backend::{self, AwsLc, Library};
use crate::card::{Card, Secret};
use crate::cpu::{Cpu, CpuKey};
use crate::job::Direction;
use crate::usage::Meters;
use crate::{CardStatus, Cipher, Error, Job, Plan, Settings, Tuning};

/// Makes keys. Clones are cheap and share one engine.
#[derive(Clone)]
pub struct Engine {
    pub(crate) cpu: Arc<Cpu>,
    pub(crate) card: Option<Arc<Card>>,
    pub(crate) meters: Arc<Meters>,
    cores: usize,
}

impl Engine {
    /// An engine with aws-lc alone, which needs no calibration.
    pub fn software() -> Self {
        let cpu = Arc::new(Cpu::calibrate(vec![&AwsLc], &[]));
        Self { cpu, card: None, meters: Arc::default(), cores: Settings::default().cores() }
    }

    /// An engine that uses the fastest back end for each cipher and size.
    ///
    /// This takes milliseconds. A provider takes about a second more, unless its calibration is in
    /// the cache. One that cannot be loaded is an error; one that loads but fails is tried later.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        Self::with_tuning(settings, &Tuning::default())
    }

    /// As [`Self::new`], with the mechanisms set by `tuning`.
    pub fn with_tuning(settings: &Settings, tuning: &Tuning) -> Result<Self, Error> {
        let choice = settings.choice()?;
        let cpu = Arc::new(match choice.library {
            Some(name) => Cpu::calibrate(backend::only(name)?, &[]),
            None => Cpu::calibrate(backend::available()?, &tuning.ciphers),
        });
        let mut tuning = tuning.clone();
        if choice.card_only {
            tuning.plan = Some(Plan::EVERYTHING);
            tuning.overflow = false;
        }
        let card = choice.provider.map(|name| Card::start(name, Arc::clone(&cpu), settings, tuning)).transpose()?;
        Ok(Self { cpu, card, meters: Arc::default(), cores: settings.cores() })
    }

    /// Prepares `secret`, of [`Cipher::key_len`] bytes, for use.
    pub fn key(&self, cipher: Cipher, secret: &[u8]) -> Result<Key, Error> {
        if secret.len() != cipher.key_len() {
            return Err(Error::KeyLength { cipher, len: secret.len() });
        }
        Ok(Key {
            cpu: self.cpu.key(cipher, secret),
            card: self.card.clone().map(|card| (card, Secret::new(cipher, secret))),
        })
    }

    /// How many threads should seal and open at once: the cores, less `reserve_cores` and those
    /// that drive a card, and never fewer than one.
    pub fn workers(&self) -> usize {
        let drivers = self.card.as_ref().map_or(0, |card| card.threads());
        self.cores.saturating_sub(drivers).max(1)
    }

    /// The back end that now serves full batches of messages of `size` bytes. A card that takes
    /// only a share of them is followed by `+` and the library that takes the rest.
    pub fn chosen(&self, cipher: Cipher, size: usize) -> String {
        let library = self.cpu.library(cipher, size).name();
        let offload = self.card.as_ref().and_then(|card| Some((card.device.name(), card.plan(cipher)?)));
        match offload {
            Some((card, plan)) if size >= plan.min_size && plan.percent >= 100 => card,
            Some((card, plan)) if size >= plan.min_size => format!("{card}+{library}"),
            _ => library.to_owned(),
        }
    }

    /// The back ends that this engine chooses among.
    pub fn backends(&self) -> Vec<BackendInfo> {
        let libraries = self.cpu.libraries().iter().copied().map(BackendInfo::of);
        let card = self
            .card
            .iter()
            .map(|card| BackendInfo { name: card.device.name(), version: Some(card.device.version().to_owned()) });
        libraries.chain(card).collect()
    }

    /// The state of the card, if a provider is set.
    pub fn card(&self) -> Option<CardStatus> {
        self.card.as_ref().map(|card| card.status())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("backends", &self.backends()).finish_non_exhaustive()
    }
}

/// A back end, by the name that [`Settings::backend`] takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BackendInfo {
    pub name: String,
    /// The version of a library that is loaded at run time.
    pub version: Option<String>,
}

impl BackendInfo {
    pub(crate) fn of(library: &dyn Library) -> Self {
        Self { name: library.name().to_owned(), version: library.version() }
    }
}

/// A key, wiped on drop.
///
/// Its calls block, work in place, and may come from any number of threads. With no provider set
/// they neither allocate nor lock.
pub struct Key {
    pub(crate) cpu: CpuKey,
    pub(crate) card: Option<(Arc<Card>, Arc<Secret>)>,
}

impl Key {
    /// Encrypts each job's text and writes its tag.
    ///
    /// # Panics
    /// If a job's ranges do not fit `buffer`, since returning would leave its text in the clear.
    #[inline]
    pub fn seal(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.run(Direction::Seal, buffer, jobs);
    }

    /// Decrypts each job's text and sets its `ok`. A job that does not fit `buffer` is not ok.
    #[inline]
    pub fn open(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.run(Direction::Open, buffer, jobs);
    }

    /// For work that is stored: every result of a card is checked, and not just a sample.
    pub(crate) fn run_verified(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
        match &self.card {
            None => self.cpu.run(direction, buffer, jobs),
            Some((card, secret)) => card.run_verified(secret, &self.cpu, direction, buffer, jobs),
        }
    }

    #[inline]
    fn run(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
        match &self.card {
            None => self.cpu.run(direction, buffer, jobs),
            Some((card, secret)) => card.run(secret, &self.cpu, direction, buffer, jobs),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}
