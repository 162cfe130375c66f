//! A file on trial: `reload --revert-after` puts it in force, and the last good one comes back unless `confirm` follows.
//!
//! This is what is stored and decided; `daemon/reload.rs` and `daemon/revert.rs` act on it.

use std::{
    fs,
    io::{self, ErrorKind},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use plait_pki::files;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, Source},
    events::Actor,
    failure,
    folder::Folder,
};

const VERSION: u32 = 1;

/// Only the holder of the site's lock writes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The text of the last good file.
    pub good: String,
    pub by: Actor,
    /// What was guarded under the good file. Whatever the trial adds to that goes with it.
    pub guarded: Vec<IpNet>,
    pub stage: Stage,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Pending {
        since: Uptime,
        length: Duration,
    },
    /// Taken back, but plait.toml could not be written. While that holds `rejected`, the good text stands in for it.
    Overriding {
        rejected: String,
    },
    /// Taken back, and kept only so that a late `confirm` fails.
    Reverted,
}

/// A time that outlives a process, and that no setting of the clock moves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Uptime {
    boot: String,
    elapsed: Duration,
}

/// What a reload asks for.
pub struct Reload<'a> {
    pub text: &'a str,
    pub revert_after: Option<Duration>,
    pub by: &'a Actor,
}

impl Uptime {
    pub fn now() -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into();
        Self { boot, elapsed: clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default() }
    }
}

impl Trial {
    /// The trial that is pending once `reload` is applied. The first good file stays the one to go back to, and only
    /// `confirm` makes another good.
    pub fn after(
        present: Option<&Self>,
        in_force: &str,
        guarded: Vec<IpNet>,
        reload: &Reload<'_>,
        now: &Uptime,
    ) -> Option<Self> {
        let pending = |length| Stage::Pending { since: now.clone(), length };
        let next = match (present, reload.revert_after) {
            (Some(trial @ Self { stage: Stage::Pending { length, .. }, .. }), asked) => match asked {
                Some(asked) if asked != *length || reload.text != in_force => {
                    Self { by: reload.by.clone(), stage: pending(asked), ..trial.clone() }
                }
                _ => trial.clone(),
            },
            (_, asked) => Self { good: in_force.into(), by: reload.by.clone(), guarded, stage: pending(asked?) },
        };
        Some(next).filter(|next| next.good != reload.text)
    }

    /// `None` unless it is pending. A reboot ends it, since nothing trustworthy says how long that took.
    pub fn left(&self, now: &Uptime) -> Option<Duration> {
        let Stage::Pending { since, length } = &self.stage else { return None };
        let passed = now.elapsed.checked_sub(since.elapsed).filter(|_| now.boot == since.boot);
        Some(passed.map_or(Duration::ZERO, |passed| length.saturating_sub(passed)))
    }

    pub fn has_rejected(&self, text: &str) -> bool {
        matches!(&self.stage, Stage::Overriding { rejected } if rejected == text)
    }

    /// Whether the good text is to be run in place of a file that holds `text`.
    pub fn overrules(&self, text: &str, now: &Uptime) -> bool {
        self.has_rejected(text) || self.left(now) == Some(Duration::ZERO)
    }

    pub fn load(folder: &Folder) -> Option<Self> {
        match fs::read(path(folder)).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(trial) => Some(trial),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => None,
            Err(error) => {
                tracing::warn!("cannot read {}, so plait.toml will not be taken back: {error}", path(folder).display());
                None
            }
        }
    }

    pub fn store(trial: Option<&Self>, folder: &Folder) -> Result<()> {
        let write = || -> io::Result<()> {
            let Some(trial) = trial else {
                _ = fs::remove_file(good_copy(folder));
                return match fs::remove_file(path(folder)) {
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                    removed => removed.and_then(|()| fs::File::open(folder.state())?.sync_all()),
                };
            };
            let mut json = serde_json::to_value(trial)?;
            json["version"] = VERSION.into();
            files::replace(&path(folder), &serde_json::to_vec(&json)?, 0o600)
        };
        write().with_context(|| format!("cannot write {}", path(folder).display()))
    }
}

/// The file that the site would start with: plait.toml, unless that has been taken back.
pub fn source(folder: &Folder) -> Result<Source, failure::Usage> {
    let file = Source::read(&folder.file());
    match Trial::load(folder) {
        Some(trial) if trial.overrules(file.as_ref().map_or("", Source::text), &Uptime::now()) => {
            Ok(Source::new(&folder.file(), trial.good))
        }
        _ => file,
    }
}

pub fn config(folder: &Folder, read: impl FnOnce() -> Result<Source, failure::Usage>) -> Result<(Config, String)> {
    let (credentials, source) = (folder.credentials()?, read()?);
    Ok((source.config_for(&credentials)?, source.text().into()))
}

/// An edit of a rejected file would bring all of it back. Root does not put the good text in its place unasked, since
/// that text comes from the service's own folder.
pub fn check_editable(folder: &Folder) -> Result<()> {
    let is_rejected = |trial: Trial| Source::read(&folder.file()).is_ok_and(|file| trial.has_rejected(file.text()));
    if Trial::load(folder).is_some_and(is_rejected) { Err(failure::usage(overridden(folder))) } else { Ok(()) }
}

pub fn overridden(folder: &Folder) -> String {
    let (path, good) = (folder.file(), good_copy(folder));
    let file = path.display();
    // A full disk leaves no copy.
    let copy = if good.exists() { format!("run `cp {} {file}` or ", good.display()) } else { String::new() };
    format!(
        "{file} was not confirmed, so the site keeps to the last good one, but could not write that back: \
         {copy}correct the file, and then `plait reload`"
    )
}

/// For the operator to copy. The site itself reads trial.json.
pub fn good_copy(folder: &Folder) -> PathBuf {
    folder.state().join("plait.toml.good")
}

pub fn path(folder: &Folder) -> PathBuf {
    folder.state().join("trial.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(boot: &str, seconds: u64) -> Uptime {
        Uptime { boot: boot.into(), elapsed: Duration::from_secs(seconds) }
    }

    fn reload(present: Option<&Trial>, from_to: [&str; 2], seconds: Option<u64>, now: u64) -> Option<Trial> {
        let reload = Reload { text: from_to[1], revert_after: seconds.map(Duration::from_secs), by: &Actor::default() };
        Trial::after(present, from_to[0], Vec::new(), &reload, &at("one", now))
    }

    #[test]
    fn time_runs_on_over_a_restart_and_runs_out_at_a_reboot() {
        let trial = reload(None, ["good", "new"], Some(120), 1000).unwrap();
        let left = [at("one", 1030), at("one", 1200), at("two", 1001)].map(|now| trial.left(&now).unwrap().as_secs());
        assert_eq!(left, [90, 0, 0]);
        assert!(!trial.overrules("new", &at("one", 1119)) && trial.overrules("newer", &at("one", 1120)));
    }

    #[test]
    fn no_reload_during_a_trial_makes_its_file_the_good_one() {
        let first = reload(None, ["good", "new"], Some(120), 0);
        let first = first.as_ref();
        assert_eq!(reload(first, ["new", "newer"], None, 50).as_ref(), first, "a plain reload");
        assert_eq!(reload(first, ["new", "new"], Some(120), 50).as_ref(), first, "a repeat");
        for (text, seconds) in [("newer", 120), ("new", 300)] {
            let second = reload(first, ["new", text], Some(seconds), 50).unwrap();
            assert_eq!((&*second.good, second.left(&at("one", 50)).unwrap().as_secs()), ("good", seconds));
        }
        assert_eq!(reload(first, ["new", "good"], None, 50), None, "undone by hand");
        assert_eq!(reload(None, ["good", "good"], Some(120), 0), None, "nothing to try");
    }

    #[test]
    fn a_stored_trial_of_version_1_overrules_only_the_rejected_text() {
        let json = r#"{"version":1,"good":"a","by":{"user":"ann","command":"reload"},"guarded":["10.0.0.0/8"],
            "stage":{"overriding":{"rejected":"b"}}}"#;
        let trial: Trial = serde_json::from_str(json).unwrap();
        assert!(trial.overrules("b", &at("one", 0)) && !trial.overrules("corrected", &at("one", 0)));
    }
}
