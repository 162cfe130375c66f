//! The control plane's work on the store. Jobs block, and run one at a time, so that snapshots come in order.

use std::{collections::BTreeSet, time::SystemTime};

use plait_core::policy::table::Table;
use plait_pki::{Credentials, Document, Error, Grant, JoinRequest, Policy, Proof, Request, Standing, Store};

pub struct Keeper {
    store: Store,
    charter: Option<Charter>,
}

/// What the authority's file lays down for the whole network.
#[derive(Debug, Clone)]
pub struct Charter {
    pub policy: Policy,
    pub table: Table,
}

#[derive(Debug)]
pub enum Job {
    /// Reads the store again. The authority also reissues its own certificates, and signs what is due.
    Maintain,
    /// The same, under a new charter.
    Adopt(Option<Box<Charter>>),
    KeepTable(Document),
    KeepRevocations(Vec<Document>),
    /// Prepares a request for these channels' certificates.
    Request(Vec<String>),
    Install(Grant),
    Renew(Proof, Request),
    Enrol(JoinRequest),
}

/// What came of a job.
#[derive(Debug, Default)]
pub struct Report {
    /// If the store may have changed.
    pub papers: Option<Papers>,
    pub request: Option<Request>,
    pub grant: Option<Grant>,
}

/// A snapshot of the store.
#[derive(Debug, Clone)]
pub struct Papers {
    pub credentials: Credentials,
    /// On the authority, which alone knows them by name: the sites that are shut out.
    pub revoked: BTreeSet<String>,
}

impl Keeper {
    /// `charter` is `None` on every site but the authority.
    pub fn new(store: Store, charter: Option<Charter>) -> Self {
        Self { store, charter }
    }

    pub fn run(&mut self, job: Job, now: SystemTime) -> Result<Report, Error> {
        let (store, mut report) = (&self.store, Report::default());
        let changed = match job {
            Job::Maintain => return Ok(Report { papers: Some(self.maintain(now)?), ..report }),
            Job::Adopt(charter) => {
                let adopted = Self::new(store.clone(), charter.map(|charter| *charter));
                report.papers = Some(adopted.maintain(now)?);
                *self = adopted;
                return Ok(report);
            }
            Job::KeepTable(document) => store.accept_table(&document, now)?,
            Job::KeepRevocations(documents) => store.accept_revocations(&documents, now)?,
            Job::Request(channels) => {
                report.request = Some(store.request(channels)?);
                false
            }
            Job::Install(grant) => store.install(&grant, now).map(|_| true)?,
            Job::Renew(proof, request) => {
                report.grant = Some(store.authority().renew(&proof, &request, now)?);
                true
            }
            Job::Enrol(request) => {
                let (site, grant) = store.authority().enrol(&request, now)?;
                if grant.is_complete() {
                    tracing::info!(%site, "a site has joined");
                }
                report.grant = Some(grant);
                true
            }
        };
        Ok(Report { papers: changed.then(|| self.papers(now)).transpose()?, ..report })
    }

    pub fn maintain(&self, now: SystemTime) -> Result<Papers, Error> {
        if let Some(Charter { policy, table }) = &self.charter {
            let payload = serde_json::to_vec(table).expect("a table is plain data");
            self.store.authority().maintain(policy, &payload, now)?;
        }
        self.papers(now)
    }

    fn papers(&self, now: SystemTime) -> Result<Papers, Error> {
        let credentials = self.store.load()?;
        let members = if credentials.is_authority() { self.store.authority().members(now)? } else { Vec::new() };
        let revoked = members.into_iter().filter(|member| member.standing == Standing::Revoked);
        Ok(Papers { credentials, revoked: revoked.map(|member| member.name.to_string()).collect() })
    }
}
