//! The `plait` command.

#![forbid(unsafe_code)]

mod commands {
    pub mod crypto;
    pub mod demo;
    pub mod operate;
    pub mod site;
    pub mod stream;
}
mod config;
mod daemon;
mod failure;
mod folder;
mod metrics;
mod show;

use std::{
    io::{IsTerminal, stderr},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

/// An encrypted link between clouds, with a channel for each class of traffic
#[derive(Parser)]
#[command(name = "plait", version)]
pub struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Keep the site's file, keys, state and control socket in this one folder
    #[arg(long, env = "PLAIT_DIR", global = true, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// Use /etc/plait, /var/lib/plait and /run/plait even when not root, as the service does
    #[arg(long, global = true)]
    system: bool,
    /// What to log: error, warn, info, debug or trace, or a list such as info,plait_data=debug
    #[arg(long, env = "PLAIT_LOG", global = true, value_name = "LEVEL", default_value = "info", value_parser = log_filter)]
    log: String,
    /// How to write the log
    #[arg(long, env = "PLAIT_LOG_FORMAT", global = true, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Demo(commands::demo::Command),
    #[command(flatten)]
    Site(commands::site::Command),
    #[command(flatten)]
    Daemon(daemon::Command),
    #[command(flatten)]
    Operate(commands::operate::Command),
    #[command(flatten)]
    Stream(commands::stream::Command),
    #[command(flatten)]
    Crypto(commands::crypto::Command),
}

/// Starts no thread: `up` must drop its capabilities first, and `demo` enter its namespaces.
fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    start_log(&global);
    let outcome = match command {
        Command::Demo(command) => command.run(&global),
        Command::Site(command) => command.run(&global),
        Command::Daemon(command) => command.run(&global),
        Command::Operate(command) => command.run(&global),
        Command::Stream(command) => command.run(&global),
        Command::Crypto(command) => command.run(&global),
    };
    outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}

fn log_filter(text: &str) -> Result<String, tracing_subscriber::filter::ParseError> {
    EnvFilter::try_new(text).map(|_| text.to_owned())
}

fn start_log(global: &Global) {
    let log = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(&global.log)).with_writer(stderr);
    match global.log_format {
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).with_target(false).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}
