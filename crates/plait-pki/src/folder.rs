//! The store's folder as bytes: its lock, its size limits, and whether it has changed or been copied.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use zeroize::Zeroizing;

use crate::Error;
use crate::files::{self, Lock};
use crate::renewals::RegistryCache;
use crate::signer::OpenTokens;
use crate::write_back::WriteBack;

pub(crate) const SITE: &str = "site.json";
pub(crate) const TRUST: &str = "trust.pem";
pub(crate) const RETIRED: &str = "retired.pem";
pub(crate) const DOCUMENTS: &str = "documents.json";
pub(crate) const TABLE: &str = "table.json";
pub(crate) const REVOKED: &str = "revoked.json";
pub(crate) const MEMBERS: &str = "members.json";
pub(crate) const RENEWALS: &str = "renewals";
pub(crate) const KEYS: &str = "keys";
pub(crate) const CA_KEY: &str = "keys/ca.key";
pub(crate) const REFUSED_PIN: &str = "refused-pins.txt";
const AUTHORITY_KEY: &str = "keys/authority/site.key";
/// Each file may depend on those before it.
const WRITE_ORDER: [&str; 8] = [KEYS, RETIRED, TRUST, REVOKED, TABLE, MEMBERS, DOCUMENTS, SITE];
const PRIVATE_FILE: u32 = 0o600;
const PRIVATE_FOLDER: u32 = 0o700;

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub path: PathBuf,
    pub registry: RegistryCache,
    pub tokens: OpenTokens,
    write_back: Option<Arc<Mutex<WriteBack>>>,
}

/// Differs from an earlier one if the store has been written since, or a write has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    files: [Option<FileRevision>; WRITE_ORDER.len()],
    unsaved: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct FileRevision {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl From<fs::Metadata> for FileRevision {
    fn from(file: fs::Metadata) -> Self {
        Self { inode: file.ino(), size: file.size(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// One version of a file. It is held open, so that no later version can be given its inode and be taken for it.
#[derive(Debug)]
pub(crate) struct PinnedFile {
    revision: FileRevision,
    _file: File,
}

impl PartialEq for PinnedFile {
    fn eq(&self, other: &Self) -> bool {
        self.revision == other.revision
    }
}

impl Revision {
    /// Why the store holds something only in memory, if it does.
    pub fn unsaved(&self) -> Option<&str> {
        self.unsaved.as_deref()
    }
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, registry: RegistryCache::default(), tokens: OpenTokens::default(), write_back: None }
    }

    pub fn with_write_back(self) -> Self {
        Self { write_back: Some(self.write_back.unwrap_or_default()), ..self }
    }

    pub fn create(&self) -> Result<(), Error> {
        DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(&self.path).map_err(io_error(&self.path))
    }

    pub fn lock(&self) -> Result<Lock, Error> {
        match Lock::wait(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::NotEnrolled(self.path.clone())),
            lock => lock.map_err(io_error(&self.path)),
        }
    }

    pub fn exists(&self, name: impl AsRef<Path>) -> bool {
        let path = self.path.join(name);
        path.exists() || self.cache().is_some_and(|cache| cache.get(&path).is_some())
    }

    /// A file's text, without any byte order mark.
    pub fn read(&self, name: impl AsRef<Path>, limit: u64) -> Result<Zeroizing<String>, Error> {
        let path = self.path.join(name);
        let cached = self.cache().and_then(|cache| cache.get(&path));
        let bytes = cached.map_or_else(|| read_at_most(&path, limit + 1), Ok).map_err(io_error(&path))?;
        let cause = match str::from_utf8(&bytes) {
            _ if bytes.len() as u64 > limit => format!("it is larger than {} KiB", limit >> 10),
            Ok(text) => return Ok(text.trim_start_matches('\u{feff}').to_owned().into()),
            Err(_) => "it is not UTF-8 text".into(),
        };
        Err(Error::Damaged { path, cause })
    }

    /// With a write-back cache it cannot fail: [`Self::flush`] says whether the disk has everything.
    pub fn write(&self, name: impl AsRef<Path>, contents: &[u8]) -> Result<(), Error> {
        let path = self.path.join(name);
        match self.cache() {
            Some(mut cache) => cache.put(path, contents),
            None if fs::read(&path).is_ok_and(|present| present == contents) => {}
            None => self.save(&path, contents)?,
        }
        _ = self.flush();
        Ok(())
    }

    pub fn flush(&self) -> Result<(), Error> {
        let rank = |path: &Path| WRITE_ORDER.iter().take_while(|name| !path.starts_with(self.path.join(name))).count();
        self.cache().map_or(Ok(()), |mut cache| cache.flush(rank, |path, contents| self.save(path, contents)))
    }

    /// Drops from the cache what another process has written anew, and returns it.
    pub fn take_conflicts(&self) -> BTreeMap<PathBuf, Zeroizing<Vec<u8>>> {
        self.cache().map(|mut cache| cache.take_conflicts()).unwrap_or_default()
    }

    pub fn revision(&self) -> Revision {
        let revision = |name| fs::metadata(self.path.join(name)).ok().map(FileRevision::from);
        Revision { files: WRITE_ORDER.map(revision), unsaved: self.cache().and_then(|cache| cache.fault()) }
    }

    /// `None` if the file cannot be opened, or a later version of it is unsaved.
    pub fn pin(&self, name: &str) -> Option<PinnedFile> {
        let path = self.path.join(name);
        let is_saved = self.cache().is_none_or(|cache| cache.get(&path).is_none());
        let file = File::open(path).ok().filter(|_| is_saved)?;
        Some(PinnedFile { revision: file.metadata().ok()?.into(), _file: file })
    }

    /// The paths of what a subfolder holds.
    pub fn list(&self, name: &str) -> impl Iterator<Item = PathBuf> + use<> {
        fs::read_dir(self.path.join(name)).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// Every file, by its path inside the folder.
    pub fn read_all(&self) -> Result<BTreeMap<PathBuf, Zeroizing<Vec<u8>>>, Error> {
        let (mut files, mut folders) = (BTreeMap::new(), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.path.join(&folder)).map_err(io_error(&self.path.join(&folder)))? {
                let name = folder.join(entry.map_err(io_error(&self.path))?.file_name());
                let path = self.path.join(&name);
                match path.is_dir() {
                    true => folders.push(name),
                    false => drop(files.insert(name, read_at_most(&path, u64::MAX).map_err(io_error(&path))?)),
                }
            }
        }
        Ok(files)
    }

    /// Tells an authority's folder from its copies: when the file of its site key was made, which no archive restores,
    /// or its inode where the file system does not say.
    pub fn copy_id(&self) -> Result<u64, Error> {
        let path = self.path.join(AUTHORITY_KEY);
        let file = fs::metadata(&path).map_err(io_error(&path))?;
        let born = file.created().ok().and_then(|born| born.duration_since(SystemTime::UNIX_EPOCH).ok());
        Ok(born.filter(|born| !born.is_zero()).map_or(file.ino(), |born| born.as_nanos() as u64))
    }

    /// Writes to the disk itself, past any write-back cache.
    pub fn save(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        let parent = path.parent().unwrap_or(&self.path);
        files::make_subfolder(parent, PRIVATE_FOLDER).map_err(io_error(parent))?;
        files::replace_as(Some(&self.path), path, contents, PRIVATE_FILE).map_err(io_error(path))
    }

    fn cache(&self) -> Option<MutexGuard<'_, WriteBack>> {
        Some(self.write_back.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The buffer is sized first, so that growing it leaves no copy of a key behind.
fn read_at_most(path: &Path, limit: u64) -> io::Result<Zeroizing<Vec<u8>>> {
    let file = File::open(path)?;
    let mut bytes = Zeroizing::new(Vec::with_capacity(file.metadata()?.len().min(limit) as usize + 1));
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { path: path.into(), cause }
}
