//! What all certificates of a process share: the store, the pending challenges, and their tasks.

use std::io;
use std::sync::{Arc, Mutex, Weak};

use rustls::ServerConfig;
use rustls_pki_types::CertificateDer;
use tokio_util::task::AbortOnDropHandle;

use crate::certificate::{Certificate, KeyLoader};
use crate::challenge::Challenges;
use crate::renewal::Renewal;
use crate::state::{Account, KeyPem};
use crate::{Managed, Settings, State, Store, lock, now, order};

/// Dropping it ends the renewals.
pub struct Client {
    shared: Arc<Shared>,
    /// Those that have been handed out, so that equal settings share one.
    known: Mutex<Vec<Weak<Managed>>>,
    running: Mutex<Vec<(Arc<Managed>, AbortOnDropHandle<()>)>>,
}

pub(crate) struct Shared {
    store: Box<dyn Store>,
    pub load_key: KeyLoader,
    pub challenges: Challenges,
    /// Held for an order or a write. So no two orders ask for proof of one name, or make an account each.
    pub turn: tokio::sync::Mutex<()>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// All that the store has been seen to hold, with `unsaved` on top.
    all: State,
    unsaved: State,
}

impl Client {
    pub fn new(store: Box<dyn Store>, load_key: KeyLoader) -> Self {
        let (challenges, turn, memory) = Default::default();
        let shared = Arc::new(Shared { store, load_key, challenges, turn, memory });
        Self { shared, known: Mutex::default(), running: Mutex::default() }
    }

    /// The certificate for `settings`, serving whatever the store has for it. No CA hears of it before [`Self::run`].
    ///
    /// `roots` are the contents of `directory_ca`.
    pub fn certificate(
        &self,
        settings: &Settings,
        roots: Option<Vec<CertificateDer<'static>>>,
    ) -> io::Result<Arc<Managed>> {
        let mut known = lock(&self.known);
        known.retain(|managed| managed.strong_count() > 0);
        let is_same = |managed: &Arc<Managed>| managed.settings == *settings && managed.roots == roots;
        if let Some(managed) = known.iter().filter_map(Weak::upgrade).find(is_same) {
            return Ok(managed);
        }
        let mut memory = lock(&self.shared.memory);
        // Under the lock, so that a write which ends meanwhile is not forgotten.
        let stored = self.shared.store.load()?;
        memory.refresh(stored);
        drop(memory);
        let managed = Arc::new(Managed::new(settings.clone(), roots));
        if let Some(certificate) = self.shared.best(settings) {
            managed.serve(certificate);
        }
        known.push(Arc::downgrade(&managed));
        Ok(managed)
    }

    /// Keeps these certificates fresh from now on, and no others. Must be called on a tokio runtime.
    pub fn run<'a>(&self, wanted: impl IntoIterator<Item = &'a Arc<Managed>>) {
        let wanted: Vec<_> = wanted.into_iter().collect();
        let mut running = lock(&self.running);
        running.retain(|(managed, _)| wanted.iter().any(|wanted| Arc::ptr_eq(wanted, managed)));
        for managed in wanted {
            if !running.iter().any(|(other, _)| Arc::ptr_eq(other, managed)) {
                let task = tokio::spawn(Renewal::new(self.shared.clone(), managed.clone()).run());
                running.push((managed.clone(), AbortOnDropHandle::new(task)));
            }
        }
    }

    /// The configuration that answers a CA's handshake for `name`, if an order waits for one.
    pub fn challenge(&self, name: &str) -> Option<Arc<ServerConfig>> {
        self.shared.challenges.get(name)
    }

    /// Whether every key and certificate would outlive a restart.
    pub fn is_saved(&self) -> bool {
        self.shared.is_saved()
    }
}

impl Shared {
    /// The certificate that was ordered with these very names from this very CA.
    pub fn exact(&self, settings: &Settings) -> Option<Certificate> {
        let issued = lock(&self.memory).all.certificates.iter().find(|issued| issued.is_for(settings)).cloned()?;
        let warn = |problem: &_| tracing::warn!("the stored certificate for {} is unusable: {problem}", settings.names);
        Certificate::new(&issued, &self.load_key).inspect_err(warn).ok()
    }

    /// Until the exact one has come, the one with the most of the names serves, so that adding a name breaks no other.
    fn best(&self, settings: &Settings) -> Option<Certificate> {
        let stored = lock(&self.memory).all.certificates.clone();
        let candidates = stored.iter().filter_map(|issued| {
            let shared = issued.names.iter().filter(|name| settings.names.as_slice().contains(name)).count();
            let certificate = (shared > 0).then(|| Certificate::new(issued, &self.load_key).ok())??;
            let life = certificate.life;
            Some(((life.not_after >= now(), issued.is_for(settings), shared, life.obtained), certificate))
        });
        candidates.max_by_key(|(rank, _)| *rank).map(|(_, certificate)| certificate)
    }

    /// Makes the key if there is none. Either way it is to be saved, in case the store has lost it.
    pub fn account_key(&self, settings: &Settings) -> Result<KeyPem, order::Error> {
        let directory = settings.directory.to_string();
        let stored = lock(&self.memory).all.accounts.iter().find(|account| account.directory == directory).cloned();
        let usable = stored.map(|account| account.key).filter(|key| order::account_key(key).is_ok());
        let key = usable.map_or_else(order::new_key, Ok)?;
        self.remember(&State { accounts: vec![Account { directory, key: key.clone() }], ..State::default() });
        Ok(key)
    }

    pub fn remember(&self, newer: &State) {
        let mut memory = lock(&self.memory);
        memory.all.merge(newer);
        memory.unsaved.merge(newer);
    }

    /// Writes what is unsaved, and learns what other processes have written. Hold `turn` meanwhile.
    pub async fn save(self: &Arc<Self>) -> io::Result<()> {
        let shared = self.clone();
        let write = move || {
            let written = lock(&shared.memory).unsaved.clone();
            let stored = shared.store.save(&written)?;
            let mut memory = lock(&shared.memory);
            memory.unsaved.accounts.retain(|account| !written.accounts.contains(account));
            memory.unsaved.certificates.retain(|issued| !written.certificates.contains(issued));
            memory.refresh(stored);
            Ok(())
        };
        tokio::task::spawn_blocking(write).await?
    }

    pub fn is_saved(&self) -> bool {
        lock(&self.memory).unsaved.is_empty()
    }
}

impl Memory {
    /// What the store has lost stays in memory, so it is not ordered again.
    fn refresh(&mut self, mut stored: State) {
        stored.merge(&self.unsaved);
        self.all.merge(&stored);
    }
}
