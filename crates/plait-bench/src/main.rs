//! plait-bench: one plan in, an answer that can be defended out.
//!
//! ```text
//! plan -> run (prepare, check, warm up, take turns) -> store -> analyse -> report | compare | serve
//!          `-> tools -> host (an agent, in a namespace or over ssh) -> other programs, or jobs of our own
//! ```

#![forbid(unsafe_code)]

mod analyse;
mod host;
mod interrupt;
mod jobs;
mod plan;
mod report;
mod run;
mod serve;
mod store;
mod tools;

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use analyse::compare::SideBySide;
use plan::{Overrides, Plan};
use store::Store;

/// Measures what crypto hardware, TLS servers and tunnels are worth
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Validate a plan, find its tools and hosts, and say how long it will take
    Check(run::Check),
    /// Run a plan unattended, and write its results and report
    Run(run::Run),
    /// Draw a run's report, charts and CSV again
    Report { dir: PathBuf },
    /// Set two runs side by side
    Compare {
        first: PathBuf,
        second: PathBuf,
        /// Compare every metric, not only the leading ones
        #[arg(long)]
        all: bool,
        /// Also write the comparison as a page
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Serve a page on which to compose, start and follow plans, and browse the runs in DIR
    Serve {
        dir: PathBuf,
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9744")]
        listen: SocketAddr,
    },
    /// List the built-in plans, or print one to start from
    Plans { name: Option<PathBuf> },
    /// List the built-in tools, with their axes and metrics
    Tools,
    #[command(hide = true)]
    Agent {
        #[arg(long)]
        copied: bool,
    },
    #[command(hide = true)]
    Job,
}

/// A fault of the command line or the plan: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

fn main() -> ExitCode {
    execute(Command::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(if error.is::<Misuse>() { 2 } else { 1 })
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Check(options) => return run::check(&options),
        Command::Run(options) => return run::run(&options),
        Command::Report { dir } => report::publish(&Store::read(&dir)?.results()?, &dir)?,
        Command::Compare { first, second, all, html } => compare([&first, &second], all, html.as_deref())?,
        Command::Serve { dir, listen } => serve::run(&dir, listen)?,
        Command::Plans { name: Some(name) } => say(Plan::load(&name, &Overrides::default())?.text.trim_end()),
        Command::Plans { name: None } => say(&report::terminal::plans()?),
        Command::Tools => say(&report::terminal::tools()),
        Command::Agent { copied } => host::agent::run(copied)?,
        Command::Job => jobs::run()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(folders: [&Path; 2], all: bool, page: Option<&Path>) -> Result<()> {
    let both = SideBySide::new(&Store::read(folders[0])?.results()?, &Store::read(folders[1])?.results()?, all);
    ensure!(
        !both.rows.is_empty(),
        "the two runs have no measured case in common: a test's name, setup, axes and ends must match"
    );
    let names = folders.map(|folder| folder.display().to_string());
    if let Some(page) = page {
        let text = report::html::comparison(&both, &names).into_string();
        std::fs::write(page, text).with_context(|| format!("cannot write {}", page.display()))?;
    }
    say(&report::terminal::comparison(&both, &names));
    Ok(())
}

/// Prints a result. A reader that has gone, such as `head`, is no fault; a plan's text cannot steer the terminal.
fn say(text: &str) {
    _ = writeln!(std::io::stdout(), "{}", text.replace(|c: char| c.is_control() && !"\n\t".contains(c), ""));
}
