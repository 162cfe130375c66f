//! Writes and seals a batch's ESP packets. It decides nothing, so any thread may do it.

use std::ops::Range;

use super::layout::{Content, Layout, Segment};
use crate::{
    drops::Dropped,
    wire::{
        esp::{self, Permit, Sealer, Unsealed, order_after},
        frame::{Pack, Part},
    },
};

/// Linux's limits for one UDP GSO send.
const MAX_GSO_SEGMENTS: usize = 64;
const MAX_GSO_BYTES: usize = 65_507;

/// Payloads for one lane, with a sequence number reserved for each.
pub struct TxBatch {
    permit: Permit,
    layout: Layout,
    marks: Marks,
}

/// What a batch's packets are numbered and marked with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    /// The first segment's order number; zero if the batch is not numbered.
    pub order: u32,
    /// The first segment's id, should it go in parts.
    pub part_id: u32,
    pub dscp: u8,
}

impl TxBatch {
    /// Takes the contents of `layout`, unless the key is spent.
    pub(crate) fn new(layout: &mut Layout, marks: Marks, sealer: &mut Sealer) -> Result<Self, Dropped> {
        let permit = sealer.reserve(layout.count(), layout.bytes(0))?;
        Ok(Self { permit, layout: std::mem::take(layout), marks })
    }

    /// The number of ESP packets.
    pub fn count(&self) -> usize {
        self.layout.count()
    }

    /// The number of inner packets.
    pub fn segments(&self) -> usize {
        self.layout.segments()
    }

    /// The bytes of all ESP packets.
    pub fn bytes(&self) -> usize {
        self.layout.bytes(0)
    }

    pub fn is_control(&self) -> bool {
        self.layout.control().is_some()
    }

    pub(crate) fn into_layout(self) -> Layout {
        self.layout
    }
}

/// Holds the batch that it sealed last. One thread uses it again and again.
#[derive(Default)]
pub struct Encoder {
    buffer: Vec<u8>,
    len: usize,
    runs: Vec<Run>,
    unsealed: Unsealed,
    /// The segment whose parts are being written.
    oversized: Vec<u8>,
}

struct Run {
    range: Range<usize>,
    segment: usize,
    class: u8,
}

/// ESP packets that one GSO send can take: all of one size and class, but for a shorter last.
#[derive(Clone, Copy)]
pub struct Datagrams<'a> {
    pub bytes: &'a [u8],
    pub segment: usize,
    /// DSCP and ECN.
    pub class: u8,
}

impl Encoder {
    /// Seals a batch for UDP.
    pub fn datagrams(&mut self, batch: &mut TxBatch) -> impl Iterator<Item = Datagrams<'_>> + use<'_> {
        self.seal(batch, 0);
        let datagrams =
            |run: &Run| Datagrams { bytes: &self.buffer[run.range.clone()], segment: run.segment, class: run.class };
        self.runs.iter().map(datagrams)
    }

    /// Seals a batch for a TCP carrier, where each packet follows its 16-bit length.
    pub fn framed(&mut self, batch: &mut TxBatch) -> &[u8] {
        self.seal(batch, 2);
        &self.buffer[..self.len]
    }

    fn seal(&mut self, TxBatch { permit, layout, marks }: &mut TxBatch, prefix: usize) {
        self.runs.clear();
        self.len = layout.bytes(prefix);
        if self.buffer.len() < self.len {
            self.buffer.resize(self.len, 0);
        }
        let mut at = prefix;
        for (len, content) in layout.payloads() {
            let (next_header, segment) = self.write(layout, content, at + esp::HEADER_LEN, len, marks.part_id);
            let position = segment.filter(|_| marks.order != 0).map(|segment| segment.position);
            let order = position.map_or(0, |position| order_after(marks.order, position));
            permit.wrap(&mut self.buffer, at, len, next_header, order, &mut self.unsealed);
            let size = esp::sealed_len(len);
            if prefix > 0 {
                self.buffer[at - prefix..at].copy_from_slice(&(size as u16).to_be_bytes());
            } else {
                // The inner ECN field is copied out (RFC 6040 section 4.1).
                self.add_to_run(at..at + size, marks.dscp << 2 | segment.map_or(0, |segment| segment.packet.ecn()));
            }
            at += size + prefix;
        }
        permit.seal(&mut self.buffer, &mut self.unsealed);
    }

    /// Returns ESP's next header, and the first segment that the payload comes from.
    fn write<'a>(
        &mut self,
        layout: &Layout,
        content: Content<'a>,
        at: usize,
        len: usize,
        part_id: u32,
    ) -> (u8, Option<Segment<'a>>) {
        let out = &mut self.buffer[at..][..len];
        match content {
            Content::Control(control, tail) => {
                control.write(out);
                out[control.size()..][..tail.len()].copy_from_slice(tail);
                (esp::NEXT_PLAIT, None)
            }
            Content::Segment(segment) => {
                segment.packet.write_segment(segment.index, out);
                (if out[0] >> 4 == 4 { esp::NEXT_IPV4 } else { esp::NEXT_IPV6 }, Some(segment))
            }
            Content::Part(segment, part) => {
                if part.index == 0 {
                    self.oversized.resize(part.total.into(), 0);
                    segment.packet.write_segment(segment.index, &mut self.oversized);
                }
                Part { id: part_id.wrapping_add(segment.position as u32), ..part }.write(out);
                out[Part::LEN..].copy_from_slice(&self.oversized[part.range()]);
                (esp::NEXT_PLAIT, Some(segment))
            }
            Content::Pack(first, count) => {
                let (header, mut rest) = out.split_at_mut(Pack::HEADER.len());
                header.copy_from_slice(&Pack::HEADER);
                for (packet, index) in layout.segments_from(first).take(count) {
                    let out;
                    (out, rest) = rest.split_at_mut(packet.segment_len(index));
                    packet.write_segment(index, out);
                }
                (esp::NEXT_PLAIT, Some(first))
            }
        }
    }

    fn add_to_run(&mut self, packet: Range<usize>, class: u8) {
        match self.runs.last_mut() {
            Some(run) if run.takes(packet.len(), class) => run.range.end = packet.end,
            _ => self.runs.push(Run { segment: packet.len(), range: packet, class }),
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

#[cfg(test)]
mod tests {
    use plait_crypto::{Cipher, Engine};
    use proptest::prelude::*;

    use super::*;
    use crate::{
        testing::{Sample, seeded, segments},
        tx::pool::Pool,
        wire::{
            esp::{Opener, Opening},
            frame::Frame,
            rewrite::ecn,
        },
    };

    const MTU: usize = 1438;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn packs_hold_every_segment_in_order_under_its_own_number_and_ecn(
            shapes in prop::collection::vec((1..1300usize, 1..4usize, any::<bool>(), 0..8u8), 1..30),
            first in u32::MAX - 40..u32::MAX,
            packs: bool,
        ) {
            let (mut pool, mut layout, mut expected) = (Pool::new(0), Layout::default(), Vec::new());
            for (size, count, v6, class) in shapes {
                let size = if size % 2 == 0 { size / 20 + 1 } else { size };
                let sample = Sample { v6, ..Sample::udp(1, 2) }.class(class / 7 * 2).payload(size * count);
                let packet = sample.packet(if count > 1 { size } else { 0 }, &mut pool);
                expected.extend(segments(&packet));
                layout.push_packet(packet, MTU, packs);
            }
            let (engine, secret) = (Engine::software(), [0; 20]);
            let mut sealer = Sealer::new(&engine, Cipher::Aes128Gcm, 256, &secret).unwrap();
            let opener = Opener::new(&engine, Cipher::Aes128Gcm, 256, &secret).unwrap();
            let mut batch = TxBatch::new(&mut layout, Marks { order: first, ..Marks::default() }, &mut sealer).unwrap();
            let (mut encoder, mut opening, mut arrived) = (Encoder::default(), Opening::default(), Vec::new());
            let mut last: Option<(usize, u8)> = None;
            for Datagrams { bytes, segment, class } in encoder.datagrams(&mut batch) {
                for mut sealed in bytes.chunks(segment).map(<[u8]>::to_vec) {
                    let all = std::iter::once(0..sealed.len());
                    opener.open(&mut sealed, all, &mut opening, |reason| panic!("{reason:?}"));
                    let (opened, before) = (&opening.opened[0], arrived.len());
                    let payload = &mut sealed[opened.payload.clone()];
                    prop_assert!(payload.len() <= MTU && opened.order == order_after(first, before));
                    if opened.next_header == esp::NEXT_PLAIT {
                        prop_assert!(packs && Frame::parse(payload) == Some(Frame::Pack));
                        arrived.extend(Pack::split(payload).map(|packet| packet.to_vec()));
                        prop_assert!(arrived.len() > before + 1, "a lone packet stays plain");
                    } else {
                        arrived.push(payload.to_vec());
                    }
                    let inner = &arrived[before..];
                    prop_assert!(inner.iter().all(|packet| ecn(packet) == class));
                    let would_fit = last.is_some_and(|(len, ecn)| ecn == class && len + inner[0].len() < MTU);
                    prop_assert!(!(packs && would_fit));
                    last = Some((inner.iter().map(Vec::len).sum(), class));
                }
            }
            prop_assert_eq!(arrived, expected);
        }
    }
}
