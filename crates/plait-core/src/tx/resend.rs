//! The sending half of repair: keeps a channel's recent packets, and says which to send again.
//!
//! A packet goes again when the peer asks, or unasked if it is small or the last of a burst: no request can reveal a
//! lost last packet.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    layout::{Layout, segments_of},
    pool::Pool,
    segment::Packet,
};
use crate::{
    api::handover::{self, Damaged, Reader, Writer},
    wire::{esp::order_after, frame::Gap, headers::Headers},
};

/// The memory of the packets that are kept for one peer, and for all. Past either, the oldest go.
pub const PEER_BYTES: usize = 8 << 20;
pub const SITE_BYTES: usize = 32 << 20;
/// A near peer's share is less: four round trips at 1 Gbit/s, above which nothing is repaired, and at least this.
const LEAST_PEER_BYTES: usize = 1 << 20;
const BYTES_PER_MICROSECOND: usize = 4 * 125;
/// Requests can add this share to a channel's traffic, and save up this much of it.
pub const SHARE: f64 = 0.25;
pub const FIRST_ALLOWANCE: f64 = 32e3;
const MAX_ALLOWANCE: f64 = 1e6;
/// The times that one packet is sent on request.
const MAX_TRIES: u8 = 8;
/// A longer gap is an outage, or congestion.
const MAX_GAP: u16 = 512;
/// The largest packet of a small exchange.
pub const SMALL: usize = 600;
/// Packets of one flow that are this close are a burst, however small they are.
const BACK_TO_BACK: Duration = Duration::from_millis(2);
/// Long enough to outlast most bursts of loss.
const COPY_AFTER: Duration = Duration::from_millis(6);
const LAST_COPY_AFTER: Duration = Duration::from_millis(30);
const MAX_COPIES: usize = 1024;

/// The bytes that are kept for one peer, and for the site.
#[derive(Clone, Default)]
pub struct Memory {
    pub peer: Arc<AtomicUsize>,
    pub site: Arc<AtomicUsize>,
}

impl Memory {
    fn totals(&self) -> impl Iterator<Item = &AtomicUsize> {
        [&*self.peer, &*self.site].into_iter()
    }
}

pub struct Resender {
    /// By order number.
    kept: VecDeque<Kept>,
    memory: Memory,
    requested: VecDeque<u32>,
    /// The small packets' copies, and those of the last packet, each with when it is due.
    copies: VecDeque<(Instant, u32)>,
    tail: VecDeque<(Instant, u32)>,
    allowance: f64,
    peer_limit: usize,
}

struct Kept {
    order: u32,
    bytes: Box<[u8]>,
    flow: u32,
    path: u8,
    sent: Instant,
    tries: u8,
    granted: Option<Instant>,
    is_requested: bool,
}

impl Resender {
    pub fn new(memory: Memory) -> Self {
        let (kept, requested, copies, tail) = Default::default();
        Self { kept, memory, requested, copies, tail, allowance: FIRST_ALLOWANCE, peer_limit: PEER_BYTES }
    }

    /// That of the peer's longest path. Without this bound, a burst on a LAN fills the memory before a probe shows it too fast.
    pub fn set_round_trip(&mut self, round_trip: Duration) {
        let bytes = (round_trip.as_micros() as usize).saturating_mul(BYTES_PER_MICROSECOND);
        self.peer_limit = bytes.clamp(LEAST_PEER_BYTES, PEER_BYTES);
    }

    /// Keeps a batch that is numbered from `first` and goes on `path`. With `copy`, second copies follow it.
    pub fn keep(&mut self, layout: &Layout, first: u32, path: usize, copy: bool, now: Instant) {
        for (position, (packet, index)) in segments_of(layout.packets()).enumerate() {
            let (order, mut bytes) = (order_after(first, position), Box::from(vec![0; packet.segment_len(index)]));
            packet.write_segment(index, &mut bytes);
            let kept = Kept {
                order,
                bytes,
                flow: packet.flow,
                path: path as u8,
                sent: now,
                tries: 0,
                granted: None,
                is_requested: false,
            };
            if copy && !packet.is_pure_ack {
                self.tail.clear();
                let follows =
                    self.kept.back().is_some_and(|last| last.flow == kept.flow && now < last.sent + BACK_TO_BACK);
                let is_small = kept.bytes.len() <= SMALL && !follows && self.copies.len() < MAX_COPIES;
                if is_small { &mut self.copies } else { &mut self.tail }.push_back((now + COPY_AFTER, order));
                self.tail.push_back((now + LAST_COPY_AFTER, order));
            }
            self.allowance = MAX_ALLOWANCE.min(self.allowance + SHARE * kept.bytes.len() as f64);
            self.memory.totals().for_each(|total| _ = total.fetch_add(kept.footprint(), Relaxed));
            self.kept.push_back(kept);
        }
        let limit = self.peer_limit;
        let is_full = |Memory { peer, site }: &Memory| peer.load(Relaxed) > limit || site.load(Relaxed) > SITE_BYTES;
        while is_full(&self.memory) && self.forget_oldest() {}
    }

    /// False if the gap will not be filled. `covers` says whether a packet of some size, lost on some path, is repaired.
    /// No packet is granted again within `spacing`.
    pub fn handle_request(
        &mut self,
        Gap { first, count }: Gap,
        covers: impl Fn(usize, usize) -> bool,
        spacing: Duration,
        now: Instant,
    ) -> bool {
        let Some(start) = self.find(first).filter(|_| (1..=MAX_GAP).contains(&count)) else { return false };
        let end = start + usize::from(count);
        if self.kept.get(end - 1).is_none_or(|last| last.order != order_after(first, usize::from(count) - 1)) {
            return false;
        }
        let wanted = |kept: &Kept| {
            !kept.is_requested && kept.tries < MAX_TRIES && kept.granted.is_none_or(|then| now >= then + spacing)
        };
        let cost: usize = self.kept.range(start..end).filter(|kept| wanted(kept)).map(|kept| kept.bytes.len()).sum();
        let is_covered = self.kept.range(start..end).all(|kept| covers(kept.bytes.len(), kept.path.into()));
        if !is_covered || cost as f64 > self.allowance {
            // What was granted before may be on its way.
            return self.kept[start].tries > 0;
        }
        self.allowance -= cost as f64;
        for kept in self.kept.range_mut(start..end).filter(|kept| wanted(kept)) {
            (kept.is_requested, kept.tries, kept.granted) = (true, kept.tries + 1, Some(now));
            self.requested.push_back(kept.order);
        }
        true
    }

    pub fn is_due(&self, now: Instant) -> bool {
        !self.requested.is_empty() || self.poll_timeout().is_some_and(|due| due <= now)
    }

    /// When the next copy is due.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.copies.front().into_iter().chain(self.tail.front()).map(|(due, _)| *due).min()
    }

    /// More packets are waiting, and they will reveal a gap.
    pub fn cancel_tail(&mut self) {
        self.tail.clear();
    }

    /// The next packet to send again, and its order number. `affords` is asked about each copy that is due.
    pub fn poll(
        &mut self,
        mut affords: impl FnMut(usize) -> bool,
        pool: &mut Pool,
        now: Instant,
    ) -> Option<(Packet, u32)> {
        loop {
            let (requested, is_due) = (self.requested.pop_front(), |(due, _): &mut (Instant, u32)| *due <= now);
            let order = match requested {
                Some(order) => order,
                None => self.copies.pop_front_if(is_due).or_else(|| self.tail.pop_front_if(is_due))?.1,
            };
            let Some(kept) = self.find(order).map(|index| &mut self.kept[index]) else { continue };
            kept.is_requested = false;
            if requested.is_some() || affords(kept.bytes.len()) {
                return Some((Packet::from_segment(&kept.bytes, kept.flow, pool), order));
            }
        }
    }

    /// Forgets what the peer has given up on by now.
    pub fn expire(&mut self, lifetime: Duration, now: Instant) {
        while self.kept.front().is_some_and(|oldest| now > oldest.sent + lifetime) && self.forget_oldest() {}
        if self.kept.is_empty() {
            (self.kept, self.requested, self.copies, self.tail) = Default::default();
        }
    }

    pub(crate) fn export(&self, writer: &mut Writer) -> Vec<handover::Kept> {
        let mut copied: Vec<_> = self.copies.iter().chain(&self.tail).map(|(_, order)| *order).collect();
        copied.sort_unstable();
        let export = |kept: &Kept| handover::Kept {
            order: kept.order,
            packet: writer.bytes(&kept.bytes),
            path: kept.path,
            sent: writer.moment(kept.sent),
            due: kept.is_requested || copied.binary_search(&kept.order).is_ok(),
        };
        self.kept.iter().map(export).collect()
    }

    /// `paths` says where each of the exporter's paths is now.
    pub(crate) fn import(
        &mut self,
        state: &[handover::Kept],
        paths: &[Option<usize>],
        flow_seed: u32,
        reader: &Reader<'_>,
    ) -> Result<(), Damaged> {
        for &handover::Kept { order, packet, path, sent, due } in state {
            let Some(&Some(path)) = paths.get(usize::from(path)) else { continue };
            let bytes = Some(reader.bytes(packet)?).filter(|bytes| bytes.len() <= u16::MAX.into());
            let (bytes, headers) =
                bytes.and_then(|it| Some((it, Headers::parse(it).ok()?))).ok_or(Damaged("packet"))?;
            let kept = Kept {
                order,
                bytes: bytes.into(),
                flow: headers.flow(flow_seed),
                path: path as u8,
                sent: reader.instant(sent),
                tries: 0,
                granted: None,
                is_requested: due,
            };
            self.allowance = MAX_ALLOWANCE.min(self.allowance + SHARE * bytes.len() as f64);
            self.memory.totals().for_each(|total| _ = total.fetch_add(kept.footprint(), Relaxed));
            self.requested.extend(due.then_some(order));
            self.kept.push_back(kept);
        }
        Ok(())
    }

    fn find(&self, order: u32) -> Option<usize> {
        let first = self.kept.front()?.order;
        self.kept.binary_search_by_key(&order.wrapping_sub(first), |kept| kept.order.wrapping_sub(first)).ok()
    }

    fn forget_oldest(&mut self) -> bool {
        let Some(oldest) = self.kept.pop_front() else { return false };
        self.memory.totals().for_each(|total| _ = total.fetch_sub(oldest.footprint(), Relaxed));
        // No more can wait than are kept.
        self.requested.drain(..self.requested.len().saturating_sub(self.kept.len()));
        true
    }
}

impl Kept {
    fn footprint(&self) -> usize {
        self.bytes.len() + size_of::<Self>()
    }
}

impl Drop for Resender {
    fn drop(&mut self) {
        while self.forget_oldest() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Sample;

    fn ten_packets(pool: &mut Pool) -> Layout {
        let mut layout = Layout::default();
        layout.push_packet(Sample::tcp(1, 9).payload(9600).packet(960, pool), 1438, false);
        layout
    }

    #[test]
    fn a_peer_that_asks_for_everything_again_and_again_gets_a_quarter() {
        let (mut pool, mut resender, now) = (Pool::new(0), Resender::new(Memory::default()), Instant::now());
        let (layout, mut resent) = (ten_packets(&mut pool), 0);
        for first in (1..2000).step_by(10) {
            resender.keep(&layout, first, 0, false, now);
            for _ in 0..5 {
                resender.handle_request(Gap { first, count: 10 }, |_, _| true, Duration::ZERO, now);
                resent += std::iter::from_fn(|| resender.poll(|_| true, &mut pool, now)).count();
            }
        }
        assert_eq!(resent, 530);
    }

    #[test]
    fn less_is_kept_for_a_near_peer() {
        let (mut pool, now) = (Pool::new(0), Instant::now());
        let layout = ten_packets(&mut pool);
        let megabytes = [100, 6_000, 20_000].map(|micros| {
            let (memory, round_trip) = (Memory::default(), Duration::from_micros(micros));
            let mut resender = Resender::new(memory.clone());
            resender.set_round_trip(round_trip);
            (1..10_000).step_by(10).for_each(|first| resender.keep(&layout, first, 0, false, now));
            (memory.peer.load(Relaxed) + 500_000) / 1_000_000
        });
        assert_eq!(megabytes, [1, 3, 8]);
    }

    #[test]
    fn what_is_kept_stays_within_the_bounds_and_is_given_back() {
        let (mut pool, site, now) = (Pool::new(0), Arc::<AtomicUsize>::default(), Instant::now());
        let (layout, mut peers) = (ten_packets(&mut pool), Vec::new());
        for _ in 0..6 {
            let memory = Memory { peer: Arc::default(), site: site.clone() };
            let mut resender = Resender::new(memory.clone());
            (1..10_000).step_by(10).for_each(|first| resender.keep(&layout, first, 0, false, now));
            assert!(memory.peer.load(Relaxed) <= PEER_BYTES && site.load(Relaxed) <= SITE_BYTES);
            peers.push(resender);
        }
        assert!(site.load(Relaxed) > SITE_BYTES - 20_000);
        drop(peers);
        assert_eq!(site.load(Relaxed), 0);
    }
}
