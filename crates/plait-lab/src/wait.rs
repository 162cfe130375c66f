//! Waiting for a condition.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// How long the lab waits for something that normally takes a moment. It is generous, for the sake of loaded machines.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Waits until `check` holds, for at most [`WAIT_TIMEOUT`].
pub fn eventually(what: &str, check: impl FnMut() -> Result<bool>) -> Result<()> {
    within(WAIT_TIMEOUT, what, check)
}

/// Waits until `check` holds. An error from it counts as "not yet", and the last one is reported when time runs out.
pub fn within(timeout: Duration, what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        match check() {
            Ok(true) => return Ok(()),
            _ if start.elapsed() < timeout => {
                thread::sleep((start.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))
            }
            Ok(false) => bail!("not within {timeout:?}: {what}"),
            Err(error) => return Err(error.context(format!("not within {timeout:?}: {what}"))),
        }
    }
}

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);
