//! A folder as the destination of a copy: its subfolders, symlinks and small files.

use std::fs::DirBuilder;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::Folder;
use super::attributes::{KEPT_BITS, is_same_file, kept, set_attributes, times};
use super::partial::{Partial, verify};
use super::read::look_up;
use crate::copy::message::{MAX_BATCH, Outcome, Response};
use crate::copy::{Cause, Entry, Fault, Hash, Kind, Name, RelativePath};

/// A folder's mode while it is being filled.
const PRIVATE: u32 = 0o700;

impl Folder {
    /// Makes a folder and its parents. A `private` one is a copy, which gets its real mode when it is finished.
    pub(super) fn make_folder(&self, path: &RelativePath, private: bool) -> Result<Response, Fault> {
        let mode = |last: bool| if last && private { PRIVATE } else { 0o777 };
        if !self.shared && !self.root.is_dir() {
            std::fs::create_dir_all(self.root.parent().unwrap_or(&self.root))?;
            DirBuilder::new().mode(mode(path.is_empty())).create(&self.root)?;
        }
        let mut made = RelativePath::default();
        for name in path.names() {
            let parent = self.open_folder(&made)?;
            made = made.join(&name).map_err(Fault::other)?;
            match fs::mkdirat(parent, name.as_bytes(), Mode::from_raw_mode(mode(made == *path))) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let mode = fs::fstat(self.open_folder(path)?)?.st_mode;
        if private && !self.is_share_root(path) && mode & PRIVATE != PRIVATE {
            fs::fchmod(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?, kept(mode | PRIVATE))?;
        }
        Ok(Response::Done)
    }

    /// Makes the folders and symlinks among `entries`, and says which of the files are wanted.
    pub(super) fn prepare(&self, folder: &RelativePath, entries: &[Entry], dry_run: bool) -> Result<Response, Fault> {
        let folder = match self.open_folder(folder) {
            Err(fault) if dry_run && fault.cause == Cause::NotFound => None,
            folder => Some(folder?),
        };
        let mut outcomes = Vec::with_capacity(entries.len());
        for entry in entries {
            outcomes.push(match &folder {
                Some(folder) => prepare(folder.as_fd(), entry, dry_run).unwrap_or_else(Outcome::Failed),
                None => outcome_of_making(entry),
            });
        }
        Ok(Response::Outcomes(outcomes))
    }

    /// Stores whole files. All are written before any is synced, so that one commit of the journal serves them all.
    pub(super) fn put(
        &self,
        folder: &RelativePath,
        files: &[(Entry, Hash)],
        mut data: &[u8],
    ) -> Result<Response, Fault> {
        // Locks taken in one order cannot deadlock.
        if files.len() > MAX_BATCH || !files.is_sorted_by(|(a, _), (b, _)| a.name < b.name) {
            return Err(Fault::other("a batch of files is too long, or out of order"));
        }
        let folder = self.open_folder(folder)?;
        let (mut written, mut synced, mut outcomes) = (Vec::new(), Vec::new(), Vec::new());
        for (entry, hash) in files {
            written.push(write_whole(folder.as_fd(), entry, *hash, data.split_off(..entry.size as usize)));
        }
        for partial in written {
            synced.push(partial.and_then(Partial::sync));
        }
        for partial in synced {
            outcomes.push(partial.and_then(Partial::install).map_or_else(Outcome::Failed, |()| Outcome::Made));
        }
        Ok(Response::Outcomes(outcomes))
    }

    /// Gives a folder its mode and time, once nothing more will change in it, and syncs its renames.
    pub(super) fn finish(&self, path: &RelativePath, like: Option<&Entry>) -> Result<Response, Fault> {
        let like = like.filter(|_| !self.is_share_root(path));
        let folder = match self.open(path, OFlags::RDONLY | OFlags::DIRECTORY) {
            // A drop box, which may be written but not read, cannot be synced.
            Err(_) if like.is_none() => return Ok(Response::Done),
            folder => folder?,
        };
        if let Some(like) = like {
            set_attributes(folder.as_fd(), like)?;
        }
        match fs::fsync(folder) {
            // Some network file systems cannot sync a folder.
            Ok(()) | Err(Errno::INVAL) => Ok(Response::Done),
            Err(errno) => Err(errno.into()),
        }
    }

    fn is_share_root(&self, path: &RelativePath) -> bool {
        self.shared && path.is_empty()
    }
}

fn write_whole<'a>(
    folder: BorrowedFd<'a>,
    entry: &'a Entry,
    hash: Hash,
    data: Option<&[u8]>,
) -> Result<Partial<'a>, Fault> {
    let data = data.ok_or_else(|| Fault::other("a file was cut short"))?;
    verify(data, hash)?;
    let partial = Partial::create(folder, &entry.name)?;
    partial.or_discard(|| {
        if partial.resumed {
            partial.file.set_len(0)?;
        }
        partial.file.write_all_at(data, 0)?;
        partial.start_writeback(0, entry.size);
        set_attributes(partial.file.as_fd(), entry)
    })?;
    Ok(partial)
}

fn prepare(folder: BorrowedFd<'_>, entry: &Entry, dry_run: bool) -> Result<Outcome, Fault> {
    let name = entry.name.as_bytes();
    let there = look_up(folder, &entry.name)?;
    match (entry.kind, &there) {
        (Kind::Special, _) => return Err(Fault::other("special files are not copied")),
        (Kind::Folder, Some(there)) if there.kind == Kind::Folder => {
            if !dry_run && there.mode & PRIVATE != PRIVATE {
                change_mode(folder, &entry.name, there.mode | PRIVATE)?;
            }
            return Ok(Outcome::Unchanged);
        }
        (Kind::Folder, Some(_)) => return Err(Fault::other("the destination exists and is not a folder")),
        (_, Some(Entry { kind: Kind::Folder, .. })) => return Err(Fault::other("the destination is a folder")),
        (_, Some(Entry { kind: Kind::Special, .. })) => return Err(Fault::other("the destination is a special file")),
        (Kind::File, Some(there)) if is_same_file(there, entry) => {
            if !dry_run && there.mode != entry.mode & KEPT_BITS {
                change_mode(folder, &entry.name, entry.mode)?;
            }
            return Ok(Outcome::Unchanged);
        }
        (Kind::Link, Some(there)) if there.kind == Kind::Link && there.target == entry.target => {
            return Ok(Outcome::Unchanged);
        }
        _ if dry_run => {}
        (Kind::File, _) => {}
        (Kind::Folder, None) => match fs::mkdirat(folder, name, Mode::from_raw_mode(PRIVATE)) {
            // Another copy of the same tree may have come between.
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        },
        (Kind::Link, _) => {
            let (target, partial) = (entry.target.clone().unwrap_or_default().0, entry.name.partial());
            let _ = fs::unlinkat(folder, &partial, AtFlags::empty());
            fs::symlinkat(target, folder, &partial)?;
            fs::utimensat(folder, &partial, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?;
            fs::renameat(folder, &partial, folder, name)?;
        }
    }
    Ok(outcome_of_making(entry))
}

fn outcome_of_making(entry: &Entry) -> Outcome {
    if entry.kind == Kind::File { Outcome::Wanted } else { Outcome::Made }
}

/// `fchmodat` would follow a symlink that had taken the name.
fn change_mode(folder: BorrowedFd<'_>, name: &Name, mode: u32) -> Result<(), Fault> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(fs::fchmod(fs::openat(folder, name.as_bytes(), flags, Mode::empty())?, kept(mode))?)
}
