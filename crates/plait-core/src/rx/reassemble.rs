//! Joins the parts of a packet that was too large for its path.

use crate::{
    api::handover::{Damaged, Parts, Reader, Writer},
    drops::Dropped,
    wire::{frame::Part, rewrite::CE},
};

/// The packets of one channel that can be half joined at once. One more pushes the oldest out.
pub const MAX_PENDING: usize = 16;

#[derive(Default)]
pub struct Reassembler {
    /// Oldest first. Finished ones stay, to be used again.
    pending: Vec<Pending>,
}

#[derive(Default)]
struct Pending {
    id: u32,
    count: u8,
    missing: u8,
    /// Whether any part came with a congestion mark.
    marked: bool,
    seen: [u64; 4],
    packet: Vec<u8>,
}

impl Reassembler {
    /// Returns the packet once it is whole. `class` is the part's outer one, and becomes the whole packet's: a
    /// congestion mark on any part counts (RFC 3168, section 5.3).
    pub fn push(
        &mut self,
        part: Part,
        bytes: &[u8],
        class: &mut u8,
        mut drop: impl FnMut(Dropped),
    ) -> Option<&mut [u8]> {
        if part.index >= part.count || part.range().len() != bytes.len() {
            drop(Dropped::Malformed);
            return None;
        }
        let key = (part.id, part.count, usize::from(part.total));
        let found = self.pending.iter().position(|it| it.missing > 0 && (it.id, it.count, it.packet.len()) == key);
        let index = found.unwrap_or_else(|| {
            let mut packet = match self.pending.iter().position(|pending| pending.missing == 0) {
                Some(finished) => self.pending.remove(finished).packet,
                None if self.pending.len() < MAX_PENDING => Vec::new(),
                None => {
                    drop(Dropped::Incomplete);
                    self.pending.remove(0).packet
                }
            };
            packet.resize(part.total.into(), 0);
            self.pending.push(Pending {
                id: part.id,
                count: part.count,
                missing: part.count,
                marked: false,
                seen: [0; 4],
                packet,
            });
            self.pending.len() - 1
        });
        let pending = &mut self.pending[index];
        let (word, bit) = (&mut pending.seen[usize::from(part.index / 64)], 1 << (part.index % 64));
        if *word & bit == 0 {
            *word |= bit;
            pending.missing -= 1;
            pending.packet[part.range()].copy_from_slice(bytes);
        }
        pending.marked |= *class & CE == CE;
        *class |= if pending.marked { CE } else { 0 };
        (pending.missing == 0).then_some(&mut pending.packet)
    }

    pub(crate) fn export(&self, writer: &mut Writer) -> Vec<Parts> {
        let export = |&Pending { id, count, missing, marked, seen, ref packet }| Parts {
            id,
            count,
            missing,
            marked,
            seen,
            packet: writer.bytes(packet),
        };
        self.pending.iter().filter(|pending| pending.missing > 0).map(export).collect()
    }

    pub(crate) fn import(&mut self, state: &[Parts], reader: &Reader<'_>) -> Result<(), Damaged> {
        self.pending.clear();
        for &Parts { id, count, missing, marked, seen, packet } in state.iter().take(MAX_PENDING) {
            self.pending.push(Pending { id, count, missing, marked, seen, packet: reader.bytes(packet)?.to_vec() });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn parts_fit_and_join_in_any_order(len in 1usize..=65_535, mtu in crate::path::mtu::FLOOR..9000, seed: u64) {
            let mut random = fastrand::Rng::with_seed(seed);
            let packet: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let mut parts: Vec<_> = Part::split(len, mtu).map(|part| (part, part.range())).collect();
            random.shuffle(&mut parts);
            let (mut reassembler, mut joined) = (Reassembler::default(), Vec::new());
            for (part, range) in parts {
                prop_assert!(Part::LEN + range.len() <= mtu);
                joined.extend(reassembler.push(part, &packet[range], &mut 0, |reason| panic!("{reason:?}")).map(|whole| whole.to_vec()));
            }
            prop_assert_eq!(joined, [packet]);
        }
    }

    #[test]
    fn a_congestion_mark_on_any_part_marks_its_packet_and_no_other() {
        let mut reassembler = Reassembler::default();
        let mut join = |id, [mut first, mut last]: [u8; 2]| {
            let part = |index| Part { index, count: 2, id, total: 2 };
            reassembler.push(part(0), &[1], &mut first, drop);
            reassembler.push(part(1), &[2], &mut last, drop).map(|_| last)
        };
        assert_eq!([join(0, [CE, 2]), join(1, [2, 2]), join(2, [2, CE])], [CE, 2, CE].map(Some));
    }

    #[test]
    fn unfinished_packets_are_bounded_and_counted() {
        let (mut reassembler, mut drops) = (Reassembler::default(), Vec::new());
        for id in 0..=MAX_PENDING as u32 {
            reassembler.push(Part { index: 0, count: 2, id, total: 4 }, &[1, 2], &mut 0, |reason| drops.push(reason));
        }
        reassembler.push(Part { index: 0, count: 0, id: 0, total: 4 }, &[], &mut 0, |reason| drops.push(reason));
        assert_eq!(drops, [Dropped::Incomplete, Dropped::Malformed]);
    }
}
