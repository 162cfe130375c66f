//! What users set, and what a benchmark may vary.

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::LIBRARIES;
use crate::{Cipher, Error};

/// What a provider's name follows, where it stands among the back ends.
pub(crate) const PROVIDER_PREFIX: &str = "provider:";

/// The file's `[engine]` table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The one library that the CPU uses, or `provider:NAME` to give a card everything.
    /// `None` is "auto".
    pub backend: Option<String>,
    /// An OpenSSL 3 provider that drives a crypto card: its name, or its module's absolute path.
    pub provider: Option<String>,
    /// Cores to leave to other work.
    pub reserve_cores: usize,
    /// A folder in which to keep a card's calibration.
    pub cache: Option<PathBuf>,
}

impl Settings {
    /// Checks the names, without loading or measuring anything.
    pub fn check(&self) -> Result<(), Error> {
        self.choice().map(drop)
    }

    /// The cores that the engine may use: never fewer than one.
    pub(crate) fn cores(&self) -> usize {
        let all = thread::available_parallelism().map_or(1, NonZero::get);
        all.saturating_sub(self.reserve_cores).max(1)
    }

    pub(crate) fn choice(&self) -> Result<Choice<'_>, Error> {
        let mut choice = Choice { library: None, provider: self.provider.as_deref(), card_only: false };
        let Some(name) = self.backend.as_deref() else {
            return Ok(choice);
        };
        if let Some(backend) = name.strip_prefix(PROVIDER_PREFIX) {
            if let Some(provider) = choice.provider.filter(|&provider| provider != backend) {
                return Err(Error::TwoProviders { backend: backend.to_owned(), provider: provider.to_owned() });
            }
            choice.provider = Some(backend);
            choice.card_only = true;
        } else if !name.eq_ignore_ascii_case("auto") {
            let known = LIBRARIES.into_iter().find(|known| known.eq_ignore_ascii_case(name));
            choice.library = Some(known.ok_or_else(|| Error::UnknownBackend(name.to_owned()))?);
        }
        Ok(choice)
    }
}

/// What the settings' names mean.
pub(crate) struct Choice<'a> {
    pub library: Option<&'static str>,
    pub provider: Option<&'a str>,
    pub card_only: bool,
}

/// How the engine works. The default suits production; a benchmark switches the mechanisms off
/// one at a time, to see what each is worth.
#[derive(Clone, Debug, PartialEq)]
pub struct Tuning {
    /// The ciphers to calibrate. Any other runs on the first library that has it.
    pub ciphers: Vec<Cipher>,
    /// Keep small messages and small batches on the CPU. Off, the card gets its share of all.
    pub filter: bool,
    /// Give the card a batch's requests at once. Off, each waits for the one before it.
    pub aggregate: bool,
    /// Collect completions in groups that grow with the load. Off, each wakes its driver.
    pub coalesce: bool,
    /// Let the CPU take what the card has no room or time for. Off, callers wait for the card.
    pub overflow: bool,
    /// Compare a sample of every submission with the CPU's result.
    pub spot_check: bool,
    /// The threads that drive the card. `None` searches for the fewest that keep it busy.
    pub concurrency: Option<Concurrency>,
    /// What the card gets, of every cipher. `None` measures it, and lets the share follow the load.
    pub plan: Option<Plan>,
    /// The longest that a completion waits for the rest of its group.
    pub coalesce_deadline: Duration,
    /// A card that holds a submission for this long has hung.
    pub timeout: Duration,
    /// The first wait before a dropped card is tried again. It doubles while the card keeps failing.
    pub retry_after: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            ciphers: Cipher::ALL.to_vec(),
            filter: true,
            aggregate: true,
            coalesce: true,
            overflow: true,
            spot_check: true,
            concurrency: None,
            plan: None,
            coalesce_deadline: Duration::from_micros(500),
            timeout: Duration::from_millis(500),
            retry_after: Duration::from_secs(1),
        }
    }
}

impl Tuning {
    /// Whether the card's share follows the load.
    pub(crate) fn adapts(&self) -> bool {
        self.plan.is_none() && self.overflow && self.aggregate
    }
}

/// How a card is kept busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Concurrency {
    /// The threads that drive it: 1 to 64.
    pub threads: usize,
    /// The requests that each keeps in flight: 1 to 256. With all taken, the card is full.
    pub depth: usize,
}

impl Concurrency {
    pub(crate) const MAX: Self = Self { threads: 64, depth: 256 };
}

/// What a card is given of one cipher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// Smaller messages stay on the CPU.
    pub min_size: usize,
    /// A batch with fewer bytes in such messages stays on the CPU.
    pub min_batch_bytes: usize,
    /// The card's share of those messages. The caller does the rest while it waits. A calibrated
    /// share is only the first: it then follows the load.
    pub percent: usize,
}

impl Plan {
    pub const EVERYTHING: Self = Self { min_size: 0, min_batch_bytes: 0, percent: 100 };
}
