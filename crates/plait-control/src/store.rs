//! The control plane's work on the store. Requests block, and run one at a time, so that snapshots come in order.

use std::{collections::BTreeSet, net::IpAddr, time::SystemTime};

use plait_core::{api::Features, policy::table::Table};
use plait_pki::{
    Credentials, Declared, Directory, Document, Error, Grant, JoinRequest, MemberState, Name, Policy, Proof, Request,
    Revision, Store, Updates,
};
use serde::{Deserialize, Serialize};

use crate::{
    endpoints::{KnownEndpoint, KnownEndpoints},
    side_file::SideFile,
};

pub struct StoreWorker {
    store: Store,
    network: Option<NetworkConfig>,
    endpoints: SideFile<KnownEndpoints>,
    confirmed: SideFile<Confirmed>,
}

#[derive(Serialize, Deserialize)]
struct Confirmed {
    sites: Directory,
}

/// What the authority's file lays down for the whole network.
#[derive(Debug, Clone)]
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
}

impl StoreWorker {
    /// `network` is `None` on every site but the authority.
    pub fn new(store: Store, network: Option<NetworkConfig>) -> Self {
        let endpoints = SideFile::new(store.folder().join("endpoints.json"));
        let confirmed = SideFile::new(store.folder().join("confirmed.json"));
        Self { endpoints, confirmed, store: store.with_write_back(), network }
    }

    pub fn endpoints(&self) -> Vec<KnownEndpoint> {
        self.endpoints.load().map(|known| known.endpoints).unwrap_or_default()
    }

    /// The last change of the directory that left the authority in reach.
    pub fn confirmed(&self) -> Option<Directory> {
        self.confirmed.load().map(|confirmed| confirmed.sites)
    }

    pub fn run(&mut self, request: StoreRequest, now: SystemTime) -> Result<StoreResponse, Error> {
        let (store, mut response) = (&self.store, StoreResponse::default());
        let changed = match request {
            StoreRequest::Maintain => return Ok(StoreResponse { snapshot: Some(self.maintain(now)?), ..response }),
            StoreRequest::Reconfigure(network) => {
                response.snapshot = Some(self.maintain_under(network.as_deref(), now)?);
                self.network = network.map(|network| *network);
                return Ok(response);
            }
            StoreRequest::Poll { known, endpoints, confirmed } => {
                self.endpoints.save(endpoints.map(|endpoints| KnownEndpoints { endpoints }));
                self.confirmed.save(confirmed.map(|sites| Confirmed { sites }));
                if store.revision() != *known {
                    // A revocation is enforced even if the authority's own work fails.
                    response.snapshot = Some(self.maintain(now).or_else(|_| self.snapshot(now))?);
                }
                return Ok(response);
            }
            StoreRequest::AcceptTable(document) => store.accept_table(&document, now)?,
            StoreRequest::AcceptRevocations(documents) => {
                let changed = store.accept_revocations(&documents, now)?;
                self.publish_if(changed, now)
            }
            StoreRequest::AcceptDocuments(updates) => {
                // On the authority, they may have retired a CA, whose successor must then sign everything.
                response.snapshot = store.accept_documents(updates, now)?.then(|| self.maintain(now)).transpose()?;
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
        {
            tracing::warn!("cannot sign the directory for now: {error}");
        }
        changed
    }

    pub fn maintain(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        self.maintain_under(self.network.as_ref(), now)
    }

    fn maintain_under(&self, network: Option<&NetworkConfig>, now: SystemTime) -> Result<StoreSnapshot, Error> {
        if let Some(NetworkConfig { policy, table, requires, declared }) = network {
            let payload = serde_json::to_vec(table).expect("a table is plain data");
            self.store.authority().maintain(policy, &payload, requires, now)?;
            self.store.authority().publish(declared, now)?;
        }
        self.snapshot(now)
    }

    /// It writes nothing.
    pub fn snapshot(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        // The revision first, so that a write in between is found by the next poll.
        let (revision, credentials) = (self.store.revision(), self.store.load()?);
        let members = if credentials.is_authority() { self.store.authority().members(now)? } else { Vec::new() };
        let revoked = members.into_iter().filter(|member| member.state == MemberState::Revoked);
        Ok(StoreSnapshot { credentials, revoked: revoked.map(|member| member.name.to_string()).collect(), revision })
    }
}
