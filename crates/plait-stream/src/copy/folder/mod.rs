//! The file system's side of a copy. Every call here blocks.
//!
//! The kernel resolves each path beneath the folder's root, and every change is made to one name in an open folder,
//! following no symlink.

mod attributes;
mod partial;
mod read;
mod write;

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

use super::RelativePath;
use super::message::{Fault, Request, Response};
use crate::frame::{Buffer, BufferPool};

/// `openat2` gives up if anything on the host is renamed while it follows a `..` in a symlink.
const RESOLVE_ATTEMPTS: usize = 16;

/// A share, or the local end of a copy.
pub struct Folder {
    root: PathBuf,
    /// A share's root is its owner's: no copy makes it, or sets its mode.
    shared: bool,
}

impl Folder {
    pub fn share(root: PathBuf) -> Self {
        Self { root, shared: true }
    }

    pub(super) fn local(root: PathBuf) -> Self {
        Self { root, shared: false }
    }

    pub(super) fn execute(&self, request: &Request, data: &[u8], buffers: &BufferPool) -> (Response, Buffer) {
        let mut read = Buffer::default();
        let result = match request {
            Request::Stat { path } => self.stat(path),
            Request::List { folder, after } => self.list(folder, after.as_ref()),
            Request::Read { folder, parts } => self.read(folder, parts, buffers, &mut read),
            Request::HashFile { folder, part } => self.hash_file(folder, part, buffers),
            Request::MakeFolder { path, private } => self.make_folder(path, *private),
            Request::Prepare { folder, entries, dry_run } => self.prepare(folder, entries, *dry_run),
            Request::Put { folder, files } => self.put(folder, files, data),
            Request::Begin { claim, size } => self.begin(claim, *size),
            Request::HashPartial { claim, offset, length } => self.hash_partial(claim, *offset, *length, buffers),
            Request::Write { claim, offset, hash } => self.write(claim, *offset, *hash, data),
            Request::Commit { claim, file } => self.commit(claim, file),
            Request::Discard { claim } => self.discard(claim),
            Request::Finish { folder, like } => self.finish(folder, like.as_ref()),
        };
        (result.unwrap_or_else(Response::Failed), read)
    }

    /// A handle for naming the folder's files, which needs no right to read it.
    fn open_folder(&self, path: &RelativePath) -> Result<OwnedFd, Fault> {
        self.open(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    /// The root is opened each time, so a share follows a disk that is mounted on it later.
    fn open(&self, path: &RelativePath, flags: OFlags) -> Result<OwnedFd, Fault> {
        let root = open(&self.root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let root = root.map_err(|errno| match self.shared {
            true => Fault::other(format_args!("cannot open the share's folder: {errno}")),
            false => errno.into(),
        })?;
        let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let attempt = || openat2(&root, path.as_os_str(), flags | OFlags::CLOEXEC, Mode::empty(), beneath);
        let mut attempts = std::iter::repeat_with(attempt).take(RESOLVE_ATTEMPTS);
        attempts.find(|result| !matches!(result, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN)).map_err(|errno| {
            match errno {
                Errno::XDEV => Fault::other("a symlink leads outside the folder"),
                Errno::NOSYS => Fault::other("copies need openat2, which came with Linux 5.6"),
                _ => errno.into(),
            }
        })
    }
}
