//! Works out what a copy's arguments mean, and runs it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::message::Request;
use super::transfer::{FolderPair, Transfer, Window};
use super::tuner::Tuner;
use super::walk::{self, Options};
use super::{Cause, Entry, Fault, Folder, Kind, Name, Progress, RelativePath, Remote};
use crate::Text;
use crate::frame::{Buffer, BufferPool};

const TUNING_TICK: Duration = Duration::from_millis(20);

/// A source or a destination, as the user wrote it.
#[derive(Clone)]
pub enum Location {
    Local(PathBuf),
    Remote { remote: Arc<Remote>, site: String, share: String, path: RelativePath, ends_in_slash: bool },
}

/// Failures of single files go to `progress`, and the copy goes on. `Err` is a failure that ended it.
pub async fn copy(sources: &[Location], to: &Location, options: &Options, progress: &Progress) -> Result<(), Fault> {
    let mut tuner = Tuner::new(options.streams, Instant::now());
    let (window, buffers) = (Window::new(tuner.window()), BufferPool::default());
    let remotes = || sources.iter().chain([to]).filter_map(Location::remote);
    let tune = async {
        loop {
            remotes().for_each(|remote| remote.set_streams(tuner.streams()));
            window.resize(tuner.window());
            tokio::time::sleep(TUNING_TICK).await;
            let round_trip = remotes().filter_map(Remote::round_trip).max().unwrap_or_default();
            tuner.handle_progress(Instant::now(), progress.sent_bytes.get(), window.is_backlogged(), round_trip);
        }
    };
    let run = async {
        for source in sources {
            let copy =
                Copy { source, to, several: sources.len() > 1, options, progress, window: &window, buffers: &buffers };
            copy.run().await.or_else(|fault| progress.fail(fault))?;
        }
        Ok(())
    };
    tokio::select! {
        result = run => result,
        never = tune => never,
    }
}

/// Shows a folder's entries in byte order, or the one entry of anything else.
pub async fn list<E: From<Fault>>(at: &Location, mut show: impl FnMut(Entry) -> Result<(), E>) -> Result<(), E> {
    let (buffers, about) = (BufferPool::default(), |fault: Fault| fault.about(at));
    let entry = at.stat(&buffers).await.map_err(about)?;
    if entry.kind != Kind::Folder {
        return show(entry);
    }
    let (folder, mut after) = (at.as_folder(&buffers), None);
    loop {
        let (entries, next) = folder.endpoint.list(&folder.path, after).await.map_err(about)?;
        entries.into_iter().try_for_each(&mut show)?;
        let Some(next) = next else { return Ok(()) };
        after = Some(next);
    }
}

struct Copy<'a> {
    source: &'a Location,
    to: &'a Location,
    several: bool,
    options: &'a Options,
    progress: &'a Progress,
    window: &'a Window,
    buffers: &'a BufferPool,
}

impl Copy<'_> {
    async fn run(&self) -> Result<(), Fault> {
        let Self { source, options, progress, window, buffers, .. } = *self;
        let entry = source.stat(buffers).await.map_err(|fault| fault.about(source))?;
        let is_folder = match entry.kind {
            Kind::Folder if options.recursive => true,
            Kind::Folder => return Err(Fault::other("this is a folder; copy it with -r").about(source)),
            Kind::File => false,
            _ => return Err(Fault::other("this is neither a file nor a folder").about(source)),
        };
        let to = &self.destination(is_folder).await.map_err(|fault| fault.about(self.to))?;
        let (from, into, rename) = if is_folder {
            (source.as_folder(buffers), to.as_folder(buffers), None)
        } else {
            let (from, _) = source.as_file(buffers).map_err(|fault| fault.about(source))?;
            let (into, name) = to.as_file(buffers).map_err(|fault| fault.about(to))?;
            (from, into, Some(name))
        };
        if !options.dry_run {
            let request = Request::MakeFolder { path: into.path.clone(), private: is_folder };
            into.endpoint.perform(request, Buffer::default()).await.map_err(|fault| fault.about(to))?;
        }
        let transfer = Transfer::new(from.endpoint, into.endpoint, window, progress);
        let pair = FolderPair { from: from.path, to: into.path, rename, shown: source.to_string() };
        walk::run(&transfer, options, pair, entry).await
    }

    /// Where the copy itself goes.
    async fn destination(&self, is_folder: bool) -> Result<Location, Fault> {
        let mut to = self.to.clone();
        if self.several || to.names_a_parent() || !is_folder && self.kind_of(&to).await? == Some(Kind::Folder) {
            to = to.join(&self.source.name()?)?;
        }
        if is_folder && self.source.holds(&to) {
            return Err(Fault::other("a folder cannot be copied into itself"));
        }
        // The destination's own check would miss a device behind a symlink, such as /dev/stdout.
        if matches!(to, Location::Local(_)) && self.kind_of(&to).await? == Some(Kind::Special) {
            return Err(Fault::other("the destination is a special file"));
        }
        Ok(to)
    }

    async fn kind_of(&self, location: &Location) -> Result<Option<Kind>, Fault> {
        let found = match location {
            Location::Local(path) => std::fs::metadata(path).map_err(Fault::from).map(|found| match found {
                _ if found.is_dir() => Kind::Folder,
                _ if found.is_file() => Kind::File,
                _ => Kind::Special,
            }),
            Location::Remote { .. } => location.stat(self.buffers).await.map(|entry| entry.kind),
        };
        match found {
            Err(fault) if fault.cause == Cause::NotFound => Ok(None),
            found => found.map(Some),
        }
    }
}

impl Location {
    fn remote(&self) -> Option<&Remote> {
        match self {
            Self::Local(_) => None,
            Self::Remote { remote, .. } => Some(remote),
        }
    }

    async fn stat(&self, buffers: &BufferPool) -> Result<Entry, Fault> {
        match self {
            Self::Local(path) if !std::fs::metadata(path)?.is_dir() => {
                let (folder, name) = self.as_file(buffers)?;
                folder.endpoint.stat(&folder.path.join(&name).map_err(Fault::other)?).await
            }
            _ => {
                let Directory { endpoint, path } = self.as_folder(buffers);
                endpoint.stat(&path).await
            }
        }
    }

    /// A local folder is its own root, so that nothing a peer lists can lead out of it.
    fn as_folder(&self, buffers: &BufferPool) -> Directory {
        match self {
            Self::Local(path) => local(path, buffers),
            Self::Remote { remote, path, .. } => {
                Directory { endpoint: Endpoint::Remote(remote.clone()), path: path.clone() }
            }
        }
    }

    /// The folder that holds this file, and its name there. A local symlink is followed: the user named it.
    fn as_file(&self, buffers: &BufferPool) -> Result<(Directory, Name), Fault> {
        let is_folder = || Fault::other("this is a folder");
        match self {
            Self::Local(path) => {
                let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
                let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(is_folder)?;
                Ok((local(parent, buffers), Name::new(name.as_bytes()).map_err(Fault::other)?))
            }
            Self::Remote { remote, path, .. } => {
                let (parent, name) = path.split().ok_or_else(is_folder)?;
                Ok((Directory { endpoint: Endpoint::Remote(remote.clone()), path: parent }, name))
            }
        }
    }

    fn name(&self) -> Result<Name, Fault> {
        let name = match self {
            Self::Local(path) => {
                let path = if path.file_name().is_some() { path.clone() } else { path.canonicalize()? };
                Name::new(path.file_name().ok_or_else(|| Fault::other("the source has no name"))?.as_bytes())
            }
            Self::Remote { share, path, .. } => path.names().last().map_or_else(|| Name::new(share.as_bytes()), Ok),
        };
        name.map_err(Fault::other)
    }

    /// Whether the copy goes under this, with its source's name.
    fn names_a_parent(&self) -> bool {
        match self {
            Self::Local(path) => {
                matches!(path.as_os_str().as_bytes().rsplit(|&b| b == b'/').next(), Some(b"" | b"." | b".."))
            }
            Self::Remote { ends_in_slash, .. } => *ends_in_slash,
        }
    }

    fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Remote { site, share, path, .. }, Self::Remote { site: s, share: h, path: inner, .. }) => {
                (site, share) == (s, h) && path.names().eq(inner.names().take(path.names().count()))
            }
            _ => false,
        }
    }

    fn join(mut self, name: &Name) -> Result<Self, Fault> {
        match &mut self {
            Self::Local(path) => path.push(std::ffi::OsStr::from_bytes(name.as_bytes())),
            Self::Remote { path, .. } => *path = path.join(name).map_err(Fault::other)?,
        }
        Ok(self)
    }
}

/// A folder at one end of a copy.
struct Directory {
    endpoint: Endpoint,
    path: RelativePath,
}

fn local(root: &Path, buffers: &BufferPool) -> Directory {
    let endpoint = Endpoint::Local(Arc::new(Folder::local(root.to_owned())), buffers.clone());
    Directory { endpoint, path: RelativePath::default() }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Local(path) => Text(path.as_os_str().as_bytes().to_vec()).fmt(f),
            Self::Remote { site, share, path, .. } if path.is_empty() => write!(f, "{site}:{share}"),
            Self::Remote { site, share, path, .. } => write!(f, "{site}:{share}/{path}"),
        }
    }
}
