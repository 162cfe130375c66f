//! Runs many random schedules: `cargo run --release --example seeds -- 0 10000`.

use std::{panic, process::ExitCode};

use clap::Parser;

/// Runs the simulator's random schedules, and lists the seeds that fail
#[derive(Parser)]
struct Options {
    first: u64,
    #[arg(default_value_t = 1)]
    count: u64,
    /// Show what the sites log, at this level or filter
    #[arg(long)]
    log: Option<String>,
}

fn main() -> ExitCode {
    let Options { first, count, log } = Options::parse();
    if let Some(filter) = log {
        tracing_subscriber::fmt().with_env_filter(filter).without_time().with_target(false).init();
    }
    let mut failed = Vec::new();
    for seed in first..first + count {
        if panic::catch_unwind(|| plait_sim::schedule::run(seed)).is_err() {
            failed.push(seed);
        }
    }
    println!("{} of {count} seeds failed: {failed:?}", failed.len());
    ExitCode::from(u8::from(!failed.is_empty()))
}
