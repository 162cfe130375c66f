//! Packets for tests, built with none of the code under test.

use proptest::test_runner::{Config, RngSeed};

use crate::{
    tx::{pool::Pool, segment::Packet},
    wire::{
        headers::{ACK, TCP, UDP},
        virtio::{self, MAX_FRAME, Virtio},
    },
};

pub fn seeded() -> Config {
    Config { cases: 128, rng_seed: RngSeed::Fixed(7443), failure_persistence: None, ..Config::default() }
}

pub fn naive_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

/// From host 1 to host 2 of 10.0.0.0/24 or fd00::/64.
#[derive(Debug, Clone, Copy)]
pub struct Sample<'a> {
    pub protocol: u8,
    pub ports: (u16, u16),
    pub hosts: (u8, u8),
    pub v6: bool,
    pub class: u8,
    pub flags: u8,
    pub id: u16,
    /// Also where the payload starts in an endless pattern.
    pub sequence: u32,
    pub options: &'a [u8],
    pub payload: usize,
}

impl<'a> Sample<'a> {
    pub fn tcp(from: u16, to: u16) -> Self {
        let (hosts, options) = ((1, 2), &[]);
        Self {
            protocol: TCP,
            ports: (from, to),
            hosts,
            v6: false,
            class: 0,
            flags: ACK,
            id: 0,
            sequence: 0,
            options,
            payload: 0,
        }
    }

    pub fn udp(from: u16, to: u16) -> Self {
        Self { protocol: UDP, ..Self::tcp(from, to) }
    }

    pub fn v6(self) -> Self {
        Self { v6: true, ..self }
    }

    pub fn class(self, class: u8) -> Self {
        Self { class, ..self }
    }

    pub fn flags(self, flags: u8) -> Self {
        Self { flags, ..self }
    }

    pub fn options(self, options: &'a [u8]) -> Self {
        Self { options, ..self }
    }

    pub fn payload(self, payload: usize) -> Self {
        Self { payload, ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut body = [self.ports.0.to_be_bytes(), self.ports.1.to_be_bytes()].concat();
        if self.protocol == TCP {
            body.extend(self.sequence.to_be_bytes());
            body.extend([0, 0, 0, 9, (5 + self.options.len() as u8 / 4) << 4, self.flags, 1, 0, 0, 0, 0, 0]);
            body.extend(self.options);
        } else {
            body.extend([(8 + self.payload as u16).to_be_bytes(), [0, 0]].concat());
        }
        body.extend((0..self.payload as u32).map(|at| (self.sequence.wrapping_add(at) % 251) as u8));
        let pseudo = [&self.addresses(), &[0, self.protocol][..], &(body.len() as u16).to_be_bytes(), &body].concat();
        let (at, checksum) = if self.protocol == TCP { (16, !naive_sum(&pseudo)) } else { (6, !naive_sum(&pseudo)) };
        let checksum = if checksum == 0 && self.protocol == UDP { 0xffff } else { checksum };
        body[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
        self.wrap(self.protocol, &body, None)
    }

    /// Any body behind this sample's IP header; as a fragment, with its offset and whether more follow.
    pub fn wrap(&self, protocol: u8, body: &[u8], fragment: Option<(u16, bool)>) -> Vec<u8> {
        if self.v6 {
            let extension = fragment.map_or(Vec::new(), |(offset, more)| {
                [[protocol, 0], (offset | u16::from(more)).to_be_bytes(), [0, 0], self.id.to_be_bytes()].concat()
            });
            let (len, next) = ((extension.len() + body.len()) as u16, if fragment.is_some() { 44 } else { protocol });
            let first = [[0x60 | self.class >> 4, self.class << 4], [0, 0], len.to_be_bytes(), [next, 64]].concat();
            return [&first, &self.addresses(), &extension, body].concat();
        }
        let bits = fragment.map_or(0x4000, |(offset, more)| (offset / 8) | u16::from(more) << 13);
        let len = 20 + body.len() as u16;
        let first =
            [[0x45, self.class], len.to_be_bytes(), self.id.to_be_bytes(), bits.to_be_bytes(), [64, protocol], [0, 0]];
        let mut header = [first.concat(), self.addresses()].concat();
        let checksum = !naive_sum(&header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        [&header, body].concat()
    }

    /// As the TUN device would give it: joined, if `segment` is not zero.
    pub fn packet(&self, segment: usize, pool: &mut Pool) -> Packet {
        let mut head = [0; virtio::LEN];
        Virtio { kind: u8::from(segment > 0), segment_len: segment, ..Virtio::default() }.write(&mut head);
        read_frame(&[&head, &self.bytes()[..]].concat(), pool)
    }

    fn addresses(&self) -> Vec<u8> {
        let prefix: &[u8] = if self.v6 { &[0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] } else { &[10, 0, 0] };
        [prefix, &[self.hosts.0], prefix, &[self.hosts.1]].concat()
    }
}

pub fn read_frame(bytes: &[u8], pool: &mut Pool) -> Packet {
    let mut frame = pool.take(MAX_FRAME);
    frame[..bytes.len()].copy_from_slice(bytes);
    let (packet, _) = Packet::read(&mut frame, bytes.len(), 0, pool).unwrap();
    pool.give(frame);
    packet
}

pub fn segments(packet: &Packet) -> Vec<Vec<u8>> {
    let write = |index| {
        let mut out = vec![0; packet.segment_len(index)];
        packet.write_segment(index, &mut out);
        out
    };
    (0..packet.segments()).map(write).collect()
}
