//! After a takeover, the old process joins each TLS carrier to the new one's tunnel, until that has a carrier of its own.

use std::{
    io,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::carrier::Wire;

/// A dialler of the first release replaces a carrier only once it has ended.
const TIMEOUT: Duration = Duration::from_secs(5);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const CHUNK: usize = 64 << 10;

/// Returns when each pair has lost one of its ends, or the time is up.
pub fn relay(mut pairs: Vec<[Wire; 2]>) {
    let (end, mut buffer) = (Instant::now() + TIMEOUT, vec![0; CHUNK]);
    while !pairs.is_empty() && Instant::now() < end {
        pairs.retain_mut(|[one, other]| pump(one, other, &mut buffer).and(pump(other, one, &mut buffer)).is_ok());
        let ends = || pairs.iter().flat_map(|[one, other]| [(one, other), (other, one)]);
        if pairs.is_empty() || ends().any(|(wire, other)| wire.has_unread() && !other.has_unsent()) {
            continue;
        }
        let interest = |(wire, other): (_, &Wire)| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, !other.has_unsent());
            flags.set(PollFlags::OUT, Wire::has_unsent(wire));
            PollFd::new(wire, flags)
        };
        // After an error, the next pass finds what is ready.
        let _ = poll(&mut ends().map(interest).collect::<Vec<_>>(), Some(&TICK));
    }
}

/// Reads only when all that was read before has left, so that the queue stays in the scheduler.
fn pump(from: &mut Wire, to: &mut Wire, buffer: &mut [u8]) -> io::Result<()> {
    to.flush()?;
    if !to.has_unsent() {
        let len = from.read(buffer)?;
        to.write(&buffer[..len])?;
        to.flush()?;
    }
    Ok(())
}
