//! The authority in one file. `format` reads and writes it, `restore` decides whether it may replace what a folder holds,
//! and `steps` puts it there.

mod format;
mod restore;
mod steps;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use zeroize::Zeroizing;

pub use self::{
    format::{MAGIC, MAX_SIZE},
    restore::{Restored, restore},
    steps::resume,
};
use crate::{
    config::{Source, edit::FileLock},
    folder::Folder,
    guard::stored::{Guarded, Learned, Stored},
    trial::{self, Trial, Uptime},
};

const FILE: &str = "plait.toml";
const STORE: &str = "pki";
const STATE: &str = "state";
/// What is in the state folder and cannot be made again. With the last, a repeated `init` is known for one.
const STATE_FILES: [&str; 3] = [Guarded::FILE, Learned::FILE, "init.json"];

type Files = BTreeMap<PathBuf, Zeroizing<Vec<u8>>>;

#[derive(PartialEq)]
pub struct Backup {
    pub created: SystemTime,
    /// `plait.toml`, `pki/...` and `state/...`.
    files: Files,
}

impl Backup {
    /// A file that is on trial is not good yet, so the last good one is taken.
    pub fn of(folder: &Folder, now: SystemTime) -> Result<Self> {
        folder.store().load()?;
        let _editing = FileLock::wait(&folder.file())?;
        let store = folder.store().export()?;
        let mut files: Files = store.into_iter().map(|(path, bytes)| (Path::new(STORE).join(path), bytes)).collect();
        let (_, text) = trial::config(folder, || match Trial::load(folder) {
            Some(trial) if trial.left(&Uptime::now()).is_some() => Ok(Source::new(&folder.file(), trial.good)),
            _ => trial::source(folder),
        })?;
        files.insert(FILE.into(), text.into_bytes().into());
        for name in STATE_FILES {
            match fs::read(folder.state().join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => {
                    _ = files.insert(Path::new(STATE).join(name), read.context(format!("cannot read {name}"))?.into())
                }
            }
        }
        Ok(Self { created: now, files })
    }

    fn text(&self) -> &[u8] {
        self.files.get(Path::new(FILE)).map_or(&[], |bytes| bytes)
    }
}
