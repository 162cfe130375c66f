//! Gives up what the daemon and the proxy do not need.
//!
//! Capabilities belong to a thread, so a process confines itself before it starts one.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::ptr;

use rustix::{
    process::{
        DumpableBehavior, Resource, Rlimit, geteuid, getrlimit, parent_process_death_signal, set_dumpable_behavior,
        set_parent_process_death_signal, setrlimit,
    },
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set, set_capabilities,
        set_keep_capabilities, set_no_new_privs,
    },
};

const NETWORKING: CapabilitySet =
    CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW).union(CapabilitySet::NET_BIND_SERVICE);
const LISTENING: CapabilitySet = CapabilitySet::NET_BIND_SERVICE;
const FILE_ACCESS: CapabilitySet = CapabilitySet::DAC_READ_SEARCH.union(CapabilitySet::DAC_OVERRIDE);

/// The user and the group `nobody`, on a host that does not list them.
const OVERFLOW_ID: u32 = 65_534;

/// Keeps the networking capabilities alone, for this process and whatever it runs, and forbids core dumps.
pub fn confine() -> io::Result<()> {
    limit_bounding_set(NETWORKING)?;
    keep_only(NETWORKING)
}

/// As [`confine`], but keeps the capabilities that open other users' files and sockets.
pub fn confine_to_file_access() -> io::Result<()> {
    limit_bounding_set(FILE_ACCESS)?;
    keep_only(FILE_ACCESS)
}

/// Whether [`confine_to_listening`] would take any right away.
pub fn exceeds_listening() -> io::Result<bool> {
    Ok(geteuid().is_root() || !LISTENING.contains(capabilities(None)?.permitted))
}

/// As [`confine`], but keeps only the right to listen on low ports. Root also becomes `user`, or else `nobody`, since it
/// owns the system's files even with no capability.
pub fn confine_to_listening(user: &CStr) -> io::Result<()> {
    limit_bounding_set(LISTENING)?;
    let switched = if geteuid().is_root() { switch_user(user) } else { Ok(()) };
    keep_only(LISTENING)?;
    match switched {
        // A container or a user namespace may have no other user.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EINVAL)) => {
            tracing::warn!(%error, "cannot change to another user; running as root with no capability but to listen");
            Ok(())
        }
        switched => switched,
    }
}

fn limit_bounding_set(kept: CapabilitySet) -> io::Result<()> {
    if capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        for capability in all.filter(|capability| !kept.contains(*capability)) {
            match remove_capability_from_bounding_set(capability) {
                // Past the last capability that this kernel knows.
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed?,
            }
        }
    }
    Ok(())
}

fn keep_only(wanted: CapabilitySet) -> io::Result<()> {
    let held = capabilities(None)?;
    let kept = held.permitted & wanted;
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: held.inheritable & kept })?;
    set_no_new_privs(true)?;
    // The limit does not hold for a core that is piped to a program, and the flag does.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// The calling thread keeps its permitted capabilities.
#[allow(unsafe_code)]
fn switch_user(name: &CStr) -> io::Result<()> {
    let (user, group) = find_user(name).or_else(|| find_user(c"nobody")).unwrap_or((OVERFLOW_ID, OVERFLOW_ID));
    // A change of user clears this, and a supervisor may count on it.
    let death_signal = parent_process_death_signal()?;
    set_keep_capabilities(true)?;
    // SAFETY: an empty list of groups is not read. Unlike the system calls, these change every thread.
    let switched =
        unsafe { libc::setgroups(0, ptr::null()) == 0 && libc::setgid(group) == 0 && libc::setuid(user) == 0 };
    let outcome = if switched { Ok(()) } else { Err(io::Error::last_os_error()) };
    set_keep_capabilities(false)?;
    set_parent_process_death_signal(death_signal)?;
    outcome
}

/// A user's number, and that of their group.
#[allow(unsafe_code)]
fn find_user(name: &CStr) -> Option<(libc::uid_t, libc::gid_t)> {
    let (mut entry, mut strings, mut found) = (MaybeUninit::uninit(), [0; 4096], ptr::null_mut());
    // SAFETY: each pointer is valid for the call, which leaves `found` null or pointing to the entry that it filled.
    unsafe {
        libc::getpwnam_r(name.as_ptr(), entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        found.as_ref().map(|entry| (entry.pw_uid, entry.pw_gid))
    }
}

/// Raises the limit on open files as far as it goes, since the usual 1,024 is too few for a hub, a proxy or a wide
/// copy. Returns the limit now in force, if there is one.
pub fn raise_descriptor_limit() -> Option<u64> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
    getrlimit(Resource::Nofile).current
}
