//! Takes back a file that nobody has confirmed.

use std::{
    convert::Infallible,
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::Result;
use plait_control::routing::Networks;
use plait_pki::files;
use tokio::time::{sleep, timeout};

use super::state::Daemon;
use crate::{
    api::Reloaded,
    config::Source,
    events::{self, Actor},
    folder::{Folder, lock_within},
    trial::{self, Stage, Trial, Uptime},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a command that is editing the file may put off its return.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// Besides the last.
const OLDER_REJECTED: usize = 4;

impl Daemon {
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
                tracing::error!("cannot go back to the last good plait.toml, and will try again: {error:#}");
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

        let (by, message) = (Actor { command: "revert".into(), ..trial.by.clone() }, "plait.toml was not confirmed");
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
    let copies = files::replace(&trial::good_copy(folder), good.as_bytes(), 0o600)
        .and_then(|()| keep_rejected(&folder.state().join("plait.toml.rejected"), &rejected));
    _ = copies.inspect_err(|error| tracing::warn!("cannot write to {}: {error}", folder.state().display()));
    tracing::warn!("{}", trial::overridden(folder));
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
