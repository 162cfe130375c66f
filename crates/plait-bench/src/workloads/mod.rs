//! Work that this program does itself, in a process of its own, so that it has the host, cores and variables of a case.
//!
//! A workload comes as JSON on standard input, and its result leaves as one line of JSON.

mod aes;
mod clock;
pub mod engine;
pub mod payload;
pub mod pipeline;
pub mod scrape;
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
pub enum Workload {
    /// Sends the payload to whoever asks on `ports`, and echoes UDP, until it is ended. It prints a line when ready.
    Respond { address: IpAddr, ports: Vec<u16>, echo: Option<SocketAddr> },
    /// Fetches `each` bytes from every port at once.
    Fetch { address: IpAddr, ports: Vec<u16>, each: u64 },
    /// Captures the UDP that comes from `wire`, until SIGINT. It prints a line when ready.
    Watch { wire: IpAddr },
    /// Times UDP round trips for `duration`, starting `after` a wait.
    Probe { to: SocketAddr, after: Duration, duration: Duration },
    /// Checks that a file holds the payload, and removes it.
    Consume { path: PathBuf, size: u64 },
    /// Seals a known batch.
    CheckEngine(engine::Work),
    /// Seals batches for this long.
    TimeEngine(engine::Work, Duration),
    /// Copies the simulated card to a folder, and gives its path, or why there is none.
    CopyCard(PathBuf),
    /// Reads the counters of a `plait proxy`.
    Scrape(SocketAddr),
    /// Times textbook AES, on one thread or on four.
    AesSteps { pipelined: bool, blocks: usize, duration: Duration },
}

pub fn run() -> Result<()> {
    let result = match serde_json::from_reader(io::stdin())? {
        Workload::Respond { address, ports, echo } => json!(traffic::respond(address, &ports, echo)?),
        Workload::Fetch { address, ports, each } => json!(traffic::fetch_all(address, &ports, each)?),
        Workload::Watch { wire } => json!(traffic::watch(wire)?),
        Workload::Probe { to, after, duration } => json!(traffic::probe(to, after, duration)?),
        Workload::Consume { path, size } => {
            payload::check(&mut File::open(&path)?, size, |_| ())?;
            json!(fs::remove_file(path)?)
        }
        Workload::CheckEngine(work) => json!(engine::check(&work)?),
        Workload::TimeEngine(work, duration) => json!(engine::time(&work, duration)?),
        Workload::CopyCard(folder) => json!(plait_simcard::copy_to(&folder).map_err(|error| format!("{error:#}"))),
        Workload::Scrape(address) => json!(scrape::usage(address)?),
        Workload::AesSteps { pipelined, blocks, duration } => json!(pipeline::time(pipelined, blocks, duration)?),
    };
    println!("{result}");
    Ok(())
}
