//! The `plait` command.

#![forbid(unsafe_code)]

mod api;
mod commands {
    pub mod crypto;
    pub mod demo;
    pub mod down;
    pub mod operate;
    pub mod site;
    pub mod stream;
    pub mod up;
}
mod config;
mod daemon;
mod failure;
mod folder;
mod forwarding;
mod global;
mod guard;
mod health;
mod log;
mod metrics;
mod show;
mod systemd;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    Stream(commands::stream::Command),
    #[command(flatten)]
    Crypto(commands::crypto::Command),
}

/// Starts no thread: `up` must drop its capabilities first, and `demo` enter its namespaces.
fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    global.start_log();
    let outcome = match command {
        Command::Demo(command) => command.run(&global),
        Command::Site(command) => command.run(&global),
        Command::Up(up) => up.run(&global),
        Command::Down(command) => command.run(&global),
        Command::Operate(command) => command.run(&global, Cli::command),
        Command::Stream(command) => command.run(&global),
        Command::Crypto(command) => command.run(&global),
    };
    let status = outcome.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS);
    log::finish();
    status
}
