//! `plait up --takeover`: a new process takes the running site, with no packet lost.
//!
//! `arrival` finds the running process, `successors` is where that takes callers, and `old` and `new` are the two
//! sides of the [protocol](plait_control::node::handover::Old). They pass `descriptors` over a `connection`.

mod arrival;
mod connection;
mod descriptors;
mod new;
mod old;
mod successors;

use std::time::{Duration, Instant};

use plait_data::Plane;
use rustix::time::{ClockId, clock_gettime};

pub use self::arrival::is_delegated;
pub(super) use self::{
    arrival::claim,
    connection::Connection,
    descriptors::{Holdings, Inherited},
    new::take_over,
    successors::Successors,
};

/// By then, what waited in the sockets has been read.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// The clock that `Instant` reads, which both processes share.
fn clock_nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    Duration::try_from(time).unwrap_or_default().as_nanos() as u64
}

/// When the clock showed that.
fn instant_of(nanos: u64) -> Instant {
    let (now, ago) = (Instant::now(), Duration::from_nanos(clock_nanos().saturating_sub(nanos)));
    now.checked_sub(ago).unwrap_or(now)
}

fn settle_soon(plane: Plane) {
    tokio::spawn(async move {
        tokio::time::sleep(SETTLING_TIME).await;
        plane.settle();
    });
}
