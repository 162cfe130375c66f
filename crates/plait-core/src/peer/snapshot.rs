//! A peer as `status` shows it.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::Peer;
use crate::{
    api::{ChannelSnapshot, Limit, PathSnapshot, PeerSnapshot},
    path::Path,
};

/// A wait below this is the pace's own grain, or the batching.
const NOTICEABLE: Duration = Duration::from_micros(500);

impl Peer {
    pub fn snapshot(&self, site_paced: bool, now: Instant) -> PeerSnapshot {
        let channels = (0..self.channels.len()).map(|index| self.describe(index, site_paced, now));
        let path =
            |(index, path): (usize, &Path)| PathSnapshot { rate_bps: self.scheduler.pace(index), ..path.snapshot() };
        PeerSnapshot {
            paths: self.paths.iter().enumerate().map(path).collect(),
            channels: channels.collect(),
            inbound_keys: self.inbound.len(),
        }
    }

    pub fn active_paths(&self, channel: usize) -> Vec<String> {
        self.channels[channel].active.iter().map(|path| self.paths[*path].config.name.clone()).collect()
    }

    fn describe(&self, index: usize, site_paced: bool, now: Instant) -> ChannelSnapshot {
        let channel = &self.channels[index];
        let keyed_on = || self.paths.iter().filter(|path| path.has_keys(index));
        let has_keys = keyed_on().any(|path| path.can_receive(index));
        let delay = channel.delay(now);
        let limited_by = match self.scheduler.limited_by(index, now) {
            _ if delay < NOTICEABLE => Limit::None,
            Some(limit) => limit,
            None if site_paced || channel.active.iter().any(|path| self.paths[*path].over_tcp()) => Limit::Path,
            None => Limit::Cpu,
        };
        ChannelSnapshot {
            name: channel.spec.name.clone(),
            up: has_keys && !channel.active.is_empty(),
            keyed: has_keys && keyed_on().filter(|path| path.is_up()).all(|path| path.is_connected(index)),
            cipher: channel.spec.cipher,
            priority: channel.spec.priority,
            active_paths: self.active_paths(index),
            tx_bytes: channel.shared.tx_bytes.load(Relaxed),
            rx_bytes: channel.shared.rx_bytes.load(Relaxed),
            tx_split: channel.shared.tx_split.load(Relaxed),
            tx_resent: channel.shared.tx_resent.load(Relaxed),
            rx_repaired: channel.shared.tally.repaired.load(Relaxed),
            rx_lost: channel.shared.tally.given_up.load(Relaxed),
            rekeys: channel.shared.keyings.load(Relaxed).saturating_sub(1),
            queue_ms: delay.as_micros() as f64 / 1e3,
            limited_by,
            drops: channel.shared.drops.counts(),
        }
    }
}
