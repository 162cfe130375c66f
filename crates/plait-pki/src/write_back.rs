//! Files that could not be written, kept in memory until they can be.
//!
//! A running site reads through this cache, so a full or read-only disk keeps no revocation from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use zeroize::Zeroizing;

use crate::Error;
use crate::encoding::Digest;

/// It holds one version of each of the store's files, at most.
#[derive(Default)]
pub(crate) struct WriteBack {
    files: BTreeMap<PathBuf, Unsaved>,
    /// Why the last flush stopped.
    fault: Option<String>,
}

struct Unsaved {
    contents: Zeroizing<Vec<u8>>,
    /// What was on the disk at the time.
    replaces: Option<Digest>,
}

impl WriteBack {
    pub fn get(&self, path: &Path) -> Option<Zeroizing<Vec<u8>>> {
        self.files.get(path).map(|file| file.contents.clone())
    }

    pub fn put(&mut self, path: PathBuf, contents: &[u8]) {
        let replaces = on_disk(&path);
        if replaces == Some(Digest::of(contents)) {
            self.files.remove(&path);
        } else {
            self.files.insert(path, Unsaved { contents: contents.to_vec().into(), replaces });
        }
    }

    /// Takes out the files that another process has written meanwhile.
    pub fn take_conflicts(&mut self) -> BTreeMap<PathBuf, Zeroizing<Vec<u8>>> {
        let conflicts = self.files.extract_if(.., |path, file| on_disk(path) != file.replaces);
        conflicts.map(|(path, file)| (path, file.contents)).collect()
    }

    /// Saves the files by `rank`, and stops at the first that fails, since later ones may depend on it.
    pub fn flush(
        &mut self,
        rank: impl Fn(&Path) -> usize,
        save: impl Fn(&Path, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut paths: Vec<_> = self.files.keys().cloned().collect();
        paths.sort_by_key(|path| rank(path));
        self.fault = None;
        for path in paths {
            save(&path, &self.files[&path].contents).inspect_err(|error| self.fault = Some(error.to_string()))?;
            self.files.remove(&path);
        }
        Ok(())
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.clone()
    }
}

/// Some of the files are keys.
impl fmt::Debug for WriteBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.keys()).finish()
    }
}

fn on_disk(path: &Path) -> Option<Digest> {
    fs::read(path).ok().map(|bytes| Digest::of(&Zeroizing::new(bytes)))
}
