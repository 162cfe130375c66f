//! What the controller asks of an agent: one line of JSON each way.

use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// Starts the agent's first line. A login shell may have printed others before it.
pub const GREETING: &str = concat!("plait-bench agent ", env!("CARGO_PKG_VERSION"), " ");

/// The programs that are copied to a host for the length of a run.
pub const COPIED: [&str; 2] = ["plait-bench", "plait"];

/// Follows the greeting.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Facts {
    /// A folder that goes when the agent does.
    pub folder: PathBuf,
    /// Another such folder, in memory.
    pub memory: PathBuf,
    pub program: PathBuf,
    /// The cores that the agent may use.
    pub cores: Vec<usize>,
    pub arch: String,
    pub root: bool,
    /// Root only of a user namespace, which has no other user.
    pub confined: bool,
    /// Whether it may open /dev/net/tun.
    pub tun: bool,
    /// The same for all hosts on one running kernel.
    pub boot_id: String,
}

/// Each is answered with a `Result` of the type that its comment names, or of `()`.
#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    /// `u32`: the process's id.
    Spawn(Command),
    /// `Option<ExitReport>`
    Wait { id: u32, timeout: Duration },
    /// Sends SIGINT to a process and all that it started.
    Interrupt(u32),
    /// `Output`
    Output(u32),
    /// `Usage`
    Usage(u32),
    /// Ends a process and all that it started, and forgets it.
    End(u32),
    /// Runs a command when the agent exits.
    AtExit(Command),
    /// Writes a file that only its owner can read.
    Write { path: PathBuf, text: String },
    /// Writes a file of the test payload that anyone can read.
    Fill { path: PathBuf, size: u64 },
    /// `String`
    Read(PathBuf),
    /// `bool`: whether a program can be run.
    Has(Command),
    /// `u16`: a port that is free for both TCP and UDP.
    FreePort,
    /// `bool`: whether something listens on a TCP port.
    Listening(u16),
    /// Starts to sample how busy each core is, at this interval.
    StartSampling(Duration),
    /// `Vec<CoreSample>`
    StopSampling,
    /// `Vec<(String, String)>`: a record of the machine.
    Machine,
}

/// A program and its arguments. No shell is involved.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Command {
    pub words: Vec<String>,
    pub env: IndexMap<String, String>,
    /// The cores that it may use; all if empty.
    pub cores: Vec<usize>,
    pub input: String,
    pub discard_output: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ExitReport {
    /// How it ended, if not with success.
    pub failure: Option<String>,
    pub elapsed: Duration,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct CoreSample {
    pub seconds: f64,
    pub core: usize,
    pub percent: f64,
}

impl Command {
    pub fn new<T: ToString>(words: impl IntoIterator<Item = T>) -> Self {
        Self::default().args(words)
    }

    pub fn arg(mut self, word: impl ToString) -> Self {
        self.words.push(word.to_string());
        self
    }

    pub fn args<T: ToString>(self, words: impl IntoIterator<Item = T>) -> Self {
        words.into_iter().fold(self, Self::arg)
    }

    pub fn env(mut self, env: &IndexMap<String, String>) -> Self {
        self.env.extend(env.clone());
        self
    }

    pub fn var(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn on(mut self, cores: &[usize]) -> Self {
        self.cores = cores.to_vec();
        self
    }

    pub fn input(mut self, input: impl Into<String>) -> Self {
        self.input = input.into();
        self
    }

    pub fn discarding_output(mut self) -> Self {
        self.discard_output = true;
        self
    }

    /// The program's name, without its folder.
    pub fn name(&self) -> &str {
        self.words.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
    }
}

/// A [`Command`] of words of any printable types.
macro_rules! command {
    ($($word:expr),+ $(,)?) => {
        $crate::host::Command::default()$(.arg(&$word))+
    };
}
pub(crate) use command;
