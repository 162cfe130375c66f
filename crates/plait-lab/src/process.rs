//! A program that runs on a host.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};
use serde::{Deserialize, Serialize};

use crate::{Host, WAIT_TIMEOUT};

/// The longest that [`Host::run`] and [`Host::attempt`] wait. [`Host::spawn`] has no timeout.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);

/// A running or finished program. Dropping it kills the program and its process group.
pub struct Process {
    /// Reaped only on drop, so that no other process can take its id while we may still signal it, and its CPU
    /// clock stays readable.
    child: Child,
    name: String,
    stdout: File,
    stderr: File,
    /// Set by a thread that waits for the program, so that its time is exact however seldom anyone looks.
    ended: Arc<(Mutex<Option<Termination>>, Condvar)>,
    _host: Host,
}

/// How a program ended, and how long it ran.
#[derive(Clone, Copy, Debug)]
pub struct Termination {
    pub status: ExitStatus,
    pub elapsed: Duration,
}

/// What a program and its process group have used so far. Once it has ended, only `cpu` has a meaning.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
    pub descriptors: usize,
    pub threads: u64,
    /// Whether one of them has a handler for SIGINT yet.
    pub catches_interrupt: bool,
}

impl Host {
    /// Runs a program to its end and returns its standard output. It is an error if the program fails.
    pub fn run(&self, command: Command) -> Result<String> {
        self.run_with_input(command, "")
    }

    pub fn run_with_input(&self, command: Command, input: &str) -> Result<String> {
        let shown = format!("{command:?}");
        let Output { status, stdout, stderr } = self.attempt(command, input)?;
        ensure!(status.success(), "on {self}, {shown} ended with {status}: {}", String::from_utf8_lossy(&stderr));
        Ok(String::from_utf8_lossy(&stdout).into_owned())
    }

    /// Runs a program to its end, whatever its exit status.
    pub fn attempt(&self, command: Command, input: &str) -> Result<Output> {
        Process::start(self, command, input, true)?.finish(COMMAND_TIMEOUT)
    }

    /// Starts a program in the background, and keeps its output.
    pub fn spawn(&self, command: Command) -> Result<Process> {
        Process::start(self, command, "", true)
    }
}

impl Process {
    /// Starts a program that reads `input`. Without `keep_stdout`, its standard output goes to /dev/null.
    pub fn start(host: &Host, mut command: Command, input: &str, keep_stdout: bool) -> Result<Self> {
        let (stdin, stdout, stderr) = (unnamed_file()?, unnamed_file()?, unnamed_file()?);
        stdin.write_all_at(input.as_bytes(), 0)?;
        command.stdin(stdin).stderr(stderr.try_clone()?);
        command.stdout(if keep_stdout { stdout.try_clone()?.into() } else { Stdio::null() });
        let (name, started) = (format!("{command:?}"), Instant::now());
        let child = host.spawn_child(command)?;
        let process = Self { child, name, stdout, stderr, ended: Arc::default(), _host: host.clone() };
        let (pid, ended) = (Pid::from_child(&process.child), Arc::clone(&process.ended));
        thread::Builder::new().name("wait".to_owned()).spawn(move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let Ok(Some(end)) = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options)) else { return };
            let status = end.exit_status().map(|code| code << 8).or(end.terminating_signal()).map(ExitStatus::from_raw);
            *ended.0.lock().expect("no holder panics") =
                status.map(|status| Termination { status, elapsed: started.elapsed() });
            ended.1.notify_all();
        })?;
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&self) -> bool {
        self.termination(Duration::ZERO).is_none()
    }

    /// Waits up to `timeout` for the program to end.
    pub fn termination(&self, timeout: Duration) -> Option<Termination> {
        let (ended, changed) = &*self.ended;
        *changed.wait_timeout_while(ended.lock().ok()?, timeout, |ended| ended.is_none()).ok()?.0
    }

    /// The size of the longer of its two outputs.
    pub fn output_len(&self) -> u64 {
        len(&self.stdout).max(len(&self.stderr))
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stdout)).into_owned()
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr)).into_owned()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Signals the program and all that it started.
    pub fn signal_group(&self, signal: Signal) -> Result<()> {
        Ok(kill_process_group(Pid::from_child(&self.child), signal)?)
    }

    /// Sends `signal` and waits for the program to end.
    pub fn stop(&self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait(WAIT_TIMEOUT)
    }

    pub fn wait(&self, timeout: Duration) -> Result<ExitStatus> {
        Ok(self.termination(timeout).with_context(|| format!("not within {timeout:?}: {} ends", self.name))?.status)
    }

    /// Waits for the program to end, and returns all that it wrote.
    pub fn finish(self, timeout: Duration) -> Result<Output> {
        let status = self.wait(timeout).with_context(|| self.stderr())?;
        Ok(Output { status, stdout: contents(&self.stdout), stderr: contents(&self.stderr) })
    }

    /// The CPU time of the program's living threads, by their names without any number at the end. It is the
    /// scheduler's own count, and so exact for a program that is nearly idle too.
    pub fn cpu_by_thread(&self) -> Result<BTreeMap<String, Duration>> {
        let mut times = BTreeMap::<_, Duration>::new();
        for thread in fs::read_dir(format!("/proc/{}/task", self.id()))?.flatten() {
            let read = |name| fs::read_to_string(thread.path().join(name));
            let (Ok(name), Ok(counters)) = (read("comm"), read("schedstat")) else { continue };
            let name = name.trim_end_matches(|letter: char| !letter.is_alphabetic()).to_owned();
            *times.entry(name).or_default() +=
                Duration::from_nanos(counters.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(times)
    }

    pub fn usage(&self) -> Result<Usage> {
        let leader = unistd::Pid::from_raw(self.id() as i32);
        let all = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut total = Usage::default();
        for pid in all.map(unistd::Pid::from_raw).filter(|&pid| unistd::getpgid(Some(pid)) == Ok(leader)) {
            // A child may have gone since it was listed.
            let _ = total.add_process(pid);
        }
        Ok(total)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.signal_group(Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Usage {
    fn add_process(&mut self, pid: unistd::Pid) -> Result<()> {
        let (stat, status) =
            (fs::read_to_string(format!("/proc/{pid}/stat"))?, fs::read_to_string(format!("/proc/{pid}/status"))?);
        // The name in brackets may hold spaces. The 14th and 15th fields after it are the times of reaped children.
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(13).take(2);
        let ticks = times.map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        self.cpu += Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32;
        // Its own time comes from its CPU clock, because ticks are too coarse for short runs.
        self.cpu += Duration::from(nix::time::clock_getcpuclockid(pid)?.now()?);
        let field = |name, radix| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            value.and_then(|value| u64::from_str_radix(value, radix).ok()).unwrap_or(0)
        };
        self.resident_bytes += field("VmRSS:", 10) * 1024;
        self.peak_resident_bytes += field("VmHWM:", 10) * 1024;
        self.threads += field("Threads:", 10);
        self.catches_interrupt |= field("SigCgt:", 16) & (1 << (Signal::INT.as_raw() - 1)) != 0;
        self.descriptors += fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        Ok(())
    }
}

fn unnamed_file() -> Result<File> {
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

fn len(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.len())
}

/// Reads without moving the position, which the child shares.
fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; len(file) as usize];
    let read = file.read_at(&mut bytes, 0).unwrap_or(0);
    bytes.truncate(read);
    bytes
}
