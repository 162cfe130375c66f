//! One channel with one peer: its queues, and the paths that it uses.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{
    context::Context,
    drops::Dropped,
    path::{Path, mtu},
    policy::table::{self, Multipath},
    rx::{reorder::MAX_HOLD, shared::ChannelShared},
    tx::{
        balance::Balancer,
        queue::{Item, Queue},
        schedule::MAX_TURN,
    },
};

/// A path joins a bond only if it is at most so much slower than the best, and loses at most so much more.
/// Beyond that, what it adds is less than what it costs TCP.
const BOND_DELAY: Duration = Duration::from_millis(150);
const BOND_LOSS: f64 = 0.01;
/// A stripe is this much of the channel's traffic: short enough to keep lanes level, and long enough to batch.
const STRIPE: Duration = Duration::from_micros(250);

pub struct Channel {
    pub spec: table::Channel,
    pub shared: Arc<ChannelShared>,
    /// One for each path under `balance`; otherwise one, from which every path in use takes.
    pub queues: Vec<Queue>,
    /// The paths in use, best first.
    pub active: Vec<usize>,
    /// Under `bond`, how many of them are so alike that they share all traffic. The others take what is left over.
    pub alike: usize,
    /// The least MTU and the longest round trip among them.
    pub mtu: usize,
    pub rtt: Duration,
    /// Under `balance`, with each path's rate.
    balancer: Option<(Balancer, Vec<(usize, f64)>)>,
    /// Under `bond`, the bytes for one lane before the next has its turn.
    pub stripe: usize,
    /// The bytes sent when the stripe was last set, and when that was.
    stripe_basis: (u64, Instant),
    pub last_served: Instant,
}

impl Channel {
    pub fn new(spec: &table::Channel, shared: Arc<ChannelShared>, paths: usize, now: Instant) -> Self {
        let balances = spec.multipath == Multipath::Balance;
        Self {
            spec: spec.clone(),
            queues: (0..if balances { paths.max(1) } else { 1 }).map(|_| Queue::default()).collect(),
            active: Vec::new(),
            alike: 0,
            mtu: mtu::SAFE,
            rtt: Duration::ZERO,
            balancer: balances.then(Default::default),
            stripe: 0,
            stripe_basis: (shared.tx_bytes.load(Relaxed), now),
            last_served: now,
            shared,
        }
    }

    /// Queues an item, or drops it if the channel has no path. Returns the memory that its queue now holds.
    pub fn push(&mut self, item: Item, cx: &mut Context, now: Instant) -> usize {
        let queue = match &mut self.balancer {
            Some((balancer, rates)) => balancer.choose(item.flow(), item.bytes(), rates, now),
            None => (!self.active.is_empty()).then_some(0),
        };
        let Some(queue) = queue else {
            item.discard(Dropped::NoPath, &mut cx.pool, &self.shared.drops);
            return 0;
        };
        self.queues[queue].push(item, now, &mut cx.pool, &self.shared.drops);
        self.queues[queue].footprint()
    }

    /// The index of the queue that a path takes from.
    pub fn queue_of(&self, path: usize) -> usize {
        if self.balancer.is_some() { path } else { 0 }
    }

    /// Chooses the paths of the channel, which is at `index` in the table.
    pub fn select_paths(&mut self, index: usize, paths: &[Path], cx: &mut Context, now: Instant) {
        let usable = |path: &Path| path.is_up() && path.has_keys(index) && path.config.carries(&self.spec);
        let mut chosen: Vec<_> = (0..paths.len()).filter(|path| usable(&paths[*path])).collect();
        chosen.sort_by_key(|path| self.spec.paths.iter().position(|name| *name == paths[*path].config.name));
        self.set_hold(chosen.iter().map(|path| &paths[*path]));
        // A channel that had to take a path during its hold-down keeps it. For the others, the hold-down goes on.
        let rank = |index: &usize| {
            let path = &paths[*index];
            let held_down = path.liveness.hold_down(cx.site.failback_after, now).is_some();
            (held_down && !self.active.contains(index), path.config.metered)
        };
        let best = chosen.iter().map(rank).min();
        chosen.retain(|path| Some(rank(path)) == best);
        match self.spec.multipath {
            Multipath::Failover => chosen.truncate(1),
            Multipath::Bond => self.alike = select_bond(&mut chosen, paths),
            Multipath::Balance | Multipath::Duplicate => {}
        }
        let changed = std::mem::replace(&mut self.active, chosen) != self.active;
        self.adapt(paths, cx.site.rate.is_some(), now);
        // What waits for a path that has gone takes another, or is dropped.
        for queue in (0..self.queues.len()).filter(|_| changed) {
            if self.active.is_empty() || (self.balancer.is_some() && !self.active.contains(&queue)) {
                for item in self.queues[queue].drain() {
                    self.push(item, cx, now);
                }
            }
        }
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
        let ((before, then), sent) = (self.stripe_basis, self.shared.tx_bytes.load(Relaxed));
        let elapsed = now.saturating_duration_since(then);
        if elapsed >= Duration::from_millis(40) {
            self.stripe = (((sent - before) as f64 * STRIPE.div_duration_f64(elapsed)) as usize).min(MAX_TURN);
            self.stripe_basis = (sent, now);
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

/// Keeps the paths that help a bond, quickest first, and returns how many of them are alike.
fn select_bond(chosen: &mut Vec<usize>, paths: &[Path]) -> usize {
    let least_loss = chosen.iter().map(|path| paths[*path].outward_loss()).fold(1.0, f64::min);
    chosen.retain(|path| paths[*path].outward_loss() <= least_loss + BOND_LOSS);
    if chosen.iter().any(|path| !paths[*path].over_tcp()) {
        chosen.retain(|path| !paths[*path].over_tcp());
    }
    chosen.sort_by_key(|path| paths[*path].base_rtt());
    let Some(best) = chosen.first().map(|path| &paths[*path]) else { return 0 };
    chosen.retain(|path| paths[*path].base_rtt() <= best.base_rtt() + BOND_DELAY);
    let near = best.rtt() + best.base_rtt() / 8 + Duration::from_millis(2);
    let is_alike = |path: &Path| path.rtt() <= near && path.outward_loss() <= best.outward_loss() + BOND_LOSS / 100.0;
    chosen.iter().take_while(|path| is_alike(&paths[**path])).count()
}
