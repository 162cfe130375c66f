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
/// Traffic is light while it stays within 50 packets and 20 kB a second, and a burst of three full packets.
const LIGHT_PACKET: Duration = Duration::from_millis(20);
const LIGHT_BYTE: Duration = Duration::from_micros(50);
const LIGHT_BURST: Duration = Duration::from_millis(225);

#[derive(Default)]
pub struct Activity {
    /// Whether the pace has delayed traffic since the last probe.
    pub held_back: bool,
    /// The bytes of probes that the pace has yet to be charged with.
    pub unscheduled: usize,
    /// Whether the path is metered, and another does its work.
    pub standby: bool,
    /// Whether its traffic is light and has nowhere else to go, so that close probing would mostly be overhead.
    pub is_relaxed: bool,
    /// The seconds between idle probes that the listener allows, if more than usual.
    pub idle_seconds: u8,
    /// Whether another path or gateway stands by for it, so that its death must be known soon even while it is idle.
    pub has_standby: bool,
    /// Whether it was busy at the last update.
    pub was_busy: bool,
    last: Option<Instant>,
    /// When the traffic so far, in either direction, would have passed at the light rate.
    load_ends: Option<Instant>,
    /// When the shared counts were last read, and what they were: the streams' bytes each way, and data packets over UDP
    /// and TCP.
    updated: Option<Instant>,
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

    pub fn is_light(&self, now: Instant) -> bool {
        self.load_ends.is_none_or(|end| end <= now + LIGHT_BURST)
    }

    pub fn handle_sent(&mut self, packets: usize, bytes: usize, now: Instant) {
        (self.since_probe, self.last) = (self.since_probe + bytes, Some(now));
        self.add_load(packets as u64, bytes as u64, now, now);
    }

    /// Counts traffic that has passed between `since` and `now`.
    fn add_load(&mut self, packets: u64, bytes: u64, since: Instant, now: Instant) {
        let times = |each: Duration, count: u64| each * count.try_into().unwrap_or(u32::MAX);
        let load = times(LIGHT_PACKET, packets).max(times(LIGHT_BYTE, bytes));
        self.load_ends =
            Some((self.load_ends.map_or(since, |end| end.max(since)) + load).min(now + LIGHT_BURST + BUSY));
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
        let mut arrived = 0;
        for over in [Udp, Tcp] {
            let received = shared.received(over).data.load(Relaxed);
            let more = received - std::mem::replace(&mut self.received[over as usize], received);
            if more > 0 {
                liveness.monitor_mut(over).handle_data(now);
            }
            arrived += more;
        }
        let since = self.updated.replace(now).unwrap_or(now);
        self.add_load(arrived, sent as u64 + streams.1 - before.1, since, now);
        let any = streams != before || arrived > 0;
        self.last = if any { Some(now) } else { self.last.filter(|last| now < *last + BUSY) };
        self.was_busy = self.last.is_some();
        shared.busy.store(self.was_busy, Relaxed);
    }
}
