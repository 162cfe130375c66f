//! Plait's own frames, which travel in ESP under next header 253.
//!
//! The first byte is the kind. A receiver ignores flags and trailing bytes that it does not know, and counts a frame of
//! an unknown kind as a drop. So a new kind is sent only to a peer that lists its [`Feature`](crate::api::Feature).

use std::ops::Range;

const PROBE: u8 = 1;
const ECHO: u8 = 2;
const PART: u8 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Frame<'a> {
    Probe(Probe),
    Part(Part, &'a [u8]),
    Unknown,
}

impl<'a> Frame<'a> {
    /// `None` if the frame is too short for its kind.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let bytes = &mut bytes;
        Some(match take(bytes)? {
            [kind @ (PROBE | ECHO)] => {
                let [purpose, flags] = take(bytes)?;
                Self::Probe(Probe {
                    is_echo: kind == ECHO,
                    purpose: Purpose(purpose),
                    refresh: flags & 1 != 0,
                    id: u32::from_be_bytes(take(bytes)?),
                    epoch: u32::from_be_bytes(take(bytes)?),
                    clock: u64::from_be_bytes(take(bytes)?),
                    sent_packets: u32::from_be_bytes(take(bytes)?),
                    received_packets: u32::from_be_bytes(take(bytes)?),
                    received_bytes: u64::from_be_bytes(take(bytes)?),
                })
            }
            [PART] => {
                let [index, count] = take(bytes)?;
                let (id, total) = (u32::from_be_bytes(take(bytes)?), u16::from_be_bytes(take(bytes)?));
                Self::Part(Part { index, count, id, total }, bytes)
            }
            _ => Self::Unknown,
        })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

fn put(mut out: &mut [u8], fields: &[&[u8]]) {
    for field in fields {
        let (head, rest) = out.split_at_mut(field.len());
        head.copy_from_slice(field);
        out = rest;
    }
    out.fill(0);
}

/// A probe, or the echo that answers it with the same `purpose` and `id`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    pub is_echo: bool,
    pub purpose: Purpose,
    /// From the listener: probe every lane, since their addresses may have changed.
    pub refresh: bool,
    pub id: u32,
    /// Random, and new whenever the sender's clock and counts start again.
    pub epoch: u32,
    /// Microseconds on the sender's clock. In an echo, this and the received counts are as the probe arrived.
    pub clock: u64,
    /// Counts for the whole path, on the transport that carries this frame. Packet counts wrap.
    pub sent_packets: u32,
    pub received_packets: u32,
    pub received_bytes: u64,
}

/// Why a probe was sent. It means something only to the prober.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Purpose(u8);

impl Purpose {
    /// Measures the path.
    pub const PATH: Self = Self(0);
    /// Keeps a lane's NAT mapping.
    pub const LANE: Self = Self(1);
    /// Tries a new address; the id is a random challenge.
    pub const ADDRESS: Self = Self(2);
    /// Tries a size, which is the id.
    pub const SIZE: Self = Self(3);
    /// Tries UDP GSO.
    pub const BATCH: Self = Self(4);
    /// Follows the last two, so that its echo shows that they were lost and not merely late.
    pub const MARKER: Self = Self(5);
}

impl Probe {
    pub const LEN: usize = 35;

    /// Trials are expected to be lost, so neither side counts them among the path's packets.
    pub fn is_trial(&self) -> bool {
        !self.is_echo && matches!(self.purpose, Purpose::SIZE | Purpose::BATCH)
    }

    /// Pads to the end of `out`.
    pub fn write(&self, out: &mut [u8]) {
        put(
            out,
            &[
                &[if self.is_echo { ECHO } else { PROBE }, self.purpose.0, self.refresh.into()],
                &self.id.to_be_bytes(),
                &self.epoch.to_be_bytes(),
                &self.clock.to_be_bytes(),
                &self.sent_packets.to_be_bytes(),
                &self.received_packets.to_be_bytes(),
                &self.received_bytes.to_be_bytes(),
            ],
        );
    }
}

/// The header of one part of a packet that is too large for its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    pub index: u8,
    pub count: u8,
    pub id: u32,
    /// The whole packet's length.
    pub total: u16,
}

impl Part {
    pub const LEN: usize = 9;

    /// The parts of a packet of `len` bytes, with no id yet. Each fits `mtu` with its header, and they are as equal as
    /// can be, so that they go out in one GSO send.
    pub fn split(len: usize, mtu: usize) -> impl Iterator<Item = Self> {
        let count = len.div_ceil(mtu - Self::LEN) as u8;
        (0..count).map(move |index| Self { index, count, id: 0, total: len as u16 })
    }

    /// The bytes of the packet that this part holds. `count` must not be zero.
    pub fn range(self) -> Range<usize> {
        let (total, index) = (usize::from(self.total), usize::from(self.index));
        let size = total.div_ceil(self.count.into());
        (size * index).min(total)..(size * (index + 1)).min(total)
    }

    pub fn write(&self, out: &mut [u8]) {
        put(
            &mut out[..Self::LEN],
            &[&[PART, self.index, self.count], &self.id.to_be_bytes(), &self.total.to_be_bytes()],
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frozen_probe() {
        let frozen = hex::decode("0203010000059e0a0b0c0d00000000000f424000000007000000060000000000000258").unwrap();
        let probe = Probe {
            is_echo: true,
            purpose: Purpose::SIZE,
            refresh: true,
            id: 1438,
            epoch: 0x0a0b_0c0d,
            clock: 1_000_000,
            sent_packets: 7,
            received_packets: 6,
            received_bytes: 600,
        };
        let mut padded = [9; 50];
        probe.write(&mut padded);
        assert_eq!((&padded[..Probe::LEN], &padded[Probe::LEN..]), (&frozen[..], &[0; 15][..]));
        assert_eq!(Frame::parse(&padded), Some(Frame::Probe(probe)));
        assert_eq!(Frame::parse(&frozen[..Probe::LEN - 1]), None);
    }

    #[test]
    fn the_frozen_part() {
        let frozen = hex::decode("0301020000002a05dcffff").unwrap();
        let (part, mut written) = (Part { index: 1, count: 2, id: 42, total: 1500 }, [0xff; 11]);
        part.write(&mut written);
        assert_eq!(written[..], frozen);
        assert_eq!(Frame::parse(&frozen), Some(Frame::Part(part, &[0xff, 0xff])));
        assert_eq!(Frame::parse(&[200, 1, 2]), Some(Frame::Unknown));
    }
}
