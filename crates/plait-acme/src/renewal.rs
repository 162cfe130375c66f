//! The task that keeps one certificate fresh: it does what the schedule says, and tells it what came of that.

use std::sync::Arc;
use std::time::Duration;

use plait_core::text::printable;
use tokio_util::task::AbortOnDropHandle;

use crate::certificate::Certificate;
use crate::client::Shared;
use crate::https::Https;
use crate::managed::Progress;
use crate::schedule::{Schedule, Setback, Step};
use crate::state::KeyPem;
use crate::{Managed, State, lock, now, order, shown};

/// The wall clock may jump, and timers stand still while a host sleeps. A write that failed is also repeated this often.
const MAX_SLEEP: u64 = 60;
/// For each stage of a talk with the CA, however many requests it takes.
const STAGE_TIMEOUT: Duration = Duration::from_secs(600);
/// The CA writes part of an error.
const MAX_PROBLEM: usize = 1000;

pub struct Renewal {
    shared: Arc<Shared>,
    managed: Arc<Managed>,
    schedule: Schedule,
    /// The certificate for these very settings, and never one that stands in for it.
    held: Option<Certificate>,
    problem: Option<String>,
}

struct Failure {
    setback: Setback,
    retry_after: Option<u64>,
    cause: order::Error,
}

impl Renewal {
    pub fn new(shared: Arc<Shared>, managed: Arc<Managed>) -> Self {
        let schedule = Schedule::new(fastrand::Rng::new());
        let mut renewal = Self { shared, managed, schedule, held: None, problem: None };
        renewal.adopt();
        renewal.publish();
        renewal
    }

    pub async fn run(mut self) {
        loop {
            match self.schedule.poll() {
                (at, _) if at > now() => self.wait(at.saturating_sub(now())).await,
                (_, Step::Order) => self.renew().await,
                (_, Step::AskAdvice) => self.ask_advice().await,
            }
            self.publish();
        }
    }

    async fn wait(&self, seconds: u64) {
        tokio::time::sleep(Duration::from_secs(seconds.min(MAX_SLEEP))).await;
        if !self.shared.is_saved() {
            let _turn = self.shared.turn.lock().await;
            if !self.shared.is_saved() && self.shared.save().await.is_ok() {
                tracing::info!("the ACME state is saved again");
            }
        }
    }

    async fn renew(&mut self) {
        let shared = self.shared.clone();
        let _turn = shared.turn.lock().await;
        let account_key = match shared.account_key(&self.managed.settings) {
            Ok(key) => key,
            Err(cause) => return self.fail(Failure { setback: Setback::Unreached, retry_after: None, cause }),
        };
        let saved = shared.save().await;
        // Another table or another process may have done the work.
        if self.adopt() {
            return;
        }
        if let (false, Err(error)) = (self.schedule.handle_store(saved.is_ok(), now()), saved) {
            return self.complain(&format!("{error}; the order waits, since its certificate could not be kept"));
        }
        if let Err(failure) = self.order(account_key).await {
            return self.fail(failure);
        }
        // Saved first, so that no client sees a certificate that a restart would order again.
        if let Err(error) = shared.save().await {
            tracing::error!("{error}; the new certificate is served, but a restart would lose it");
        }
        if !self.adopt() {
            let cause = "the new certificate could not be taken up".into();
            self.fail(Failure { setback: Setback::Refused, retry_after: None, cause });
        }
    }

    /// Leaves the new certificate in the shared memory.
    async fn order(&self, account_key: KeyPem) -> Result<(), Failure> {
        let Managed { settings, roots, .. } = &*self.managed;
        tracing::info!(names = %settings.names, directory = %settings.directory, "ordering a certificate");
        let https = Https::new(roots.as_deref()).await;
        let https =
            https.map_err(|error| Failure { setback: Setback::Unreached, retry_after: None, cause: error.into() })?;
        let failure = |setback, cause| Failure { setback, retry_after: https.retry_after(), cause };

        let (client, managed) = (https.clone(), self.managed.clone());
        let account = stage(async move { order::sign_in(&client, &managed.settings, &account_key).await }).await;
        let account = account.map_err(|cause| failure(Setback::Unreached, cause))?;

        let (shared, managed) = (self.shared.clone(), self.managed.clone());
        let predecessor = self.held.as_ref().filter(|_| self.schedule.names_predecessor());
        let predecessor = predecessor.map(|held| held.key.cert[0].clone());
        let place = async move {
            let issued = order::place(&account, &managed.settings, predecessor.as_ref(), &shared.challenges).await?;
            Certificate::new(&issued, &shared.load_key)
                .map_err(|problem| format!("the CA's certificate is unusable: {problem}"))?;
            shared.remember(&State { certificates: vec![issued], ..State::default() });
            Ok(())
        };
        stage(place).await.map_err(|cause| failure(Setback::Refused, cause))
    }

    async fn ask_advice(&mut self) {
        let (managed, held) = (self.managed.clone(), self.held.clone());
        let ask = async move {
            let https = Https::new(managed.roots.as_deref()).await?;
            order::advice(https, &managed.settings, &held.ok_or("there is no certificate")?.key.cert[0]).await
        };
        let note = |error: &order::Error| tracing::debug!("no advice on renewal: {}", tidy(&error.to_string()));
        self.schedule.handle_advice(stage(ask).await.inspect_err(note).ok(), now());
    }

    /// Takes up the certificate in the shared memory, and says whether it is another than before.
    fn adopt(&mut self) -> bool {
        let is_new = |found: &Certificate| self.held.as_ref().is_none_or(|held| held.key.cert != found.key.cert);
        let Some(certificate) = self.shared.exact(&self.managed.settings).filter(is_new) else { return false };
        self.schedule.handle_certificate(certificate.life, now());
        // One that has expired does not displace a good one that stands in for it.
        if certificate.life.not_after >= now() || self.managed.health().is_err() {
            let (expires, renewal) = (shown(certificate.life.not_after), shown(self.schedule.order_at()));
            tracing::info!(names = %self.managed.settings.names, %expires, %renewal, "serving a certificate");
            self.managed.serve(certificate.clone());
        }
        (self.held, self.problem) = (Some(certificate), None);
        true
    }

    fn fail(&mut self, Failure { setback, retry_after, cause }: Failure) {
        self.schedule.handle_failure(setback, retry_after, now());
        self.complain(&cause.to_string());
    }

    fn complain(&mut self, problem: &str) {
        let (problem, names, retry) = (tidy(problem), &self.managed.settings.names, shown(self.schedule.order_at()));
        match self.managed.health() {
            Ok(()) => tracing::warn!(%retry, "cannot renew the certificate for {names}: {problem}"),
            Err(_) => tracing::error!(%retry, "cannot get a certificate for {names}: {problem}"),
        }
        self.problem = Some(problem);
    }

    fn publish(&self) {
        let (failures, next_order) = (self.schedule.failures(), self.schedule.order_at());
        *lock(&self.managed.progress) = Progress { failures, next_order, problem: self.problem.clone() };
    }
}

/// Runs in a task of its own, since `instant-acme` panics at a directory with a malformed URL.
async fn stage<T: Send + 'static>(
    work: impl Future<Output = Result<T, order::Error>> + Send + 'static,
) -> Result<T, order::Error> {
    let outcome = tokio::time::timeout(STAGE_TIMEOUT, AbortOnDropHandle::new(tokio::spawn(work))).await;
    outcome.map_err(|_| format!("the CA took longer than {STAGE_TIMEOUT:?}"))??
}

fn tidy(problem: &str) -> String {
    printable(&problem[..problem.floor_char_boundary(MAX_PROBLEM)])
}
