//! What a flow sends, and what is measured of it.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use crate::packet::UDP_HEADERS;

/// From a client to a service, unless it is `reverse`.
#[derive(Debug, Clone, Copy)]
pub struct Traffic {
    pub port: u16,
    pub client_port: u16,
    /// For UDP, the time between packets; `None` for TCP, which sends all that CUBIC lets it.
    pub interval: Option<Duration>,
    /// The size of each IP packet; for TCP, the LAN's MTU.
    pub size: usize,
    /// For TCP: whether the service sends the data.
    pub reverse: bool,
    /// For TCP: whether segments reach the site joined, as they do from an interface with GRO.
    pub joined: bool,
    /// For UDP: whether the service answers each packet, so that what is measured is the round trip.
    pub echo: bool,
    pub ecn: bool,
    /// A network that the client claims to be in, in place of its site's.
    pub forged: Option<Ipv4Addr>,
}

impl Traffic {
    pub const fn tcp(port: u16) -> Self {
        let (reverse, joined, echo, ecn) = (false, false, false, false);
        Self { port, client_port: 60_999, interval: None, size: 1500, reverse, joined, echo, ecn, forged: None }
    }

    /// Small packets, 100 a second.
    pub const fn udp(port: u16) -> Self {
        Self { interval: Some(Duration::from_millis(10)), size: UDP_HEADERS + 100, ..Self::tcp(port) }
    }

    pub const fn echo(port: u16) -> Self {
        Self { echo: true, ..Self::udp(port) }
    }

    /// Large packets at this rate, come what may.
    pub fn flood(port: u16, mbit: f64) -> Self {
        Self::udp(port).at(mbit, 1400)
    }

    pub fn at(self, mbit: f64, size: usize) -> Self {
        Self { interval: Some(Duration::from_secs_f64(size as f64 * 8e-6 / mbit)), size, ..self }
    }
}

/// What arrived since the flow began, or was last measured.
#[derive(Debug, Clone)]
pub struct Stats {
    pub span: Duration,
    pub packets: u64,
    /// Of TCP's or UDP's payload.
    pub bytes: u64,
    pub reordered: u64,
    pub marked: u64,
    /// The longest time with no arrival.
    pub gap: Duration,
    /// The channels that carried it, in either direction.
    pub channels: BTreeSet<String>,
    pub(super) delays: Delays,
    pub(super) last: Instant,
}

#[derive(Clone, Default)]
pub(super) struct Delays(pub Vec<Duration>);

impl Stats {
    pub(super) fn new(now: Instant) -> Self {
        let (span, gap, channels, delays) = Default::default();
        Self { span, packets: 0, bytes: 0, reordered: 0, marked: 0, gap, channels, delays, last: now }
    }

    pub fn mbit(&self) -> f64 {
        self.bytes as f64 * 8e-6 / self.span.as_secs_f64()
    }

    /// Of UDP's delay, or its round trip.
    pub fn delay_ms(&self, percentile: usize) -> f64 {
        self.delays.percentile_ms(percentile).expect("a UDP packet has arrived")
    }
}

impl Delays {
    fn percentile_ms(&self, percentile: usize) -> Option<f64> {
        let index = self.0.len().checked_sub(1)? * percentile / 100;
        Some(self.0.clone().select_nth_unstable(index).1.as_secs_f64() * 1e3)
    }
}

impl std::fmt::Debug for Delays {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.1?} ms at 50, 95 and 100%", [50, 95, 100].map(|percentile| self.percentile_ms(percentile)))
    }
}
