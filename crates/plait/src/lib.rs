//! The `plait` command. It is a library only so that the fuzz targets can reach its parsers.

#![forbid(unsafe_code)]

mod api;
mod backup;
mod commands {
    pub mod crypto;
    pub mod demo;
    pub mod down;
    pub mod manage;
    pub mod operate;
    pub mod site;
    pub mod stream;
    pub mod up;
}
mod config;
mod daemon;
mod events;
mod failure;
mod folder;
mod forwarding;
mod global;
mod guard;
mod health;
mod help;
mod log;
mod metrics;
mod secrets;
mod show;
mod systemd;
mod trial;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

pub use self::api::Request;
pub use self::backup::Backup;
pub use self::commands::operate::doctor::firewall;
pub use self::config::Source;
use self::global::Global;

/// An encrypted link between clouds, with a channel for each class of traffic
#[derive(Parser)]
#[command(name = "plait", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Demo(commands::demo::Command),
    #[command(flatten)]
    Site(commands::site::Command),
    /// Run the site in the foreground
    Up(commands::up::Up),
    #[command(flatten)]
    Down(commands::down::Command),
    #[command(flatten)]
    Operate(commands::operate::Command),
    #[command(flatten)]
    Manage(commands::manage::Command),
    #[command(flatten)]
    Stream(commands::stream::Command),
    #[command(flatten)]
    Crypto(commands::crypto::Command),
}

/// Starts no thread: `up` must drop its capabilities first, and `demo` enter its namespaces.
pub fn main() -> ExitCode {
    if plait_pkcs11::is_helper() {
        let served = plait_sys::privileges::confine_to_file_access().and_then(|()| plait_pkcs11::serve());
        return served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let matches = help::by_task(Cli::command()).get_matches();
    let Cli { global, command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    global.start_log();
    let name = matches.subcommand_name().unwrap_or_default();
    let outcome = prepare(&global, name, command.may_edit(name)).and_then(|()| command.run(&global));
    events::changes::finish_edit();
    let status = outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS);
    events::finish();
    log::finish();
    status
}

fn prepare(global: &Global, name: &str, may_edit: bool) -> anyhow::Result<()> {
    // A command that needs the folder says why there is none.
    let Ok(folder) = global.folder() else { return Ok(()) };
    events::start(&folder, name);
    if let Err(error) = backup::resume(&folder) {
        tracing::warn!("{error:#}");
    }
    if may_edit {
        events::changes::begin_edit(&folder);
    }
    if may_edit && name != "restore" { trial::check_editable(&folder) } else { Ok(()) }
}

impl Command {
    fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Demo(command) => command.run(global),
            Self::Site(command) => command.run(global),
            Self::Up(up) => up.run(global),
            Self::Down(command) => command.run(global),
            Self::Operate(command) => command.run(global, Cli::command),
            Self::Manage(command) => command.run(global),
            Self::Stream(command) => command.run(global),
            Self::Crypto(command) => command.run(global),
        }
    }

    /// Whether it may write plait.toml. A new command is taken to, so that no change goes unrecorded.
    fn may_edit(&self, name: &str) -> bool {
        let others = ["backup", "ca", "check", "confirm", "events", "reload", "revoke", "sites", "status", "tokens"];
        match self {
            Self::Demo(_) | Self::Up(_) | Self::Down(_) | Self::Operate(_) | Self::Stream(_) | Self::Crypto(_) => false,
            _ => !others.contains(&name),
        }
    }
}
