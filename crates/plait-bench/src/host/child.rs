//! A process that the agent started, together with all that it starts.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::unistd;
use rustix::fs::Access;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group};

use super::cores;
use super::protocol::{Command, Exit, Output, Usage};

/// The most that a command may print on each of its outputs.
const MOST_OUTPUT: u64 = 64 << 20;
/// How long a process has to tidy up before it is killed.
const GRACE: Duration = Duration::from_secs(2);

pub struct Child {
    process: process::Child,
    outputs: [File; 2],
    exited: Receiver<Exit>,
    exit: Option<Exit>,
}

impl Child {
    pub fn spawn(command: &Command) -> Result<Self> {
        let outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut input = tempfile::tempfile()?;
        input.write_all(command.input.as_bytes())?;
        input.rewind()?;
        let mut builder = process::Command::new(locate(command)?);
        builder.args(&command.words[1..]).envs(&command.env).process_group(0);
        builder.stdin(input).stderr(outputs[1].try_clone()?);
        builder.stdout(if command.discard_output { Stdio::null() } else { outputs[0].try_clone()?.into() });

        let started = Instant::now();
        let process = cores::pinned(&command.cores, || builder.spawn())?;
        let process = process.with_context(|| format!("cannot run {}", command.name()))?;
        let pid = Pid::from_child(&process);
        let (sender, exited) = mpsc::channel();
        thread::spawn(move || {
            // Left unreaped, it keeps its CPU clock readable and its group's number from being reused.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let status = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
            let Ok(Some(status)) = status else { return };
            let failure = match status.exit_status() {
                Some(0) => None,
                Some(code) => Some(format!("exited with status {code}")),
                None => Some(format!("was killed by signal {}", status.terminating_signal().unwrap_or_default())),
            };
            _ = sender.send(Exit { failure, elapsed: started.elapsed() });
        });
        Ok(Self { process, outputs, exited, exit: None })
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn wait(&mut self, up_to: Duration) -> Result<Option<Exit>> {
        if self.exit.is_none() {
            self.exit = self.exited.recv_timeout(up_to).ok();
        }
        for output in &self.outputs {
            ensure!(output.metadata()?.len() <= MOST_OUTPUT, "it printed more than {} MiB", MOST_OUTPUT >> 20);
        }
        Ok(self.exit.clone())
    }

    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    pub fn output(&self) -> Result<Output> {
        let text = |file: &File| -> Result<String> {
            let mut bytes = vec![0; file.metadata()?.len().min(MOST_OUTPUT) as usize];
            file.read_exact_at(&mut bytes, 0)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Output { stdout: text(&self.outputs[0])?, stderr: text(&self.outputs[1])? })
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut total = Usage::default();
        let all = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let leader = unistd::Pid::from_raw(self.id() as i32);
        let group = all.map(unistd::Pid::from_raw).filter(|&pid| unistd::getpgid(Some(pid)) == Ok(leader));
        for usage in group.filter_map(usage_of) {
            total.cpu += usage.cpu;
            total.peak_bytes += usage.peak_bytes;
            total.catches_interrupt |= usage.catches_interrupt;
        }
        Ok(total)
    }

    fn signal(&self, signal: Signal) {
        _ = kill_process_group(Pid::from_child(&self.process), signal);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        _ = self.wait(GRACE);
        self.signal(Signal::KILL);
        _ = self.process.wait();
    }
}

fn usage_of(pid: unistd::Pid) -> Option<Usage> {
    // The clock counts nanoseconds. /proc counts ticks, too coarse for short runs, but alone knows of reaped children.
    let own = nix::time::clock_getcpuclockid(pid).ok()?.now().ok()?;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(") ")?.1.split(' ');
    let ticks: f64 = fields.skip(13).take(2).filter_map(|field| field.parse::<f64>().ok()).sum();
    let reaped = Duration::from_secs_f64(ticks / rustix::param::clock_ticks_per_second() as f64);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    let peak_bytes = 1024 * field("VmHWM:").and_then(|kib| kib.parse().ok()).unwrap_or(0);
    let caught = field("SigCgt:").and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    let catches_interrupt = caught & (1 << (Signal::INT.as_raw() - 1)) != 0;
    Some(Usage { cpu: Duration::from(own) + reaped, peak_bytes, catches_interrupt })
}

/// Finds a command's program. Unless the command sets PATH itself, `plait` is the one beside this program.
pub fn locate(command: &Command) -> Result<PathBuf> {
    let program = command.words.first().context("the command is empty")?;
    let mut folders = Vec::new();
    if program.contains('/') {
        folders.push(PathBuf::new());
    } else {
        let own_path = command.env.get("PATH").map(OsString::from);
        if program == "plait" && own_path.is_none() {
            folders.extend(env::current_exe()?.parent().map(PathBuf::from));
        }
        folders.extend(env::split_paths(&own_path.or_else(|| env::var_os("PATH")).unwrap_or_default()));
        folders.extend(["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    }
    let runnable = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    let found = folders.iter().map(|folder| folder.join(program)).find(runnable);
    found.with_context(|| format!("the program {program} is missing"))
}
