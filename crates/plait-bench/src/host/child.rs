//! A process that the agent started for a [`Command`].

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result, ensure};
use plait_lab::{Host, Process, Signal, Termination};
use rustix::fs::Access;

use super::cores;
use super::protocol::{Command, ExitReport, Output};

/// The most that a command may print on each of its outputs.
const MAX_OUTPUT: u64 = 64 << 20;
/// How long a process has between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Child(pub Process);

impl Child {
    pub fn spawn(command: &Command) -> Result<Self> {
        let mut builder = process::Command::new(locate(command)?);
        builder.args(&command.words[1..]).envs(&command.env);
        // A host spawns from a thread of its own, which inherits the cores and passes them on.
        let host = cores::pinned(&command.cores, || Host::local("this host"))??;
        Process::start(&host, builder, &command.input, !command.discard_output).map(Self)
    }

    pub fn wait(&self, timeout: Duration) -> Result<Option<ExitReport>> {
        let ended = self.0.termination(timeout);
        self.check_output_len()?;
        let Some(Termination { status, elapsed }) = ended else { return Ok(None) };
        let failure = match status.code() {
            Some(0) => None,
            Some(code) => Some(format!("exited with status {code}")),
            None => Some(format!("was killed by signal {}", status.signal().unwrap_or_default())),
        };
        Ok(Some(ExitReport { failure, elapsed }))
    }

    pub fn output(&self) -> Result<Output> {
        self.check_output_len()?;
        Ok(Output { stdout: self.0.stdout(), stderr: self.0.stderr() })
    }

    fn check_output_len(&self) -> Result<()> {
        ensure!(self.0.output_len() <= MAX_OUTPUT, "it printed more than {} MiB", MAX_OUTPUT >> 20);
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.0.signal_group(Signal::TERM);
        self.0.termination(STOP_TIMEOUT);
    }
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
