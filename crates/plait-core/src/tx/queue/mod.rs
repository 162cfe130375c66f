//! One channel's queue: flow queueing (RFC 8290) with CoDel (RFC 8289) and ECN.

mod ack_filter;
mod codel;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;

use self::codel::Codel;
use crate::{
    drops::{Dropped, Drops},
    tx::{pool::Pool, segment::Packet},
};

/// The memory that one queue may hold. Past it, the largest flow loses its oldest packets.
pub const MAX_BYTES: usize = 8 << 20;
/// The same on a path so short that no flow needs more to keep it full.
const NEAR_BYTES: usize = 4 << 20;
/// As many as that holds of full-sized ones. More small ones would only wait, behind a sender that ignores loss.
const NEAR_PACKETS: usize = 2048;
const NEAR: Duration = Duration::from_millis(2);
/// Flows share a queue of their own only if their hashes agree in this many buckets.
const BUCKETS: u32 = 4096;
/// A table of no more flows than this is not worth shrinking.
const MIN_FLOWS: usize = 16;
/// CoDel is slow to curb a sender that ignores it; by this age its packets help nobody.
const STALE: Duration = Duration::from_secs(1);
/// An acknowledgment that has waited less than this came in the same batch as the next, and the path has room for both.
const THIN_AFTER: Duration = Duration::from_micros(1);

/// What waits in a queue: a packet, or a stream that asks to write.
pub enum Item {
    Packet(Packet),
    Credit(Credit),
}

pub struct Credit {
    pub bytes: usize,
    pub flow: u32,
    pub stream: Arc<dyn Stream>,
}

pub trait Stream: Send + Sync {
    /// Lets the stream write so many bytes more.
    fn grant(&self, bytes: usize);
}

/// The terms of one [`Queue::pop`].
#[derive(Clone, Copy)]
pub struct Budget {
    /// The most to take, with `overhead` for each segment, unless a single segment is more.
    pub bytes: usize,
    pub overhead: usize,
    /// The most segments to take; at least one.
    pub segments: usize,
    /// A flow's turn.
    pub quantum: usize,
    pub mtu: usize,
    /// The path's round trip without queues.
    pub rtt: Duration,
    /// How much longer than usual a flow's packets may wait.
    pub slack: Duration,
    pub now: Instant,
}

#[derive(Default)]
pub struct Queue {
    flows: Vec<Flow>,
    free: Vec<usize>,
    by_bucket: FxHashMap<u32, usize>,
    /// Flows that have just begun go before those with a backlog.
    new: VecDeque<usize>,
    old: VecDeque<usize>,
    items: usize,
    footprint: usize,
    largest: usize,
    delay: Duration,
    /// As of the last [`pop`](Self::pop).
    is_near: bool,
}

#[derive(Default)]
struct Flow {
    bucket: u32,
    items: VecDeque<(Item, Instant)>,
    footprint: usize,
    /// Bytes sent beyond the turns that it has had.
    used: usize,
    codel: Codel,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.items == 0
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    /// How long recent packets waited.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// When the item that has waited longest came, among the flows that are next in turn.
    pub fn waiting_since(&self) -> Option<Instant> {
        let heads = self.new.iter().chain(&self.old).filter_map(|flow| self.flows[*flow].items.front());
        heads.take(4).map(|(_, at)| *at).min()
    }

    pub fn push(&mut self, item: Item, now: Instant, pool: &mut Pool, drops: &Drops) {
        let bucket = item.flow() % BUCKETS;
        let index = *self.by_bucket.entry(bucket).or_insert_with(|| {
            let index = self.free.pop().unwrap_or_else(|| {
                self.flows.push(Flow::default());
                self.flows.len() - 1
            });
            (self.flows[index].bucket, self.flows[index].used) = (bucket, 0);
            self.new.push_back(index);
            index
        });
        if let (Item::Packet(later), Some((Item::Packet(earlier), since))) = (&item, self.flows[index].items.back())
            && later.is_pure_ack
            && now >= *since + THIN_AFTER
            && ack_filter::supersedes(later, earlier)
            && let Some(earlier) = self.remove(index, self.flows[index].items.len() - 1)
        {
            earlier.discard(Dropped::Thinned, pool, drops);
        }
        self.items += 1;
        self.footprint += item.footprint();
        self.flows[index].footprint += item.footprint();
        self.flows[index].items.push_back((item, now));
        if self.flows[index].footprint >= self.flows[self.largest].footprint {
            self.largest = index;
        }
        while self.is_overfull() && self.shed(pool, drops) {}
    }

    fn is_overfull(&self) -> bool {
        if self.is_near { self.footprint > NEAR_BYTES || self.items > NEAR_PACKETS } else { self.footprint > MAX_BYTES }
    }

    /// Drops the largest flow's oldest packet. False if there is no packet.
    pub fn shed(&mut self, pool: &mut Pool, drops: &Drops) -> bool {
        if self.footprint == 0 {
            return false;
        }
        if self.flows[self.largest].footprint == 0 {
            self.largest = (0..self.flows.len()).max_by_key(|flow| self.flows[*flow].footprint).unwrap_or(0);
        }
        let at = self.flows[self.largest].items.iter().position(|(item, _)| item.footprint() > 0);
        let Some(item) = at.and_then(|at| self.remove(self.largest, at)) else { return false };
        item.discard(Dropped::Queue, pool, drops);
        true
    }

    /// Rebuilds the table of flows if most of it is unused.
    pub fn trim(&mut self) {
        if self.flows.len() <= MIN_FLOWS || self.flows.len() <= 4 * self.items {
            return;
        }
        let mut old = std::mem::take(&mut self.flows);
        (self.free, self.by_bucket, self.largest) = Default::default();
        for list in [&mut self.new, &mut self.old] {
            for index in std::mem::take(list) {
                if !old[index].items.is_empty() {
                    list.push_back(self.flows.len());
                    self.by_bucket.insert(old[index].bucket, self.flows.len());
                    self.flows.push(std::mem::take(&mut old[index]));
                }
            }
        }
    }

    /// The memory of the table of flows, without their packets.
    pub fn table_bytes(&self) -> usize {
        let slots: usize = self.flows.iter().map(|flow| flow.items.capacity()).sum();
        self.flows.capacity() * size_of::<Flow>() + slots * size_of::<(Item, Instant)>()
    }

    /// Takes out one flow's items, in their order.
    pub fn take_flow(&mut self, flow: u32) -> Vec<Item> {
        let Some(&index) = self.by_bucket.get(&(flow % BUCKETS)) else { return Vec::new() };
        let held = &mut self.flows[index];
        let (taken, left): (VecDeque<_>, _) = held.items.drain(..).partition(|(item, _)| item.flow() == flow);
        let footprint: usize = taken.iter().map(|(item, _)| item.footprint()).sum();
        (held.items, held.footprint) = (left, held.footprint - footprint);
        (self.items, self.footprint) = (self.items - taken.len(), self.footprint - footprint);
        taken.into_iter().map(|(item, _)| item).collect()
    }

    /// Takes out the packets for which `which` holds. It sees each flow's in their order.
    pub fn take_packets(&mut self, mut which: impl FnMut(&mut Packet) -> bool) -> Vec<Item> {
        let mut taken = Vec::new();
        for flow in &mut self.flows {
            for _ in 0..flow.items.len() {
                let Some((mut item, since)) = flow.items.pop_front() else { break };
                if let Item::Packet(packet) = &mut item
                    && which(packet)
                {
                    flow.footprint -= item.footprint();
                    (self.items, self.footprint) = (self.items - 1, self.footprint - item.footprint());
                    taken.push(item);
                } else {
                    flow.items.push_back((item, since));
                }
            }
        }
        taken
    }

    /// Each flow's in their order.
    pub fn packets(&self) -> impl Iterator<Item = &Packet> {
        self.flows.iter().flat_map(|flow| &flow.items).filter_map(|(item, _)| match item {
            Item::Packet(packet) => Some(packet),
            Item::Credit(_) => None,
        })
    }

    /// Empties the queue, each flow in its order.
    pub fn drain(&mut self) -> impl Iterator<Item = Item> + use<> {
        std::mem::take(self).flows.into_iter().flat_map(|flow| flow.items).map(|(item, _)| item)
    }

    /// The length of the segment that is next in turn, unless a stream is.
    pub fn peek_len(&mut self, quantum: usize) -> Option<usize> {
        let index = if self.is_empty() { None } else { self.next_flow(quantum) }?;
        match self.flows[index].items.front()? {
            (Item::Packet(packet), _) => Some(packet.segment_len(0)),
            (Item::Credit(_), _) => None,
        }
    }

    pub fn pop(&mut self, budget: Budget, pool: &mut Pool, drops: &Drops) -> Option<Item> {
        self.is_near = budget.rtt < NEAR;
        while !self.is_empty() {
            let index = self.next_flow(budget.quantum)?;
            let flow = &mut self.flows[index];
            let backlog = flow.items.len();
            let (head, since) = flow.items.front_mut()?;
            let waited = budget.now.saturating_duration_since(*since);
            let mut congested = false;
            let front = match head {
                Item::Credit(credit) if credit.bytes > budget.bytes => {
                    credit.bytes -= budget.bytes;
                    Some(Item::Credit(Credit { bytes: budget.bytes, flow: credit.flow, stream: credit.stream.clone() }))
                }
                Item::Credit(_) => None,
                Item::Packet(_) if waited > STALE && backlog > 2 => {
                    self.remove(index, 0)?.discard(Dropped::Queue, pool, drops);
                    continue;
                }
                Item::Packet(packet) => {
                    packet.fit(budget.mtu);
                    congested = flow.codel.signals(waited, backlog > 1 || packet.segments() > 1, &budget);
                    let fitting = (budget.bytes / (packet.segment_len(0) + budget.overhead)).clamp(1, budget.segments);
                    let count = if congested { 1 } else { fitting };
                    let (before, front) = (packet.footprint(), packet.split_front(count, pool));
                    self.footprint -= before - packet.footprint();
                    flow.footprint -= before - packet.footprint();
                    front.map(Item::Packet)
                }
            };
            let mut item = front.or_else(|| self.remove(index, 0))?;
            match &mut item {
                Item::Packet(packet) if congested && packet.ecn() == 0 => {
                    item.discard(Dropped::Queue, pool, drops);
                    continue;
                }
                Item::Packet(packet) if congested => packet.mark_congestion(),
                _ => {}
            }
            self.flows[index].used += item.bytes();
            self.delay = (self.delay * 7 + waited) / 8;
            return Some(item);
        }
        None
    }

    /// Deficit round robin (RFC 8290 section 4.2).
    fn next_flow(&mut self, quantum: usize) -> Option<usize> {
        loop {
            let is_new = !self.new.is_empty();
            let list = if is_new { &mut self.new } else { &mut self.old };
            let index = *list.front()?;
            let flow = &mut self.flows[index];
            if flow.used < quantum && !flow.items.is_empty() {
                return Some(index);
            }
            list.pop_front();
            if flow.used >= quantum || is_new {
                flow.used = flow.used.saturating_sub(quantum);
                self.old.push_back(index);
            } else {
                flow.codel = Codel::default();
                // A flood leaves a long list behind.
                flow.items.shrink_to(64);
                self.by_bucket.remove(&flow.bucket);
                self.free.push(index);
            }
        }
    }

    fn remove(&mut self, flow: usize, at: usize) -> Option<Item> {
        let (item, _) = self.flows[flow].items.remove(at)?;
        self.items -= 1;
        self.footprint -= item.footprint();
        self.flows[flow].footprint -= item.footprint();
        Some(item)
    }
}

impl Item {
    pub fn flow(&self) -> u32 {
        match self {
            Self::Packet(packet) => packet.flow,
            Self::Credit(credit) => credit.flow,
        }
    }

    /// Inner bytes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Packet(packet) => packet.total_len(),
            Self::Credit(credit) => credit.bytes,
        }
    }

    /// Drops a packet. A stream has a connection of its own, which may still work, so it gets its credit.
    pub fn discard(self, reason: Dropped, pool: &mut Pool, drops: &Drops) {
        match self {
            Self::Packet(packet) => {
                drops.add(reason, packet.segments());
                packet.release(pool);
            }
            Self::Credit(credit) => credit.stream.grant(credit.bytes),
        }
    }

    fn footprint(&self) -> usize {
        match self {
            Self::Packet(packet) => packet.footprint(),
            Self::Credit(_) => 0,
        }
    }
}

#[cfg(test)]
mod tests;
