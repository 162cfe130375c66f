//! Removes the partial files of copies that nobody came back to.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Dir, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::Folder;
use crate::copy::path::is_partial;
use crate::copy::{Name, RelativePath};

/// Longer than an outage over a weekend.
const PARTIAL_LIFETIME: Duration = Duration::from_secs(3 * 24 * 3600);

impl Folder {
    /// Sweeps every folder that can be read.
    pub fn sweep(&self) {
        let mut folders = vec![RelativePath::default()];
        while let Some(path) = folders.pop() {
            if let Ok(folder) = self.open(&path, OFlags::RDONLY | OFlags::DIRECTORY) {
                sweep_folder(folder.as_fd(), |name| folders.extend(path.join(&name)));
            }
        }
    }
}

pub fn sweep_folder(folder: BorrowedFd<'_>, mut found_subfolder: impl FnMut(Name)) {
    for found in Dir::read_from(folder).into_iter().flatten().map_while(Result::ok) {
        let name = found.file_name();
        let is_folder = || match found.file_type() {
            FileType::Unknown => fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory),
            kind => kind == FileType::Directory,
        };
        if is_partial(name.to_bytes()) {
            let _ = remove_if_stale(folder, name);
        } else if is_folder()
            && let Ok(name) = Name::new(name.to_bytes())
        {
            found_subfolder(name);
        }
    }
}

fn remove_if_stale(folder: BorrowedFd<'_>, name: &CStr) -> Result<(), Errno> {
    let stat = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let is_growing = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_nlink == 1;
    // A link has its source's time from the start. A file gets it only while it is locked.
    if is_recent(if is_growing { stat.st_mtime } else { stat.st_ctime }) {
        return Ok(());
    }
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let _locked = match is_growing.then(|| fs::openat(folder, name, flags, Mode::empty())) {
        Some(Ok(file)) => Some(fs::flock(&file, FlockOperation::NonBlockingLockExclusive).map(|()| file)?),
        // Read-only, and so in the hands of a copy that is about to rename it, unless that was long ago.
        Some(Err(_)) if is_recent(stat.st_ctime) => return Ok(()),
        _ => None,
    };
    fs::unlinkat(folder, name, AtFlags::empty())
}

fn is_recent(seconds: i64) -> bool {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    now.saturating_sub(Duration::from_secs(seconds.max(0) as u64)) < PARTIAL_LIFETIME
}
