//! Work that this program does itself, in a process of its own, so that it has the host, cores and variables of a case.
//!
//! A job comes as JSON on standard input, and its result leaves as one line of JSON.

mod aes;
mod clock;
pub mod engine;
pub mod payload;
pub mod pipeline;
pub mod traffic;

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Deserialize, Serialize)]
pub enum Job {
    /// Sends the payload to whoever asks on `ports`, and echoes UDP, until it is ended. It prints a line when ready.
    Respond {
        address: IpAddr,
        ports: Vec<u16>,
        echo: Option<SocketAddr>,
    },
    /// Fetches `each` bytes from every port at once.
    Fetch {
        address: IpAddr,
        ports: Vec<u16>,
        each: u64,
    },
    /// Captures the UDP that comes from `wire`, until SIGINT. It prints a line when ready.
    Watch {
        wire: IpAddr,
    },
    Probe {
        to: SocketAddr,
        after: Duration,
        duration: Duration,
    },
    /// Checks that a file holds the payload, and removes it.
    Consume {
        path: PathBuf,
        size: u64,
    },
    CheckEngine(engine::Work),
    TimeEngine(engine::Work, Duration),
    AesSteps {
        pipelined: bool,
        blocks: usize,
        duration: Duration,
    },
}

pub fn run() -> Result<()> {
    let result = match serde_json::from_reader(io::stdin())? {
        Job::Respond { address, ports, echo } => json!(traffic::respond(address, &ports, echo)?),
        Job::Fetch { address, ports, each } => json!(traffic::fetch_all(address, &ports, each)?),
        Job::Watch { wire } => json!(traffic::watch(wire)?),
        Job::Probe { to, after, duration } => json!(traffic::probe(to, after, duration)?),
        Job::Consume { path, size } => {
            payload::check(&mut File::open(&path)?, size, |_| ())?;
            json!(fs::remove_file(path)?)
        }
        Job::CheckEngine(work) => json!(engine::check(&work)?),
        Job::TimeEngine(work, duration) => json!(engine::time(&work, duration)?),
        Job::AesSteps { pipelined, blocks, duration } => json!(pipeline::time(pipelined, blocks, duration)?),
    };
    println!("{result}");
    Ok(())
}
