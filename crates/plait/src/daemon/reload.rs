//! How a changed file reaches the running site, for good or on trial.

use std::time::Duration;

use anyhow::{Result, bail};
use ipnet::IpNet;
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    settings,
    state::{Daemon, InForce},
};
use crate::{
    api::{Reloaded, Warning, WarningKind},
    config::{Config, Source},
    events::{self, Actor},
    failure,
    folder::Folder,
    secrets, show, systemd,
    trial::{self, Reload, Stage, Trial, Uptime},
};

/// How long the record of a change may hold up whoever made it.
const RECORD_TIMEOUT: Duration = Duration::from_secs(3);

impl Daemon {
    /// `by` is `None` for a signal, which does not say.
    pub async fn reload(&self, by: Option<Actor>, revert_after: Option<Duration>) -> Result<Reloaded> {
        let mut in_force = self.in_force.lock().await;
        let by = match by {
            Some(by) => by,
            None => self.on_disk(|folder| Ok(Actor::owner_of(&folder.file(), "SIGHUP"))).await?,
        };
        systemd::reloading();
        let outcome = self.apply_file(&mut in_force, &by, revert_after).await;
        systemd::reloaded(outcome.is_ok());
        match &outcome {
            Ok(Reloaded { needs_restart, .. }) if needs_restart.is_empty() => tracing::info!("plait.toml is applied"),
            Ok(Reloaded { needs_restart, .. }) => tracing::warn!("{}", settings::restart_warning(needs_restart)),
            Err(error) => {
                tracing::error!("plait.toml is refused, and the old one keeps serving: {error:#}");
                events::record_for(&by, "reload_failed", &secrets::summary(&format!("{error:#}")));
            }
        }
        outcome
    }

    async fn apply_file(&self, in_force: &mut InForce, by: &Actor, revert_after: Option<Duration>) -> Result<Reloaded> {
        let read = |folder: &Folder| {
            let (credentials, source) = (folder.credentials()?, Source::read(&folder.file())?);
            Ok((source.vetted_for(&credentials)?, source.text().to_owned()))
        };
        let (config, text) = self.on_disk(read).await?;
        let present = self.trial.borrow().clone();
        if revert_after.is_none() && present.as_ref().is_some_and(|trial| trial.has_rejected(&text)) {
            return Err(failure::usage(trial::overridden(&self.folder)));
        }
        let guarded = if revert_after.is_some() { self.guarded().await } else { Vec::new() };
        let reload = Reload { text: &text, revert_after, by };
        let next = Trial::after(present.as_ref(), &in_force.text, guarded, &reload, &Uptime::now());
        // The way back is stored before the change is made, and forgotten only after.
        let is_new = next.is_some() && next != present;
        if is_new {
            self.store_trial(next.clone()).await?;
        }
        let mut reloaded = match self.apply(in_force, config, text).await {
            Err(error) if is_new => return self.store_trial(present).await.and(Err(error)),
            applied => applied?,
        };
        self.record_change(&in_force.text, by).await;
        if next.is_none() && present.is_some() {
            in_force.started_on_trial = false;
            reloaded.warnings.extend(self.store_trial(None).await.err().map(|error| format!("{error:#}")));
        }
        if let Some(length) = revert_after.filter(|_| is_new) {
            let message = format!("plait.toml is on trial for {}", humantime::format_duration(length));
            tracing::info!("{message}");
            events::record_for(by, "trial", &message);
        }
        reloaded.revert_in_s = next.as_ref().and_then(|trial| trial.left(&Uptime::now())).map(whole_seconds);
        self.trial.send_replace(next);
        Ok(reloaded)
    }

    /// Whatever can fail comes first, or is undone.
    pub async fn apply(&self, in_force: &mut InForce, new: Config, text: String) -> Result<Reloaded> {
        // A forward may listen on one of the new addresses.
        let before = self.router.add_addresses(&new.site.address).await;
        if let Err(error) = self.apply_to_planes(&in_force.config, &new).await {
            self.router.reload(&in_force.config).await;
            return Err(error);
        }
        let warnings = self.router.reload(&new).await.news(&before);
        let needs_restart = settings::needs_restart(&self.first, &new);
        self.needs_restart.send_replace(needs_restart.clone());
        self.config.send_replace(new.clone());
        (in_force.config, in_force.text) = (new, text);
        Ok(Reloaded { needs_restart, warnings, revert_in_s: None })
    }

    async fn apply_to_planes(&self, old: &Config, new: &Config) -> Result<()> {
        self.streams.reload(new).map_err(failure::usage)?;
        if let Err(error) = self.control.reload(settings::settings(new), settings::network(new)).await {
            self.streams.reload(old)?;
            return Err(failure::classify(error.into()));
        }
        Ok(())
    }

    pub async fn record_change(&self, text: &str, by: &Actor) {
        let (text, by) = (text.to_owned(), by.clone());
        let recording = self.on_disk(move |folder| Ok(events::changes::record(folder, &text, &by)?));
        if let Ok(Err(error)) = timeout(RECORD_TIMEOUT, recording).await {
            tracing::warn!("cannot record the change of plait.toml: {error}");
        }
    }

    /// Says whether a file was on trial.
    pub async fn confirm(&self, by: &Actor) -> Result<bool> {
        let mut in_force = self.in_force.lock().await;
        let Some(trial) = self.trial.borrow().clone() else { return Ok(false) };
        if trial.left(&Uptime::now()).is_none_or(|left| left.is_zero()) {
            bail!("it is too late: the last good plait.toml has come back, and `plait events` tells when");
        }
        self.store_trial(None).await?;
        self.trial.send_replace(None);
        in_force.started_on_trial = false;
        tracing::info!("plait.toml is confirmed");
        events::record_for(by, "confirmed", "plait.toml is confirmed");
        Ok(true)
    }

    pub fn trial_warning(&self) -> Option<Warning> {
        let trial = self.trial.borrow();
        let message = match (&trial.as_ref()?.stage, trial.as_ref()?.left(&Uptime::now())) {
            (Stage::Overriding { .. }, _) => trial::overridden(&self.folder),
            (_, left) => show::on_trial(whole_seconds(left?)),
        };
        Some(Warning::new(WarningKind::Trial, message))
    }

    async fn guarded(&self) -> Vec<IpNet> {
        let retired = self.router.sync().await.retired;
        self.control.routing().networks().iter().chain(retired).collect()
    }

    pub async fn store_trial(&self, trial: Option<Trial>) -> Result<()> {
        self.on_disk(move |folder| Trial::store(trial.as_ref(), folder)).await
    }

    pub async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        spawn_blocking(move || work(&folder)).await?
    }
}

fn whole_seconds(span: Duration) -> u64 {
    span.as_secs_f64().ceil() as u64
}
