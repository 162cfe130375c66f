//! A folder as the source of a copy.

use std::collections::BinaryHeap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;

use super::Folder;
use crate::Text;
use crate::copy::message::{BLOCK, MAX_BATCH, MAX_HASHED, Outcome, Part, Response};
use crate::copy::{Cause, Entry, Fault, Hash, Kind, Name, RelativePath, Time};
use crate::frame::{Buffer, BufferPool};

const PAGE_ENTRIES: usize = 4096;
const PAGE_WEIGHT: usize = 1800 * 1024;

impl Folder {
    /// Follows a symlink at the end of the path too, as `cp` does with its arguments.
    pub(super) fn stat(&self, path: &RelativePath) -> Result<Response, Fault> {
        let name = path.names().last().map_or_else(|| Name::new(b"root"), Ok).map_err(Fault::other)?;
        Ok(Response::Entry(describe(name, &fstat(self.open(path, OFlags::PATH)?)?)))
    }

    /// The next names in byte order. Each page reads the folder afresh, so it needs no cursor that a restart would lose.
    pub(super) fn list(&self, folder: &RelativePath, after: Option<&Name>) -> Result<Response, Fault> {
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
            let Some(entry) = look_up(listing.fd()?, &name)? else { continue };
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

    fn open_file(&self, folder: &RelativePath, listed: &Entry) -> Result<File, Fault> {
        let path = folder.join(&listed.name).map_err(Fault::other)?;
        // Without NONBLOCK, a pipe that has taken the file's place would hold this thread for ever.
        let file = File::from(self.open(&path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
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
    check_unchanged(file, listed)?;
    Ok(result?)
}

fn check_unchanged(file: &File, listed: &Entry) -> Result<(), Fault> {
    let now = describe(listed.name.clone(), &fstat(file.as_fd())?);
    if now.kind != Kind::File || now != *listed {
        return Err(Fault::new(Cause::Changed, "the file changed while it was being read"));
    }
    Ok(())
}

/// What has this name, following no symlink.
pub(super) fn look_up(folder: BorrowedFd<'_>, name: &Name) -> Result<Option<Entry>, Fault> {
    let found = statat(folder, name.as_bytes(), AtFlags::SYMLINK_NOFOLLOW).and_then(|stat| {
        let mut entry = describe(name.clone(), &stat);
        if entry.kind == Kind::Link {
            entry.target = Some(Text(readlinkat(folder, name.as_bytes(), Vec::new())?.into_bytes()));
        }
        Ok(entry)
    });
    match found {
        Err(Errno::NOENT) => Ok(None),
        found => Ok(Some(found?)),
    }
}

fn describe(name: Name, stat: &Stat) -> Entry {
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
    }
}
