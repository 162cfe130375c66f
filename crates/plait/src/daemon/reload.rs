//! How a changed file reaches the running site, and how one that nobody confirms is taken back.

use std::{
    convert::Infallible,
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use plait_control::routing::Networks;
use plait_pki::files;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    settings,
    state::{Daemon, InForce},
};
use crate::{
    api::{Reloaded, Warning, WarningKind},
    config::{Config, Source},
    events::{self, Actor},
    failure,
    folder::{Folder, lock_within},
    forwarding, secrets, show, systemd,
    trial::{self, Reload, Stage, Trial, Uptime},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a command that is editing the file may put off its return.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the record of a change may hold up whoever made it.
const RECORD_TIMEOUT: Duration = Duration::from_secs(3);
/// Besides the last.
const OLDER_REJECTED: usize = 4;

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
            Ok(Reloaded { needs_restart, .. }) if needs_restart.is_empty() => tracing::info!("the file is applied"),
            Ok(Reloaded { needs_restart, .. }) => tracing::warn!("{}", settings::restart_warning(needs_restart)),
            Err(error) => {
                tracing::error!("the file is refused, and the old one keeps serving: {error:#}");
                events::record_for(&by, "reload_failed", &secrets::summary(&format!("{error:#}")));
            }
        }
        outcome
    }

    async fn apply_file(&self, in_force: &mut InForce, by: &Actor, revert_after: Option<Duration>) -> Result<Reloaded> {
        let (config, text) = self.on_disk(|folder| trial::config(folder, || Source::read(&folder.file()))).await?;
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
            let message = format!("the file is on trial for {}", humantime::format_duration(length));
            tracing::info!("{message}");
            events::record_for(by, "trial", &message);
        }
        reloaded.revert_in_s = next.as_ref().and_then(|trial| trial.left(&Uptime::now())).map(whole_seconds);
        self.trial.send_replace(next);
        Ok(reloaded)
    }

    /// Whatever can fail comes first, or is undone.
    async fn apply(&self, in_force: &mut InForce, new: Config, text: String) -> Result<Reloaded> {
        // A forward may listen on one of the new addresses.
        let before = self.router.add_addresses(&new.site.address).await;
        if let Err(error) = self.apply_to_planes(&in_force.config, &new).await {
            self.router.reload(&in_force.config).await;
            return Err(error);
        }
        let warnings = self.router.reload(&new).await.news(&before);
        let needs_restart = settings::needs_restart(&self.first, &new);
        self.needs_restart.send_replace(needs_restart.clone());
        self.forwarded.send_replace(forwarding::networks(&new));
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
            tracing::warn!("cannot record the change of the file: {error}");
        }
    }

    /// Says whether a file was on trial.
    pub async fn confirm(&self, by: &Actor) -> Result<bool> {
        let mut in_force = self.in_force.lock().await;
        let Some(trial) = self.trial.borrow().clone() else { return Ok(false) };
        if trial.left(&Uptime::now()).is_none_or(|left| left.is_zero()) {
            bail!("it is too late: the last good file has come back, and `plait events` tells when");
        }
        self.store_trial(None).await?;
        self.trial.send_replace(None);
        in_force.started_on_trial = false;
        tracing::info!("the file is confirmed");
        events::record_for(by, "confirmed", "the file is confirmed");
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

    /// Takes back each file whose time runs out.
    pub async fn follow_trials(&self) -> Infallible {
        let mut trials = self.trial.subscribe();
        let overriding = trials.borrow().clone().filter(|trial| matches!(trial.stage, Stage::Overriding { .. }));
        if let Some(trial) = overriding {
            // `plait guard` has gone by the rejected file.
            self.lift_added_guards(&trial).await;
        }
        loop {
            let left = trials.borrow_and_update().as_ref().and_then(|trial| trial.left(&Uptime::now()));
            if timeout(left.unwrap_or(Duration::MAX), trials.changed()).await.is_err()
                && let Err(error) = self.revert().await
            {
                tracing::error!("cannot go back to the last good file, and will try again: {error:#}");
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    async fn revert(&self) -> Result<()> {
        // In the order in which a command that edits the file and reloads it takes them.
        let _editing = self.on_disk(|folder| Ok(lock_file(folder))).await?;
        let mut in_force = self.in_force.lock().await;
        let due = self.trial.borrow().clone().filter(|trial| trial.left(&Uptime::now()) == Some(Duration::ZERO));
        let Some(trial) = due else { return Ok(()) };
        let good = trial.good.clone();
        let loading = self.on_disk(|folder| trial::config(folder, || Ok(Source::new(&folder.file(), good))));
        let (config, text) = loading.await?;
        let Reloaded { needs_restart, .. } = self.apply(&mut in_force, config, text).await?;
        self.lift_added_guards(&trial).await;

        let (by, message) = (Actor { command: "revert".into(), ..trial.by.clone() }, "the file was not confirmed");
        tracing::warn!("{message}, so the last good one is in force again");
        events::record_for(&by, "reverted", message);
        self.record_change(&trial.good, &by).await;
        let trial = self.on_disk(|folder| Ok(Trial { stage: put_back(folder, &trial.good), ..trial })).await?;
        // If this fails, the next start finds the trial overdue, which comes to the same.
        _ = self.store_trial(Some(trial.clone())).await.inspect_err(|error| tracing::warn!("{error:#}"));
        self.trial.send_replace(Some(trial));
        if std::mem::take(&mut in_force.started_on_trial) && !needs_restart.is_empty() {
            tracing::warn!("restarting, to take back {}", needs_restart.join(", "));
            self.restart.notify_one();
        }
        Ok(())
    }

    async fn guarded(&self) -> Vec<IpNet> {
        let retired = self.router.sync().await.retired;
        self.control.routing().networks().iter().chain(retired).collect()
    }

    /// A route that took in the operator's own network would keep them out as a guard too. One that holds an older
    /// guard stays, since that would be lifted with it.
    async fn lift_added_guards(&self, trial: &Trial) {
        let before: Networks = trial.guarded.iter().copied().collect();
        let retired = self.router.sync().await.retired;
        let (older, added): (Vec<_>, Vec<_>) = retired.into_iter().partition(|network| before.0.contains(network));
        for network in added.into_iter().filter(|network| !older.iter().any(|older| network.contains(older))) {
            self.router.unguard(network).await;
        }
    }

    async fn store_trial(&self, trial: Option<Trial>) -> Result<()> {
        self.on_disk(move |folder| Trial::store(trial.as_ref(), folder)).await
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Folder) -> Result<T> + Send + 'static) -> Result<T> {
        let folder = self.folder.clone();
        spawn_blocking(move || work(&folder)).await?
    }
}

fn whole_seconds(span: Duration) -> u64 {
    span.as_secs_f64().ceil() as u64
}

fn lock_file(folder: &Folder) -> Option<File> {
    File::open(folder.file().parent()?).ok().inspect(|folder| lock_within(folder, LOCK_TIMEOUT))
}

/// Writes the good text to plait.toml or, where the site may not, to its own folder.
fn put_back(folder: &Folder, good: &str) -> Stage {
    let file = folder.file();
    let rejected = Source::read(&file).map(|source| source.text().to_owned()).unwrap_or_default();
    let in_place = || {
        keep_rejected(&file.with_added_extension("rejected"), &rejected)?;
        let target = fs::canonicalize(&file).unwrap_or_else(|_| file.clone());
        let mode = fs::metadata(&target).map_or(0o640, |target| target.permissions().mode() & 0o777);
        files::replace(&target, good.as_bytes(), mode)
    };
    if rejected == good || in_place().is_ok() {
        return Stage::Reverted;
    }
    tracing::warn!("{}", trial::overridden(folder));
    let copies = files::replace(&trial::good_copy(folder), good.as_bytes(), 0o600)
        .and_then(|()| keep_rejected(&folder.state().join("plait.toml.rejected"), &rejected));
    _ = copies.inspect_err(|error| tracing::warn!("cannot write to {}: {error}", folder.state().display()));
    Stage::Overriding { rejected }
}

fn keep_rejected(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|kept| kept == text) {
        return Ok(());
    }
    let older = |age: usize| if age == 0 { path.to_owned() } else { path.with_added_extension(age.to_string()) };
    (0..OLDER_REJECTED).rev().for_each(|age| _ = fs::rename(older(age), older(age + 1)));
    files::replace(path, text.as_bytes(), 0o600)
}
