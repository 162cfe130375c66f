//! A network on one machine, for `plait demo`, the tests and the benchmarks.
//!
//! A [`Host`] is a network namespace with no name in the file system, so it vanishes with this process, however that
//! ends. Hosts are joined by a [`cable`], a [`Switch`] or an emulated [`Link`]. A [`Probe`] and a [`Bulk`] transfer send
//! traffic between them, and a [`Site`] drives the real `plait` program on one. Nothing here runs another program.
//!
//! ```no_run
//! use std::time::Duration;
//! use plait_lab::{CLOUD, Echo, Pair, Probe, Shape};
//!
//! # fn main() -> anyhow::Result<()> {
//! let (mut pair, link) = Pair::linked("target/release/plait", Shape::new().delay_ms(10).mbit(50))?;
//! pair.enrol("", "")?;
//! pair.cloud.set("channel.data", "cipher = 'aes-128-gcm'")?;
//! pair.up()?;
//! let _echo = Echo::start(&pair.cloud.host, 7)?;
//! link.set(|shape| shape.loss = 0.01);
//! let trips = Probe::start(&pair.office.host, (CLOUD, 7))?.finish_after(Duration::from_secs(1))?;
//! println!("{} of {} lost", trips.lost, trips.sent);
//! # Ok(())
//! # }
//! ```

mod ffi;
mod host;
mod isolate;
mod link;
pub mod needs;
mod netlink;
mod process;
mod site;
mod traffic;
mod wiring;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

pub use host::Host;
pub use isolate::isolate;
pub use link::{Link, Shape};
pub use process::{Process, Usage};
pub use rustix::process::Signal;
pub use site::pair::{CLOUD, CLOUD_WAN, OFFICE, OFFICE_WAN, PORT, Pair};
pub use site::{Site, status};
pub use traffic::bulk::{Bulk, Load, Transfer};
pub use traffic::echo::{Echo, Probe, Trips};
pub use traffic::queries::Queries;
pub use traffic::{Times, listen};
pub use wiring::{End, Switch, cable, lan};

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
