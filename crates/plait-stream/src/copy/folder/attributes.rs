//! The mode and time that a copy keeps.

use std::os::fd::BorrowedFd;

use rustix::fs::{self, Mode, Timespec, Timestamps};

use crate::copy::{Entry, Fault, Kind};

/// All but set-uid and set-gid.
pub const KEPT_BITS: u32 = 0o1777;
pub fn is_same_file(there: &Entry, source: &Entry) -> bool {
    (there.kind, there.size, there.modified) == (Kind::File, source.size, source.modified)
}

pub fn set_attributes(file: BorrowedFd<'_>, like: &Entry) -> Result<(), Fault> {
    let result = fs::fchmod(file, kept(like.mode)).and_then(|()| fs::futimens(file, &times(like)));
    result.map_err(|errno| Fault::from(errno).about("cannot set the mode and time"))
}

pub fn kept(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & KEPT_BITS)
}

pub fn times(like: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: like.modified.0, tv_nsec: like.modified.1.into() },
    }
}
