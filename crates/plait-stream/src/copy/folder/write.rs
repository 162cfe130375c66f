//! A folder as the destination of a copy: its subfolders and small files.

use std::fs::DirBuilder;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::attributes::{UNFINISHED, has_owner, reopened};
use super::partial::{Partial, verify};
use super::read::{PAGE_ENTRIES, describe_named};
use super::resolve::open_named;
use super::sweep::sweep_folder;
use super::{Folder, holes, marks};
use crate::copy::message::{MAX_BATCH, Outcome, Response};
use crate::copy::{Cause, Entry, Fault, Hash, Kind, Name, NotKept, RelativePath};

impl Folder {
    /// What a peer may learn of a folder before it merges into it, even if it may not read.
    pub(super) fn inspect(&self, path: &RelativePath) -> Result<Response, Fault> {
        let folder = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let found = Dir::read_from(&folder)?.map_while(Result::ok);
        let names = found.filter_map(|found| Name::new(found.file_name().to_bytes()).ok());
        let entries = names.filter(|name| !name.is_lost_and_found()).take(PAGE_ENTRIES).count();
        Ok(Response::Contents { entries, copy_of: marks::source(folder.as_fd()) })
    }

    /// Makes a folder and its parents. A `private` one is a copy, which gets its real mode when it is finished.
    pub(super) fn make_folder(
        &self,
        path: &RelativePath,
        private: bool,
        source: Option<&Entry>,
    ) -> Result<Response, Fault> {
        let mode = |last: bool| if last && private { UNFINISHED } else { 0o777 };
        if !self.is_share() && !self.root.is_dir() {
            std::fs::create_dir_all(self.root.parent().unwrap_or(&self.root))?;
            DirBuilder::new().mode(mode(path.is_empty())).create(&self.root)?;
        }
        let mut made = RelativePath::default();
        for name in path.names() {
            let parent = self.open_folder(&made)?;
            made = made.join(&name).map_err(Fault::other)?;
            make_subfolder(parent.as_fd(), &name, mode(made == *path))?;
        }
        let folder = self.open_folder(path)?;
        let there = fs::fstat(&folder)?;
        if let Some(mode) = reopened(&there, source.map_or(there.st_mode, |source| source.mode))
            && private
            && !self.is_share_root(&there)?
        {
            fs::fchmod(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?, mode)?;
        }
        if let Some(source) = source.filter(|source| path.names().last().as_ref() != Some(&source.name)) {
            marks::set_source(folder.as_fd(), &source.name);
        }
        Ok(Response::Done)
    }

    /// Makes the folders and symlinks among `entries`, and says which of the files are wanted.
    pub(super) fn prepare(
        &self,
        folder: &RelativePath,
        entries: &[Entry],
        dry_run: bool,
        not_kept: &mut NotKept,
    ) -> Result<Response, Fault> {
        let folder = match self.open_folder(folder) {
            Err(fault) if dry_run && fault.cause == Cause::NotFound => None,
            folder => Some(folder?),
        };
        let mut outcomes = Vec::with_capacity(entries.len());
        for entry in entries {
            let outcome = match (&folder, entry.kind) {
                (_, Kind::Special) => Err(Fault::other("special files are not copied")),
                (None, Kind::File) => Ok(Outcome::Wanted),
                (None, _) => Ok(Outcome::Made),
                (Some(folder), Kind::Folder) => self.prepare_folder(folder.as_fd(), entry, dry_run),
                (Some(folder), Kind::File) => self.prepare_file(folder.as_fd(), entry, dry_run, not_kept),
                (Some(folder), Kind::Link) => self.prepare_symlink(folder.as_fd(), entry, dry_run, not_kept),
            };
            outcomes.push(outcome.unwrap_or_else(Outcome::Failed));
        }
        Ok(Response::Outcomes(outcomes))
    }

    fn prepare_folder(&self, folder: BorrowedFd<'_>, entry: &Entry, dry_run: bool) -> Result<Outcome, Fault> {
        let Some(there) = self.existing(folder, &entry.name)? else {
            if !dry_run {
                make_subfolder(folder, &entry.name, UNFINISHED)?;
            }
            return Ok(Outcome::Made);
        };
        match FileType::from_raw_mode(there.st_mode) {
            FileType::Directory => {}
            FileType::Symlink => return Err(Fault::other("the destination is a symlink, not a folder")),
            _ => return Err(Fault::other("the destination exists and is not a folder")),
        }
        if let Some(mode) = reopened(&there, entry.mode).filter(|_| !dry_run) {
            fs::fchmod(open_named(folder, &entry.name)?, mode)?;
        }
        Ok(Outcome::Unchanged)
    }

    fn prepare_file(
        &self,
        folder: BorrowedFd<'_>,
        entry: &Entry,
        dry_run: bool,
        not_kept: &mut NotKept,
    ) -> Result<Outcome, Fault> {
        let Some(there) = self.replaceable(folder, &entry.name)? else { return Ok(Outcome::Wanted) };
        let unchanged = describe_named(folder, &entry.name, &there)?.is_same_file(entry)
            && (dry_run || self.update_attributes(folder, &there, entry, not_kept)?);
        Ok(if unchanged { Outcome::Unchanged } else { Outcome::Wanted })
    }

    fn prepare_symlink(
        &self,
        folder: BorrowedFd<'_>,
        entry: &Entry,
        dry_run: bool,
        not_kept: &mut NotKept,
    ) -> Result<Outcome, Fault> {
        if let Some(there) = self.replaceable(folder, &entry.name)?
            && describe_named(folder, &entry.name, &there)?.target.is_some_and(|it| Some(it) == entry.target)
            && (self.is_share() || has_owner(&there, entry))
        {
            not_kept.owners += u64::from(!dry_run && !has_owner(&there, entry));
            return Ok(Outcome::Unchanged);
        }
        if !dry_run {
            self.symlink(folder, entry, not_kept)?;
        }
        Ok(Outcome::Made)
    }

    /// Stores whole files. All are written before any is synced, so that one commit of the journal serves them all.
    pub(super) fn put(
        &self,
        folder: &RelativePath,
        files: &[(Entry, Hash)],
        mut data: &[u8],
        not_kept: &mut NotKept,
    ) -> Result<Response, Fault> {
        // Of two batches that take their locks in one order, one gets them all.
        if files.len() > MAX_BATCH || !files.is_sorted_by(|(a, _), (b, _)| a.name < b.name) {
            return Err(Fault::other("a batch of files is too long, or out of order"));
        }
        let folder = self.open_folder(folder)?;
        let (mut written, mut synced, mut outcomes) = (Vec::<Result<Partial<'_>, _>>::new(), Vec::new(), Vec::new());
        for (entry, hash) in files {
            match self.write_whole(folder.as_fd(), entry, *hash, data.split_off(..entry.size as usize), not_kept) {
                Err(busy) if busy.cause == Cause::Busy => {
                    written.into_iter().flatten().for_each(|partial| drop(partial.remove()));
                    return Err(busy);
                }
                partial => written.push(partial),
            }
        }
        for partial in written {
            synced.push(partial.and_then(Partial::sync));
        }
        for partial in synced {
            outcomes.push(partial.and_then(Partial::install).map_or_else(Outcome::Failed, |()| Outcome::Made));
        }
        Ok(Response::Outcomes(outcomes))
    }

    fn write_whole<'a>(
        &self,
        folder: BorrowedFd<'a>,
        entry: &'a Entry,
        hash: Hash,
        data: Option<&[u8]>,
        not_kept: &mut NotKept,
    ) -> Result<Partial<'a>, Fault> {
        let data = data.ok_or_else(|| Fault::other("a file was cut short"))?;
        verify(data, hash)?;
        self.replaceable(folder, &entry.name)?;
        let partial = Partial::create(folder, &entry.name, &self.partial_key)?;
        partial.or_discard(|| {
            if partial.resumed {
                partial.file.set_len(0)?;
            }
            if entry.metadata.sparse {
                partial.file.set_len(entry.size)?;
                holes::write(&partial.file, data, 0)?;
            } else {
                partial.file.write_all_at(data, 0)?;
            }
            partial.start_writeback(0, entry.size);
            self.set_attributes(partial.file.as_fd(), entry, not_kept)
        })?;
        Ok(partial)
    }

    /// Gives a folder its attributes, once nothing more will change in it, and syncs its renames.
    pub(super) fn finish(
        &self,
        path: &RelativePath,
        like: Option<&Entry>,
        not_kept: &mut NotKept,
    ) -> Result<Response, Fault> {
        let folder = match self.open(path, OFlags::RDONLY | OFlags::DIRECTORY) {
            Ok(folder) => folder,
            // A drop box, which may be written but not read, cannot be synced.
            Err(_) => return self.open_folder(path).map(|_| Response::Done),
        };
        sweep_folder(folder.as_fd(), drop);
        if let Some(like) = like
            && !self.is_share_root(&fs::fstat(&folder)?)?
        {
            self.set_folder_attributes(folder.as_fd(), like, not_kept)?;
        }
        match fs::fsync(folder) {
            // Some network file systems cannot sync a folder.
            Ok(()) | Err(Errno::INVAL) => Ok(Response::Done),
            Err(errno) => Err(errno.into()),
        }
    }

    /// What has a name that a file or a link is about to take.
    pub(super) fn replaceable(&self, folder: BorrowedFd<'_>, name: &Name) -> Result<Option<Stat>, Fault> {
        let there = self.existing(folder, name)?;
        match there.as_ref().map(|there| FileType::from_raw_mode(there.st_mode)) {
            None | Some(FileType::RegularFile | FileType::Symlink) => Ok(there),
            Some(FileType::Directory) => Err(Fault::other("the destination is a folder")),
            Some(_) => Err(Fault::other("the destination is a special file")),
        }
    }

    pub(super) fn existing(&self, folder: BorrowedFd<'_>, name: &Name) -> Result<Option<Stat>, Fault> {
        match fs::statat(folder, name.as_bytes(), AtFlags::SYMLINK_NOFOLLOW) {
            Ok(there) if self.hides(&there) => Err(Fault::other("this is the site's own, and no part of the share")),
            Err(Errno::NOENT) => Ok(None),
            there => Ok(Some(there?)),
        }
    }
}

fn make_subfolder(folder: BorrowedFd<'_>, name: &Name, mode: u32) -> Result<(), Errno> {
    match fs::mkdirat(folder, name.as_bytes(), Mode::from_raw_mode(mode)) {
        // Another copy of the same tree may have come between.
        Err(Errno::EXIST) => Ok(()),
        made => made,
    }
}
