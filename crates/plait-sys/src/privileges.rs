//! Gives up what the daemon does not need.

use std::io;

use rustix::{
    process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set, set_capabilities,
        set_no_new_privs,
    },
};

const NETWORKING: CapabilitySet =
    CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW).union(CapabilitySet::NET_BIND_SERVICE);

/// Keeps the networking capabilities alone, for this process and whatever it runs, and forbids core dumps.
///
/// Capabilities belong to a thread, so call this before starting one.
pub fn confine() -> io::Result<()> {
    let held = capabilities(None)?;
    if held.effective.contains(CapabilitySet::SETPCAP) {
        let all = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        for capability in all.filter(|capability| !NETWORKING.contains(*capability)) {
            match remove_capability_from_bounding_set(capability) {
                // Past the last capability that this kernel knows.
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed?,
            }
        }
    }
    let kept = held.permitted & NETWORKING;
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: held.inheritable & kept })?;
    set_no_new_privs(true)?;
    // The limit does not hold for a core that is piped to a program, and the flag does.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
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
