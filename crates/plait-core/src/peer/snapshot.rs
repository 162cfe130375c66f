//! A peer as `status` shows it.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::Peer;
use crate::{
    api::{ChannelSnapshot, Limit, PeerSnapshot},
    path::Path,
    tx::queue::Queue,
};

/// A channel that has sent nothing for this long has no queue to speak of.
const RECENT: Duration = Duration::from_millis(500);
/// A wait below this is the pace's own grain, or the batching.
const NOTICEABLE: Duration = Duration::from_micros(500);

impl Peer {
    pub fn snapshot(&self, site_paced: bool, now: Instant) -> PeerSnapshot {
        let channels = (0..self.channels.len()).map(|index| self.describe(index, site_paced, now));
        PeerSnapshot {
            paths: self.paths.iter().map(Path::snapshot).collect(),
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
        let served = channel.queues.iter().map(Queue::delay).max().filter(|_| now < channel.last_served + RECENT);
        let waiting = channel
            .queues
            .iter()
            .filter_map(Queue::waiting_since)
            .min()
            .map(|since| now.saturating_duration_since(since));
        let delay = served.or(waiting).unwrap_or_default();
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
            rekeys: channel.shared.keyings.load(Relaxed).saturating_sub(1),
            queue_ms: delay.as_micros() as f64 / 1e3,
            limited_by,
            drops: channel.shared.drops.counts(),
        }
    }
}
