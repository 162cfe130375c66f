//! TUN read -> classify -> queue -> schedule, across all peers.
//!
//! A round may read more than it sends. When the CPU is the bottleneck, the queue then forms here, where priority
//! applies, and not in the kernel, which would drop packets of every channel alike.

use std::{io, net::IpAddr, time::Instant};

use plait_core::{drops::Dropped, policy::route::PeerId, tx::segment::Packet};

use super::Dispatcher;
use crate::peer::Want;

const READ_PACKETS: usize = 512;
const READ_BYTES: usize = 1 << 20;
const SEND_TURNS: usize = 32;
const SEND_BYTES: usize = 256 << 10;
/// What a packet costs beyond its bytes, so that a round of small packets is no longer than one of large.
const PACKET_COST: usize = 1024;

impl Dispatcher {
    pub(super) fn read_tun(&mut self) -> io::Result<()> {
        let (now, mut bytes, mut route) = (Instant::now(), 0, None);
        for _ in 0..READ_PACKETS {
            let len = match self.tun.as_ref().map(|tun| tun.read(&mut self.frame)) {
                Some(Ok(len)) => len,
                // The kernel had a packet that it could not describe in a virtio header, and dropped it.
                Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => {
                    self.cx.shared.drops.add(Dropped::Interface, 1);
                    continue;
                }
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(io::Error::new(error.kind(), format!("the tunnel's interface is gone: {error}")));
                }
                _ => break,
            };
            if let Err(reason) = self.enqueue(len, &mut route, now) {
                self.cx.shared.drops.add(reason, 1);
            }
            bytes += len;
            if bytes >= READ_BYTES {
                break;
            }
        }
        Ok(())
    }

    /// `route` is the last lookup, which mostly serves again.
    fn enqueue(&mut self, len: usize, route: &mut Option<(IpAddr, PeerId)>, now: Instant) -> Result<(), Dropped> {
        let (packet, headers) = Packet::read(&mut self.frame, len, self.cx.shared.seed, &mut self.cx.pool)?;
        if route.is_none_or(|(destination, _)| destination != headers.destination) {
            let found = self.routes.lookup(headers.destination, |peer| self.is_up(peer));
            *route = found.map(|(_, peer)| (headers.destination, peer));
        }
        let Some(entry) = route.and_then(|(_, peer)| self.peers.get_mut(&peer)) else {
            packet.release(&mut self.cx.pool);
            return Err(Dropped::NoRoute);
        };
        entry.mark(&mut self.changed);
        let (id, flow, bytes) = (entry.peer.id, packet.flow, packet.total_len());
        let (channel, footprint) = entry.peer.enqueue_packet(packet, &headers, &mut self.cx, now)?;
        self.flows.add(flow, &headers, id, channel, bytes);
        if self.largest.is_none_or(|(largest, most)| largest == id || footprint >= most) {
            self.largest = Some((id, footprint));
        }
        while self.cx.pool.is_full() && self.shed(id) {}
        Ok(())
    }

    /// Drops a packet of the largest queue, or else of `other`'s. False if neither has one.
    fn shed(&mut self, other: PeerId) -> bool {
        let suspects = self.largest.map(|(id, _)| id).into_iter().chain([other]);
        self.largest =
            suspects.into_iter().find_map(|id| Some((id, self.peers.get_mut(&id)?.peer.shed(&mut self.cx)?)));
        self.largest.is_some()
    }

    pub(super) fn is_up(&self, peer: PeerId) -> bool {
        self.peers.get(&peer).is_some_and(|entry| entry.peer.is_up())
    }

    /// Gives turns. Returns when to go on, if a peer is still waiting for one.
    pub(super) fn transmit(&mut self) -> Option<Instant> {
        let (mut now, mut spent) = (Instant::now(), 0);
        self.line_up(now);
        for _ in 0..SEND_TURNS {
            // A worker that finishes wakes the dispatcher.
            if !self.cx.has_room() || self.lineup.is_empty() {
                return None;
            }
            if let Some(until) = self.site_pace.and_then(|pace| pace.blocked_until(now)) {
                self.site_paced_at = Some(now);
                return Some(until);
            }
            let (rank, id) = self.lineup.pop()?;
            let Some(entry) = self.peers.get_mut(&id).filter(|entry| entry.listed == Some(rank)) else { continue };
            entry.listed = None;
            entry.mark(&mut self.changed);
            if let Want::Turn(mut offer) = entry.peer.poll_turn(now)
                && offer.turn.rank <= rank
            {
                offer.turn.bytes = self.site_pace.map_or(usize::MAX, |pace| pace.turn()).min(offer.turn.bytes);
                let (packets, bytes) = entry.peer.serve(offer, &mut self.cx, now);
                self.lineup.charge(rank, bytes);
                self.site_pace.iter_mut().for_each(|pace| pace.charge(bytes, now));
                spent += bytes.max(packets * PACKET_COST);
                now = Instant::now();
            }
            self.line_up(now);
            if spent >= SEND_BYTES {
                break;
            }
        }
        (!self.lineup.is_empty()).then_some(now)
    }

    /// Asks each peer that has changed whether it wants a turn, and when to ask again.
    fn line_up(&mut self, now: Instant) {
        for id in self.changed.drain(..) {
            let Some(entry) = self.peers.get_mut(&id) else { continue };
            entry.changed = false;
            let mut due = entry.peer.watch_at();
            match entry.peer.poll_turn(now) {
                Want::Turn(offer) if entry.listed.is_none_or(|listed| offer.turn.rank < listed) => {
                    entry.listed = Some(offer.turn.rank);
                    self.lineup.push(offer.turn.rank, id);
                }
                Want::Wait(until) => due = due.min(until),
                _ => {}
            }
            if entry.timer.is_none_or(|set| due < set) {
                entry.timer.replace(due).map(|set| self.timers.remove(&(set, id)));
                self.timers.insert((due, id));
            }
        }
    }
}
