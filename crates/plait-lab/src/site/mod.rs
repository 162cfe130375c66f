//! The real `plait` program on a host, driven as a user would drive it.

mod edit;
pub mod pair;
pub mod status;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use toml_edit::DocumentMut;

use crate::{Host, Process, Signal, WAIT_TIMEOUT, eventually};
use status::{Peer, Status};

/// A site, named after its host, with a temporary folder. Arguments given as one string are split at spaces.
pub struct Site {
    pub host: Host,
    program: PathBuf,
    daemon: Option<Process>,
    folder: TempDir,
}

impl Site {
    pub fn new(program: impl AsRef<Path>, host: &Host) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("plait-").tempdir().context("cannot make a site's folder")?;
        Ok(Self { host: host.clone(), program: program.as_ref().to_owned(), daemon: None, folder })
    }

    pub fn name(&self) -> &str {
        self.host.name()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self) -> PathBuf {
        self.folder().join("plait.toml")
    }

    /// `plait --dir FOLDER ARGUMENTS`, to be run on [`Site::host`].
    pub fn command(&self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--dir").arg(self.folder()).args(arguments);
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn run(&self, arguments: &str) -> Result<String> {
        self.host.run(self.command(arguments.split_whitespace()))
    }

    pub fn attempt(&self, arguments: &str) -> Result<Output> {
        self.host.attempt(self.command(arguments.split_whitespace()), "")
    }

    /// Makes a network with this site as its authority. `options` are those of `plait init`.
    pub fn init(&self, endpoint: &str, options: &str) -> Result<()> {
        self.run(&format!("init {} --endpoint {endpoint} {options}", self.name())).map(drop)
    }

    /// Invites `other`, which then joins. This site must be running.
    pub fn admit(&self, other: &Site, invite_options: &str, join_options: &str) -> Result<()> {
        let token = self.run(&format!("invite {} {invite_options}", other.name()))?;
        let join = other.command(["join", "-"].into_iter().chain(join_options.split_whitespace()));
        other.host.run_with_input(join, &token).map(drop)
    }

    /// Starts the daemon, and waits until it answers.
    pub fn up(&mut self) -> Result<()> {
        self.up_with(self.command(["up"]))
    }

    /// Like [`Site::up`], for a [`Site::command`] with options or variables.
    pub fn up_with(&mut self, command: Command) -> Result<()> {
        ensure!(!self.daemon.as_ref().is_some_and(Process::is_running), "{} is running already", self.name());
        self.daemon = Some(self.host.spawn(command)?);
        let daemon = self.daemon()?;
        eventually("the daemon answers", || Ok(!daemon.is_running() || self.attempt("status")?.status.success()))?;
        ensure!(daemon.is_running(), "{} did not start: {}", self.name(), daemon.stderr());
        Ok(())
    }

    /// Starts `plait up --takeover`, and waits until it is the site's process. Returns the one before it.
    pub fn take_over(&mut self) -> Result<Process> {
        let new = self.host.spawn(self.command(["up", "--takeover"]))?;
        eventually("the new process is up", || Ok(!new.is_running() || new.stderr().contains(" is up")))?;
        ensure!(new.is_running(), "{} was not taken over: {}", self.name(), new.stderr());
        self.daemon.replace(new).with_context(|| format!("{} was never started", self.name()))
    }

    /// Waits until every peer is up.
    pub fn wait(&self) -> Result<()> {
        self.run(&format!("status --wait {}s", WAIT_TIMEOUT.as_secs())).map(drop)
    }

    /// Stops the daemon with SIGTERM, after which it must exit with success.
    pub fn stop(&self) -> Result<()> {
        let status = self.daemon()?.stop(Signal::TERM)?;
        ensure!(status.success(), "{} stopped with {status}: {}", self.name(), self.log());
        Ok(())
    }

    pub fn kill(&self) -> Result<ExitStatus> {
        self.daemon()?.stop(Signal::KILL)
    }

    /// The daemon that was started last, which may have ended.
    pub fn daemon(&self) -> Result<&Process> {
        self.daemon.as_ref().with_context(|| format!("{} was never started", self.name()))
    }

    /// What that daemon has logged.
    pub fn log(&self) -> String {
        self.daemon.as_ref().map(Process::stderr).unwrap_or_default()
    }

    pub fn status(&self) -> Result<Status> {
        serde_json::from_str(&self.run("status --json")?).context("cannot read `status --json`")
    }

    /// The status of the first peer.
    pub fn peer(&self) -> Result<Peer> {
        self.status()?.peers.into_iter().next().with_context(|| format!("{} has no peer", self.name()))
    }

    /// Sets `keys`, which are lines of TOML, in one table of the file. A table in an array is chosen by its `name`, and
    /// added if it is missing: "site", "channel.data", "peer.cloud.path.lte".
    pub fn set(&self, table: &str, keys: &str) -> Result<()> {
        self.edit(|file| edit::set(file, table, keys))
    }

    /// Removes a table or a key, named as for [`Site::set`]: "channel.voice", "site.listen".
    pub fn remove(&self, item: &str) -> Result<()> {
        self.edit(|file| edit::remove(file, item))
    }

    /// Adds whole tables of TOML at the end of the file.
    pub fn append(&self, tables: &str) -> Result<()> {
        Ok(fs::write(self.file(), format!("{}\n{tables}\n", fs::read_to_string(self.file())?))?)
    }

    pub fn edit(&self, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<()> {
        let mut file = fs::read_to_string(self.file())?.parse()?;
        change(&mut file).with_context(|| format!("cannot edit the file of {}", self.name()))?;
        Ok(fs::write(self.file(), file.to_string())?)
    }
}

impl Drop for Site {
    /// Shows the log's end to a test that has failed. The test harness hides it for one that passes.
    fn drop(&mut self) {
        const LINES: usize = 40;
        // The harness names each test's thread after the test; a program's own is "main".
        if thread::current().name().is_some_and(|name| name.contains("::")) || thread::panicking() {
            let log = self.log();
            let end: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(LINES)).collect();
            eprintln!("--- the log of {}\n{}", self.name(), end.join("\n"));
        }
    }
}
