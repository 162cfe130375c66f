//! `seal` and `open`.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use plait_crypto::sealed::{self, Error, Input, MAX_WORKERS, Options};
use plait_crypto::{Cipher, Engine, Tuning};

use super::output::{ORDINARY, Output, PRIVATE, is_standard, open_input, same_file};
use super::{key_file, settings::Overrides};
use crate::Global;
use crate::failure::usage;

/// With the default of 64 KiB, most of the time would go on waking the other end of a pipe.
const PIPE_SIZE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Seal,
    Open,
}

#[derive(clap::Args)]
pub struct Args {
    /// A key from `plait keygen`; - is standard input
    #[arg(short, long, value_name = "FILE")]
    key: PathBuf,
    /// The file to read; - is standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The file to write, which appears only when it is whole; - is standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// The threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_WORKERS as u64))]
    workers: Option<usize>,
    #[command(flatten)]
    engine: Overrides,
}

impl Args {
    pub fn run(self, action: Action, global: &Global) -> Result<()> {
        if is_standard(&self.key) && is_standard(&self.input) {
            return Err(usage("the key and the input cannot both come from standard input"));
        }
        let key = key_file::read(&self.key)?;
        let settings = self.engine.apply(global);
        // A calibration that is shared with the site's daemon has to cover every cipher.
        let ciphers = if settings.cache.is_some() { Cipher::ALL.to_vec() } else { vec![key.cipher()] };
        let engine = Engine::with_tuning(&settings, &Tuning { ciphers, ..Tuning::default() }).map_err(usage)?;

        let (from, to) = (name(&self.input, "standard input"), name(&self.output, "standard output"));
        let input = open_input(&self.input).with_context(|| format!("cannot read {from}"))?;
        key_file::protect(&self.output, &to)?;
        let mode = if action == Action::Open { PRIVATE } else { ORDINARY };
        let output = Output::create(&self.output, mode).with_context(|| format!("cannot write {to}"))?;
        check_ends(action, &input, output.file())?;
        for end in [&input, output.file()] {
            // It may be no pipe, or the user may have used up their allowance.
            let _ = rustix::pipe::fcntl_setpipe_size(end, PIPE_SIZE);
        }

        let bar = progress_bar(&input, output.file())?;
        let options = Options { workers: self.workers, progress: Some(&|bytes| bar.inc(bytes)), ..Options::default() };
        let (transform, verb): (fn(_, _, _, _, _) -> _, _) =
            if action == Action::Seal { (sealed::seal, "seal") } else { (sealed::open, "open") };
        transform(&engine, &key, Input::File(&input), &mut output.file(), &options).map_err(|error| match error {
            Error::Write(error) if error.kind() == ErrorKind::BrokenPipe => error.into(),
            Error::Write(error) => anyhow!("cannot write {to}: {error}"),
            Error::Read(error) => anyhow!("cannot read {from}: {error}"),
            error => anyhow!("cannot {verb} {from}: {error}"),
        })?;
        if output.is_staged() {
            // A key may have been made there meanwhile.
            key_file::protect(&self.output, &to)?;
        }
        output.finish().with_context(|| format!("cannot write {to}"))
    }
}

fn name(path: &Path, standard: &str) -> String {
    if is_standard(path) { standard.to_owned() } else { path.display().to_string() }
}

fn check_ends(action: Action, input: &File, output: &File) -> Result<()> {
    if action == Action::Seal && output.is_terminal() {
        return Err(usage("a sealed file is not text, so it is not written to a terminal; give -o FILE, or a pipe"));
    }
    // A named output is staged apart, so only a redirection can do this.
    let read = input.metadata()?;
    if read.is_file() && same_file(&read, &output.metadata()?) {
        return Err(usage("the input is also standard output; to replace it, name it with -o"));
    }
    Ok(())
}

/// It shows only if standard error is a terminal, and the output is not.
fn progress_bar(input: &File, output: &File) -> Result<ProgressBar> {
    if input.is_terminal() || output.is_terminal() {
        return Ok(ProgressBar::hidden());
    }
    let input = input.metadata()?;
    let (bar, template) = if input.is_file() {
        (ProgressBar::new(input.len()), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left")
    } else {
        (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec} {elapsed}")
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
}
