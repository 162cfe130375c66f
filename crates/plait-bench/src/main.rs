//! plait-bench runs the measurements that a plan describes, and reports them with confidence intervals.
//!
//! Read the modules in this order. Each imports only from those before it.
//!
//! 1. `message`, `interrupt`, `axis`, `metric`, `plan_file`: errors, what a test varies and measures, a plan's syntax.
//! 2. `workloads`: the loads that this program generates itself, each in a process of its own.
//! 3. `host`: runs programs through an agent, in a namespace or over ssh. `testbed` joins two hosts.
//! 4. `tools`: each prepares, checks and times one kind of case on the testbed.
//! 5. `plan`: checks a plan against the tools, and expands it into cases.
//! 6. `store`, `analyse`, `report`: results.sqlite, its statistics, and the files that show them.
//! 7. `run` and `serve`: the commands.

#![forbid(unsafe_code)]

mod analyse;
mod axis;
mod host;
mod interrupt;
mod message;
mod metric;
mod plan;
mod plan_file;
mod report;
mod run;
mod serve;
mod store;
mod testbed;
mod tools;
mod workloads;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use analyse::compare::SideBySide;
use message::{UsageError, say};
use plan::{Overrides, Plan};
use store::Store;

/// Measures what crypto hardware, TLS servers and tunnels are worth
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Validate a plan, find its tools, and say how long it will take; runs nothing that the plan names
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
    Workload,
}

fn main() -> ExitCode {
    execute(Command::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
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
        Command::Workload => workloads::run()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(folders: [&Path; 2], all: bool, page: Option<&Path>) -> Result<()> {
    let both = SideBySide::new(&Store::read(folders[0])?.results()?, &Store::read(folders[1])?.results()?, all);
    let names = folders.map(|folder| folder.display().to_string());
    if let Some(page) = page {
        let title = format!("{} against {}", names[1], names[0]);
        let text = report::html::page(&title, report::html::comparison(&both, &names)).into_string();
        std::fs::write(page, text).with_context(|| format!("cannot write {}", page.display()))?;
    }
    let text = report::terminal::comparison(&both, &names);
    ensure!(!both.rows.is_empty(), "{text}");
    say(&text);
    Ok(())
}
