//! Hands a path's packets to a lane, and the lane's to a socket, a worker or a carrier.

use std::time::Instant;

use plait_core::{
    drops::Dropped,
    tx::{schedule::MAX_TURN, segment::Packet},
    wire::{esp, frame::Probe},
};
use plait_sys::udp::Origin;

use super::Path;
use crate::{
    context::Context,
    send::{Batch, Target},
    shared::outer_header,
    workers::Job,
};

/// Packets for one lane, as a turn gathers them.
pub struct Parcel {
    pub lane: usize,
    packets: Vec<Packet>,
    mtu: usize,
    pub segments: usize,
    /// The ESP packets that they make, and their bytes.
    sealed: (usize, usize),
    pub order: u32,
    pub dscp: u8,
}

impl Parcel {
    pub fn new(lane: usize, mtu: usize, cx: &mut Context) -> Self {
        Self { lane, packets: cx.new_list(), mtu, segments: 0, sealed: (0, 0), order: 0, dscp: 0 }
    }

    pub fn add(&mut self, packet: Packet, count: usize, bytes: usize) {
        self.segments += packet.segments();
        self.sealed = (self.sealed.0 + count, self.sealed.1 + bytes);
        self.packets.push(packet);
    }

    pub fn flow(&self) -> u32 {
        self.packets.first().map_or(0, |packet| packet.flow)
    }

    pub fn duplicate(&self, lane: usize, cx: &mut Context) -> Self {
        let mut packets = cx.new_list();
        packets.extend(self.packets.iter().map(|packet| packet.duplicate(&mut cx.pool)));
        Self { lane, packets, ..*self }
    }
}

/// How a probe or an echo is to go.
#[derive(Clone, Copy)]
pub(super) struct Errand {
    pub lane: usize,
    pub tcp: bool,
    /// On the listener, in place of the lane's address.
    pub to: Option<Origin>,
    pub len: usize,
    /// More than one go as a GSO batch.
    pub copies: usize,
}

impl Errand {
    pub fn new(lane: usize, tcp: bool) -> Self {
        Self { lane, tcp, to: None, len: Probe::LEN, copies: 1 }
    }
}

impl Path {
    /// Whether the channel has somewhere to send to: an address, or a carrier.
    pub fn is_connected(&self, channel: usize) -> bool {
        let lanes = &self.channels[channel];
        if self.over_tcp {
            lanes.keyed.first().is_some_and(|lane| self.carrier(*lane).is_some())
        } else {
            !lanes.open.is_empty()
        }
    }

    /// Whether the channel can send now.
    pub fn is_ready(&self, channel: usize) -> bool {
        let has_room = || self.carrier(self.channels[channel].keyed[0]).is_some_and(|carrier| carrier.is_ready());
        self.is_connected(channel) && (!self.over_tcp || has_room())
    }

    pub fn lane_count(&self, channel: usize) -> usize {
        if self.over_tcp { 1 } else { self.channels[channel].open.len() }
    }

    /// The lane of a flow, on a channel that is ready.
    pub fn lane_of(&self, channel: usize, flow: u32) -> usize {
        let lanes = &self.channels[channel];
        if self.over_tcp { lanes.keyed[0] } else { lanes.open[(flow >> 16) as usize % lanes.open.len()] }
    }

    /// The open lane that has carried least. Any drift between lanes would stand in their queues as a difference in delay.
    pub fn next_stripe(&mut self, channel: usize) -> Option<usize> {
        let open = &self.channels[channel].open;
        let next = open.iter().copied().min_by_key(|lane| self.lanes[*lane].lead)?;
        let least = self.lanes[next].lead;
        open.iter().for_each(|lane| self.lanes[*lane].lead = (self.lanes[*lane].lead - least).min(2 * MAX_TURN));
        Some(next)
    }

    /// Returns the outer bytes.
    pub fn send(&mut self, parcel: Parcel, cx: &mut Context, now: Instant) -> usize {
        let Parcel { lane: index, packets, mtu, segments, sealed: (count, sealed), order, dscp } = parcel;
        let (tcp, part_id) = (self.over_tcp, self.part_id);
        let target = (!tcp).then(|| self.target(index, None, cx)).flatten();
        let lane = &mut self.lanes[index];
        let permit = match lane.sealer.as_mut().map_or(Err(Dropped::NoPath), |sealer| sealer.reserve(count, sealed)) {
            Ok(permit) => permit,
            Err(reason) => {
                lane.shared.channel.drops.add(reason, segments);
                cx.release(packets);
                return 0;
            }
        };
        let bytes = sealed + count * outer_header(lane.origin.as_ref().filter(|_| !tcp));
        (lane.last_sent, lane.last_data) = if tcp { (lane.last_sent, None) } else { (now, Some(now)) };
        lane.lead = lane.lead.saturating_add(bytes);
        let mut batch = Batch { permit, packets, mtu, order, part_id, dscp };
        match (target, &mut cx.workers) {
            (Some(target), Some(workers)) => {
                lane.tickets += 1;
                workers.submit(Job { batch, target, lane: lane.shared.clone(), ticket: lane.tickets - 1 });
            }
            (target, _) => {
                cx.outbox.seal_batch(&mut batch, tcp);
                let lane = lane.shared.clone();
                match target {
                    Some(target) => {
                        cx.outbox.send(&target, &lane, |reason, packets| lane.channel.drops.add(reason, packets))
                    }
                    None if tcp && self.write_carrier(index, cx) => {}
                    None => lane.channel.drops.add(Dropped::Send, segments),
                }
                cx.release(batch.packets);
            }
        }
        self.part_id = part_id.wrapping_add(segments as u32);
        self.way(tcp).monitor.count_sent(count, bytes);
        self.traffic.since_probe += bytes;
        self.traffic.last = Some(now);
        bytes
    }

    /// Sends a probe or an echo at once, past every queue. If it cannot be sent, it is lost like any other.
    pub(super) fn send_frame(&mut self, frame: Probe, errand: Errand, cx: &mut Context, now: Instant) {
        let Errand { lane: index, tcp, to, len, copies } = errand;
        let target = (!tcp).then(|| self.target(index, to, cx)).flatten();
        let (sealed, lane) = (copies * esp::sealed_len(len), &mut self.lanes[index]);
        let Some(Ok(permit)) = lane.sealer.as_mut().map(|sealer| sealer.reserve(copies, sealed)) else { return };
        cx.outbox.seal_probe(permit, &Probe { refresh: self.wants_refresh, ..frame }, len, copies, tcp);
        let bytes = sealed + copies * outer_header(lane.origin.as_ref().filter(|_| !tcp));
        if tcp {
            self.write_carrier(index, cx);
        } else if let Some(target) = target {
            lane.last_sent = now;
            cx.outbox.send(&Target { gso: true, ..target }, &lane.shared, |_, _| ());
        } else {
            return;
        }
        if !frame.is_trial() {
            self.way(tcp).monitor.count_sent(copies, bytes);
        }
        self.unscheduled += bytes;
    }

    fn target(&self, lane: usize, to: Option<Origin>, cx: &Context) -> Option<Target> {
        let (lane, gso) = (&self.lanes[lane], cx.offload && self.gso_works());
        if self.role.dials {
            return Some(Target { socket: lane.socket.clone()?, to: None, gso });
        }
        // The socket of its priority, so that a full send buffer holds up no other.
        let socket = cx.listeners.get(usize::from(lane.priority))?.clone();
        Some(Target { socket, to: Some(to.or(lane.origin)?), gso })
    }
}
