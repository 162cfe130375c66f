//! Makes symlinks and hard links. Each is made under a hidden name, and then replaces what was there in one step.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags};
use rustix::io::Errno;

use super::attributes::{has_owner, owner, times};
use super::read::describe;
use super::resolve::is_same_inode;
use super::{Folder, marks};
use crate::copy::message::{Outcome, Response};
use crate::copy::{Entry, Fault, Name, NotKept, RelativePath};

impl Folder {
    pub(super) fn symlink(&self, folder: BorrowedFd<'_>, link: &Entry, not_kept: &mut NotKept) -> Result<(), Fault> {
        let target = link.target.as_ref().map_or(&[][..], |target| &target.0);
        marks::note_symlink(folder, target);
        self.replace(folder, &link.name, |hidden| {
            fs::symlinkat(target, folder, hidden)?;
            let (user, group) = owner(link);
            let owned = has_owner(&fs::statat(folder, hidden, AtFlags::SYMLINK_NOFOLLOW)?, link)
                || !self.is_share() && fs::chownat(folder, hidden, user, group, AtFlags::SYMLINK_NOFOLLOW).is_ok();
            not_kept.owners += u64::from(!owned);
            fs::utimensat(folder, hidden, &times(link), AtFlags::SYMLINK_NOFOLLOW)
        })
    }

    /// Makes `file` another name for the copy at `to`.
    pub(super) fn hard_link(&self, folder: &RelativePath, file: &Entry, to: &RelativePath) -> Result<Response, Fault> {
        let (parent, name) = to.split().ok_or(Errno::ISDIR)?;
        let (folder, parent) = (self.open_folder(folder)?, self.open_folder(&parent)?);
        let first = self.existing(parent.as_fd(), &name)?.filter(|it| describe(name.clone(), it).is_same_file(file));
        let first = first.ok_or_else(|| Fault::other("the file to link to has changed"))?;
        if self.replaceable(folder.as_fd(), &file.name)?.is_some_and(|there| is_same_inode(&there, &first)) {
            return Ok(Response::Outcomes(vec![Outcome::Unchanged]));
        }
        let link = |hidden: &str| fs::linkat(&parent, name.as_bytes(), &folder, hidden, AtFlags::empty());
        self.replace(folder.as_fd(), &file.name, link)?;
        Ok(Response::Outcomes(vec![Outcome::Made]))
    }

    fn replace(
        &self,
        folder: BorrowedFd<'_>,
        name: &Name,
        make: impl FnOnce(&str) -> Result<(), Errno>,
    ) -> Result<(), Fault> {
        let hidden = self.partial_key.derive("links").name_for(name);
        let _ = fs::unlinkat(folder, &hidden, AtFlags::empty());
        let result = make(&hidden).and_then(|()| fs::renameat(folder, &hidden, folder, name.as_bytes()));
        // A rename onto another name of the same file leaves both.
        let _ = fs::unlinkat(folder, &hidden, AtFlags::empty());
        Ok(result?)
    }
}
