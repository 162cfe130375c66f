//! Tells whether a file changed while it was read.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{io, thread};

use super::{Change, Error};

/// The longest tick of the clock by which the kernel stamps files.
const TICK: Duration = Duration::from_millis(10);

/// A regular file, as it was before its first byte was read.
pub(super) struct Version<'a> {
    file: &'a File,
    before: Metadata,
}

impl<'a> Version<'a> {
    /// `None` for a pipe or a device.
    pub fn of(file: &'a File) -> io::Result<Option<Self>> {
        let before = file.metadata()?;
        if !before.is_file() {
            return Ok(None);
        }
        // A second write within one tick would leave the times as they are.
        let stamped = Duration::new(before.ctime().max(0) as u64, before.ctime_nsec() as u32);
        let age = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(stamped);
        thread::sleep(TICK.saturating_sub(age));
        Ok(Some(Self { file, before }))
    }

    pub fn check(&self) -> Result<(), Error> {
        let (before, now) = (&self.before, &self.file.metadata().map_err(Error::Read)?);
        let modified = |file: &Metadata| (file.mtime(), file.mtime_nsec());
        // A writer can put the modification time back, but not this one. It also moves when the attributes do.
        let changed = |file: &Metadata| (file.ctime(), file.ctime_nsec());
        let attributes = |file: &Metadata| (file.nlink(), file.mode(), file.uid(), file.gid());
        let change = match (before.len(), now.len()) {
            (from, to) if to < from => Change::Shrank { from, to },
            (from, to) if to > from => Change::Grew { from, to },
            _ if modified(before) != modified(now) => Change::Modified,
            _ if changed(before) != changed(now) && attributes(before) == attributes(now) => Change::Modified,
            _ => return Ok(()),
        };
        Err(Error::Changed(change))
    }
}
