//! A program that runs on a host.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use crate::{Host, PATIENCE, within};

/// The longest that [`Host::run`] and [`Host::attempt`] wait. [`Host::spawn`] has no limit.
const LONGEST_COMMAND: Duration = Duration::from_secs(120);

/// A running or finished program. Dropping it kills the program and its process group.
pub struct Process {
    /// Reaped only on drop, so that no other process can take its id while we may still signal it.
    child: Child,
    name: String,
    stdout: File,
    stderr: File,
    _host: Host,
}

/// What a process has used so far. Its children are not counted.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
    pub descriptors: usize,
    pub threads: u64,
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
        Process::start(self, command, input)?.finish(LONGEST_COMMAND)
    }

    /// Starts a program in the background, and keeps its output in memory.
    pub fn spawn(&self, command: Command) -> Result<Process> {
        Process::start(self, command, "")
    }
}

impl Process {
    pub(crate) fn start(host: &Host, mut command: Command, input: &str) -> Result<Self> {
        let (stdin, stdout, stderr) = (memory_file()?, memory_file()?, memory_file()?);
        stdin.write_all_at(input.as_bytes(), 0)?;
        command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let name = format!("{command:?}");
        Ok(Self { child: host.spawn_child(command)?, name, stdout, stderr, _host: host.clone() })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        use std::os::unix::process::ExitStatusExt;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let ended = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).ok()??;
        ended.exit_status().map(|code| code << 8).or(ended.terminating_signal()).map(ExitStatus::from_raw)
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

    /// Sends `signal` and waits for the program to end.
    pub fn stop(&self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait(PATIENCE)
    }

    pub fn wait(&self, limit: Duration) -> Result<ExitStatus> {
        within(limit, &format!("{} ends", self.name), || Ok(!self.is_running()))?;
        self.exit_status().context("the program has no exit status")
    }

    /// Waits for the program to end, and returns all that it wrote.
    pub fn finish(self, limit: Duration) -> Result<Output> {
        let status = self.wait(limit).with_context(|| self.stderr())?;
        Ok(Output { status, stdout: contents(&self.stdout), stderr: contents(&self.stderr) })
    }

    pub fn usage(&self) -> Result<Usage> {
        let folder = format!("/proc/{}", self.id());
        let status = fs::read_to_string(format!("{folder}/status"))?;
        let field = |name: &str| -> Result<u64> {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            Ok(value.with_context(|| format!("{} has ended", self.name))?.parse()?)
        };
        // The name in brackets may hold spaces. User and system time are the 12th and 13th fields after it.
        let stat = fs::read_to_string(format!("{folder}/stat"))?;
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        let ticks = times.map(str::parse::<u32>).sum::<Result<u32, _>>()?;
        Ok(Usage {
            cpu: Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32,
            resident_bytes: field("VmRSS:")? * 1024,
            peak_resident_bytes: field("VmHWM:")? * 1024,
            descriptors: fs::read_dir(format!("{folder}/fd"))?.count(),
            threads: field("Threads:")?,
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn memory_file() -> Result<File> {
    let file = memfd_create("plait-lab", MemfdFlags::CLOEXEC)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file.into())
}

/// Reads without moving the position, which the child shares.
fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    let read = file.read_at(&mut bytes, 0).unwrap_or(0);
    bytes.truncate(read);
    bytes
}
