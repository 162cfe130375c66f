//! How packets and probes become ESP payloads. This is decided here alone: the scheduler is charged, sequence numbers
//! are reserved and bytes are written all from one list.

use super::{pool::Pool, segment::Packet};
use crate::wire::{
    esp,
    frame::{Control, Pack, Part},
};

/// The payloads of one batch, in order.
#[derive(Default)]
pub struct Layout {
    packets: Vec<Packet>,
    control: Option<Control>,
    /// What follows the control frame.
    tail: Vec<u8>,
    payloads: Vec<Payload>,
    segments: usize,
    sealed_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Payload {
    len: u32,
    /// Where its first segment is.
    packet: u16,
    segment: u16,
    /// The number of segments before that one in the batch.
    position: u16,
    form: Form,
}

#[derive(Clone, Copy, Default)]
enum Form {
    #[default]
    Whole,
    Part {
        index: u8,
        count: u8,
    },
    Pack {
        segments: u16,
    },
}

/// What fills one ESP packet.
pub enum Content<'a> {
    /// The bytes follow the frame, and zeros follow them.
    Control(&'a Control, &'a [u8]),
    Segment(Segment<'a>),
    /// The part's id is left to the encoder.
    Part(Segment<'a>, Part),
    /// The first of so many segments; [`Layout::segments_from`] gives them all.
    Pack(Segment<'a>, usize),
}

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub packet: &'a Packet,
    pub index: usize,
    /// The number of segments before this one in the batch.
    pub position: usize,
    /// The packet's place in the batch.
    place: usize,
}

impl Layout {
    /// A segment goes in parts if it exceeds `mtu`. Otherwise it is one payload or, if the peer `packs`, joins the last
    /// where that has room.
    pub fn push_packet(&mut self, packet: Packet, mtu: usize, packs: bool) {
        // All that shares an ESP packet shares its ECN field.
        let mut joins = packs && self.room(mtu) > 0 && self.packets.last().map(Packet::ecn) == Some(packet.ecn());
        for segment in 0..packet.segments() {
            let (len, position) = (packet.segment_len(segment), self.segments as u16);
            let whole = Payload {
                len: len as u32,
                packet: self.packets.len() as u16,
                segment: segment as u16,
                position,
                form: Form::Whole,
            };
            if len > mtu {
                for part @ Part { index, count, .. } in Part::split(len, mtu) {
                    let len = (Part::LEN + part.range().len()) as u32;
                    self.push(Payload { len, form: Form::Part { index, count }, ..whole });
                }
            } else if joins && len <= self.room(mtu) {
                self.join_last(len);
            } else {
                self.push(whole);
            }
            (self.segments, joins) = (self.segments + 1, packs);
        }
        self.packets.push(packet);
    }

    /// The longest segment that could join the last payload.
    pub fn room(&self, mtu: usize) -> usize {
        let packed = self.payloads.last().and_then(Payload::as_pack);
        packed.map_or(0, |(len, _)| mtu.saturating_sub(len))
    }

    fn join_last(&mut self, more: usize) {
        let Some(last) = self.payloads.last_mut() else { return };
        let Some((len, segments)) = last.as_pack() else { return };
        self.sealed_bytes += esp::sealed_len(len + more) - esp::sealed_len(last.len as usize);
        (last.len, last.form) = ((len + more) as u32, Form::Pack { segments: segments + 1 });
    }

    /// Fills an empty layout with `copies` of a frame, each followed by `tail` and padded to `len`.
    pub fn set_control(&mut self, control: Control, tail: &[u8], len: usize, copies: usize) {
        let len = len.max(control.size() + tail.len());
        self.tail.extend_from_slice(tail);
        self.control = Some(control);
        for _ in 0..copies {
            self.push(Payload { len: len as u32, ..Payload::default() });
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
        self.tail.clear();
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

    /// This segment, and all that follow it.
    pub fn segments_from(&self, first: Segment<'_>) -> impl Iterator<Item = (&Packet, usize)> {
        segments_of(&self.packets[first.place..]).skip(first.index)
    }

    fn content(&self, payload: &Payload) -> Content<'_> {
        if let Some(control) = &self.control {
            return Content::Control(control, &self.tail);
        }
        let place = usize::from(payload.packet);
        let packet = &self.packets[place];
        let segment = Segment { packet, index: payload.segment.into(), position: payload.position.into(), place };
        match payload.form {
            Form::Whole => Content::Segment(segment),
            Form::Part { index, count } => {
                Content::Part(segment, Part { index, count, id: 0, total: packet.segment_len(segment.index) as u16 })
            }
            Form::Pack { segments } => Content::Pack(segment, segments.into()),
        }
    }

    fn push(&mut self, payload: Payload) {
        self.sealed_bytes += esp::sealed_len(payload.len as usize);
        self.payloads.push(payload);
    }
}

impl Payload {
    /// Its length as a pack, and its number of segments. A part can be in none.
    fn as_pack(&self) -> Option<(usize, u16)> {
        match self.form {
            Form::Whole => Some((Pack::HEADER.len() + self.len as usize, 1)),
            Form::Part { .. } => None,
            Form::Pack { segments } => Some((self.len as usize, segments)),
        }
    }
}

/// Each segment of these packets, as its packet and its index there.
pub(super) fn segments_of(packets: &[Packet]) -> impl Iterator<Item = (&Packet, usize)> {
    packets.iter().flat_map(|packet| (0..packet.segments()).map(move |index| (packet, index)))
}
