//! One channel with one peer: its queues, and the paths that it uses.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::select::Choice;
use crate::{
    api::Pacing,
    context::Context,
    drops::Dropped,
    path::{Path, congestion::Coverage, mtu},
    policy::table::{self, Multipath},
    rx::{
        reorder::{MAX_HOLD, patience},
        shared::ChannelShared,
    },
    tx::{
        balance::Balancer,
        demote::{Demoter, Standing},
        queue::{Item, Queue},
        resend::{Memory, Resender},
        schedule::{FLOOR, MAX_TURN},
    },
};

/// A stripe is this much of the channel's traffic: short enough to keep lanes level, and long enough to batch.
const STRIPE: Duration = Duration::from_micros(250);
/// A channel that has sent nothing for this long has no queue to speak of.
const RECENT: Duration = Duration::from_millis(500);
/// It is also the slack during a trial, which must not cost a flow its window.
const MAX_SLACK: Duration = Duration::from_millis(500);
/// Added to a round trip for the time that an answer to a request waits for its turn.
const REQUEST_SLACK: Duration = Duration::from_millis(5);

pub struct Channel {
    pub spec: table::Channel,
    pub shared: Arc<ChannelShared>,
    /// One for each path under `balance`; otherwise one, from which every path in use takes. With `demote_after`, as many
    /// again follow for the demoted flows.
    pub queues: Vec<Queue>,
    pub demoter: Option<Demoter>,
    /// The bytes that demoted flows are owed, so that the channel's others cannot starve them.
    owed_to_demoted: f64,
    pub resender: Resender,
    /// Whether the table and the peer allow repair.
    pub repairs: bool,
    /// Whether its peer is a direct link.
    is_direct: bool,
    /// The paths in use, best first.
    pub active: Vec<usize>,
    /// Under `bond`, how many of them are so alike that they share all traffic. The others take what is left over.
    pub alike: usize,
    /// The least MTU among them, and the longest round trip without Plait's own queues.
    pub mtu: usize,
    pub rtt: Duration,
    /// What a flow needs in the queue, beyond the usual, to keep the path full while it waits for a repair.
    pub slack: Duration,
    /// How long a request takes to be answered.
    pub answered_in: Duration,
    /// Under `balance`, with each path's rate.
    balancer: Option<(Balancer, Vec<(usize, f64)>)>,
    /// Under `bond`, the bytes for one lane before the next has its turn.
    pub stripe: usize,
    /// The bytes sent when the stripe was last set, and when that was.
    stripe_basis: (u64, Instant),
    pub last_served: Instant,
}

impl Channel {
    pub fn new(spec: &table::Channel, shared: Arc<ChannelShared>, paths: usize, memory: Memory, now: Instant) -> Self {
        let balances = spec.multipath == Multipath::Balance;
        let queues = if balances { paths.max(1) } else { 1 } * (1 + usize::from(spec.demote_after.is_some()));
        Self {
            spec: spec.clone(),
            queues: (0..queues).map(|_| Queue::default()).collect(),
            demoter: spec.demote_after.map(|size| Demoter::new(size.0)),
            owed_to_demoted: 0.0,
            resender: Resender::new(memory),
            repairs: false,
            is_direct: false,
            active: Vec::new(),
            alike: 0,
            mtu: mtu::SAFE,
            rtt: Duration::ZERO,
            slack: Duration::ZERO,
            answered_in: Duration::ZERO,
            balancer: balances.then(Default::default),
            stripe: 0,
            stripe_basis: (shared.tx_bytes.load(Relaxed), now),
            last_served: now,
            shared,
        }
    }

    /// Queues an item, or drops it if the channel has no path. Returns the memory that its queue now holds.
    pub fn push(&mut self, item: Item, cx: &mut Context, now: Instant) -> usize {
        let path = match &mut self.balancer {
            Some((balancer, rates)) => balancer.choose(item.flow(), item.bytes(), rates, now),
            None => self.active.first().copied(),
        };
        let Some(path) = path else {
            // A direct link that is down is not shown, and nor are its counts.
            let drops = if self.is_direct { &cx.shared.drops } else { &self.shared.drops };
            item.discard(Dropped::NoPath, &mut cx.pool, drops);
            return 0;
        };
        self.push_for(path, item, cx, now)
    }

    pub fn push_for(&mut self, path: usize, item: Item, cx: &mut Context, now: Instant) -> usize {
        let (usual, demoted) = self.queues_of(path);
        let standing = self.demoter.as_mut().map(|demoter| demoter.count(item.flow(), item.bytes(), now));
        if standing == Some(Standing::JustDemoted) {
            for earlier in self.queues[usual].take_flow(item.flow()) {
                self.queues[demoted].push(earlier, now, &mut cx.pool, &self.shared.drops);
            }
        }
        let queue = &mut self.queues[if standing.is_none_or(|it| it == Standing::Usual) { usual } else { demoted }];
        queue.push(item, now, &mut cx.pool, &self.shared.drops);
        queue.footprint()
    }

    /// The index of the queue that a path takes from next.
    pub fn queue_of(&self, path: usize) -> usize {
        let (usual, demoted) = self.queues_of(path);
        let is_owed = self.owed_to_demoted >= self.mtu as f64 && !self.queues[demoted].is_empty();
        if is_owed || self.queues[usual].is_empty() { demoted } else { usual }
    }

    /// Whether all that waits for a path is of demoted flows.
    pub fn has_only_demoted(&self, path: usize) -> bool {
        let (usual, demoted) = self.queues_of(path);
        self.queues[usual].is_empty() && !self.queues[demoted].is_empty()
    }

    /// Records that a path took so many bytes from a queue.
    pub fn handle_served(&mut self, path: usize, queue: usize, bytes: usize, now: Instant) {
        let demoted = self.queues_of(path).1;
        let change = if queue == demoted { -1.0 } else { FLOOR } * bytes as f64;
        self.owed_to_demoted = if self.queues[demoted].is_empty() { 0.0 } else { self.owed_to_demoted + change };
        (self.owed_to_demoted, self.last_served) = (self.owed_to_demoted.max(-(MAX_TURN as f64)), now);
    }

    /// How long its packets wait.
    pub fn delay(&self, now: Instant) -> Duration {
        let served = self.queues.iter().map(Queue::delay).max().filter(|_| now < self.last_served + RECENT);
        let waiting = || self.queues.iter().filter_map(Queue::waiting_since).min();
        served.or_else(|| Some(now.saturating_duration_since(waiting()?))).unwrap_or_default()
    }

    /// A path's usual queue and that for demoted flows. With no `demote_after` they are one.
    fn queues_of(&self, path: usize) -> (usize, usize) {
        let usual = if self.balancer.is_some() { path } else { 0 };
        (usual, if self.demoter.is_some() { usual + self.queues.len() / 2 } else { usual })
    }

    /// Chooses the paths of the channel, which is at `index` in the table. It `is_urgent` if it comes before the rest.
    pub fn select_paths(&mut self, index: usize, is_urgent: bool, paths: &[Path], cx: &mut Context, now: Instant) {
        self.is_direct = paths.first().is_some_and(Path::is_direct);
        let mut choice = Choice::usable(&self.spec, index, paths);
        self.set_hold(choice.iter());
        choice.keep_settled(&self.active, cx.site.failback_after, now);
        match self.spec.multipath {
            Multipath::Failover | Multipath::Balance => choice.keep_sound(is_urgent, &self.active),
            Multipath::Bond => self.alike = choice.keep_bonded(self.repairs),
            Multipath::Duplicate => {}
        }
        let mut chosen = choice.into_paths();
        if self.spec.multipath == Multipath::Failover {
            chosen.truncate(1);
        }
        let changed = std::mem::replace(&mut self.active, chosen) != self.active;
        self.adapt(paths, cx.site.rate.is_some(), now);
        // What waits for a path that has gone takes another, or is dropped.
        let is_served = |channel: &Self, queue: usize| {
            channel
                .active
                .iter()
                .map(|path| channel.queues_of(*path))
                .any(|(usual, demoted)| queue == usual || queue == demoted)
        };
        for queue in (0..self.queues.len()).filter(|_| changed) {
            if !is_served(self, queue) {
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
        let felt_rtt =
            |path: &Path| if path.finder.pacing() == Pacing::Contested { path.rtt() } else { path.base_rtt() };
        self.rtt = active().map(felt_rtt).max().unwrap_or(self.rtt);
        let is_paced = |path: &Path| path.finder.pacing() != Pacing::None;
        let throttled = site_paced || self.spec.max_rate.is_some() || active().any(is_paced);
        let answered_in = active().map(Path::rtt).max().unwrap_or(self.rtt) * 9 / 8 + REQUEST_SLACK;
        let stalls = |path: &Path| {
            self.repairs
                && path.coverage() == Coverage::All
                && (path.finder.is_lossy() || path.finder.pacing() == Pacing::Contested)
        };
        let slack = |path: &Path| match path.finder.is_on_trial() {
            true => MAX_SLACK,
            false if stalls(path) => (answered_in * 3 / 2 + 2 * path.finder.probe_interval()).min(MAX_SLACK),
            false => Duration::ZERO,
        };
        (self.slack, self.answered_in) = (active().map(slack).max().unwrap_or_default(), answered_in);
        let micros = answered_in.as_micros().try_into().unwrap_or(u32::MAX);
        self.shared.repair_micros.store(if self.repairs { micros } else { 0 }, Relaxed);
        let hold = Duration::from_micros(self.shared.hold_micros.load(Relaxed).into());
        self.resender.expire(hold + answered_in + patience(answered_in), now);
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
