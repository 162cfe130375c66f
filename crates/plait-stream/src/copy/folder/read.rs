//! A folder as the source of a copy.

use std::collections::BinaryHeap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::resolve::open_named;
use super::{Folder, holes, xattrs};
use crate::Text;
use crate::copy::entry::{Inode, Metadata};
use crate::copy::message::{BLOCK, MAX_BATCH, MAX_HASHED, Outcome, Part, Response};
use crate::copy::{Cause, Entry, Fault, Hash, Kind, Name, RelativePath, Time};
use crate::frame::{Buffer, BufferPool};

pub(super) const PAGE_ENTRIES: usize = 4096;
const PAGE_WEIGHT: usize = 1800 * 1024;
/// Without `NONBLOCK`, a pipe that has taken a file's place would hold the thread for ever.
const READING: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

impl Folder {
    /// Follows a symlink at the end of the path too, as `cp` does with its arguments.
    pub(super) fn stat(&self, path: &RelativePath, metadata: bool) -> Result<Response, Fault> {
        let name = path.names().last().map_or_else(|| Name::new(b"root"), Ok).map_err(Fault::other)?;
        let stat = fstat(self.open(path, OFlags::PATH)?)?;
        let mut entry = describe(name, &stat);
        if metadata {
            entry.metadata = self.metadata(entry.kind, &stat, || self.open(path, READING).ok());
        }
        Ok(Response::Entry(entry))
    }

    /// The next names in byte order. Each page reads the folder afresh, so it needs no cursor that a restart would lose.
    pub(super) fn list(&self, folder: &RelativePath, after: Option<&Name>, metadata: bool) -> Result<Response, Fault> {
        let mut listing = Dir::new(self.open(folder, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        let (mut first, mut more) = (BinaryHeap::<Name>::new(), false);
        for found in &mut listing {
            let found = found?;
            let name = found.file_name().to_bytes();
            if after.is_some_and(|after| name <= after.as_bytes())
                || more && first.peek().is_some_and(|last| name > last.as_bytes())
            {
                continue;
            }
            first.extend(Name::new(name).ok());
            if first.len() > PAGE_ENTRIES {
                more = first.pop().is_some();
            }
        }
        let (mut entries, mut weight) = (Vec::new(), 0);
        for name in first.into_sorted_vec() {
            let Some(entry) = self.look_up(listing.fd()?, &name, metadata)? else { continue };
            weight += entry.weight();
            if weight > PAGE_WEIGHT {
                return Ok(Response::Page { entries, more: true });
            }
            entries.push(entry);
        }
        if more && entries.is_empty() {
            return Err(Fault::new(Cause::Changed, "the folder changed while it was being read"));
        }
        Ok(Response::Page { entries, more })
    }

    /// What has this name, following no symlink.
    fn look_up(&self, folder: BorrowedFd<'_>, name: &Name, metadata: bool) -> Result<Option<Entry>, Errno> {
        let found = statat(folder, name.as_bytes(), AtFlags::SYMLINK_NOFOLLOW);
        let (mut entry, stat) = match found.and_then(|stat| Ok((describe_named(folder, name, &stat)?, stat))) {
            Ok((_, stat)) if self.hides(&stat) => return Ok(None),
            Err(Errno::NOENT) => return Ok(None),
            found => found?,
        };
        if metadata {
            entry.metadata = self.metadata(entry.kind, &stat, || open_named(folder, name).ok());
        }
        Ok(Some(entry))
    }

    fn metadata(&self, kind: Kind, stat: &Stat, open: impl FnOnce() -> Option<OwnedFd>) -> Metadata {
        // Every upload belongs to the daemon. A restore must not hand its files to that user's number on another host.
        let unless_the_daemons = |id: u32, own: u32| (!self.is_share() || id != own).then_some(id);
        let mut metadata = Metadata {
            user: unless_the_daemons(stat.st_uid, geteuid().as_raw()),
            group: unless_the_daemons(stat.st_gid, getegid().as_raw()),
            inode: (kind == Kind::File && stat.st_nlink > 1)
                .then_some(Inode { device: stat.st_dev, number: stat.st_ino }),
            ..Metadata::default()
        };
        if let Some(file) = matches!(kind, Kind::File | Kind::Folder).then(open).flatten() {
            let is_smaller = (stat.st_blocks as u64).saturating_mul(512) < stat.st_size as u64;
            metadata.sparse = kind == Kind::File && is_smaller && holes::has_holes(file.as_fd(), stat);
            xattrs::read(file.as_fd(), &mut metadata);
        }
        metadata
    }

    /// Leaves in `data` the parts that could be read, end to end.
    pub(super) fn read(
        &self,
        folder: &RelativePath,
        parts: &[Part],
        buffers: &BufferPool,
        data: &mut Buffer,
    ) -> Result<Response, Fault> {
        let total = parts.iter().fold(0, |total: u64, part| total.saturating_add(part.length));
        if total > BLOCK || parts.len() > MAX_BATCH {
            return Err(Fault::other("too much was asked for at once"));
        }
        *data = buffers.take(total as usize);
        let (mut filled, mut outcomes) = (0, Vec::new());
        for Part { file: listed, offset, length } in parts {
            let room = &mut data[filled..filled + *length as usize];
            let read = self.open_file(folder, listed).and_then(|file| read_unchanged(&file, listed, *offset, room));
            filled += if read.is_ok() { room.len() } else { 0 };
            outcomes.push(read.map_or_else(Outcome::Failed, |()| Outcome::Read(Hash::of(room))));
        }
        data.truncate(filled);
        Ok(Response::Outcomes(outcomes))
    }

    pub(super) fn hash_file(
        &self,
        folder: &RelativePath,
        part: &Part,
        buffers: &BufferPool,
    ) -> Result<Response, Fault> {
        let file = self.open_file(folder, &part.file)?;
        hash_blocks(part.offset, part.length, buffers, |at, room| {
            read_unchanged(&file, &part.file, at, room).map(|()| true)
        })
    }

    pub(super) fn extents(&self, folder: &RelativePath, listed: &Entry) -> Result<Response, Fault> {
        let file = self.open_file(folder, listed)?;
        let extents = holes::extents(&file, listed.size);
        check_unchanged(&file, listed)?;
        Ok(Response::Extents(extents))
    }

    fn open_file(&self, folder: &RelativePath, listed: &Entry) -> Result<File, Fault> {
        let path = folder.join(&listed.name).map_err(Fault::other)?;
        let file = File::from(self.open(&path, READING)?);
        check_unchanged(&file, listed)?;
        Ok(file)
    }
}

/// `read` fills its buffer from an offset, or says that there is nothing there.
pub(super) fn hash_blocks(
    offset: u64,
    length: u64,
    buffers: &BufferPool,
    read: impl Fn(u64, &mut [u8]) -> Result<bool, Fault>,
) -> Result<Response, Fault> {
    let end = offset.checked_add(length).filter(|_| length <= MAX_HASHED * BLOCK);
    let end = end.ok_or_else(|| Fault::other("too much was asked for at once"))?;
    let (mut buffer, mut hashes) = (buffers.take(BLOCK as usize), Vec::new());
    for at in (offset..end).step_by(BLOCK as usize) {
        let block = &mut buffer[..BLOCK.min(end - at) as usize];
        hashes.push(read(at, block)?.then(|| Hash::of(block)));
    }
    Ok(Response::Hashes(hashes))
}

fn read_unchanged(file: &File, listed: &Entry, offset: u64, room: &mut [u8]) -> Result<(), Fault> {
    let result = file.read_exact_at(room, offset);
    let at_end = result.is_ok() && offset.checked_add(room.len() as u64) == Some(listed.size);
    let goes_on = at_end && file.read_at(&mut [0], listed.size)? > 0;
    check_unchanged(file, listed)?;
    if goes_on || result.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof) {
        return Err(Fault::new(Cause::Changed, "the file's size is not that of its contents, as in /proc and /sys"));
    }
    Ok(result?)
}

fn check_unchanged(file: &File, listed: &Entry) -> Result<(), Fault> {
    let now = describe(listed.name.clone(), &fstat(file.as_fd())?);
    if now.kind != Kind::File || now != listed.bare() {
        return Err(Fault::new(Cause::Changed, "the file changed while it was being read"));
    }
    Ok(())
}

/// With a symlink's target.
pub(super) fn describe_named(folder: BorrowedFd<'_>, name: &Name, stat: &Stat) -> Result<Entry, Errno> {
    let mut entry = describe(name.clone(), stat);
    if entry.kind == Kind::Link {
        entry.target = Some(Text(readlinkat(folder, name.as_bytes(), Vec::new())?.into_bytes()));
    }
    Ok(entry)
}

pub(super) fn describe(name: Name, stat: &Stat) -> Entry {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Folder,
        FileType::Symlink => Kind::Link,
        _ => Kind::Special,
    };
    Entry {
        name,
        kind,
        mode: stat.st_mode & 0o7777,
        size: stat.st_size as u64,
        modified: Time(stat.st_mtime, stat.st_mtime_nsec as u32),
        changed: Time(stat.st_ctime, stat.st_ctime_nsec as u32),
        target: None,
        metadata: Metadata::default(),
    }
}
