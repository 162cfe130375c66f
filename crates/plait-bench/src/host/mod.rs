//! A host, as the controller sees it. Every host runs an agent, so tools need not know where it is.

pub mod agent;
mod child;
mod cores;
mod machine;
mod protocol;
pub mod ssh;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, ChildStdout, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use plait_lab::Usage;
use serde::de::DeserializeOwned;

use crate::interrupt;
use crate::message::skip;
use crate::workloads::Workload;
pub(crate) use protocol::command;
pub use protocol::{Command, CoreSample, Facts, Output};
use protocol::{ExitReport, GREETING, Request};

/// How long a server may take to start, or a small command to end.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest that a wait goes without looking for Ctrl-C.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Clones share one agent, which exits when the last is dropped.
#[derive(Clone)]
pub struct Host(Rc<Connection>);

struct Connection {
    role: String,
    facts: Facts,
    agent: RefCell<Agent>,
    lost: Cell<bool>,
    made: RefCell<HashSet<String>>,
    undo: RefCell<HashMap<&'static str, Command>>,
}

struct Agent {
    process: process::Child,
    answers: BufReader<ChildStdout>,
    stderr: File,
}

impl Host {
    /// This machine, as it is or inside one of the lab's namespaces.
    pub fn local(role: &str, namespace: Option<&plait_lab::Host>) -> Result<Self> {
        let mut command = process::Command::new(std::env::current_exe()?);
        command.arg("agent");
        Self::start(role, command, namespace)
    }

    /// Runs `command`, which must start an agent.
    fn start(role: &str, mut command: process::Command, namespace: Option<&plait_lab::Host>) -> Result<Self> {
        let stderr = tempfile::tempfile()?;
        // In a group of its own, it outlives the terminal's Ctrl-C and can be told to tidy up in order.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.try_clone()?).process_group(0);
        let mut spawn = || command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()));
        let mut process = match namespace {
            Some(namespace) => namespace.enter(spawn)?,
            None => spawn()?,
        };
        let answers = BufReader::new(process.stdout.take().expect("it was piped"));
        let mut agent = Agent { process, answers, stderr };
        let facts = loop {
            let line = agent.line()?;
            if let Some((_, facts)) = line.split_once(GREETING) {
                break serde_json::from_str(facts)?;
            }
            ensure!(
                !line.contains("plait-bench agent "),
                "its plait-bench is not version {}",
                env!("CARGO_PKG_VERSION")
            );
        };
        let (lost, made, undo) = Default::default();
        Ok(Self(Rc::new(Connection { role: role.to_owned(), facts, agent: agent.into(), lost, made, undo })))
    }

    pub fn role(&self) -> &str {
        &self.0.role
    }

    pub fn facts(&self) -> &Facts {
        &self.0.facts
    }

    pub fn is_lost(&self) -> bool {
        self.0.lost.get()
    }

    pub fn shares_machine_with(&self, other: &Self) -> bool {
        self.facts().boot_id == other.facts().boot_id
    }

    pub fn first_cores(&self, count: u64) -> Result<Vec<usize>> {
        let cores = &self.facts().cores;
        match cores.get(..count as usize) {
            Some(cores) => Ok(cores.to_vec()),
            None => skip(format!("it asks for more cores than the {} that there are", cores.len())),
        }
    }

    /// Runs a small command that must succeed, and returns what it printed.
    pub fn run(&self, command: Command) -> Result<String> {
        Ok(self.spawn(command)?.finish(COMMAND_TIMEOUT)?.output.stdout)
    }

    pub fn spawn(&self, command: Command) -> Result<Process> {
        interrupt::check()?;
        let name = command.name().to_owned();
        Ok(Process { id: self.call(&Request::Spawn(command))?, host: self.clone(), name })
    }

    /// Starts a server, and waits until it listens on `port`.
    pub fn serve(&self, command: Command, port: u16) -> Result<Process> {
        let server = self.spawn(command)?;
        server.until("listen", || self.call(&Request::Listening(port)))?;
        Ok(server)
    }

    /// The command that does one of this program's own workloads on the host.
    pub fn workload(&self, workload: &Workload) -> Command {
        command![self.facts().program.display(), "workload"]
            .input(serde_json::to_string(workload).expect("a workload is plain data"))
    }

    pub fn run_workload<T: DeserializeOwned>(&self, workload: &Workload, timeout: Duration) -> Result<T> {
        self.spawn(self.workload(workload))?.result(timeout)
    }

    /// Starts a workload that runs until it is ended, and waits for the line that says that it is ready.
    pub fn start_workload(&self, workload: &Workload) -> Result<Process> {
        let process = self.spawn(self.workload(workload))?;
        process.until("start", || Ok(!process.output()?.stdout.is_empty()))?;
        Ok(process)
    }

    /// The agent's process id, by which `ip` can name its network namespace.
    pub fn pid(&self) -> Result<u32> {
        Ok(self.read("/proc/self/stat")?.split(' ').next().unwrap_or_default().parse()?)
    }

    pub fn has(&self, command: Command) -> Result<bool> {
        self.call(&Request::Has(command))
    }

    /// Changes a setting of the host's. The first `undo` given for it runs when the agent exits.
    pub fn change(&self, setting: &'static str, change: Command, undo: Command) -> Result<()> {
        if !self.has_changed(setting) {
            self.call::<()>(&Request::AtExit(undo.clone()))?;
            self.0.undo.borrow_mut().insert(setting, undo);
        }
        self.run(change).map(drop)
    }

    pub fn has_changed(&self, setting: &str) -> bool {
        self.0.undo.borrow().contains_key(setting)
    }

    pub fn restore(&self, setting: &str) -> Result<()> {
        let Some(undo) = self.0.undo.borrow_mut().remove(setting) else { return Ok(()) };
        self.run(undo).map(drop)
    }

    pub fn free_port(&self) -> Result<u16> {
        self.call(&Request::FreePort)
    }

    /// The path of `name` in the agent's folder.
    pub fn path(&self, name: &str) -> String {
        self.facts().folder.join(name).display().to_string()
    }

    /// The path of `name` in the agent's folder in memory.
    pub fn memory_path(&self, name: &str) -> String {
        self.facts().memory.join(name).display().to_string()
    }

    /// Writes a private file in the agent's folder, and returns its path.
    pub fn write(&self, name: &str, text: impl Into<String>) -> Result<String> {
        self.call::<()>(&Request::Write { path: self.path(name).into(), text: text.into() })?;
        Ok(self.path(name))
    }

    pub fn read(&self, path: impl Into<PathBuf>) -> Result<String> {
        self.call(&Request::Read(path.into()))
    }

    /// The path of a file in memory, named for its size, that holds that much of the test payload.
    pub fn payload(&self, size: u64) -> Result<String> {
        let path = self.memory_path(&size.to_string());
        self.once(&path, || self.call(&Request::Fill { path: path.clone().into(), size }))?;
        Ok(path)
    }

    /// Calls `make` unless it has already succeeded on this host under the same `name`.
    pub fn once(&self, name: &str, make: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.0.made.borrow().contains(name) {
            make()?;
            self.0.made.borrow_mut().insert(name.to_owned());
        }
        Ok(())
    }

    pub fn start_sampling(&self, interval: Duration) -> Result<()> {
        self.call(&Request::StartSampling(interval))
    }

    pub fn stop_sampling(&self) -> Result<Vec<CoreSample>> {
        self.call(&Request::StopSampling)
    }

    pub fn machine(&self) -> Result<Vec<(String, String)>> {
        self.call(&Request::Machine)
    }

    fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let line = self.0.agent.borrow_mut().exchange(serde_json::to_string(request)?);
        self.0.lost.set(self.is_lost() || line.is_err());
        let line = line.with_context(|| format!("lost the {}", self.role()))?;
        serde_json::from_str::<Result<T, String>>(&line)?.map_err(|error| anyhow!("{error}"))
    }
}

impl Agent {
    fn exchange(&mut self, request: String) -> Result<String> {
        // If the agent has gone, its standard error explains more than the broken pipe does.
        if let Some(input) = &mut self.process.stdin {
            _ = input.write_all((request + "\n").as_bytes());
        }
        self.line()
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            let status = self.process.wait()?;
            self.stderr.rewind()?;
            bail!("{} ({status})", last_lines(&io::read_to_string(&self.stderr)?));
        }
        Ok(line)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Waiting closes its input, on which it cleans up and exits.
        _ = self.process.wait();
    }
}

/// A process on a host. Dropping it ends it, and all that it started.
pub struct Process {
    host: Host,
    id: u32,
    name: String,
}

pub struct Finished {
    pub output: Output,
    pub elapsed: Duration,
    pub cpu: Duration,
}

impl Process {
    /// Waits for it to succeed.
    pub fn finish(self, timeout: Duration) -> Result<Finished> {
        let Some(exit) = self.wait(timeout)? else {
            return Err(self.failure(&format!("did not end within {}", humantime::format_duration(timeout))));
        };
        if let Some(failure) = exit.failure {
            return Err(self.failure(&failure));
        }
        Ok(Finished { output: self.output()?, elapsed: exit.elapsed, cpu: self.usage()?.cpu })
    }

    /// Waits for a workload to succeed, and returns its result.
    pub fn result<T: DeserializeOwned>(self, timeout: Duration) -> Result<T> {
        let printed = self.finish(timeout)?.output.stdout;
        // A provider that the workload loaded may have printed too.
        Ok(serde_json::from_str(printed.lines().last().unwrap_or_default())?)
    }

    /// What it has printed when it ends, however it does, or after `time`.
    pub fn output_within(self, time: Duration) -> Result<Output> {
        self.wait(time)?;
        self.output()
    }

    /// Sends it SIGINT after `time`, unless it has ended by then.
    pub fn interrupt_after(&self, time: Duration) -> Result<()> {
        self.wait(time)?;
        self.host.call(&Request::Interrupt(self.id))
    }

    /// Waits until `ready` holds. It fails, with the end of its output, if the process ends or never does `what`.
    pub fn until(&self, what: &str, mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while !ready()? {
            self.survives((started.elapsed() / 8).clamp(Duration::from_millis(2), POLL_INTERVAL))?;
            if started.elapsed() > COMMAND_TIMEOUT {
                return Err(self.failure(&format!("did not {what} within {} s", COMMAND_TIMEOUT.as_secs())));
            }
        }
        Ok(())
    }

    /// Fails if a server has ended.
    pub fn check_alive(&self) -> Result<()> {
        self.survives(Duration::ZERO)
    }

    fn survives(&self, time: Duration) -> Result<()> {
        match self.wait(time)? {
            Some(exit) => Err(self.failure(exit.failure.as_deref().unwrap_or("ended"))),
            None => Ok(()),
        }
    }

    pub fn output(&self) -> Result<Output> {
        self.host.call(&Request::Output(self.id))
    }

    pub fn usage(&self) -> Result<Usage> {
        self.host.call(&Request::Usage(self.id))
    }

    fn wait(&self, timeout: Duration) -> Result<Option<ExitReport>> {
        let deadline = Instant::now() + timeout;
        loop {
            interrupt::check()?;
            let left = deadline.saturating_duration_since(Instant::now());
            let wait = Request::Wait { id: self.id, timeout: left.min(POLL_INTERVAL) };
            let exit: Option<ExitReport> = self.host.call(&wait).with_context(|| self.name.clone())?;
            if exit.is_some() || left <= POLL_INTERVAL {
                return Ok(exit);
            }
        }
    }

    fn failure(&self, what: &str) -> anyhow::Error {
        let words = self.output().map(|output| output.tail()).unwrap_or_default();
        anyhow!("{} {what}{}{words}", self.name, if words.is_empty() { "" } else { ": " })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.host.call::<()>(&Request::End(self.id));
    }
}

impl Output {
    /// The end of what a program printed, where the cause of a failure usually is.
    pub fn tail(&self) -> String {
        last_lines(if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr })
    }
}

fn last_lines(text: &str) -> String {
    let lines = text.lines().rev().map(str::trim).filter(|line| !line.is_empty()).take(4);
    let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(300).collect::<String>();
    let mut lines: Vec<_> = lines.map(printable).collect();
    lines.reverse();
    lines.join(" | ")
}
