//! What all of a site's shares have in common, and what keeps its peers out of each other's way.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::Semaphore;

use super::{Folder, Hidden, PartialKey};

/// Threads that one peer may keep waiting for disks.
const PEER_THREADS: usize = 32;

pub struct Shares {
    hidden: Arc<Hidden>,
    partial_key: PartialKey,
    threads: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Shares {
    pub fn new(hidden: Hidden, partial_key: PartialKey) -> Self {
        Self { hidden: Arc::new(hidden), partial_key, threads: Mutex::default() }
    }

    /// For what a local user downloads.
    pub fn key_for_user(&self, uid: u32) -> PartialKey {
        // No peer's name has a space.
        self.partial_key.derive(&format!("user {uid}"))
    }

    /// The share in `dir`, as `peer` sees it. Each peer has partial files of its own, and threads of its own.
    pub fn folder(&self, dir: PathBuf, peer: &str) -> Folder {
        let mut all = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, threads| threads.strong_count() > 0);
        let threads = all.get(peer).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(PEER_THREADS)));
        all.insert(peer.to_owned(), Arc::downgrade(&threads));
        Folder::share(dir, self.hidden.clone(), self.partial_key.derive(peer), threads)
    }
}
