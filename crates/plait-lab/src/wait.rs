//! Waiting for a condition.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// How long the lab waits for something that normally takes a moment. It is generous, for the sake of loaded machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `check` holds, for at most [`PATIENCE`].
pub fn eventually(what: &str, check: impl FnMut() -> Result<bool>) -> Result<()> {
    within(PATIENCE, what, check)
}

/// Waits until `check` holds. An error from it counts as "not yet", and the last one is reported when time runs out.
pub fn within(limit: Duration, what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        match check() {
            Ok(true) => return Ok(()),
            _ if start.elapsed() < limit => thread::sleep((start.elapsed() / 4).clamp(SHORTEST_NAP, LONGEST_NAP)),
            Ok(false) => bail!("not within {limit:?}: {what}"),
            Err(error) => return Err(error.context(format!("not within {limit:?}: {what}"))),
        }
    }
}

const SHORTEST_NAP: Duration = Duration::from_millis(5);
const LONGEST_NAP: Duration = Duration::from_millis(200);
