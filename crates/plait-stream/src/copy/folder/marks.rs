//! What a copy notes on a folder for later copies, in extended attributes. A file system that has none gets no marks.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, Mode, OFlags, XattrFlags};

use super::resolve::MAX_SYMLINKS;
use super::xattrs;
use crate::Text;
use crate::copy::{Fault, Name};

/// The name of the folder that this is a copy of.
const SOURCE: &str = "user.plait.source";
/// A copy has made a symlink here that may lead out of the folder.
const OUTWARD_LINKS: &str = "user.plait.links";

pub fn set_source(folder: BorrowedFd<'_>, source: &Name) {
    set(folder, SOURCE, source.as_bytes());
}

pub fn source(folder: BorrowedFd<'_>) -> Option<Name> {
    Name::new(&xattrs::get(folder, SOURCE.as_bytes())?).ok()
}

pub fn note_symlink(folder: BorrowedFd<'_>, target: &[u8]) {
    if leads_out(target) {
        set(folder, OUTWARD_LINKS, b"1");
    }
}

/// The user's own symlinks on the way to a download's destination are followed. This refuses one that a peer chose.
pub fn check_destination(path: &Path) -> Result<(), Fault> {
    let reversed = |path: &Path| path.components().rev().map(|part| PathBuf::from(&part)).collect::<Vec<_>>();
    let (mut reached, mut ahead, mut followed) = (PathBuf::new(), reversed(&std::path::absolute(path)?), 0);
    while let Some(part) = ahead.pop().filter(|_| followed <= MAX_SYMLINKS) {
        if part.as_os_str() == Component::ParentDir.as_os_str() {
            reached.pop();
            continue;
        }
        let next = reached.join(part);
        let Ok(target) = std::fs::read_link(&next) else {
            reached = next;
            continue;
        };
        if leads_out(target.as_os_str().as_bytes()) && fs::getxattr(&reached, OUTWARD_LINKS, &mut [0_u8; 1]).is_ok() {
            let [link, target] = [next, target].map(|path| Text(path.as_os_str().as_bytes().to_vec()));
            return Err(Fault::other(format_args!(
                "{link} is a symlink to {target} that a copy may have left; to write there, name that place itself"
            )));
        }
        ahead.extend(reversed(&target));
        followed += 1;
    }
    Ok(())
}

fn leads_out(target: &[u8]) -> bool {
    target.starts_with(b"/") || target.split(|&byte| byte == b'/').any(|part| part == b"..")
}

/// `folder` may be a bare path handle, which takes no attributes.
fn set(folder: BorrowedFd<'_>, name: &str, value: &[u8]) {
    if let Ok(folder) = fs::openat(folder, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
        let _ = fs::fsetxattr(folder.as_fd(), name, value, XattrFlags::empty());
    }
}
