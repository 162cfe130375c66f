//! Plait's own frames, which travel in ESP under next header 253.
//!
//! The first byte is the kind. A receiver ignores flags and trailing bytes that it does not know, and counts a frame of
//! an unknown kind as a drop. So a new kind is sent only to a peer that lists its [`Feature`](crate::api::Feature).

use std::ops::Range;

use super::headers::stated_len;

const PROBE: u8 = 1;
const ECHO: u8 = 2;
const PART: u8 = 3;
const REQUEST: u8 = 4;
const SKIP: u8 = 5;
const REPORT: u8 = 6;
const PACK: u8 = 7;
const LINK: u8 = 8;

/// With its frame's first byte, it fits any path whole.
pub const MAX_LINK_SEGMENT: usize = 1100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Frame<'a> {
    Control(Control),
    Part(Part, &'a [u8]),
    /// See [`Pack::split`].
    Pack,
    Unknown,
}

/// A frame that carries no traffic, and waits in no queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    Probe(Probe),
    /// Send these again.
    Request(Gaps),
    /// These will not come, so do not wait for them.
    Skip(Gaps),
    Report(Report),
    /// A segment of a direct link's control connection, which is all that follows the first byte.
    Link,
}

impl Control {
    pub fn size(&self) -> usize {
        match self {
            Self::Probe(_) => Probe::LEN,
            Self::Request(gaps) | Self::Skip(gaps) => 2 + Gap::LEN * gaps.len,
            Self::Report(_) => Report::LEN,
            Self::Link => 1,
        }
    }

    /// See [`Probe::is_trial`].
    pub fn is_trial(&self) -> bool {
        matches!(self, Self::Probe(probe) if probe.is_trial())
    }

    /// Pads to the end of `out`.
    pub fn write(&self, out: &mut [u8]) {
        match self {
            Self::Probe(probe) => probe.write(out),
            Self::Request(gaps) => gaps.write(REQUEST, out),
            Self::Skip(gaps) => gaps.write(SKIP, out),
            Self::Report(report) => report.write(out),
            Self::Link => put(out, &[&[LINK]]),
        }
    }
}

impl<'a> Frame<'a> {
    /// `None` if the frame is too short or too long for its kind.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let bytes = &mut bytes;
        Some(match take(bytes)? {
            [kind @ (PROBE | ECHO)] => {
                let [purpose, flags] = take(bytes)?;
                Self::Control(Control::Probe(Probe {
                    is_echo: kind == ECHO,
                    purpose: Purpose(purpose),
                    refresh: flags & 1 != 0,
                    idle_seconds: flags >> 1 & 15,
                    id: u32::from_be_bytes(take(bytes)?),
                    epoch: u32::from_be_bytes(take(bytes)?),
                    clock: u64::from_be_bytes(take(bytes)?),
                    sent_packets: u32::from_be_bytes(take(bytes)?),
                    received_packets: u32::from_be_bytes(take(bytes)?),
                    received_bytes: u64::from_be_bytes(take(bytes)?),
                }))
            }
            [REQUEST] => Self::Control(Control::Request(Gaps::read(bytes)?)),
            [SKIP] => Self::Control(Control::Skip(Gaps::read(bytes)?)),
            [REPORT] => Self::Control(Control::Report(Report {
                pacing: u8::from_be_bytes(take(bytes)?),
                pace: u64::from_be_bytes(take(bytes)?),
                queue_micros: u32::from_be_bytes(take(bytes)?),
                drops: u64::from_be_bytes(take(bytes)?),
                residual_ppm: u32::from_be_bytes(take(bytes)?),
            })),
            [PART] => {
                let [index, count] = take(bytes)?;
                let (id, total) = (u32::from_be_bytes(take(bytes)?), u16::from_be_bytes(take(bytes)?));
                Self::Part(Part { index, count, id, total }, bytes)
            }
            [PACK] => Self::Pack,
            [LINK] => (bytes.len() <= MAX_LINK_SEGMENT).then_some(Self::Control(Control::Link))?,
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
    /// From a listener with many peers: how far apart, up to 15, probes may be while the path is idle. Otherwise zero.
    pub idle_seconds: u8,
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
    /// Comes to a hub from a member's port for direct links. With id zero it asks for a challenge, which is the echo's
    /// id; otherwise it repeats that. It is the one purpose that the receiver acts on.
    pub const OBSERVE: Self = Self(6);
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
                &[
                    if self.is_echo { ECHO } else { PROBE },
                    self.purpose.0,
                    u8::from(self.refresh) | self.idle_seconds << 1,
                ],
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

/// Order numbers in a row that have not arrived.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Gap {
    pub first: u32,
    pub count: u16,
}

impl Gap {
    const LEN: usize = 6;
}

/// As many as one frame holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Gaps {
    gaps: [Gap; Self::MAX],
    len: usize,
}

impl Gaps {
    pub const MAX: usize = 8;

    pub fn as_slice(&self) -> &[Gap] {
        &self.gaps[..self.len]
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let [count] = take(bytes)?;
        let mut gap = || Some(Gap { first: u32::from_be_bytes(take(bytes)?), count: u16::from_be_bytes(take(bytes)?) });
        (0..count).map(|_| gap()).collect()
    }

    fn write(&self, kind: u8, out: &mut [u8]) {
        put(out, &[&[kind, self.len as u8]]);
        for (gap, out) in self.as_slice().iter().zip(out[2..].chunks_mut(Gap::LEN)) {
            put(out, &[&gap.first.to_be_bytes(), &gap.count.to_be_bytes()]);
        }
    }
}

/// Takes the first [`Gaps::MAX`].
impl FromIterator<Gap> for Gaps {
    fn from_iter<I: IntoIterator<Item = Gap>>(gaps: I) -> Self {
        let mut all = Self::default();
        for (place, gap) in all.gaps.iter_mut().zip(gaps) {
            (*place, all.len) = (gap, all.len + 1);
        }
        all
    }
}

/// How a path looks from its sender's end, for the other end's operator. No decision rests on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Report {
    pub pacing: u8,
    /// In bit/s; zero for none.
    pub pace: u64,
    /// The longest wait among its channels on the path.
    pub queue_micros: u32,
    /// The packets for this peer that it has dropped for want of room, in all.
    pub drops: u64,
    /// The share of what was sent to it that repair did not bring, in millionths.
    pub residual_ppm: u32,
}

impl Report {
    const LEN: usize = 26;

    fn write(&self, out: &mut [u8]) {
        let Self { pacing, pace, queue_micros, drops, residual_ppm } = *self;
        put(
            out,
            &[
                &[REPORT, pacing],
                &pace.to_be_bytes(),
                &queue_micros.to_be_bytes(),
                &drops.to_be_bytes(),
                &residual_ppm.to_be_bytes(),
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

/// Whole inner packets that share one ESP packet, each as long as its IP header says.
pub struct Pack;

impl Pack {
    pub const HEADER: [u8; 1] = [PACK];

    /// The packets in a frame. Bytes that are no packet come last and together, for the filter to refuse.
    pub fn split(frame: &mut [u8]) -> impl Iterator<Item = &mut [u8]> {
        let mut rest = frame.get_mut(Self::HEADER.len()..).unwrap_or_default();
        std::iter::from_fn(move || {
            let len = stated_len(rest).filter(|len| *len <= rest.len()).unwrap_or(rest.len());
            rest.split_off_mut(..len).filter(|packet| !packet.is_empty())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Sample;

    #[test]
    fn a_pack_splits_into_its_packets_and_whatever_is_left() {
        let (first, second) = (Sample::udp(1, 2).payload(9).bytes(), Sample::tcp(3, 4).v6().bytes());
        for left in [&[][..], &[0x45, 0, 0, 0], &[0x45, 0, 0, 4, 9], &first[..30], &[0; 50]] {
            let mut frame = [&[7], &first[..], &second, left].concat();
            assert_eq!(Frame::parse(&frame), Some(Frame::Pack));
            let expected = [&first[..], &second, left].into_iter().filter(|bytes| !bytes.is_empty());
            assert!(Pack::split(&mut frame).map(|packet| &*packet).eq(expected), "{left:?}");
        }
    }

    #[test]
    fn the_frozen_probe() {
        let frozen = hex::decode("0203010000059e0a0b0c0d00000000000f424000000007000000060000000000000258").unwrap();
        let probe = Probe {
            is_echo: true,
            purpose: Purpose::SIZE,
            refresh: true,
            idle_seconds: 0,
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
        assert_eq!(Frame::parse(&padded), Some(Frame::Control(Control::Probe(probe))));
        assert_eq!(Frame::parse(&frozen[..Probe::LEN - 1]), None);
        let probe = Probe { idle_seconds: 8, ..probe };
        probe.write(&mut padded);
        assert_eq!((padded[2], Frame::parse(&padded)), (0x11, Some(Frame::Control(Control::Probe(probe)))));
    }

    #[test]
    fn the_frozen_request_skip_and_report() {
        let gaps = [Gap { first: 0x0102_0304, count: 2 }, Gap { first: 9, count: 512 }].into_iter().collect();
        let report = Report { pacing: 2, pace: 50_000_000, queue_micros: 1000, drops: 7, residual_ppm: 300 };
        for (control, frozen) in [
            (Control::Request(gaps), "0402010203040002000000090200"),
            (Control::Skip(gaps), "0502010203040002000000090200"),
            (Control::Report(report), "06020000000002faf080000003e800000000000000070000012c"),
        ] {
            let (frozen, mut written) = (hex::decode(frozen).unwrap(), vec![9; control.size()]);
            control.write(&mut written);
            assert_eq!((Frame::parse(&frozen), &written), (Some(Frame::Control(control)), &frozen));
            assert_eq!(Frame::parse(&frozen[..frozen.len() - 1]), None);
        }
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
