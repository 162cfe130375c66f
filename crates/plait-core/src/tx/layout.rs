//! How packets and probes become ESP payloads. This is decided here alone: the scheduler is charged, sequence numbers
//! are reserved and bytes are written all from one list.

use super::{pool::Pool, segment::Packet};
use crate::wire::{
    esp,
    frame::{Control, Part},
};

/// The payloads of one batch, in order.
#[derive(Default)]
pub struct Layout {
    packets: Vec<Packet>,
    control: Option<Control>,
    payloads: Vec<Payload>,
    segments: usize,
    sealed_bytes: usize,
}

#[derive(Clone, Copy)]
struct Payload {
    len: u32,
    packet: u16,
    segment: u16,
    /// The number of segments before this one in the batch.
    position: u16,
    /// Its index and count, if the segment goes in parts.
    part: Option<(u8, u8)>,
}

/// What fills one ESP packet.
pub enum Content<'a> {
    /// Padded with zeros.
    Control(&'a Control),
    Segment(Segment<'a>),
    /// The part's id is left to the encoder.
    Part(Segment<'a>, Part),
}

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub packet: &'a Packet,
    pub index: usize,
    /// The number of segments before this one in the batch.
    pub position: usize,
}

impl Layout {
    /// Each segment is one payload if it fits `mtu`, and otherwise goes in parts.
    pub fn push_packet(&mut self, packet: Packet, mtu: usize) {
        for segment in 0..packet.segments() {
            let (len, position) = (packet.segment_len(segment), self.segments as u16);
            let whole = Payload {
                len: len as u32,
                packet: self.packets.len() as u16,
                segment: segment as u16,
                position,
                part: None,
            };
            if len <= mtu {
                self.push(whole);
            } else {
                for part in Part::split(len, mtu) {
                    let len = (Part::LEN + part.range().len()) as u32;
                    self.push(Payload { len, part: Some((part.index, part.count)), ..whole });
                }
            }
            self.segments += 1;
        }
        self.packets.push(packet);
    }

    /// Fills an empty layout with `copies` of a frame, each padded to `len`.
    pub fn set_control(&mut self, control: Control, len: usize, copies: usize) {
        let len = len.max(control.size());
        self.control = Some(control);
        for _ in 0..copies {
            self.push(Payload { len: len as u32, packet: 0, segment: 0, position: 0, part: None });
        }
    }

    /// Fills an empty layout with copies of another's packets.
    pub fn copy_from(&mut self, other: &Self, pool: &mut Pool) {
        self.packets.extend(other.packets.iter().map(|packet| packet.duplicate(pool)));
        self.payloads.extend_from_slice(&other.payloads);
        (self.segments, self.sealed_bytes) = (other.segments, other.sealed_bytes);
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        self.packets.drain(..).for_each(|packet| packet.release(pool));
        self.payloads.clear();
        (self.control, self.segments, self.sealed_bytes) = (None, 0, 0);
    }

    /// The number of ESP packets.
    pub fn count(&self) -> usize {
        self.payloads.len()
    }

    /// The number of inner packets.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// The bytes of all ESP packets, each behind an outer header of this length.
    pub fn bytes(&self, header: usize) -> usize {
        self.sealed_bytes + self.count() * header
    }

    pub fn control(&self) -> Option<&Control> {
        self.control.as_ref()
    }

    pub fn packets(&self) -> &[Packet] {
        &self.packets
    }

    /// The first packet's flow.
    pub fn flow(&self) -> u32 {
        self.packets.first().map_or(0, |packet| packet.flow)
    }

    /// Each payload's length and content.
    pub fn payloads(&self) -> impl Iterator<Item = (usize, Content<'_>)> {
        self.payloads.iter().map(|payload| (payload.len as usize, self.content(payload)))
    }

    fn content(&self, payload: &Payload) -> Content<'_> {
        if let Some(control) = &self.control {
            return Content::Control(control);
        }
        let packet = &self.packets[usize::from(payload.packet)];
        let segment = Segment { packet, index: payload.segment.into(), position: payload.position.into() };
        match payload.part {
            None => Content::Segment(segment),
            Some((index, count)) => {
                Content::Part(segment, Part { index, count, id: 0, total: packet.segment_len(segment.index) as u16 })
            }
        }
    }

    fn push(&mut self, payload: Payload) {
        self.sealed_bytes += esp::sealed_len(payload.len as usize);
        self.payloads.push(payload);
    }
}
