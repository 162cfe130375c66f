//! A file on its way in: it grows under a hidden name, and is synced and renamed when it is whole.
//!
//! A large one ends in a trailer, `token (16) | boot (16)`, until it is committed. The token says which copy may write
//! to it, so two copies to one name never mix. The boot says whether blocks that were acknowledged but not synced can
//! still be trusted. Nothing else is recorded: a resumed copy compares hashes, and so trusts nothing that it finds.

use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use rustix::fs::FlockOperation::{NonBlockingLockExclusive as Exclusive, NonBlockingLockShared as Shared};
use rustix::fs::{self, Advice, AtFlags, FallocateFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::read::{describe, hash_blocks};
use super::resolve::is_same_inode;
use super::{Folder, holes};
use crate::copy::message::{BLOCK, Claim, Response};
use crate::copy::{Cause, Entry, Fault, Hash, Name, NotKept, PartialKey};
use crate::frame::BufferPool;

const TRAILER: u64 = 32;
const OPEN_ATTEMPTS: usize = 8;
/// Writing back this much at a time keeps the last sync short, and the disk's requests long.
const WRITEBACK: u64 = 32 * BLOCK;
/// Above what one copy has unfinished in files of modest size. It has at most four huge ones.
const SCARCE_SPACE: u64 = 256 << 20;
const FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// Where /proc is hidden, each process counts as a boot of its own, which costs only a comparison.
static BOOT: LazyLock<[u8; 16]> = LazyLock::new(|| {
    std::fs::read("/proc/sys/kernel/random/boot_id").map_or(fastrand::u128(..).to_be_bytes(), |id| Hash::of(&id).0)
});

impl Folder {
    /// Takes over the partial file, keeping whatever an earlier copy left in it.
    pub(super) fn begin(&self, claim: &Claim, size: u64, sparse: bool) -> Result<Response, Fault> {
        let folder = self.open_folder(&claim.folder)?;
        self.replaceable(folder.as_fd(), &claim.name)?;
        let partial = Partial::create(folder.as_fd(), &claim.name, &self.partial_key)?;
        partial.or_discard(|| {
            partial.file.set_len(size)?;
            partial.file.write_all_at([claim.token, *BOOT].as_flattened(), size)?;
            if sparse { Ok(()) } else { partial.reserve_if_scarce(size) }
        })?;
        Ok(Response::Begun { resumed: partial.resumed })
    }

    pub(super) fn hash_partial(
        &self,
        claim: &Claim,
        offset: u64,
        length: u64,
        buffers: &BufferPool,
    ) -> Result<Response, Fault> {
        let folder = self.open_folder(&claim.folder)?;
        let (partial, size) = self.claimed(folder.as_fd(), claim, Shared)?;
        check_range(offset, length, size)?;
        hash_blocks(offset, length, buffers, |at, room| {
            if holes::next_data(&partial.file, at) >= at + room.len() as u64 {
                return Ok(false);
            }
            partial.file.read_exact_at(room, at)?;
            Ok(true)
        })
    }

    pub(super) fn write(
        &self,
        claim: &Claim,
        offset: u64,
        hash: Hash,
        data: &[u8],
        sparse: bool,
    ) -> Result<Response, Fault> {
        verify(data, hash)?;
        let folder = self.open_folder(&claim.folder)?;
        let (partial, size) = self.claimed(folder.as_fd(), claim, Shared)?;
        check_range(offset, data.len() as u64, size)?;
        if sparse { holes::write(&partial.file, data, offset) } else { partial.file.write_all_at(data, offset) }?;
        if offset >= WRITEBACK && offset.is_multiple_of(WRITEBACK) {
            partial.start_writeback(offset - WRITEBACK, WRITEBACK);
        }
        Ok(Response::Done)
    }

    pub(super) fn commit(&self, claim: &Claim, file: &Entry, not_kept: &mut NotKept) -> Result<Response, Fault> {
        let folder = self.open_folder(&claim.folder)?;
        let there = self.replaceable(folder.as_fd(), &claim.name)?.map(|there| describe(claim.name.clone(), &there));
        let (partial, size) = match self.claimed(folder.as_fd(), claim, Exclusive) {
            // The request is being repeated because its answer was lost.
            Err(fault) if fault.cause == Cause::Stale && there.is_some_and(|there| there.is_same_file(file)) => {
                return Ok(Response::Done);
            }
            claimed => claimed?,
        };
        partial.or_discard(|| {
            partial.file.set_len(size)?;
            self.set_attributes(partial.file.as_fd(), file, not_kept)
        })?;
        partial.sync()?.install()?;
        Ok(Response::Done)
    }

    pub(super) fn discard(&self, claim: &Claim) -> Result<Response, Fault> {
        let folder = self.open_folder(&claim.folder)?;
        self.claimed(folder.as_fd(), claim, Exclusive)?.0.remove()?;
        Ok(Response::Done)
    }

    /// Opens the partial file if it is still this claim's, and gives its size without the trailer.
    fn claimed<'a>(
        &self,
        folder: BorrowedFd<'a>,
        claim: &'a Claim,
        lock: FlockOperation,
    ) -> Result<(Partial<'a>, u64), Fault> {
        let hidden = self.partial_key.name_for(&claim.name);
        let file = fs::openat(folder, &hidden, FLAGS, Mode::empty()).map_err(|errno| match errno {
            Errno::NOENT | Errno::ACCESS => stale(),
            _ => errno.into(),
        })?;
        let partial = Partial { file: file.into(), resumed: true, folder, name: &claim.name, hidden };
        let size = partial.lock(lock)?.and_then(|length| length.checked_sub(TRAILER)).ok_or_else(stale)?;
        let mut trailer = [[0; 16]; 2];
        partial.file.read_exact_at(trailer.as_flattened_mut(), size)?;
        match trailer {
            [_, boot] if boot != *BOOT => Err(stale()),
            [token, _] if token != claim.token => Err(Fault::other("a later copy to the same name has taken over")),
            _ => Ok((partial, size)),
        }
    }
}

/// An open partial file, locked until it is dropped.
pub(super) struct Partial<'a> {
    pub file: File,
    /// Whether an earlier copy left it behind.
    pub resumed: bool,
    folder: BorrowedFd<'a>,
    name: &'a Name,
    hidden: String,
}

impl<'a> Partial<'a> {
    pub fn create(folder: BorrowedFd<'a>, name: &'a Name, key: &PartialKey) -> Result<Self, Fault> {
        let hidden = key.name_for(name);
        for _ in 0..OPEN_ATTEMPTS {
            let created = fs::openat(folder, &hidden, FLAGS | OFlags::CREATE | OFlags::EXCL, Mode::RUSR | Mode::WUSR);
            let (file, resumed) = match created {
                Err(Errno::EXIST) => match fs::openat(folder, &hidden, FLAGS, Mode::empty()) {
                    Ok(file) if is_ours(file.as_fd())? => (file, true),
                    Err(Errno::NOENT) => continue,
                    other => {
                        // It may be one that has its owner already, and is being synced.
                        other.map_or(Ok(()), |file| try_lock(file.as_fd(), Exclusive))?;
                        fs::unlinkat(folder, &hidden, AtFlags::empty())?;
                        continue;
                    }
                },
                created => (created?, false),
            };
            let partial = Self { file: file.into(), resumed, folder, name, hidden: hidden.clone() };
            if partial.lock(Exclusive)?.is_some() {
                return Ok(partial);
            }
        }
        Err(Fault::other("other copies keep writing to the same name"))
    }

    /// Gives the file's length, or `None` if the last holder of the lock has renamed or removed it.
    fn lock(&self, lock: FlockOperation) -> Result<Option<u64>, Fault> {
        try_lock(self.file.as_fd(), lock)?;
        self.length_if_in_place()
    }

    fn length_if_in_place(&self) -> Result<Option<u64>, Fault> {
        let held = fs::fstat(&self.file)?;
        match fs::statat(self.folder, &self.hidden, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            named => Ok(is_same_inode(&named?, &held).then_some(held.st_size as u64)),
        }
    }

    /// Files that grow side by side would fill the disk together, and none be whole. So each takes its room first.
    fn reserve_if_scarce(&self, size: u64) -> Result<(), Fault> {
        let free = fs::fstatvfs(&self.file).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if free > size.saturating_mul(4).saturating_add(SCARCE_SPACE) {
            return Ok(());
        }
        match fs::fallocate(&self.file, FallocateFlags::empty(), 0, size) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
            _ => Ok(()),
        }
    }

    /// On Linux this advice starts writing dirty pages, and waits for none.
    pub fn start_writeback(&self, offset: u64, length: u64) {
        let _ = fs::fadvise(&self.file, offset, NonZeroU64::new(length), Advice::DontNeed);
    }

    pub fn sync(self) -> Result<Self, Fault> {
        self.or_discard(|| Ok(self.file.sync_all()?))?;
        Ok(self)
    }

    pub fn install(self) -> Result<(), Fault> {
        self.length_if_in_place()?.ok_or_else(stale)?;
        self.or_discard(|| Ok(fs::renameat(self.folder, &self.hidden, self.folder, self.name.as_bytes())?))
    }

    pub fn or_discard(&self, step: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
        step().inspect_err(|_| drop(self.remove()))
    }

    pub fn remove(&self) -> Result<(), Fault> {
        Ok(fs::unlinkat(self.folder, &self.hidden, AtFlags::empty())?)
    }
}

/// Never waits: whoever holds the lock would hold this thread.
fn try_lock(file: BorrowedFd<'_>, lock: FlockOperation) -> Result<(), Fault> {
    fs::flock(file, lock).map_err(|errno| match errno {
        Errno::WOULDBLOCK => Fault::new(Cause::Busy, "another process keeps the unfinished copy locked"),
        _ => errno.into(),
    })
}

fn stale() -> Fault {
    Fault::new(Cause::Stale, "the unfinished copy has disappeared")
}

/// In a folder that others can write to, the name may be a trap: their file, or a hard link to one of ours.
fn is_ours(file: BorrowedFd<'_>) -> Result<bool, Fault> {
    let stat = fs::fstat(file)?;
    Ok(FileType::from_raw_mode(stat.st_mode).is_file()
        && stat.st_nlink == 1
        && stat.st_uid == rustix::process::geteuid().as_raw())
}

pub(super) fn verify(data: &[u8], hash: Hash) -> Result<(), Fault> {
    if Hash::of(data) == hash { Ok(()) } else { Err(Fault::other("the data was damaged on its way: its hash differs")) }
}

/// Only whole blocks, so that a peer that may not read cannot learn a file from the hashes of single bytes.
fn check_range(offset: u64, length: u64, size: u64) -> Result<(), Fault> {
    match offset.checked_add(length) {
        Some(end) if offset.is_multiple_of(BLOCK) && (end == size || end < size && end.is_multiple_of(BLOCK)) => Ok(()),
        _ => Err(Fault::other("the range is not whole blocks of the file")),
    }
}
