//! The places that a copy's arguments name.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::endpoint::{Directory, Endpoint};
use super::{Cause, Entry, Fault, Kind, Name, PartialKey, RelativePath, Remote};
use crate::Text;
use crate::frame::BufferPool;

/// A source or a destination, as the user wrote it.
#[derive(Clone)]
pub enum Location {
    Local(PathBuf),
    Remote { remote: Arc<Remote>, site: String, share: String, path: RelativePath, ends_in_slash: bool },
}

/// What the local ends of one copy share.
#[derive(Default)]
pub(super) struct LocalHost {
    pub buffers: BufferPool,
    pub partial_key: PartialKey,
}

impl LocalHost {
    fn folder(&self, root: &Path) -> Directory {
        Directory { endpoint: Endpoint::local(root, &self.partial_key, &self.buffers), path: RelativePath::default() }
    }
}

impl Location {
    pub(super) fn remote(&self) -> Option<&Remote> {
        match self {
            Self::Local(_) => None,
            Self::Remote { remote, .. } => Some(remote),
        }
    }

    /// `None` for this host.
    pub(super) fn site(&self) -> Option<&str> {
        match self {
            Self::Local(_) => None,
            Self::Remote { site, .. } => Some(site),
        }
    }

    pub(super) async fn stat(&self, local: &LocalHost, metadata: bool) -> Result<Entry, Fault> {
        match self {
            Self::Local(path) if !std::fs::metadata(path)?.is_dir() => {
                let (folder, name) = self.as_file(local)?;
                folder.endpoint.stat(&folder.path.join(&name).map_err(Fault::other)?, metadata).await
            }
            _ => {
                let Directory { endpoint, path } = self.as_folder(local);
                endpoint.stat(&path, metadata).await
            }
        }
    }

    /// What it leads to, if anything.
    pub(super) async fn kind(&self, local: &LocalHost) -> Result<Option<Kind>, Fault> {
        let found = match self {
            Self::Local(path) => std::fs::metadata(path).map_err(Fault::from).map(|found| match found {
                _ if found.is_dir() => Kind::Folder,
                _ if found.is_file() => Kind::File,
                _ => Kind::Special,
            }),
            Self::Remote { .. } => self.stat(local, false).await.map(|entry| entry.kind),
        };
        match found {
            Err(fault) if fault.cause == Cause::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// A local folder is its own root, so that nothing a peer lists can lead out of it.
    pub(super) fn as_folder(&self, local: &LocalHost) -> Directory {
        match self {
            Self::Local(path) => local.folder(path),
            Self::Remote { remote, path, .. } => {
                Directory { endpoint: Endpoint::remote(remote.clone()), path: path.clone() }
            }
        }
    }

    /// The folder that holds this file, and its name there. A local symlink is followed: the user named it.
    pub(super) fn as_file(&self, local: &LocalHost) -> Result<(Directory, Name), Fault> {
        let is_folder = || Fault::other("this is a folder");
        match self {
            Self::Local(path) => {
                let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
                let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(is_folder)?;
                Ok((local.folder(parent), Name::new(name.as_bytes()).map_err(Fault::other)?))
            }
            Self::Remote { remote, path, .. } => {
                let (parent, name) = path.split().ok_or_else(is_folder)?;
                Ok((Directory { endpoint: Endpoint::remote(remote.clone()), path: parent }, name))
            }
        }
    }

    pub(super) fn name(&self) -> Result<Name, Fault> {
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
    pub(super) fn names_a_parent(&self) -> bool {
        match self {
            Self::Local(path) => {
                matches!(path.as_os_str().as_bytes().rsplit(|&b| b == b'/').next(), Some(b"" | b"." | b".."))
            }
            Self::Remote { ends_in_slash, .. } => *ends_in_slash,
        }
    }

    pub(super) fn holds(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Remote { site, share, path, .. }, Self::Remote { site: s, share: h, path: inner, .. }) => {
                (site, share) == (s, h) && path.names().eq(inner.names().take(path.names().count()))
            }
            _ => false,
        }
    }

    pub(super) fn join(mut self, name: &Name) -> Result<Self, Fault> {
        match &mut self {
            Self::Local(path) => path.push(std::ffi::OsStr::from_bytes(name.as_bytes())),
            Self::Remote { path, .. } => *path = path.join(name).map_err(Fault::other)?,
        }
        Ok(self)
    }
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
