//! Extended attributes. Only those that a file's owner could set are copied: `user.*` and POSIX ACLs. The others grant
//! privileges, as `security.capability` does, and no peer is trusted with that.

use std::os::fd::BorrowedFd;

use rustix::buffer::{SpareCapacity, spare_capacity};
use rustix::fs::{self, Mode, Stat, XattrFlags};
use rustix::io::Errno;

use crate::Text;
use crate::copy::entry::{Metadata, Xattr};

/// For the names and values of one file. It is also the kernel's limit on one value, and on the list of names.
const MAX_BYTES: usize = 64 * 1024;

pub fn read(file: BorrowedFd<'_>, into: &mut Metadata) {
    let names = match fetch(|buffer| fs::flistxattr(file, buffer)) {
        Ok(names) => names,
        Err(errno) => return into.unlisted_xattrs = errno != Errno::NOTSUP,
    };
    let mut total = 0;
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && !belongs_to_the_host(name)) {
        let value = is_copied(name).then(|| get(file, name)).flatten();
        match value.filter(|value| total + name.len() + value.len() <= MAX_BYTES) {
            Some(value) => {
                total += name.len() + value.len();
                into.xattrs.push(Xattr { name: Text(name.to_vec()), value });
            }
            None => into.unlisted_xattrs = true,
        }
    }
}

/// Whether the file now has all that its source has. The caller sets its mode afterwards.
pub fn set(file: BorrowedFd<'_>, stat: &Stat, like: &Metadata) -> bool {
    let mut complete = !like.unlisted_xattrs;
    for Xattr { name, value } in &like.xattrs {
        let attempt = || fs::fsetxattr(file, &name.0[..], value, XattrFlags::empty());
        // A `user.*` attribute needs the right to write, which the file's mode or an ACL may have taken.
        let as_writer = || fs::fchmod(file, Mode::from_raw_mode(stat.st_mode) | Mode::WUSR).and_then(|()| attempt());
        complete &= is_copied(&name.0)
            && attempt().or_else(|errno| if errno == Errno::ACCESS { as_writer() } else { Err(errno) }).is_ok();
    }
    complete
}

pub fn has_all(file: BorrowedFd<'_>, like: &Metadata) -> bool {
    like.xattrs.iter().all(|Xattr { name, value }| is_copied(&name.0) && get(file, &name.0).as_ref() == Some(value))
}

pub fn get(file: BorrowedFd<'_>, name: &[u8]) -> Option<Vec<u8>> {
    fetch(|buffer| fs::fgetxattr(file, name, buffer)).ok()
}

fn fetch(call: impl Fn(SpareCapacity<'_, u8>) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let mut buffer = Vec::with_capacity(MAX_BYTES);
    call(spare_capacity(&mut buffer))?;
    buffer.shrink_to_fit();
    Ok(buffer)
}

fn is_copied(name: &[u8]) -> bool {
    matches!(name, b"system.posix_acl_access" | b"system.posix_acl_default")
        || name.starts_with(b"user.") && !belongs_to_the_host(name)
}

/// These describe a file's place, and the destination has its own.
fn belongs_to_the_host(name: &[u8]) -> bool {
    name == b"security.selinux" || name.starts_with(b"user.plait.") || name.starts_with(b"user.overlay.")
}
