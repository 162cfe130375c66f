//! Opens a path beneath a folder's root.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::Folder;
use crate::copy::{Cause, Fault, Name, RelativePath};

/// As in the kernel.
pub const MAX_SYMLINKS: usize = 40;

impl Folder {
    /// A handle for naming the folder's files, which needs no right to read it.
    pub(super) fn open_folder(&self, path: &RelativePath) -> Result<OwnedFd, Fault> {
        self.open(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    /// A share follows the symlinks that stay inside it. The local end of a copy follows none.
    pub(super) fn open(&self, path: &RelativePath, flags: OFlags) -> Result<OwnedFd, Fault> {
        let root = self.open_root()?;
        let path = if self.is_share() { &self.resolve(root.as_fd(), path)? } else { path };
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        fs::openat2(&root, path.as_os_str(), flags | OFlags::CLOEXEC, Mode::empty(), confined).map_err(explain)
    }

    /// By whichever way it was reached.
    pub(super) fn is_share_root(&self, folder: &Stat) -> Result<bool, Fault> {
        Ok(self.is_share() && is_same_inode(&fs::fstat(self.open_root()?)?, folder))
    }

    pub(super) fn hides(&self, stat: &Stat) -> bool {
        self.hidden.as_ref().is_some_and(|hidden| hidden.contains(stat))
    }

    /// The root is opened each time, so a share follows a disk that is mounted on it later.
    fn open_root(&self) -> Result<OwnedFd, Fault> {
        match fs::open(&self.root, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            root if !self.is_share() => Ok(root?),
            Ok(root) if self.hides(&fs::fstat(&root)?) => {
                Err(Fault::other("the share's folder holds the site's own files; give it a `dir` of its own"))
            }
            root => root.map_err(|errno| Fault::other(format_args!("cannot open the share's folder: {errno}"))),
        }
    }

    /// The same path with no symlink in it. The kernel would follow one through a hidden folder, or to a partial file.
    fn resolve(&self, root: BorrowedFd<'_>, path: &RelativePath) -> Result<RelativePath, Fault> {
        let outside = || Fault::other("a symlink leads outside the folder");
        let reversed = |path: &[u8]| path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec).collect::<Vec<_>>();
        let (mut resolved, mut ahead, mut followed) = (RelativePath::default(), reversed(path.as_bytes()), 0);
        while let Some(part) = ahead.pop() {
            let name = match &part[..] {
                b"" | b"." => continue,
                b".." => {
                    resolved = resolved.split().ok_or_else(outside)?.0;
                    continue;
                }
                name => Name::new(name).map_err(|_| Errno::NOENT)?,
            };
            let next = resolved.join(&name).map_err(Fault::other)?;
            let stat = fs::statat(root, next.as_os_str(), AtFlags::SYMLINK_NOFOLLOW)?;
            match FileType::from_raw_mode(stat.st_mode) {
                _ if self.hides(&stat) => return Err(Errno::NOENT.into()),
                FileType::Symlink if followed == MAX_SYMLINKS => return Err(Errno::LOOP.into()),
                FileType::Symlink => {
                    let target = fs::readlinkat(root, next.as_os_str(), Vec::new())?;
                    if target.as_bytes().starts_with(b"/") {
                        return Err(outside());
                    }
                    ahead.extend(reversed(target.as_bytes()));
                    followed += 1;
                }
                kind if kind != FileType::Directory && !ahead.is_empty() => return Err(Errno::NOTDIR.into()),
                _ => resolved = next,
            }
        }
        Ok(resolved)
    }
}

/// Opens one name to read or change its attributes, which no call does by name without following a symlink.
pub fn open_named(folder: BorrowedFd<'_>, name: &Name) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    fs::openat(folder, name.as_bytes(), flags, Mode::empty())
}

pub fn is_same_inode(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

fn explain(errno: Errno) -> Fault {
    // A container's seccomp filter answers EPERM to a call that it does not know.
    let root_opens = || fs::openat2(fs::CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty());
    match errno {
        Errno::LOOP => Fault::other("a symlink is in the way"),
        Errno::PERM if root_opens().is_ok() => errno.into(),
        Errno::NOSYS | Errno::PERM => Fault::new(
            Cause::Unsupported,
            "copies need Linux 5.6 or later, and this kernel or container does not offer its openat2 call",
        ),
        _ => errno.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_without_openat2_ends_the_copy_and_is_named() {
        let (old, forbidden) = (explain(Errno::NOSYS), explain(Errno::PERM));
        assert!(old.ends_the_copy() && old.to_string().contains("Linux 5.6"));
        assert!(!forbidden.ends_the_copy() && forbidden.to_string().contains("not permitted"));
    }
}
