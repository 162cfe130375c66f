//! The control plane's work on the store. Requests block, and run one at a time, so that snapshots come in order.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use plait_core::{api::Features, policy::table::Table};
use plait_pki::{
    Credentials, Declared, Directory, Document, Error, Grant, JoinRequest, MemberState, Name, Policy, Proof, Request,
    Revision, Store, Updates,
};
use serde::{Deserialize, Serialize};

use crate::{
    endpoints::{KnownEndpoint, KnownEndpoints},
    side_file::SideFile,
    unsigned::Unsigned,
};

const REMIND_EVERY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct StoreWorker {
    store: Store,
    network: Option<NetworkConfig>,
    endpoints: SideFile<KnownEndpoints>,
    confirmed: SideFile<Confirmed>,
    unsigned: Mutex<Unsigned>,
    /// When the end of a company's CA was last recorded as near.
    reminded: Mutex<Option<SystemTime>>,
}

#[derive(Serialize, Deserialize)]
struct Confirmed {
    sites: Directory,
}

/// What the authority's file lays down for the whole network.
#[derive(Debug, Clone, PartialEq)]
pub struct NetworkConfig {
    pub policy: Policy,
    pub table: Table,
    /// What a member needs in order to obey `table`.
    pub requires: Features,
    pub declared: Declared,
}

#[derive(Debug)]
pub enum StoreRequest {
    /// Reads the store again. The authority also reissues its own certificates, and signs what is due.
    Maintain,
    /// The same, under a new configuration.
    Reconfigure(Option<Box<NetworkConfig>>),
    /// Saves what is unsaved, and reads the store again if it has changed since `known`.
    Poll {
        known: Box<Revision>,
        /// Each of these if it has changed.
        endpoints: Option<Vec<KnownEndpoint>>,
        confirmed: Option<Directory>,
    },
    AcceptTable(Document),
    AcceptRevocations(Vec<Document>),
    AcceptDocuments(Updates),
    /// Prepares a request for these channels' certificates.
    PrepareRenewal(Vec<String>),
    Install(Grant),
    Renew(Proof, Request),
    /// With the address that it came from.
    Enrol(JoinRequest, IpAddr),
    /// On the authority: a member has shown this certificate on a link, and listed these features.
    RecordMember(Proof, Features),
    /// There too: a member that has stored the bundle has shown this certificate.
    RecordMove(Proof),
    /// There too: these ephemeral sites have been away for their time.
    RemoveAbsent(Vec<Name>),
}

#[derive(Debug, Default)]
pub struct StoreResponse {
    /// If the store may have changed.
    pub snapshot: Option<StoreSnapshot>,
    pub request: Option<Request>,
    pub grant: Option<Grant>,
}

#[derive(Debug, Clone)]
pub struct StoreSnapshot {
    pub credentials: Credentials,
    /// On the authority, which alone knows them by name: the sites that are shut out.
    pub revoked: BTreeSet<String>,
    pub revision: Revision,
    /// There too: why the CA's key cannot sign.
    pub cannot_sign: Option<String>,
}

impl StoreWorker {
    /// `network` is `None` on every site but the authority.
    pub fn new(store: Store, network: Option<NetworkConfig>) -> Self {
        let endpoints = SideFile::new(store.folder().join("endpoints.json"));
        let confirmed = SideFile::new(store.folder().join("confirmed.json"));
        Self {
            endpoints,
            confirmed,
            store: store.with_write_back(),
            network,
            unsigned: Mutex::default(),
            reminded: Mutex::default(),
        }
    }

    pub fn endpoints(&self) -> Vec<KnownEndpoint> {
        self.endpoints.load().map(|known| known.endpoints).unwrap_or_default()
    }

    /// The last change of the directory that left the authority in reach.
    pub fn confirmed(&self) -> Option<Directory> {
        self.confirmed.load().map(|confirmed| confirmed.sites)
    }

    pub fn run(&mut self, request: StoreRequest, now: SystemTime) -> Result<StoreResponse, Error> {
        self.serve(request, now).inspect_err(|error| _ = lock(&self.unsigned).note(error, now))
    }

    fn serve(&mut self, request: StoreRequest, now: SystemTime) -> Result<StoreResponse, Error> {
        let (store, mut response) = (&self.store, StoreResponse::default());
        let changed = match request {
            StoreRequest::Maintain => return Ok(StoreResponse { snapshot: Some(self.maintain(now)?), ..response }),
            StoreRequest::Reconfigure(network) => {
                // A file whose changes are this site's own needs no signature.
                response.snapshot = Some(match network.as_deref() == self.network.as_ref() {
                    true => self.maintain(now)?,
                    false => self.sign_under(network.as_deref(), now).and_then(|()| self.snapshot(now))?,
                });
                self.network = network.map(|network| *network);
                return Ok(response);
            }
            StoreRequest::Poll { known, endpoints, confirmed } => {
                self.endpoints.save(endpoints.map(|endpoints| KnownEndpoints { endpoints }));
                self.confirmed.save(confirmed.map(|sites| Confirmed { sites }));
                if store.revision() != *known || lock(&self.unsigned).is_due(now) {
                    // A revocation is enforced even if the authority's own work fails.
                    response.snapshot = Some(self.maintain(now).or_else(|_| self.snapshot(now))?);
                }
                return Ok(response);
            }
            StoreRequest::AcceptTable(document) => match store.accept_table(&document, now) {
                Err(error @ Error::CaKey(_)) => {
                    let held = &mut lock(&self.unsigned).table;
                    *held = held.take().into_iter().chain([document]).max_by_key(Document::number);
                    return Err(error);
                }
                changed => changed?,
            },
            StoreRequest::AcceptRevocations(documents) => {
                let changed = store.accept_revocations(&documents, now)?;
                self.publish_if(changed, now)
            }
            StoreRequest::AcceptDocuments(updates) => {
                let copy = self.network.is_some().then(|| updates.clone());
                let changed = store.accept_documents(updates, now);
                if let Err(Error::CaKey(_)) = changed {
                    lock(&self.unsigned).hold_documents(copy.unwrap_or_default());
                }
                // On the authority, they may have retired a CA, whose successor must then sign everything.
                response.snapshot = changed?.then(|| self.maintain(now)).transpose()?;
                return Ok(response);
            }
            StoreRequest::PrepareRenewal(channels) => {
                response.request = Some(store.request(channels)?);
                false
            }
            StoreRequest::Install(grant) => store.install(&grant, now).map(|_| true)?,
            StoreRequest::Renew(proof, request) => {
                let before = store.revision();
                response.grant = Some(store.authority().renew(&proof, &request, now)?);
                store.revision() != before
            }
            StoreRequest::Enrol(request, address) => {
                response.grant = Some(self.enrol(&request, address, now)?);
                true
            }
            StoreRequest::RecordMove(proof) => store.authority().record_move(&proof, now)?,
            StoreRequest::RemoveAbsent(sites) => {
                let removed = store.authority().remove_ephemeral(&sites, now)?;
                for site in &removed {
                    tracing::info!(event = "removed", %site, "an ephemeral site has been away for its time, and is removed");
                }
                self.publish_if(!removed.is_empty(), now)
            }
            StoreRequest::RecordMember(proof, features) => {
                let (authority, site) = (store.authority(), &proof.certificate().identity().site);
                let has_new_key = authority.record_key(&proof, now)?;
                self.publish_if(authority.record_features(site, features, now)?, now) | has_new_key
            }
        };
        Ok(StoreResponse { snapshot: changed.then(|| self.snapshot(now)).transpose()?, ..response })
    }

    fn enrol(&self, request: &JoinRequest, address: IpAddr, now: SystemTime) -> Result<Grant, Error> {
        let (authority, token) = (self.store.authority(), request.token_id());
        let (site, is_new, grant) = match (&request.claim, &self.network) {
            (Some(claim), Some(network)) => {
                let (is_new, grant) = authority.enrol_claim(request, claim, &network.declared, now)?;
                (claim.site.clone(), is_new, grant)
            }
            _ => authority.enrol(request, now).map(|(site, grant)| (site, grant.is_complete(), grant))?,
        };
        if is_new {
            tracing::info!(event = "joined", %site, %address, token_id = token, "a site has joined");
        }
        // Other sites go by its features.
        self.publish_if(is_new && request.claim.is_none(), now);
        Ok(grant)
    }

    /// Returns `changed`. A revocation is enforced even if the directory cannot follow until the next upkeep.
    fn publish_if(&self, changed: bool, now: SystemTime) -> bool {
        if let Some(network) = self.network.as_ref().filter(|_| changed)
            && let Err(error) = self.store.authority().publish(&network.declared, now)
            && !lock(&self.unsigned).note(&error, now)
        {
            tracing::warn!("cannot sign the directory for now: {error}");
        }
        changed
    }

    /// While the CA's token is away, the site runs on what has been signed, and its polls try again.
    pub fn maintain(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        match self.catch_up(now) {
            Ok(()) => lock(&self.unsigned).clear(),
            Err(error) if lock(&self.unsigned).note_attempt(&error, now) => {}
            Err(error) => return Err(error),
        }
        self.snapshot(now).inspect(|snapshot| self.remind(&snapshot.credentials, now))
    }

    fn catch_up(&self, now: SystemTime) -> Result<(), Error> {
        let Some(network) = &self.network else { return Ok(()) };
        // Even with nothing to sign, so that a token is missed before it is needed.
        self.store.authority().check_keys(now)?;
        let Unsigned { table, documents, .. } = &mut *lock(&self.unsigned);
        Unsigned::settle(table, |table| self.store.accept_table(table, now))?;
        Unsigned::settle(documents, |documents| self.store.accept_documents(documents.clone(), now))?;
        self.sign_under(Some(network), now)
    }

    fn sign_under(&self, network: Option<&NetworkConfig>, now: SystemTime) -> Result<(), Error> {
        if let Some(NetworkConfig { policy, table, requires, declared }) = network {
            let payload = serde_json::to_vec(table).expect("a table is plain data");
            self.store.authority().maintain(policy, &payload, requires, now)?;
            self.store.authority().publish(declared, now)?;
        }
        Ok(())
    }

    fn remind(&self, credentials: &Credentials, now: SystemTime) {
        let is_near = credentials.is_authority() && credentials.has_company_ca() && now > credentials.ca_notice_at();
        if is_near && lock(&self.reminded).is_none_or(|at| now >= at + REMIND_EVERY) {
            *lock(&self.reminded) = Some(now);
            let days =
                credentials.ca_expires().duration_since(now).unwrap_or_default().as_secs() / REMIND_EVERY.as_secs();
            tracing::warn!(
                event = "ca_expiring",
                days,
                "all traffic stops when the company's CA ends: run `plait ca rotate --ca-cert FILE --ca-key KEY`"
            );
        }
    }

    /// It writes nothing.
    pub fn snapshot(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        // The revision first, so that a write in between is found by the next poll.
        let (revision, credentials) = (self.store.revision(), self.store.load()?);
        let members = if credentials.is_authority() { self.store.authority().members(now)? } else { Vec::new() };
        let revoked = members.into_iter().filter(|member| member.state == MemberState::Revoked);
        Ok(StoreSnapshot {
            credentials,
            revoked: revoked.map(|member| member.name.to_string()).collect(),
            revision,
            cannot_sign: lock(&self.unsigned).fault(),
        })
    }
}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
