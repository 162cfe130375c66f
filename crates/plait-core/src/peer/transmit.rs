//! classify -> access -> queue -> schedule, for one peer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{Peer, channel::Channel};
use crate::{
    context::Context,
    drops::Dropped,
    path::Path,
    policy::{access::Verdict, table::Multipath},
    rx::shared::{ChannelShared, PathShared},
    tx::{
        encode::Marks,
        layout::Layout,
        queue::{Budget, Credit, Item},
        schedule::{Next, Turn, members},
        segment::Packet,
    },
    wire::{
        esp,
        headers::{Headers, SYN, UDP},
        keep_alive::KeepAlive,
        outer::{self, stream_on_wire},
    },
};

/// The most segments in one turn, however small they are. With the batches under way, it must stay within the replay window.
const TURN_PACKETS: usize = 4 * 44;
/// A bond's slower path takes only what has waited this long for the faster.
const SPILL_AFTER: Duration = Duration::from_millis(1);

/// A turn that the peer would take.
#[derive(Clone, Copy)]
pub struct Offer {
    pub turn: Turn,
    path: usize,
    waiting: u32,
}

impl Peer {
    /// Returns the packet's channel, and the memory that its queue now holds, unless the access rules refuse it.
    /// An error is for the site to count.
    pub fn enqueue_packet(
        &mut self,
        mut packet: Packet,
        headers: &Headers,
        cx: &mut Context,
        now: Instant,
    ) -> Result<Option<(usize, usize)>, Dropped> {
        let is_outer =
            headers.protocol == UDP && self.paths.iter().any(|path| path.sent(headers, cx.options.listen_port));
        let index = match &self.classifier {
            Some(_) if is_outer => Err(Dropped::Loop),
            Some(classifier) => self
                .fragments
                .classify(headers, now, || classifier.outbound(packet.bytes(), headers, &mut self.connections)),
            None => Err(Dropped::NoPath),
        };
        let index = match index {
            Ok(index) => index,
            Err(reason) => {
                packet.release(&mut cx.pool);
                return Err(reason);
            }
        };
        let channel = &mut self.channels[index];
        match cx.gate.check(packet.bytes(), headers, || packet.segments(), self.id, now) {
            Verdict::Pass => {}
            Verdict::Drop(reason) => {
                Item::Packet(packet).discard(reason, &mut cx.pool, &channel.shared.drops);
                return Ok(None);
            }
            Verdict::KeepAlive => {
                let made = KeepAlive::new(packet.bytes(), headers);
                let keep_alive = Packet::from_segment(made.bytes(), packet.flow, &mut cx.pool);
                Item::Packet(packet).discard(Dropped::Access, &mut cx.pool, &channel.shared.drops);
                packet = keep_alive;
            }
        }
        if headers.tcp_flags & SYN != 0
            && let Some(mtu) = channel.active.iter().map(|path| self.paths[*path].hoped_mtu()).min()
        {
            packet.clamp_mss(headers, mtu);
        }
        Ok(Some((index, channel.push(Item::Packet(packet), cx, now))))
    }

    /// After the access rules have changed, drops what waits and may no longer pass. Returns whether there was any.
    pub fn drop_refused(&mut self, cx: &mut Context, now: Instant) -> bool {
        let mut any = false;
        for Channel { queues, shared, .. } in &mut self.channels {
            for queue in queues {
                let refused = queue.take_packets(|packet| {
                    let verdict = packet
                        .headers()
                        .map(|headers| cx.gate.check(packet.bytes(), &headers, || packet.segments(), self.id, now));
                    verdict != Ok(Verdict::Pass)
                });
                any |= !refused.is_empty();
                refused.into_iter().for_each(|item| item.discard(Dropped::Access, &mut cx.pool, &shared.drops));
            }
        }
        any
    }

    pub fn enqueue_credit(
        &mut self,
        channel: &Arc<ChannelShared>,
        path: &Arc<PathShared>,
        credit: Credit,
        cx: &mut Context,
        now: Instant,
    ) {
        let path = self.paths.iter().position(|it| Arc::ptr_eq(&it.shared, path));
        let channel = self.channels.iter_mut().find(|it| Arc::ptr_eq(&it.shared, channel) && !it.active.is_empty());
        let Some(channel) = channel else { return credit.stream.grant(credit.bytes) };
        let path = path.filter(|path| channel.active.contains(path)).unwrap_or(channel.active[0]);
        channel.push_for(path, Item::Credit(credit), cx, now);
    }

    /// Drops a packet of the largest queue, and returns the memory that it still holds.
    pub fn shed(&mut self, cx: &mut Context) -> Option<usize> {
        let queues = self
            .channels
            .iter_mut()
            .flat_map(|Channel { queues, shared, .. }| queues.iter_mut().map(|queue| (queue, &*shared)));
        let (queue, shared) = queues.max_by_key(|(queue, _)| queue.footprint())?;
        queue.shed(&mut cx.pool, &shared.drops).then(|| queue.footprint())
    }

    pub fn poll_turn(&mut self, now: Instant) -> Next<Offer> {
        let copies = self.channels.iter().filter_map(|channel| channel.resender.poll_timeout());
        let (mut best, mut wake) = (None::<Offer>, copies.filter(|due| *due > now).min());
        for path in (self.first_path..self.paths.len()).chain(0..self.first_path.min(self.paths.len())) {
            let waiting = self.waiting(path, now);
            if waiting == 0 {
                continue;
            }
            for index in members(waiting).filter(|index| self.channels[*index].demoter.is_some()) {
                self.scheduler.set_demoted(path, index, self.channels[index].has_only_demoted(path));
            }
            match self.scheduler.poll(path, waiting, now) {
                Next::Turn(turn) if best.is_none_or(|best| turn.rank < best.turn.rank) => {
                    best = Some(Offer { turn, path, waiting })
                }
                Next::Wait(until) => wake = Some(wake.map_or(until, |wake| wake.min(until))),
                _ => {}
            }
        }
        best.map(Next::Turn).or(wake.map(Next::Wait)).unwrap_or(Next::Idle)
    }

    /// Takes a turn. Returns the outer bytes that it sent.
    pub fn serve(&mut self, Offer { turn, path, waiting }: Offer, cx: &mut Context, now: Instant) -> usize {
        self.first_path = path + 1;
        let channel = &mut self.channels[turn.channel];
        let (mode, queue) = (channel.spec.multipath, channel.queue_of(path));
        // Order numbers count segments, so every path must cut them alike.
        let mtu = if mode.is_ordered() { channel.mtu } else { self.paths[path].mtu() };
        let header = outer::header_len(self.paths[path].endpoints());
        let striped = mode == Multipath::Bond && self.paths[path].lane_count(turn.channel) > 1;
        let stripe = striped.then(|| self.paths[path].next_stripe(turn.channel)).flatten();
        let allowed = if striped { turn.bytes.min(channel.stripe.max(1)) } else { turn.bytes };
        let (quantum, overhead) = (turn.bytes.max(mtu), header + esp::sealed_len(mtu) - mtu);
        let mut budget = Budget {
            bytes: allowed,
            segments: TURN_PACKETS,
            overhead,
            quantum,
            mtu,
            rtt: channel.rtt,
            slack: channel.slack,
            now,
        };
        let resends = channel.active.first() == Some(&path) && channel.resender.is_due(now);
        let resent = if resends { self.resend(turn.channel, path, allowed, cx, now) } else { 0 };
        let (mut bytes, mut copied, mut batch) = (resent, 0, None::<(usize, Layout)>);
        while budget.segments > 0 {
            let channel = &mut self.channels[turn.channel];
            // The turn goes on while a full packet fits, or while it is less than half used.
            if bytes == 0 || bytes + (allowed / 2 + 1).min(mtu + overhead) <= allowed {
                budget.bytes = allowed - bytes;
            } else {
                // After that, its last pack is topped up with what is waiting.
                let open = batch.as_ref().filter(|_| self.packs && bytes < allowed + mtu);
                budget.bytes = open.map_or(0, |(_, layout)| layout.room(mtu));
                if budget.bytes == 0 || channel.queues[queue].peek_len(quantum).is_none_or(|len| len > budget.bytes) {
                    break;
                }
            }
            let packet = match channel.queues[queue].pop(budget, &mut cx.pool, &channel.shared.drops) {
                Some(Item::Packet(packet)) => packet,
                Some(Item::Credit(credit)) => {
                    credit.stream.grant(credit.bytes);
                    bytes += stream_on_wire(credit.bytes as u64) as usize;
                    continue;
                }
                None => break,
            };
            channel.shared.tx_bytes.fetch_add(packet.total_len() as u64, Relaxed);
            if packet.segment_len(0) > mtu {
                let split = (0..packet.segments()).filter(|index| packet.segment_len(*index) > mtu);
                channel.shared.tx_split.fetch_add(split.count() as u64, Relaxed);
            }
            budget.segments -= packet.segments();
            let lane = stripe.unwrap_or_else(|| self.paths[path].lane_of(turn.channel, packet.flow));
            if let Some(full) = batch.take_if(|(on, _)| *on != lane) {
                copied += self.send(full, turn.channel, path, cx, now);
            }
            let (_, layout) = batch.get_or_insert_with(|| (lane, cx.layout()));
            let before = layout.bytes(header);
            layout.push_packet(packet, mtu, self.packs);
            bytes += layout.bytes(header) - before;
        }
        if let Some(batch) = batch {
            copied += self.send(batch, turn.channel, path, cx, now);
        }
        self.channels[turn.channel].handle_served(path, queue, bytes, now);
        self.scheduler.charge(path, turn.channel, bytes, waiting, now);
        bytes + copied
    }

    /// Sends a lane's batch for the channel at `index`. Returns the bytes of any copies.
    fn send(
        &mut self,
        (lane, layout): (usize, Layout),
        index: usize,
        path: usize,
        cx: &mut Context,
        now: Instant,
    ) -> usize {
        let order = self.number(&layout, index, path, now);
        let Channel { spec, active, .. } = &self.channels[index];
        let marks = Marks { order, dscp: spec.dscp.unwrap_or(0), ..Marks::default() };
        let mut copied = 0;
        for other in active.iter().copied().filter(|other| spec.multipath == Multipath::Duplicate && *other != path) {
            let waiting = self.waiting(other, now);
            if self.paths[other].is_ready(index) && self.scheduler.may_copy(other, index, waiting, now) {
                let (lane, mut copy) = (self.paths[other].lane_of(index, layout.flow()), cx.layout());
                copy.copy_from(&layout, &mut cx.pool);
                let bytes = self.paths[other].send(lane, copy, marks, cx, now);
                self.scheduler.charge_copy(other, index, bytes, waiting, now);
                copied += bytes;
            }
        }
        self.paths[path].send(lane, layout, marks, cx, now);
        if active.iter().any(|used| self.paths[*used].needs_closer_probing(now)) {
            self.timeout = now;
        }
        copied
    }

    /// The channels that have traffic for a path, as a bit mask.
    fn waiting(&self, path: usize, now: Instant) -> u32 {
        (0..self.channels.len())
            .filter(|index| self.waits_for(*index, path, now))
            .fold(0, |set, index| set | 1 << index)
    }

    fn waits_for(&self, index: usize, path: usize, now: Instant) -> bool {
        let channel = &self.channels[index];
        let queue = &channel.queues[channel.queue_of(path)];
        if queue.is_empty() && !(channel.active.first() == Some(&path) && channel.resender.is_due(now)) {
            return false;
        }
        let Some(place) = channel.active.iter().position(|active| *active == path) else { return false };
        let better = || channel.active[..place].iter().map(|better| (*better, &self.paths[*better]));
        let is_full =
            |(number, path): (usize, &Path)| !path.is_ready(index) || !self.scheduler.backlog(number, now).is_zero();
        self.paths[path].is_ready(index)
            && match channel.spec.multipath {
                Multipath::Failover | Multipath::Balance => true,
                Multipath::Duplicate => better().all(|(_, path)| !path.is_ready(index)),
                Multipath::Bond if place < channel.alike.max(1) => true,
                Multipath::Bond => {
                    better().all(is_full) && queue.waiting_since().is_some_and(|since| now >= since + SPILL_AFTER)
                }
            }
    }
}
