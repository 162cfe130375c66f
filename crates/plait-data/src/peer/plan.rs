//! Chooses each channel's paths.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use plait_core::{drops::Dropped, policy::table::Multipath, rx::reorder::MAX_HOLD, tx::schedule::MAX_TURN};

use super::{Channel, Peer};
use crate::{context::Context, path::Path};

/// A path joins a bond only if it is at most so much slower than the best, and loses at most so much more.
/// Beyond that, what it adds is less than what it costs TCP.
const BOND_DELAY: Duration = Duration::from_millis(150);
const BOND_LOSS: f64 = 0.01;
/// A stripe is this much of the channel's traffic: short enough to keep lanes level, and long enough to batch.
const STRIPE: Duration = Duration::from_micros(250);

impl Peer {
    pub(super) fn plan(&mut self, cx: &mut Context, now: Instant) {
        for index in 0..self.channels.len() {
            let channel = &mut self.channels[index];
            let before = std::mem::take(&mut channel.active);
            let usable = channel.usable_paths(index, &self.paths);
            channel.set_hold(usable.iter().map(|path| &self.paths[*path]));
            channel.choose(usable, &self.paths, cx.site.failback_after, now);
            channel.adapt(&self.paths, cx.site.rate.is_some(), now);
            // What waits for a path that has gone takes another, or is dropped.
            let left = |queue: &usize| {
                channel.active.is_empty() || (channel.balancer.is_some() && !channel.active.contains(queue))
            };
            let stranded: Vec<_> =
                (0..channel.queues.len()).filter(|_| before != channel.active).filter(left).collect();
            for queue in stranded {
                for item in self.channels[index].queues[queue].drain() {
                    match self.channels[index].queue_for(&item, now) {
                        Some(queue) => self.channels[index].push(queue, item, cx, now),
                        None => item.discard(Dropped::NoPath, &mut cx.pool, &self.channels[index].shared.drops),
                    }
                }
            }
        }
        for index in self.channels.iter().flat_map(|channel| &channel.active) {
            self.paths[*index].trust();
        }
    }
}

impl Channel {
    /// The paths that are up and have keys for the channel, in its order of preference.
    fn usable_paths(&self, index: usize, paths: &[Path]) -> Vec<usize> {
        let usable = |path: &Path| path.is_up() && path.has_keys(index) && path.config.carries(&self.spec);
        let mut usable: Vec<_> = (0..paths.len()).filter(|path| usable(&paths[*path])).collect();
        usable.sort_by_key(|path| self.spec.paths.iter().position(|name| *name == paths[*path].config.name));
        usable
    }

    fn choose(&mut self, mut usable: Vec<usize>, paths: &[Path], failback: Duration, now: Instant) {
        let standing = |path: &usize| (paths[*path].on_probation(failback, now), paths[*path].config.metered);
        let best = usable.iter().map(standing).min();
        usable.retain(|path| Some(standing(path)) == best);
        match self.spec.multipath {
            Multipath::Failover => usable.truncate(1),
            Multipath::Bond => self.choose_bond(&mut usable, paths),
            Multipath::Balance | Multipath::Duplicate => {}
        }
        self.active = usable;
    }

    fn choose_bond(&mut self, usable: &mut Vec<usize>, paths: &[Path]) {
        let least_loss = usable.iter().map(|path| paths[*path].outward_loss()).fold(1.0, f64::min);
        let has_udp = usable.iter().any(|path| !paths[*path].over_tcp);
        usable.retain(|path| paths[*path].outward_loss() <= least_loss + BOND_LOSS);
        if usable.iter().any(|path| has_udp && !paths[*path].over_tcp) {
            usable.retain(|path| !paths[*path].over_tcp);
        }
        usable.sort_by_key(|path| paths[*path].base_rtt());
        let Some(best) = usable.first().map(|path| &paths[*path]) else { return };
        usable.retain(|path| paths[*path].base_rtt() <= best.base_rtt() + BOND_DELAY);
        let near = best.rtt() + best.base_rtt() / 8 + Duration::from_millis(2);
        let is_alike =
            |path: &Path| path.rtt() <= near && path.outward_loss() <= best.outward_loss() + BOND_LOSS / 100.0;
        self.alike = usable.iter().take_while(|path| is_alike(&paths[**path])).count();
    }

    /// Derives what the hot path needs from the paths in use.
    fn adapt(&mut self, paths: &[Path], site_paced: bool, now: Instant) {
        let active = || self.active.iter().map(|path| &paths[*path]);
        self.mtu = active().map(Path::mtu).min().unwrap_or(self.mtu);
        self.rtt = active().map(Path::base_rtt).max().unwrap_or(self.rtt);
        let throttled = site_paced || self.spec.max_rate.is_some() || active().any(|path| path.pace().is_some());
        self.shared.throttled.store(throttled, Relaxed);
        if let Some((_, rates)) = &mut self.balancer {
            // A path with no pace has not been filled yet, so it counts as well above those that have.
            let unknown = active().filter_map(Path::pace).max().map_or(1, |most| 2 * most);
            *rates = self.active.iter().map(|path| (*path, paths[*path].pace().unwrap_or(unknown) as f64)).collect();
        }
        let (sent, elapsed) = (self.shared.tx_bytes.load(Relaxed), now.saturating_duration_since(self.metered.1));
        if elapsed >= Duration::from_millis(40) {
            self.stripe = (((sent - self.metered.0) as f64 * STRIPE.div_duration_f64(elapsed)) as usize).min(MAX_TURN);
            self.metered = (sent, now);
        }
    }

    /// How long inbound packets wait for earlier ones: the most by which the paths can differ, and a margin.
    fn set_hold<'a>(&self, usable: impl Iterator<Item = &'a Path> + Clone) {
        let least = usable.clone().map(Path::base_rtt).min().unwrap_or_default();
        let most = usable.map(Path::rtt).max().unwrap_or_default();
        let hold = most.saturating_sub(least) + Duration::from_millis(10);
        self.shared.hold_micros.store(hold.min(MAX_HOLD).as_micros() as u32, Relaxed);
    }
}
