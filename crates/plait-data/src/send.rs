//! segment -> seal -> UDP send

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use plait_core::{
    drops::Dropped,
    rx::{reassemble, reorder::order_after},
    tx::segment::Packet,
    wire::{
        esp::{self, Permit, Unsealed},
        frame::{Part, Probe},
    },
};
use plait_sys::udp::{MAX_GSO_BYTES, MAX_GSO_SEGMENTS, Origin, Udp};
use rustix::io::Errno;

use crate::shared::LaneShared;

/// Packets for one lane, with the numbers to seal them under.
pub struct Batch {
    pub permit: Permit,
    pub packets: Vec<Packet>,
    pub mtu: usize,
    /// The first segment's order number; zero on a channel that keeps no order.
    pub order: u32,
    /// The id of the first segment, should it go in parts.
    pub part_id: u32,
    pub dscp: u8,
}

/// Where a lane's packets go over UDP.
pub struct Target {
    pub socket: Arc<Udp>,
    /// `None` on a connected socket.
    pub to: Option<Origin>,
    pub gso: bool,
}

/// The ESP packets that `packet` will become: their number, and their bytes.
pub fn measure(packet: &Packet, mtu: usize) -> (usize, usize) {
    let one = |len| match len <= mtu {
        true => (1, esp::sealed_len(len)),
        false => reassemble::split(len, mtu, 0)
            .fold((0, 0), |(count, bytes), (_, range)| (count + 1, bytes + esp::sealed_len(Part::LEN + range.len()))),
    };
    let full = packet.segments() - 1;
    let (each, last) = (one(packet.segment_len(0)), one(packet.segment_len(full)));
    (full * each.0 + last.0, full * each.1 + last.1)
}

/// Sealed packets on their way out. One thread uses it again and again.
#[derive(Default)]
pub struct Outbox {
    buffer: Vec<u8>,
    len: usize,
    /// Whether each packet follows its length, for TCP.
    framed: bool,
    runs: Vec<Run>,
    unsealed: Unsealed,
    oversized: Vec<u8>,
}

/// Packets that one GSO send can take: all of one size and class, but for a shorter last.
struct Run {
    range: Range<usize>,
    segment: usize,
    class: u8,
}

impl Outbox {
    pub fn seal_batch(&mut self, batch: &mut Batch, framed: bool) {
        self.clear(framed);
        let (mut order, mut part_id) = (batch.order, batch.part_id);
        for packet in &batch.packets {
            // The inner ECN field is copied out (RFC 6040 section 4.1).
            let class = batch.dscp << 2 | packet.ecn();
            let next = if packet.bytes()[0] >> 4 == 4 { esp::NEXT_IPV4 } else { esp::NEXT_IPV6 };
            for index in 0..packet.segments() {
                let len = packet.segment_len(index);
                if len <= batch.mtu {
                    self.push(&mut batch.permit, len, next, order, class, |out| packet.write_segment(index, out));
                } else {
                    let mut whole = std::mem::take(&mut self.oversized);
                    whole.resize(len, 0);
                    packet.write_segment(index, &mut whole);
                    for (part, range) in reassemble::split(len, batch.mtu, part_id) {
                        self.push(&mut batch.permit, Part::LEN + range.len(), esp::NEXT_PLAIT, order, class, |out| {
                            part.write(out);
                            out[Part::LEN..].copy_from_slice(&whole[range]);
                        });
                    }
                    self.oversized = whole;
                }
                part_id = part_id.wrapping_add(1);
                order = if order == 0 { 0 } else { order_after(order, 1) };
            }
        }
        batch.permit.seal(&mut self.buffer, &mut self.unsealed);
    }

    /// Seals `copies` of a probe, each padded to `len`.
    pub fn seal_probe(&mut self, mut permit: Permit, probe: &Probe, len: usize, copies: usize, framed: bool) {
        self.clear(framed);
        for _ in 0..copies {
            self.push(&mut permit, len, esp::NEXT_PLAIT, 0, 0, |out| probe.write(out));
        }
        permit.seal(&mut self.buffer, &mut self.unsealed);
    }

    /// What was sealed, for a carrier.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Sends what was sealed. `refused` hears of the packets that the kernel would not take.
    pub fn send(&self, target: &Target, lane: &LaneShared, mut refused: impl FnMut(Dropped, usize)) {
        let send = |bytes, run: &Run| {
            let attempt = || target.socket.send(bytes, run.segment, run.class, target.to.as_ref());
            // A connected socket reports an earlier packet's ICMP error in place of sending this one.
            attempt().or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Err(error) } else { attempt() })
        };
        let mut fail = |error: io::Error, packets| {
            let too_big = Errno::from_io_error(&error) == Some(Errno::MSGSIZE);
            if !too_big {
                lane.path.error.store(error.raw_os_error().unwrap_or(0), Relaxed);
            }
            refused(if too_big { Dropped::TooBig } else { Dropped::Send }, packets);
        };
        for run in &self.runs {
            let bytes = &self.buffer[run.range.clone()];
            let batched = target.gso && bytes.len() > run.segment;
            if batched {
                match send(bytes, run) {
                    Ok(()) => continue,
                    Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::INVAL)) => {}
                    Err(error) => {
                        fail(error, bytes.len().div_ceil(run.segment));
                        continue;
                    }
                }
            }
            for (index, packet) in bytes.chunks(run.segment).enumerate() {
                match send(packet, run) {
                    // What failed as a batch works alone, so the offload is at fault and not the size or the route.
                    Ok(()) if batched && index == 0 => lane.path.gso_refused.store(true, Relaxed),
                    Ok(()) => {}
                    Err(error) => fail(error, 1),
                }
            }
        }
    }

    fn clear(&mut self, framed: bool) {
        (self.len, self.framed) = (0, framed);
        self.runs.clear();
    }

    fn push(&mut self, permit: &mut Permit, len: usize, next: u8, order: u32, class: u8, fill: impl FnOnce(&mut [u8])) {
        let (at, size) = (self.len + if self.framed { 2 } else { 0 }, esp::sealed_len(len));
        self.len = at + size;
        if self.buffer.len() < self.len {
            self.buffer.resize(self.len, 0);
        }
        fill(&mut self.buffer[at + esp::HEADER_LEN..][..len]);
        permit.wrap(&mut self.buffer, at, len, next, order, &mut self.unsealed);
        if self.framed {
            return self.buffer[at - 2..at].copy_from_slice(&(size as u16).to_be_bytes());
        }
        match self.runs.last_mut() {
            Some(run) if run.takes(size, class) => run.range.end = self.len,
            _ => self.runs.push(Run { range: at..self.len, segment: size, class }),
        }
    }
}

impl Run {
    fn takes(&self, size: usize, class: u8) -> bool {
        let len = self.range.len();
        class == self.class
            && size <= self.segment
            && len.is_multiple_of(self.segment)
            && len + size <= MAX_GSO_BYTES
            && len < MAX_GSO_SEGMENTS * self.segment
    }
}
