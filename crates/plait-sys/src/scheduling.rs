//! How the kernel schedules a thread.

#![allow(unsafe_code)]

use std::io;

/// Has this thread wait, when it is woken, for the one that is running on its core. Its share of the time stays the same.
pub fn never_preempt() -> io::Result<()> {
    // SAFETY: zeros are a valid `sched_param`, and the only priority of this policy. It outlives the call.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
