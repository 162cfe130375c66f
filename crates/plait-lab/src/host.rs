//! A host: a network namespace, and the thread that lives in it.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, mpsc};
use std::{fmt, panic, thread};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::{ffi, isolate};

/// A handle to one host. The host, and every program started on it, ends with the last clone or with this process.
#[derive(Clone)]
pub struct Host(Arc<Shared>);

struct Shared {
    name: String,
    namespace: Option<File>,
    /// Work for the spawner thread. Programs are spawned there because the kernel kills them when that thread ends.
    tasks: mpsc::Sender<Box<dyn FnOnce() + Send>>,
}

impl Host {
    /// A host with only its loopback interface, which is up, and forwarding off. Needs root, or [`isolate()`].
    pub fn new(name: &str) -> Result<Self> {
        let host = Self::start(name, || {
            ffi::unshare(UnshareFlags::NEWNET).context("cannot make a network namespace")?;
            Ok(Some(File::open("/proc/thread-self/ns/net")?))
        })?;
        host.set_up("lo", true)?;
        // A new namespace copies these from the machine's own.
        for key in ["ip_forward", "conf.all.rp_filter", "conf.default.rp_filter"] {
            host.sysctl(&format!("net.ipv4.{key}"), "0")?;
        }
        if Path::new("/proc/sys/net/ipv6").exists() {
            host.sysctl("net.ipv6.conf.default.accept_dad", "0")?;
            host.sysctl("net.ipv6.conf.default.router_solicitations", "0")?;
        }
        Ok(host)
    }

    /// This machine as it is, for sites on loopback. It needs no privilege, and refuses any change to its network.
    pub fn local(name: &str) -> Result<Self> {
        Self::start(name, || Ok(None))
    }

    fn start(name: &str, enter: fn() -> Result<Option<File>>) -> Result<Self> {
        let (tasks, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let (entered, outcome) = mpsc::channel();
        thread::Builder::new().name(format!("host-{name}")).spawn(move || {
            if entered.send(enter()).is_ok() {
                queue.into_iter().for_each(|task| task());
            }
        })?;
        Ok(Self(Arc::new(Shared { name: name.to_owned(), namespace: outcome.recv()??, tasks })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Runs `work` on a new thread inside this host. Sockets that it opens and threads that it starts stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            if let Some(namespace) = &self.0.namespace {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            }
            work()
        };
        let outcome = thread::scope(|scope| scope.spawn(inside).join());
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)).with_context(|| format!("on {self}"))
    }

    /// Starts a program in a process group of its own, with the standard streams that `command` names. The caller
    /// reaps it.
    pub fn spawn_child(&self, mut command: Command) -> Result<Child> {
        ffi::die_with_spawner(command.process_group(0));
        self.on_spawner_thread(move || {
            command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
        })
    }

    /// Sets a sysctl under `net.`, named with dots.
    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        self.namespace()?;
        ensure!(key.starts_with("net."), "{key} would change the whole machine");
        let file = Path::new("/proc/sys").join(key.replace('.', "/"));
        self.enter(|| fs::write(file, value).with_context(|| format!("cannot set {key} to {value}")))
    }

    /// Shows `file` in place of `target`, such as /etc/hosts, to the programs started on this host from now on.
    pub fn cover(&self, target: impl Into<PathBuf>, file: impl Into<PathBuf>) -> Result<()> {
        let (target, file) = (target.into(), file.into());
        self.on_spawner_thread(move || {
            ffi::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
            isolate::keep_mounts_private()?;
            rustix::mount::mount_bind(&file, &target).with_context(|| format!("cannot cover {}", target.display()))
        })
    }

    /// Simulates a kernel without IPv6, for the programs started on this host from now on.
    pub fn remove_ipv6(&self) -> Result<()> {
        if Path::new("/proc/sys/net/ipv6").exists() {
            self.sysctl("net.ipv6.conf.all.disable_ipv6", "1")?;
        }
        self.on_spawner_thread(|| ffi::refuse_ipv6_sockets().context("cannot filter system calls"))
    }

    /// The namespace. Whatever changes a host's network asks for it first, which keeps [`Host::local`] untouched.
    pub(crate) fn namespace(&self) -> Result<BorrowedFd<'_>> {
        let namespace = self.0.namespace.as_ref();
        Ok(namespace.with_context(|| format!("{self} is this machine, whose network the lab leaves alone"))?.as_fd())
    }

    fn on_spawner_thread<T: Send + 'static>(&self, task: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (done, outcome) = mpsc::channel();
        // Should the thread be gone, the task is dropped with `done`, and `recv` reports it.
        let _ = self.0.tasks.send(Box::new(move || drop(done.send(task()))));
        outcome.recv()?.with_context(|| format!("on {self}"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
