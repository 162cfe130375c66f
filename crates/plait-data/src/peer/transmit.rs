//! classify -> queue -> schedule, for one peer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use plait_core::{
    drops::Dropped,
    policy::table::Multipath,
    rx::reorder::order_after,
    tx::{
        queue::{Credit, Item, Queue, Serving},
        schedule::{Next, Turn},
        segment::Packet,
    },
    wire::headers::{Headers, SYN, UDP},
};

use super::{Channel, Peer};
use crate::{
    context::Context,
    path::{Parcel, Path},
    send::measure,
    shared::{ChannelShared, PathShared, outer_header, stream_on_wire},
};

/// The most packets in one turn. With the batches under way, it must stay within the replay window.
const TURN_PACKETS: usize = 128;
/// A bond's slower path takes only what has waited this long for the faster.
const SPILL_AFTER: Duration = Duration::from_millis(1);
/// Under `duplicate`, a path that is this far behind its pace gets no copy.
const COPY_BACKLOG: Duration = Duration::from_millis(20);

pub enum Want {
    Nothing,
    Wait(Instant),
    Turn(Offer),
}

#[derive(Clone, Copy)]
pub struct Offer {
    pub turn: Turn,
    path: usize,
    waiting: u32,
}

impl Peer {
    /// Returns the packet's channel, and the memory that its queue now holds. An error is for the site to count.
    pub fn enqueue_packet(
        &mut self,
        mut packet: Packet,
        headers: &Headers,
        cx: &mut Context,
        now: Instant,
    ) -> Result<(usize, usize), Dropped> {
        let is_outer = headers.protocol == UDP && self.paths.iter().any(|path| path.sent(headers, cx.listen_port));
        let index = match &self.table {
            Some(_) if is_outer => Err(Dropped::Loop),
            Some(table) => self.fragments.classify(table, packet.bytes(), headers, now),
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
        if headers.tcp_flags & SYN != 0
            && let Some(mtu) = channel.active.iter().map(|path| self.paths[*path].hoped_mtu()).min()
        {
            packet.clamp_mss(headers, mtu);
        }
        let item = Item::Packet(packet);
        let Some(queue) = channel.queue_for(&item, now) else {
            item.discard(Dropped::NoPath, &mut cx.pool, &channel.shared.drops);
            return Ok((index, 0));
        };
        channel.push(queue, item, cx, now);
        Ok((index, channel.queues[queue].footprint()))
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
        channel.push(channel.queue_of(path), Item::Credit(credit), cx, now);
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

    pub fn poll_turn(&mut self, now: Instant) -> Want {
        let (mut best, mut wake) = (None::<Offer>, None::<Instant>);
        for path in (self.first_path..self.paths.len()).chain(0..self.first_path.min(self.paths.len())) {
            let waits = |index: &usize| self.waits_for(*index, path, now);
            let waiting = (0..self.channels.len()).filter(waits).fold(0, |set, index| set | 1 << index);
            if waiting == 0 {
                continue;
            }
            match self.scheduler.poll(path, waiting, now) {
                Next::Turn(turn) if best.is_none_or(|best| turn.rank < best.turn.rank) => {
                    best = Some(Offer { turn, path, waiting })
                }
                Next::Wait(until) => wake = Some(wake.map_or(until, |wake| wake.min(until))),
                _ => {}
            }
        }
        best.map(Want::Turn).or(wake.map(Want::Wait)).unwrap_or(Want::Nothing)
    }

    /// Takes a turn. Returns the outer packets and bytes that it sent.
    pub fn serve(&mut self, Offer { turn, path, waiting }: Offer, cx: &mut Context, now: Instant) -> (usize, usize) {
        self.first_path = path + 1;
        let channel = &mut self.channels[turn.channel];
        let (mode, queue) = (channel.spec.multipath, channel.queue_of(path));
        // Order numbers count segments, so every path must cut them alike.
        let mtu = if mode.is_ordered() { channel.mtu } else { self.paths[path].mtu() };
        let header = outer_header(self.paths[path].origin().as_ref());
        let striped = mode == Multipath::Bond && self.paths[path].lane_count(turn.channel) > 1;
        let stripe = striped.then(|| self.paths[path].next_stripe(turn.channel)).flatten();
        let budget = if striped { turn.bytes.min(channel.stripe.max(1)) } else { turn.bytes };
        let mut serving = Serving { bytes: budget, quantum: turn.bytes.max(mtu), mtu, rtt: channel.rtt, now };
        channel.last_served = now;
        let (mut packets, mut bytes, mut copied, mut parcel) = (0, 0, 0, None::<Parcel>);
        // What is left of a turn after its first packet is not worth cutting another for.
        while packets < TURN_PACKETS && (bytes == 0 || bytes + budget / 2 < budget) {
            let channel = &mut self.channels[turn.channel];
            serving.bytes = budget - bytes;
            let packet = match channel.queues[queue].pop(serving, &mut cx.pool, &channel.shared.drops) {
                Some(Item::Packet(packet)) => packet,
                Some(Item::Credit(credit)) => {
                    credit.stream.grant(credit.bytes);
                    bytes += stream_on_wire(credit.bytes as u64) as usize;
                    continue;
                }
                None => break,
            };
            channel.shared.tx_bytes.fetch_add(packet.total_len() as u64, Relaxed);
            let (count, sealed) = measure(&packet, mtu);
            (packets, bytes) = (packets + count, bytes + sealed + count * header);
            let lane = stripe.unwrap_or_else(|| self.paths[path].lane_of(turn.channel, packet.flow));
            if let Some(full) = parcel.take_if(|parcel| parcel.lane != lane) {
                copied += self.send(full, turn.channel, path, cx, now);
            }
            parcel.get_or_insert_with(|| Parcel::new(lane, mtu, cx)).add(packet, count, sealed);
        }
        if let Some(parcel) = parcel {
            copied += self.send(parcel, turn.channel, path, cx, now);
        }
        self.scheduler.charge(path, turn.channel, bytes, waiting, now);
        (packets, bytes + copied)
    }

    /// Returns the bytes of any copies.
    fn send(&mut self, mut parcel: Parcel, index: usize, path: usize, cx: &mut Context, now: Instant) -> usize {
        let Channel { spec, shared, active, .. } = &self.channels[index];
        if spec.multipath.is_ordered() {
            parcel.order = shared.order.load(Relaxed);
            shared.order.store(order_after(parcel.order, parcel.segments), Relaxed);
        }
        parcel.dscp = spec.dscp.unwrap_or(0);
        let (mut copied, mut woke) = (0, false);
        for other in active.iter().copied().filter(|other| spec.multipath == Multipath::Duplicate && *other != path) {
            if self.paths[other].is_ready(index) && self.scheduler.backlog(other, now) < COPY_BACKLOG {
                let copy = parcel.duplicate(self.paths[other].lane_of(index, parcel.flow()), cx);
                woke |= !self.paths[other].is_busy();
                let bytes = self.paths[other].send(copy, cx, now);
                self.scheduler.charge_path(other, bytes, now);
                copied += bytes;
            }
        }
        if woke || !self.paths[path].is_busy() {
            self.watch_at = now;
        }
        self.paths[path].send(parcel, cx, now);
        copied
    }

    fn waits_for(&self, index: usize, path: usize, now: Instant) -> bool {
        let channel = &self.channels[index];
        let queue: &Queue = &channel.queues[channel.queue_of(path)];
        if queue.is_empty() {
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

impl Channel {
    /// `None` if the channel has no path.
    pub(super) fn queue_for(&mut self, item: &Item, now: Instant) -> Option<usize> {
        match &mut self.balancer {
            Some((balancer, rates)) => balancer.choose(item.flow(), item.bytes(), rates, now),
            None => (!self.active.is_empty()).then_some(0),
        }
    }

    pub(super) fn push(&mut self, queue: usize, item: Item, cx: &mut Context, now: Instant) {
        self.queues[queue].push(item, now, &mut cx.pool, &self.shared.drops);
    }

    fn queue_of(&self, path: usize) -> usize {
        if self.balancer.is_some() { path } else { 0 }
    }
}
