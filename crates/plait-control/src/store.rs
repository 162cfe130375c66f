//! The control plane's work on the store. Requests block, and run one at a time, so that snapshots come in order.

use std::{collections::BTreeSet, time::SystemTime};

use plait_core::{api::Features, policy::table::Table};
use plait_pki::{Credentials, Document, Error, Grant, JoinRequest, MemberState, Policy, Proof, Request, Store};

pub struct StoreWorker {
    store: Store,
    network: Option<NetworkConfig>,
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
    AcceptTable(Document),
    AcceptRevocations(Vec<Document>),
    /// Prepares a request for these channels' certificates.
    PrepareRenewal(Vec<String>),
    Install(Grant),
    Renew(Proof, Request),
    Enrol(JoinRequest),
    /// On the authority: a member has listed these on a link.
    RecordFeatures(String, Features),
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
}

impl StoreWorker {
    /// `network` is `None` on every site but the authority.
    pub fn new(store: Store, network: Option<NetworkConfig>) -> Self {
        Self { store, network }
    }

    pub fn run(&mut self, request: StoreRequest, now: SystemTime) -> Result<StoreResponse, Error> {
        let (store, mut response) = (&self.store, StoreResponse::default());
        let changed = match request {
            StoreRequest::Maintain => return Ok(StoreResponse { snapshot: Some(self.maintain(now)?), ..response }),
            StoreRequest::Reconfigure(network) => {
                let adopted = Self::new(store.clone(), network.map(|network| *network));
                response.snapshot = Some(adopted.maintain(now)?);
                *self = adopted;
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
                response.grant = Some(store.authority().renew(&proof, &request, now)?);
                true
            }
            StoreRequest::Enrol(request) => {
                let (site, grant) = store.authority().enrol(&request, now)?;
                if grant.is_complete() {
                    tracing::info!(%site, "a site has joined");
                }
                response.grant = Some(grant);
                true
            }
            StoreRequest::RecordFeatures(site, features) => store.authority().record_features(&site, features, now)?,
        };
        Ok(StoreResponse { snapshot: changed.then(|| self.snapshot(now)).transpose()?, ..response })
    }

    pub fn maintain(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        if let Some(NetworkConfig { policy, table, requires }) = &self.network {
            let payload = serde_json::to_vec(table).expect("a table is plain data");
            self.store.authority().maintain(policy, &payload, requires, now)?;
        }
        self.snapshot(now)
    }

    fn snapshot(&self, now: SystemTime) -> Result<StoreSnapshot, Error> {
        let credentials = self.store.load()?;
        let members = if credentials.is_authority() { self.store.authority().members(now)? } else { Vec::new() };
        let revoked = members.into_iter().filter(|member| member.state == MemberState::Revoked);
        Ok(StoreSnapshot { credentials, revoked: revoked.map(|member| member.name.to_string()).collect() })
    }
}
