//! The calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Moves the calling thread into new namespaces.
pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only a private descriptor table could invalidate what other threads own, and that is ruled out above.
    Ok(unsafe { unshare_unsafe(flags) }?)
}

/// Has the kernel kill the child when the *thread* that spawns it ends.
pub fn die_with_spawner(command: &mut Command) {
    let parent = getpid();
    let arm = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was armed.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
}

/// Makes `socket(AF_INET6, ..)` fail in the calling thread and its children, as it does on a kernel without IPv6.
pub fn refuse_ipv6_sockets() -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog};
    use std::mem::offset_of;

    let step =
        |code: u32, k: u32, skip_unless_equal: u8| sock_filter { code: code as u16, jt: 0, jf: skip_unless_equal, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_socket as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, args) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::AF_INET6 as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and the filter it points to outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
