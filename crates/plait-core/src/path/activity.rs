//! How much traffic a path has, which decides how closely it is probed.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::liveness::Liveness;
use crate::{
    api::Encapsulation::{Tcp, Udp},
    rx::shared::PathShared,
    wire::outer::stream_on_wire,
};

/// A path counts as busy for this long after its last data.
const BUSY: Duration = Duration::from_millis(500);
/// So much data between two probes could build a queue, and the rate finder then sets their pace.
const BULK_BYTES: usize = 1400;

#[derive(Default)]
pub struct Activity {
    /// Whether the pace has delayed traffic since the last probe.
    pub held_back: bool,
    /// The bytes of probes that the pace has yet to be charged with.
    pub unscheduled: usize,
    /// Whether the path is metered, and another does its work.
    pub standby: bool,
    last: Option<Instant>,
    /// The shared counts when they were last read: the streams' bytes each way, and data packets over UDP and TCP.
    streams: (u64, u64),
    received: [u64; 2],
    /// Data bytes sent since the last probe, and whether there were many before it.
    since_probe: usize,
    bulk: bool,
}

impl Activity {
    /// When the path will stop counting as busy; `None` if it is not.
    pub fn busy_until(&self) -> Option<Instant> {
        self.last.map(|last| last + BUSY)
    }

    pub fn is_bulk(&self) -> bool {
        self.bulk || self.since_probe >= BULK_BYTES
    }

    pub fn handle_sent(&mut self, bytes: usize, now: Instant) {
        (self.since_probe, self.last) = (self.since_probe + bytes, Some(now));
    }

    /// Returns whether the pace has delayed traffic since the probe before.
    pub fn start_probe(&mut self) -> bool {
        self.bulk = std::mem::take(&mut self.since_probe) >= BULK_BYTES;
        std::mem::take(&mut self.held_back)
    }

    /// Takes in what the pipelines and the streams have counted.
    pub fn update(&mut self, shared: &PathShared, liveness: &mut Liveness, now: Instant) {
        let streams = (shared.stream_sent.load(Relaxed), shared.stream_received.load(Relaxed));
        let before = std::mem::replace(&mut self.streams, streams);
        let sent = (stream_on_wire(streams.0) - stream_on_wire(before.0)) as usize;
        liveness.monitor_mut(liveness.over()).count_sent(0, sent);
        self.since_probe += sent;
        let mut any = streams != before;
        for over in [Udp, Tcp] {
            let received = shared.received(over).data.load(Relaxed);
            if std::mem::replace(&mut self.received[over as usize], received) != received {
                liveness.monitor_mut(over).handle_data(now);
                any = true;
            }
        }
        self.last = if any { Some(now) } else { self.last.filter(|last| now < *last + BUSY) };
        shared.busy.store(self.last.is_some(), Relaxed);
    }
}
