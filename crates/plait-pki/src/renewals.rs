//! Keeps the cost of a renewal from growing with the network.
//!
//! Nearly every renewal changes only its member's dates. Those go to a small file of that member's, which the authority's
//! upkeep folds into the registry; and the registry is parsed again only when its file has changed.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::encoding::Digest;
use crate::folder::PinnedFile;
use crate::registry::{Record, Registry};

#[derive(Serialize, Deserialize)]
pub(crate) struct Renewal {
    /// The key and the date of the stored record that this updates. Once either has changed, it says nothing.
    key: Digest,
    follows: u64,
    renewed: u64,
    expires: u64,
    latest_expiry: u64,
}

impl Renewal {
    /// `None` if more than the dates has changed.
    pub fn between(stored: &Record, new: &Record) -> Option<Self> {
        let (renewed, expires, latest_expiry) = (new.renewed?, new.expires?, new.latest_expiry);
        let renewal = Self { key: stored.key?, follows: stored.renewed?, renewed, expires, latest_expiry };
        let mut updated = stored.clone();
        renewal.apply(&mut updated);
        (updated == *new).then_some(renewal)
    }

    pub fn apply(&self, record: &mut Record) {
        if (record.key, record.renewed) == (Some(self.key), Some(self.follows)) {
            (record.renewed, record.expires) = (Some(self.renewed), Some(self.expires));
            record.latest_expiry = record.latest_expiry.max(self.latest_expiry);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RegistryCache(Arc<Mutex<Option<Parsed>>>);

#[derive(Debug)]
struct Parsed {
    file: PinnedFile,
    registry: Arc<Registry>,
}

impl RegistryCache {
    /// `file` is the one that `parse` would read, unless that is not on the disk.
    pub fn get(
        &self,
        file: Option<PinnedFile>,
        parse: impl FnOnce() -> Result<Registry, Error>,
    ) -> Result<Arc<Registry>, Error> {
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(parsed) = cached.as_ref().filter(|parsed| Some(&parsed.file) == file.as_ref()) {
            return Ok(parsed.registry.clone());
        }
        let registry = Arc::new(parse()?);
        *cached = file.map(|file| Parsed { file, registry: registry.clone() });
        Ok(registry)
    }
}
