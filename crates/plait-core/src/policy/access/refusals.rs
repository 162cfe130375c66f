//! Samples refusals into the events.

use std::time::{Duration, Instant};

use strum::IntoStaticStr;

use super::packet::Connection;
use crate::{
    throttle::Throttle,
    wire::headers::{TCP, UDP},
};

const PERIOD: Duration = Duration::from_secs(60);
/// The events of a period, for each peer and for the site.
const PEER_EVENTS: u32 = 3;
const SITE_EVENTS: u32 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Reason {
    NoRule,
    /// It could only pass as part of a flow, and there is none.
    NoFlow,
    Invalid,
}

/// One peer's.
pub(super) struct Refusals {
    throttle: Throttle,
    unreported: usize,
}

pub(super) struct Sample {
    pub peer: String,
    pub connection: Connection,
    pub reason: Reason,
    /// The peer's refused packets since its last sample, with this one.
    pub refused: usize,
}

pub(super) const fn site_throttle() -> Throttle {
    Throttle::new(SITE_EVENTS, PERIOD)
}

impl Default for Refusals {
    fn default() -> Self {
        Self { throttle: Throttle::new(PEER_EVENTS, PERIOD), unreported: 0 }
    }
}

impl Refusals {
    pub fn count(&mut self, packets: usize) {
        self.unreported += packets;
    }

    /// If a refusal may be sampled now, the number to report with it.
    pub fn poll_sample(&mut self, site: &mut Throttle, now: Instant) -> Option<usize> {
        self.throttle.allow(now)?;
        site.allow(now)?;
        Some(std::mem::take(&mut self.unreported))
    }
}

impl Sample {
    pub fn log(&self) {
        let Connection { source, destination, protocol: number, ports: (_, port) } = self.connection;
        let (protocol, port) = match number {
            TCP => ("tcp".to_owned(), Some(port)),
            UDP => ("udp".to_owned(), Some(port)),
            _ if self.connection.is_icmp() => ("icmp".to_owned(), None),
            _ => (format!("proto/{number}"), None),
        };
        tracing::info!(
            event = "access_refused",
            peer = self.peer,
            %source,
            %destination,
            protocol,
            port,
            reason = <&str>::from(self.reason),
            refused = self.refused,
            "the access rules refused a packet"
        );
    }
}
