//! classify -> access -> queue -> schedule, across all peers.

use std::time::Instant;

use super::Tunnel;
use crate::{
    drops::Dropped,
    io::Transmit,
    policy::route::{PeerId, is_for_routers},
    tx::{frames::FrameBatch, schedule::Next, segment::Packet},
    wire::headers::Headers,
};

impl Tunnel {
    /// Takes the first `len` bytes of a [`frame_buffer`](Self::frame_buffer), as the TUN device gave them: a virtio
    /// header and a packet. It may keep the buffer, and leave another in its place.
    pub fn handle_frame(&mut self, frame: &mut Box<[u8]>, len: usize, now: Instant) {
        if let Some(translator) = &self.routes.translator {
            translator.outbound(&mut frame[..len]);
        }
        let read = Packet::read(frame, len, self.cx.shared.flow_seed, &mut self.cx.pool);
        if let Err(reason) = read.and_then(|(packet, headers)| self.enqueue(packet, headers, now)) {
            self.cx.shared.drops.add(reason, 1);
        }
    }

    /// Takes the frames that another thread has read, and leaves the batch ready for more.
    pub fn handle_frames(&mut self, batch: &mut FrameBatch, now: Instant) {
        for (packet, headers) in batch.drain(&mut self.cx.pool) {
            if let Err(reason) = self.enqueue(packet, headers, now) {
                self.cx.shared.drops.add(reason, 1);
            }
        }
    }

    /// The next batch: one that is already decided, such as a probe, or else one of the next turn.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        loop {
            self.update_ready(now);
            if !self.cx.transmits.is_empty() || self.ready.is_empty() {
                return self.poll_decided();
            }
            self.site_paced_until = self.cx.site_pace.and_then(|pace| pace.blocked_until(now));
            if self.site_paced_until.is_some() {
                self.site_paced_at = Some(now);
                return None;
            }
            self.give_turn(now);
        }
    }

    /// The next batch that is already decided. These go at once, even when the driver has no room for another turn.
    pub fn poll_decided(&mut self) -> Option<Transmit> {
        self.cx.transmits.pop_front()
    }

    fn enqueue(&mut self, packet: Packet, headers: Headers, now: Instant) -> Result<(), Dropped> {
        if headers.is_redirect(packet.bytes()) {
            packet.release(&mut self.cx.pool);
            return Err(Dropped::Redirect);
        }
        if let Some(peer) = self.route(&packet, &headers) {
            return self.enqueue_for(peer, packet, &headers, now);
        }
        let routes = self.routes.clone();
        let routers = if is_for_routers(&headers) { routes.routers() } else { &[] };
        for router in routers {
            if self.is_up(*router) {
                let copy = packet.duplicate(&mut self.cx.pool);
                self.enqueue_for(*router, copy, &headers, now).unwrap_or_else(|why| self.cx.shared.drops.add(why, 1));
            }
        }
        packet.release(&mut self.cx.pool);
        if routers.is_empty() {
            self.unrouted.note(&headers, now);
            return Err(Dropped::NoRoute);
        }
        Ok(())
    }

    fn enqueue_for(&mut self, id: PeerId, packet: Packet, headers: &Headers, now: Instant) -> Result<(), Dropped> {
        let Some(entry) = self.peers.get_mut(&id) else {
            packet.release(&mut self.cx.pool);
            return Err(Dropped::NoRoute);
        };
        entry.mark(&mut self.changed);
        let (flow, bytes, segments) = (packet.flow, packet.total_len(), packet.segments());
        let Some((channel, footprint)) = entry.peer.enqueue_packet(packet, headers, &mut self.cx, now)? else {
            return Ok(());
        };
        self.flows.add(flow, headers, id, channel, bytes);
        self.note_demand(headers, segments);
        if self.largest.is_none_or(|(largest, most)| largest == id || footprint >= most) {
            self.largest = Some((id, footprint));
        }
        while self.cx.pool.is_full() && self.shed(id) {}
        Ok(())
    }

    /// Drops a packet of the largest queue, or else of `other`'s. False if neither has one.
    fn shed(&mut self, other: PeerId) -> bool {
        for id in self.largest.take().map(|(id, _)| id).into_iter().chain([other]) {
            if let Some(left) = self.peers.get_mut(&id).and_then(|entry| entry.peer.shed(&mut self.cx)) {
                self.largest = Some((id, left));
                return true;
            }
        }
        false
    }

    fn give_turn(&mut self, now: Instant) {
        let Some((rank, id)) = self.ready.pop() else { return };
        let Some(entry) = self.peers.get_mut(&id).filter(|entry| entry.listed == Some(rank)) else { return };
        entry.listed = None;
        entry.mark(&mut self.changed);
        if let Next::Turn(mut offer) = entry.peer.poll_turn(now)
            && offer.turn.rank <= rank
        {
            offer.turn.bytes = self.cx.site_pace.map_or(usize::MAX, |pace| pace.turn()).min(offer.turn.bytes);
            let bytes = entry.peer.serve(offer, &mut self.cx, now);
            self.ready.charge(rank, bytes);
            self.cx.charge_site(bytes, now);
        }
    }

    /// Asks each peer that has changed whether it wants a turn, and when to ask again.
    pub(super) fn update_ready(&mut self, now: Instant) {
        for id in self.changed.drain(..) {
            let Some(entry) = self.peers.get_mut(&id) else { continue };
            entry.changed = false;
            let mut due = entry.peer.timeout;
            match entry.peer.poll_turn(now) {
                Next::Turn(offer) if entry.listed.is_none_or(|listed| offer.turn.rank < listed) => {
                    entry.listed = Some(offer.turn.rank);
                    self.ready.push(offer.turn.rank, id);
                }
                Next::Wait(until) => due = due.min(until),
                _ => {}
            }
            if entry.timer != Some(due) {
                if let Some(set) = entry.timer.replace(due) {
                    self.timers.remove(&(set, id));
                }
                self.timers.insert((due, id));
            }
        }
    }
}
