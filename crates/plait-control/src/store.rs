//! The control plane's work on the store. Requests block, and run one at a time, so that snapshots come in order.

use std::{collections::BTreeSet, net::IpAddr, time::SystemTime};

use plait_core::{api::Features, policy::table::Table};
use plait_pki::{
    Credentials, Document, Error, Grant, JoinRequest, MemberState, Policy, Proof, Request, Revision, Store,
};

use crate::endpoints::{EndpointFile, KnownEndpoint};

pub struct StoreWorker {
    store: Store,
    network: Option<NetworkConfig>,
    endpoints: EndpointFile,
}

/// What the authority's file lays down for the whole network.
#[derive(Debug, Clone)]
pub struct NetworkConfig {
    pub policy: Policy,
    pub table: Table,
    /// What a member needs in order to obey `table`.
    pub requires: Features,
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
        /// If they have changed.
        endpoints: Option<Vec<KnownEndpoint>>,
    },
    AcceptTable(Document),
    AcceptRevocations(Vec<Document>),
    /// Prepares a request for these channels' certificates.
    PrepareRenewal(Vec<String>),
    Install(Grant),
    Renew(Proof, Request),
    /// With the address that it came from.
    Enrol(JoinRequest, IpAddr),
    /// On the authority: a member has shown this certificate on a link, and listed these features.
    RecordMember(Proof, Features),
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
        Self { endpoints: EndpointFile::new(store.folder()), store: store.with_write_back(), network }
    }

    pub fn endpoints(&self) -> Vec<KnownEndpoint> {
        self.endpoints.load()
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
            StoreRequest::Poll { known, endpoints } => {
                if let Err(error) = self.endpoints.save(endpoints) {
                    tracing::warn!("cannot store the endpoints' addresses for now: {error}");
                }
                if store.revision() != *known {
                    // A revocation is enforced even if the authority's own work fails.
                    response.snapshot = Some(self.maintain(now).or_else(|_| self.snapshot(now))?);
                }
                return Ok(response);
            }
            StoreRequest::AcceptTable(document) => store.accept_table(&document, now)?,
            StoreRequest::AcceptRevocations(documents) => store.accept_revocations(&documents, now)?,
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
                let (site, grant) = store.authority().enrol(&request, now)?;
                if grant.is_complete() {
                    tracing::info!(event = "joined", %site, %address, "a site has joined");
                }
                response.grant = Some(grant);
                true
            }
            StoreRequest::RecordMember(proof, features) => {
                let (authority, site) = (store.authority(), &proof.certificate().identity().site);
                authority.record_key(&proof, now)? | authority.record_features(site, features, now)?
            }
        };
        Ok(StoreResponse { snapshot: changed.then(|| self.snapshot(now)).transpose()?, ..response })
    }

    pub fn maintain(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        self.maintain_under(self.network.as_ref(), now)
    }

    fn maintain_under(&self, network: Option<&NetworkConfig>, now: SystemTime) -> Result<StoreSnapshot, Error> {
        if let Some(NetworkConfig { policy, table, requires }) = network {
            let payload = serde_json::to_vec(table).expect("a table is plain data");
            self.store.authority().maintain(policy, &payload, requires, now)?;
        }
        self.snapshot(now)
    }

    fn snapshot(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        // The revision first, so that a write in between is found by the next poll.
        let (revision, credentials) = (self.store.revision(), self.store.load()?);
        let members = if credentials.is_authority() { self.store.authority().members(now)? } else { Vec::new() };
        let revoked = members.into_iter().filter(|member| member.state == MemberState::Revoked);
        Ok(StoreSnapshot { credentials, revoked: revoked.map(|member| member.name.to_string()).collect(), revision })
    }
}
