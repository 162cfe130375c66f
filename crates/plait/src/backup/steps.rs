//! A restore as steps, after any of which the process may die.
//!
//! The new site is built and checked in `restore.new`, which is renamed to `restore`. Writing plait.toml then decides:
//! before that, the next command throws `restore` away, and after it, finishes the restore. All that is left by then lies
//! in the state folder, so the service can do it too.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use plait_pki::files;
use zeroize::Zeroizing;

use super::{FILE, STATE, STORE};
use crate::{folder::Folder, trial};

/// Where the site that was there before is kept, until the next restore.
pub const REPLACED: &str = "replaced";

pub enum Step {
    /// A new file, private to the owner of the folder that it is made in.
    Create(PathBuf, Zeroizing<Vec<u8>>),
    Rename(PathBuf, PathBuf),
    Remove(PathBuf),
}

pub fn draft(folder: &Folder) -> PathBuf {
    folder.state().join("restore.new")
}

pub fn ready(folder: &Folder) -> PathBuf {
    folder.state().join("restore")
}

/// Ends a restore that was interrupted, one way or the other.
pub fn resume(folder: &Folder) -> Result<()> {
    if !(is_folder(&draft(folder)) || is_folder(&ready(folder))) {
        return Ok(());
    }
    // Whoever has the lock is restoring now, or has been through this.
    folder.lock()?.map_or(Ok(()), |_lock| run(remaining(folder))).context("cannot end an interrupted restore")
}

/// What is left to do, by what the disk holds. Hold the site's lock.
pub fn remaining(folder: &Folder) -> Vec<Step> {
    let (ready, draft, state) = (ready(folder), draft(folder), folder.state());
    let mut steps = vec![Step::Remove(draft.clone())];
    if !is_folder(&ready) {
        return steps;
    }
    if ready.join(FILE).exists() && fs::read(ready.join(FILE)).ok() != fs::read(folder.file()).ok() {
        steps.extend([Step::Rename(ready, draft.clone()), Step::Remove(draft)]);
        return steps;
    }
    // From here on, no edit of plait.toml turns it back.
    steps.extend([ready.join(FILE), trial::path(folder), trial::good_copy(folder)].map(Step::Remove));
    if ready.join(REPLACED).exists() {
        steps.extend([Step::Remove(state.join(REPLACED)), Step::Rename(ready.join(REPLACED), state.join(REPLACED))]);
    }
    let entries = fs::read_dir(ready.join(STATE)).into_iter().flatten().flatten();
    steps.extend(entries.map(|entry| Step::Rename(entry.path(), state.join(entry.file_name()))));
    if ready.join(STORE).exists() {
        let store = folder.store().folder().to_owned();
        steps.extend(has_files(&store).then(|| Step::Rename(store.clone(), state.join(REPLACED).join(STORE))));
        steps.push(Step::Rename(ready.join(STORE), store));
    }
    steps.push(Step::Remove(ready));
    steps
}

pub fn run(steps: impl IntoIterator<Item = Step>) -> Result<()> {
    steps.into_iter().try_for_each(|step| {
        let (Step::Create(path, _) | Step::Rename(_, path) | Step::Remove(path)) = &step;
        step.take(path.parent().unwrap_or(path)).with_context(|| format!("cannot write {}", path.display()))
    })
}

impl Step {
    fn take(&self, parent: &Path) -> io::Result<()> {
        match self {
            Self::Create(path, contents) => {
                files::make_subfolder(parent, 0o700)?;
                let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
                let owner = fs::metadata(parent)?;
                if file.metadata()?.uid() != owner.uid() {
                    fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
                }
                file.write_all(contents)?;
                file.sync_all()?;
                // The folder may be new too.
                File::open(parent.join(".."))?.sync_all()?;
            }
            Self::Rename(from, to) => {
                files::make_subfolder(parent, 0o700)?;
                fs::rename(from, to)?;
            }
            Self::Remove(path) => {
                match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                    removed => removed?,
                }
            }
        }
        File::open(parent)?.sync_all()
    }
}

pub fn has_files(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

fn is_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}
