//! A process that this one starts, and that the service manager adopts at once.
//!
//! systemd waits only for a main process that was its own child when it was named. Any other it kills as soon as it has
//! asked it to stop.

use std::{
    io::{self, Read},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::Command,
};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::io::{Interest, unix::AsyncFd};

pub struct Orphan {
    id: Pid,
    handle: AsyncFd<OwnedFd>,
}

impl Orphan {
    #[expect(unsafe_code, reason = "the standard library cannot fork twice")]
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (mut from_parent, to_us) = io::pipe()?;
        let leave_child = move || {
            // SAFETY: this process has one thread, and both sides go on to make only async-signal-safe calls.
            match unsafe { libc::fork() } {
                -1 => Err(io::Error::last_os_error()),
                0 => Ok(()),
                child => {
                    _ = rustix::io::write(&to_us, &child.to_ne_bytes());
                    // SAFETY: it takes no pointer, and runs no handler.
                    unsafe { libc::_exit(0) }
                }
            }
        };
        // SAFETY: the closure allocates nothing and takes no lock.
        unsafe { command.pre_exec(leave_child) }.spawn()?.wait()?;
        drop(command);
        let mut id = [0; 4];
        from_parent.read_exact(&mut id)?;
        let id = Pid::from_raw(i32::from_ne_bytes(id)).ok_or(io::ErrorKind::InvalidData)?;
        let handle = pidfd_open(id, PidfdFlags::empty())?;
        // SAFETY: it owns the descriptor, and nothing replaces that.
        Ok(Self { id, handle: unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }? })
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    pub async fn ended(&self) {
        _ = self.handle.readable().await;
    }

    pub fn kill(&self) {
        _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, process, time::Duration};

    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn it_is_not_a_child_and_its_end_is_still_seen() {
        let mut sleep = Command::new("sleep");
        sleep.arg("60");
        let orphan = Orphan::spawn(sleep).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", orphan.id().as_raw_nonzero())).unwrap();
        let is_running = timeout(Duration::from_millis(20), orphan.ended()).await.is_err();
        orphan.kill();
        assert!(is_running && !status.contains(&format!("PPid:\t{}\n", process::id())), "{status}");
        timeout(Duration::from_secs(20), orphan.ended()).await.unwrap();
    }

    #[tokio::test]
    async fn a_missing_program_is_an_error() {
        assert_eq!(Orphan::spawn(Command::new("/nonexistent")).err().unwrap().kind(), io::ErrorKind::NotFound);
    }
}
