//! Repair, between a peer's channels and its paths: which packets are numbered and kept, requests and their answers.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{Peer, channel::Channel};
use crate::{
    context::Context,
    drops::Dropped,
    path::{Path, congestion::Coverage},
    policy::table::Multipath,
    tx::{encode::Marks, layout::Layout, resend::SMALL},
    wire::{
        esp::order_after,
        frame::{Control, Gaps, Report},
    },
};

/// What the peer's channels had received when the paths last reported, and fading sums since.
#[derive(Default)]
pub struct Residue {
    totals: [u64; 3],
    recent: [f64; 3],
}

impl Peer {
    /// The order number of a batch that is about to go on `path`; zero if it needs none.
    pub(super) fn number(&mut self, layout: &Layout, index: usize, path: usize, now: Instant) -> u32 {
        let (Channel { spec, shared, resender, repairs, .. }, on) = (&mut self.channels[index], &self.paths[path]);
        let packets = || layout.packets().iter();
        let keeps = *repairs
            && match on.coverage() {
                Coverage::All => true,
                Coverage::Small => {
                    packets().all(|packet| packet.segment_len(0) <= SMALL)
                        && packets().any(|packet| !packet.is_pure_ack)
                }
                Coverage::None => false,
            };
        if !keeps && !spec.multipath.is_ordered() {
            return 0;
        }
        let first = shared.order.load(Relaxed);
        shared.order.store(order_after(first, layout.segments()), Relaxed);
        if keeps {
            resender.set_round_trip(self.paths.iter().map(Path::base_rtt).max().unwrap_or_default());
            resender.keep(layout, first, path, on.finder.is_losing() && spec.multipath != Multipath::Duplicate, now);
        }
        first
    }

    /// Sends what a channel has to send again, up to about `allowed` bytes. Returns the outer bytes.
    pub(super) fn resend(
        &mut self,
        index: usize,
        path: usize,
        allowed: usize,
        cx: &mut Context,
        now: Instant,
    ) -> usize {
        let (channel, mut bytes) = (&mut self.channels[index], 0);
        if !channel.queues[channel.queue_of(path)].is_empty() {
            channel.resender.cancel_tail();
        }
        let (Channel { spec, shared, resender, .. }, path) = (channel, &mut self.paths[path]);
        while bytes < allowed.max(1) {
            let affords = |len| path.afford_copy(len, spec.priority, now);
            let Some((packet, order)) = resender.poll(affords, &mut cx.pool, now) else { break };
            let (lane, mut layout) = (path.lane_of(index, packet.flow), cx.layout());
            layout.push_packet(packet, path.mtu(), false);
            bytes += path.send(lane, layout, Marks { order, dscp: spec.dscp.unwrap_or(0), part_id: 0 }, cx, now);
            shared.tx_resent.fetch_add(1, Relaxed);
        }
        bytes
    }

    pub(super) fn handle_request(&mut self, index: usize, gaps: &Gaps, cx: &mut Context, now: Instant) {
        let covers = |len: usize, path: usize| {
            len <= SMALL || !self.paths[path].is_up() || self.paths[path].coverage() == Coverage::All
        };
        let channel = &mut self.channels[index];
        // Requests come in pairs. The second is worth its bytes only while the path has room, or a queue to hide a retry.
        let is_full = channel.delay(now) > channel.answered_in / 4;
        let (spacing, resender) =
            (if is_full { channel.answered_in / 2 } else { Duration::ZERO }, &mut channel.resender);
        let refused: Gaps = gaps
            .as_slice()
            .iter()
            .copied()
            .filter(|gap| !resender.handle_request(*gap, covers, spacing, now))
            .collect();
        if !refused.as_slice().is_empty() {
            self.send_control(index, Control::Skip(refused), cx, now);
        }
    }

    pub(super) fn send_control(&mut self, index: usize, control: Control, cx: &mut Context, now: Instant) {
        let channel = &self.channels[index];
        if let Some(path) = channel.active.first().filter(|_| channel.repairs) {
            self.paths[*path].send_control(index, control, cx, now);
        }
    }

    /// Call it about once a second.
    pub(super) fn report(&mut self, cx: &mut Context, now: Instant) {
        let sum = |count: fn(&Channel) -> u64| self.channels.iter().map(count).sum::<u64>();
        let drops = sum(|channel| channel.shared.drops.get(Dropped::Queue));
        let [all, numbered, given_up] = self.residue.update([
            self.paths.iter().map(|path| path.shared.inner_received.load(Relaxed)).sum(),
            sum(|channel| channel.shared.rx_numbered.load(Relaxed)),
            sum(|channel| channel.shared.tally.given_up.load(Relaxed)),
        ]);
        for index in 0..self.paths.len() {
            let users = self.channels.iter().filter(|channel| channel.active.contains(&index));
            let queue = users.map(|channel| channel.delay(now)).max().unwrap_or_default();
            let pace = self.scheduler.pace(index).unwrap_or(0);
            let report = Report { pace, queue_micros: queue.as_micros() as u32, drops, ..Report::default() };
            // What was not numbered was not repaired either.
            let expected = all * self.paths[index].inward_loss();
            let unrepaired = (numbered >= 1.0 && expected > 0.0)
                .then(|| (1.0 - numbered / all + given_up / expected).clamp(0.0, 1.0));
            self.paths[index].report(report, unrepaired, cx, now);
        }
    }
}

impl Residue {
    fn update(&mut self, totals: [u64; 3]) -> [f64; 3] {
        let before = std::mem::replace(&mut self.totals, totals);
        self.recent =
            [0, 1, 2].map(|index| 0.6 * self.recent[index] + totals[index].saturating_sub(before[index]) as f64);
        self.recent
    }
}
