//! Gives a whole process what the lab needs, and a place for files that vanishes with it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use crate::ffi;

/// A folder that every Linux has and no program is run from, so that covering it hides nothing we need.
const SCRATCH: &str = "/dev/shm";

/// Lets this process make [`Host`](crate::Host)s: where it lacks the privilege, it becomes root of a user namespace of
/// its own. From then on the folders of [`Site`](crate::Site)s are in a private file system in memory.
///
/// Call it before starting any thread: the kernel gives no user namespace to a process that has several.
pub fn isolate() -> Result<()> {
    if ffi::unshare(UnshareFlags::NEWNS).is_err() {
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        ffi::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).context("cannot make a user namespace")?;
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/uid_map", format!("0 {user} 1")))
            .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {group} 1")))
            .context("cannot become root of a user namespace")?;
    }
    keep_mounts_private()?;
    mount("plait-lab", SCRATCH, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None)
        .with_context(|| format!("cannot mount a private {SCRATCH}"))?;
    // It fails only if a folder was chosen before, which then stands.
    let _ = tempfile::env::override_temp_dir(Path::new(SCRATCH));
    Ok(())
}

/// A new mount namespace still passes its mounts on to the old one, until it is told not to.
pub(crate) fn keep_mounts_private() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("cannot make mounts private")
}
