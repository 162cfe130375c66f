//! Gives a copy the owner, mode, time and extended attributes of its source, and counts what it cannot give.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, FileType, Gid, Mode, Stat, Timespec, Timestamps, Uid};

use super::resolve::open_named;
use super::{Folder, holes, xattrs};
use crate::copy::{Entry, Fault, NotKept};

/// All but set-uid and set-gid.
const KEPT_BITS: u32 = 0o1777;
const SET_GID: u32 = 0o2000;
const OWNER_BITS: u32 = 0o700;
/// The mode of a folder that a copy has made and not finished. The sticky bit, of no use on a private folder, tells it
/// from one that was there, across any interruption.
pub const UNFINISHED: u32 = 0o1700;

impl Folder {
    pub(super) fn set_attributes(
        &self,
        file: BorrowedFd<'_>,
        like: &Entry,
        not_kept: &mut NotKept,
    ) -> Result<(), Fault> {
        let stat = fs::fstat(file)?;
        let (user, group) = owner(like);
        let owned = has_owner(&stat, like) || !self.is_share() && fs::fchown(file, user, group).is_ok();
        not_kept.owners += u64::from(!owned);
        not_kept.xattrs += u64::from(!xattrs::set(file, &stat, &like.metadata));
        not_kept.holes += u64::from(like.metadata.sparse && !holes::has_holes(file, &stat));
        let is_folder = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
        let mode = like.mode & KEPT_BITS | if is_folder { stat.st_mode & SET_GID } else { 0 };
        let result = fs::fchmod(file, Mode::from_raw_mode(mode)).and_then(|()| fs::futimens(file, &times(like)));
        result.map_err(|errno| Fault::from(errno).about("cannot set the mode and time"))
    }

    /// For a file whose contents are unchanged. False if it has to be replaced instead.
    pub(super) fn update_attributes(
        &self,
        folder: BorrowedFd<'_>,
        there: &Stat,
        like: &Entry,
        not_kept: &mut NotKept,
    ) -> Result<bool, Fault> {
        let metadata = &like.metadata;
        let differs = there.st_mode & 0o7777 != like.mode & KEPT_BITS || !self.is_share() && !has_owner(there, like);
        if differs || metadata.sparse || !metadata.xattrs.is_empty() {
            let Ok(file) = open_named(folder, &like.name) else { return Ok(false) };
            if differs || !xattrs::has_all(file.as_fd(), metadata) {
                // Its other names may lie outside the copy.
                if fs::fstat(&file)?.st_nlink > 1 {
                    return Ok(false);
                }
                return self.set_attributes(file.as_fd(), like, not_kept).map(|()| true);
            }
            not_kept.holes += u64::from(metadata.sparse && !holes::has_holes(file.as_fd(), there));
        }
        not_kept.owners += u64::from(!has_owner(there, like));
        not_kept.xattrs += u64::from(metadata.unlisted_xattrs);
        Ok(true)
    }

    /// A folder that was there before the copy takes only the time.
    pub(super) fn set_folder_attributes(
        &self,
        folder: BorrowedFd<'_>,
        like: &Entry,
        not_kept: &mut NotKept,
    ) -> Result<(), Fault> {
        let stat = fs::fstat(folder)?;
        let (mode, wanted) = (stat.st_mode & KEPT_BITS, like.mode & KEPT_BITS);
        if mode == UNFINISHED || is_read_only(wanted) && mode == wanted | UNFINISHED {
            return self.set_attributes(folder, like, not_kept);
        }
        not_kept.folder_modes += u64::from(mode != wanted);
        not_kept.owners += u64::from(!has_owner(&stat, like));
        not_kept.xattrs += u64::from(like.metadata.unlisted_xattrs || !xattrs::has_all(folder, &like.metadata));
        // It may be another user's, as /tmp is.
        let _ = fs::futimens(folder, &times(like));
        Ok(())
    }
}

/// The mode with which an earlier copy of a read-only folder can be filled again, if this is one.
pub fn reopened(there: &Stat, source_mode: u32) -> Option<Mode> {
    let is_copy = is_read_only(source_mode) && there.st_mode & KEPT_BITS == source_mode & KEPT_BITS;
    is_copy.then(|| Mode::from_raw_mode(there.st_mode | UNFINISHED))
}

fn is_read_only(mode: u32) -> bool {
    mode & OWNER_BITS != OWNER_BITS
}

pub fn has_owner(stat: &Stat, like: &Entry) -> bool {
    like.metadata.user.is_none_or(|user| user == stat.st_uid)
        && like.metadata.group.is_none_or(|group| group == stat.st_gid)
}

pub fn owner(like: &Entry) -> (Option<Uid>, Option<Gid>) {
    let valid = |id: Option<u32>| id.filter(|id| *id != u32::MAX);
    (valid(like.metadata.user).map(Uid::from_raw), valid(like.metadata.group).map(Gid::from_raw))
}

pub fn times(like: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: like.modified.0, tv_nsec: like.modified.1.into() },
    }
}
