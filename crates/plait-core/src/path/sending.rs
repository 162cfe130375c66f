//! Chooses the lane for a path's packets, and makes them a [`Transmit`].

use std::time::Instant;

use super::{Path, lane::Lane};
use crate::{
    api::Encapsulation::{self, Tcp, Udp},
    context::Context,
    drops::Dropped,
    io::{Target, Transmit},
    tx::{
        encode::{Marks, TxBatch},
        layout::Layout,
        schedule::MAX_TURN,
    },
    wire::{
        frame::Control,
        outer::{self, Endpoints},
    },
};

/// How a batch is to go.
#[derive(Clone, Copy)]
pub(super) struct Envelope<'a> {
    pub lane: usize,
    pub over: Encapsulation,
    /// On the listener, in place of the lane's address.
    pub to: Option<Endpoints>,
    /// On the dialler: from the listening port, and not from the lane's own.
    pub from_listener: bool,
    /// For a frame: the bytes that follow it.
    pub tail: &'a [u8],
    /// For a probe: the length to pad it to, and how many to send as one GSO batch.
    pub len: usize,
    pub copies: usize,
}

impl Envelope<'_> {
    pub fn new(lane: usize, over: Encapsulation) -> Self {
        Self { lane, over, to: None, from_listener: false, tail: &[], len: 0, copies: 1 }
    }
}

impl Path {
    /// Whether the channel has somewhere to send to: an address, or a carrier.
    pub fn is_connected(&self, channel: usize) -> bool {
        if self.over_tcp() { self.carrier_is_writable(channel).is_some() } else { self.lane_count(channel) > 0 }
    }

    /// Whether the channel can send now.
    pub fn is_ready(&self, channel: usize) -> bool {
        if self.over_tcp() { self.carrier_is_writable(channel) == Some(true) } else { self.lane_count(channel) > 0 }
    }

    fn carrier_is_writable(&self, channel: usize) -> Option<bool> {
        Some(self.carriers.get(&self.lanes[*self.channels[channel].keyed.first()?].channel)?.writable)
    }

    pub fn lane_count(&self, channel: usize) -> usize {
        if self.over_tcp() { 1 } else { self.channels[channel].open.len() }
    }

    /// The lane of a flow, on a channel that is ready.
    pub fn lane_of(&self, channel: usize, flow: u32) -> usize {
        let lanes = &self.channels[channel];
        if self.over_tcp() { lanes.keyed[0] } else { lanes.open[(flow >> 16) as usize % lanes.open.len()] }
    }

    /// The open lane that has carried least. Any drift between lanes would stand in their queues as a difference in delay.
    pub fn next_stripe(&mut self, channel: usize) -> Option<usize> {
        let open = &self.channels[channel].open;
        let next = open.iter().copied().min_by_key(|lane| self.lanes[*lane].lead)?;
        let least = self.lanes[next].lead;
        open.iter().for_each(|lane| self.lanes[*lane].lead = (self.lanes[*lane].lead - least).min(2 * MAX_TURN));
        Some(next)
    }

    /// Sends data on a lane. Returns the outer bytes.
    pub fn send(&mut self, index: usize, mut layout: Layout, marks: Marks, cx: &mut Context, now: Instant) -> usize {
        let (over, count, segments) = (self.liveness.over(), layout.count(), layout.segments());
        let marks = Marks { part_id: self.lanes[index].part_id, ..marks };
        let sent = self.transmit(&mut layout, marks, Envelope::new(index, over), cx, now);
        let lane = &mut self.lanes[index];
        let bytes = match sent {
            Ok(bytes) => bytes,
            Err(reason) => {
                lane.shared.channel.drops.add(reason, segments);
                cx.recycle(layout);
                return 0;
            }
        };
        (lane.lead, lane.part_id) = (lane.lead.saturating_add(bytes), lane.part_id.wrapping_add(segments as u32));
        self.liveness.monitor_mut(over).count_sent(count, bytes);
        self.activity.handle_sent(count, bytes, now);
        bytes
    }

    /// Sends a frame at once, past every queue. If it cannot be sent, it is lost like any other.
    pub(super) fn send_frame(&mut self, mut frame: Control, envelope: Envelope<'_>, cx: &mut Context, now: Instant) {
        // When one NAT mapping has changed, the others probably have too.
        let troubled = |lane: &Lane| {
            lane.sealer.is_some() && (lane.endpoints.is_none() || lane.is_suspect() || lane.next_challenge().is_some())
        };
        if let Control::Probe(probe) = &mut frame {
            probe.refresh = !self.peer.dials && self.lanes.iter().any(troubled);
            probe.idle_seconds = if self.peer.dials { 0 } else { self.activity.idle_seconds };
        }
        let mut layout = cx.layout();
        layout.set_control(frame, envelope.tail, envelope.len, envelope.copies);
        let Ok(bytes) = self.transmit(&mut layout, Marks::default(), envelope, cx, now) else {
            return cx.recycle(layout);
        };
        if !frame.is_trial() {
            self.liveness.monitor_mut(envelope.over).count_sent(envelope.copies, bytes);
        }
        self.activity.unscheduled += bytes;
        cx.charge_probe(bytes, now);
    }

    /// Takes the contents of `layout`, and returns their outer bytes; or leaves them, and says why.
    fn transmit(
        &mut self,
        layout: &mut Layout,
        marks: Marks,
        Envelope { lane, over, to, from_listener, .. }: Envelope<'_>,
        cx: &mut Context,
        now: Instant,
    ) -> Result<usize, Dropped> {
        let lane = &mut self.lanes[lane];
        let target = match over {
            Tcp => self.carriers.get(&lane.channel).map(|carrier| Target::Carrier(carrier.socket)),
            Udp if self.peer.dials && !from_listener => lane.socket.map(Target::Dialled),
            Udp => to.or(lane.endpoints).map(|to| Target::Listener { priority: lane.priority, to }),
        };
        let (target, sealer) = target.zip(lane.sealer.as_mut()).ok_or(Dropped::NoPath)?;
        let bytes = layout.bytes(outer::header_len(lane.endpoints.filter(|_| over == Udp)));
        let awaits_answer =
            layout.control().is_none_or(|frame| matches!(frame, Control::Probe(probe) if !probe.is_echo));
        let batch = TxBatch::new(layout, marks, sealer)?;
        let gso = cx.options.offload && (self.prober.batches_work() || batch.is_control());
        cx.transmits.push_back(Transmit {
            lane: lane.shared.id,
            target,
            gso,
            batch,
            channel: lane.shared.channel.clone(),
        });
        if over == Udp {
            lane.handle_sent(awaits_answer, now);
        }
        Ok(bytes)
    }
}
