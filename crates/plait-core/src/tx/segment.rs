//! An outbound packet, which may stand for many segments, and how it is cut to size.

use crate::{
    drops::Dropped,
    tx::pool::Pool,
    wire::{
        checksum,
        headers::{ACK, CWR, ECE, FIN, Headers, PSH, TCP, UDP, set_ip_length, set_word, word},
        rewrite::{self, TCP_AO, TCP_MD5},
        virtio::{self, Virtio},
    },
};

/// Below this a segment is mostly header, and one packet could become thousands.
const MIN_RESEGMENT: usize = 256;

/// A packet in a buffer from the [`Pool`], to which it must be released.
pub struct Packet {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    gso: Option<Gso>,
    /// See [`Headers::flow`].
    pub flow: u32,
    /// See [`Headers::is_pure_ack`].
    pub is_pure_ack: bool,
}

/// The layout of a packet whose segments share one header, and have no checksums yet.
#[derive(Clone, Copy)]
struct Gso {
    protocol: u8,
    transport: u16,
    header: u16,
    segment: u16,
    /// The pseudo-header's sum, but for the length.
    pseudo: u16,
}

impl Packet {
    /// Takes the first `len` bytes of `frame`, a buffer from `pool`, as the TUN device gave them.
    /// A large packet keeps that buffer, and leaves another in its place.
    pub fn read(frame: &mut Box<[u8]>, len: usize, seed: u32, pool: &mut Pool) -> Result<(Self, Headers), Dropped> {
        let (virtio, bytes) = frame[..len].split_first_chunk_mut().ok_or(Dropped::Malformed)?;
        let (virtio, headers) = (Virtio::read(virtio), Headers::parse(bytes)?);
        let gso = match (virtio.kind, virtio.checksum) {
            (0, None) => None,
            (0, Some((start, offset))) => {
                let covered = bytes.get_mut(start..).filter(|covered| offset + 2 <= covered.len());
                let covered = covered.ok_or(Dropped::Malformed)?;
                set_word(covered, offset, checksum::finish(checksum::sum(covered)));
                None
            }
            _ => Some(Gso::new(bytes, &headers, virtio.segment_len).ok_or(Dropped::Malformed)?),
        };
        let is_pure_ack = headers.is_pure_ack(bytes);
        let buffer = if Pool::size_for(len) == frame.len() {
            std::mem::replace(frame, pool.take(len))
        } else {
            let mut buffer = pool.take(len);
            buffer[..len].copy_from_slice(&frame[..len]);
            buffer
        };
        Ok((Self { buffer, start: virtio::LEN, end: len, gso, flow: headers.flow(seed), is_pure_ack }, headers))
    }

    /// One segment, as [`write_segment`](Self::write_segment) gave it.
    pub fn from_segment(bytes: &[u8], flow: u32, pool: &mut Pool) -> Self {
        let mut buffer = pool.take(bytes.len());
        buffer[..bytes.len()].copy_from_slice(bytes);
        Self { buffer, start: 0, end: bytes.len(), gso: None, flow, is_pure_ack: false }
    }

    /// Cuts a frame that the coalescer joined into the frames of its packets. It allocates, so it is for rare use.
    pub fn unjoin(frame: &[u8], mut each: impl FnMut(&[u8])) {
        let mut pool = Pool::new(0);
        let mut buffer = pool.take(frame.len());
        buffer[..frame.len()].copy_from_slice(frame);
        let Ok((packet, _)) = Self::read(&mut buffer, frame.len(), 0, &mut pool) else { return };
        for index in 0..packet.segments() {
            let mut single = vec![0; virtio::LEN + packet.segment_len(index)];
            packet.write_segment(index, &mut single[virtio::LEN..]);
            each(&single);
        }
    }

    pub fn release(self, pool: &mut Pool) {
        pool.give(self.buffer);
    }

    /// If the packet is joined, the lengths in its headers mean nothing.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Parses the packet again.
    pub fn headers(&mut self) -> Result<Headers, Dropped> {
        let bytes = &mut self.buffer[self.start..self.end];
        if let Some(gso) = self.gso {
            let len = bytes.len();
            set_ip_length(&mut bytes[..gso.transport.into()], len);
        }
        Headers::parse(bytes)
    }

    /// The memory that the packet holds.
    pub fn footprint(&self) -> usize {
        self.buffer.len()
    }

    pub fn ecn(&self) -> u8 {
        rewrite::ecn(self.bytes())
    }

    pub fn mark_congestion(&mut self) {
        rewrite::set_ecn(&mut self.buffer[self.start..self.end], rewrite::CE);
    }

    /// See [`rewrite::clamp_mss`].
    pub fn clamp_mss(&mut self, headers: &Headers, mtu: usize) {
        rewrite::clamp_mss(&mut self.buffer[self.start..self.end], headers, mtu);
    }

    pub fn segments(&self) -> usize {
        self.gso.map_or(1, |gso| (self.bytes().len() - gso.header()).div_ceil(gso.segment()))
    }

    pub fn segment_len(&self, index: usize) -> usize {
        let len = self.bytes().len();
        self.gso.map_or(len, |gso| (len - index * gso.segment()).min(gso.header() + gso.segment()))
    }

    /// The length of all segments, each with its headers.
    pub fn total_len(&self) -> usize {
        self.bytes().len() + self.gso.map_or(0, |gso| (self.segments() - 1) * gso.header())
    }

    /// Makes a TCP packet's segments fit `mtu`, where that is safe. Others stay too large, and go in parts.
    pub fn fit(&mut self, mtu: usize) {
        if self.segment_len(0) <= mtu {
            return;
        }
        if let Some(mut gso) = self.gso.or_else(|| Gso::of_whole(self.bytes()))
            && gso.protocol == TCP
            && gso.header() + MIN_RESEGMENT <= mtu
        {
            gso.segment = (mtu - gso.header()) as u16;
            self.gso = Some(gso);
        }
    }

    /// Writes one segment, with its checksums, to `out`, which has [`segment_len`](Self::segment_len) bytes.
    pub fn write_segment(&self, index: usize, out: &mut [u8]) {
        let bytes = self.bytes();
        let Some(gso) = self.gso else { return out.copy_from_slice(bytes) };
        let (len, from) = (out.len(), gso.header() + index * gso.segment());
        let (header, payload) = out.split_at_mut(gso.header());
        let to = from + payload.len();
        header.copy_from_slice(&bytes[..gso.header()]);
        payload.copy_from_slice(&bytes[from..to]);
        gso.advance(header, index);
        if to < bytes.len() {
            gso.cut_short(header);
        }
        let (ip, transport) = out.split_at_mut(gso.transport.into());
        set_ip_length(ip, len);
        let (field, covered) = (Headers::checksum_offset(gso.protocol), transport.len() as u16);
        if gso.protocol == UDP {
            set_word(transport, 4, covered);
        }
        set_word(transport, field, 0);
        let sum = u32::from(gso.pseudo) + u32::from(covered) + checksum::sum(transport);
        set_word(transport, field, if gso.protocol == UDP { checksum::finish(sum) } else { !checksum::fold(sum) });
    }

    /// Takes the first `count` segments away as a packet of their own, unless they are all that there is.
    /// The shorter part is copied, so this packet's [`footprint`](Self::footprint) may shrink.
    pub fn split_front(&mut self, count: usize, pool: &mut Pool) -> Option<Self> {
        let gso = self.gso.filter(|_| 0 < count && count < self.segments())?;
        let (header, taken) = (gso.header(), count * gso.segment());
        let (front, rest) = self.bytes().split_at(header + taken);
        let mut front = if rest.len() < taken {
            let rest = self.with_bytes(&front[..header], rest, pool);
            Self { end: self.start + header + taken, ..std::mem::replace(self, rest) }
        } else {
            let front = self.with_bytes(front, &[], pool);
            self.buffer.copy_within(self.start..self.start + header, self.start + taken);
            self.start += taken;
            front
        };
        gso.cut_short(&mut front.buffer[front.start..]);
        gso.advance(&mut self.buffer[self.start..], count);
        Some(front)
    }

    pub fn duplicate(&self, pool: &mut Pool) -> Self {
        self.with_bytes(self.bytes(), &[], pool)
    }

    fn with_bytes(&self, head: &[u8], tail: &[u8], pool: &mut Pool) -> Self {
        let (end, mut buffer) = (head.len() + tail.len(), pool.take(head.len() + tail.len()));
        buffer[..head.len()].copy_from_slice(head);
        buffer[head.len()..end].copy_from_slice(tail);
        Self { buffer, start: 0, end, gso: self.gso, flow: self.flow, is_pure_ack: self.is_pure_ack }
    }
}

impl Gso {
    fn new(packet: &[u8], headers: &Headers, segment: usize) -> Option<Self> {
        let Headers { protocol, transport, payload, .. } = *headers;
        if !matches!(protocol, TCP | UDP) || headers.fragment.is_some() || segment == 0 || payload == packet.len() {
            return None;
        }
        // A routing header changes the pseudo-header, so there the kernel's own sum is taken, less the length.
        let pseudo = if headers.source.is_ipv6() && transport > 40 {
            let field = word(packet, transport + Headers::checksum_offset(protocol))?;
            u32::from(field) + u32::from(!((packet.len() - transport) as u16))
        } else {
            headers.pseudo_sum(packet)
        };
        let (transport, header) = (transport.try_into().ok()?, payload.try_into().ok()?);
        Some(Self { protocol, transport, header, segment: segment.try_into().ok()?, pseudo: checksum::fold(pseudo) })
    }

    /// Cutting gives new checksums, so the old one must be right; and it would break a signature.
    fn of_whole(packet: &[u8]) -> Option<Self> {
        let headers = Headers::parse(packet).ok()?;
        let plain = headers.protocol == TCP
            && (headers.source.is_ipv4() || headers.transport == 40)
            && headers.tcp_flags & !(PSH | FIN | ECE | CWR) == ACK
            && !headers.tcp_options(packet).any(|(kind, _)| matches!(kind, TCP_MD5 | TCP_AO))
            && headers.checksum_holds(packet);
        Self::new(packet, &headers, packet.len() - headers.payload).filter(|_| plain)
    }

    fn header(self) -> usize {
        self.header.into()
    }

    fn segment(self) -> usize {
        self.segment.into()
    }

    /// Turns the first segment's header into that of a later one.
    fn advance(self, header: &mut [u8], segments: usize) {
        if segments == 0 {
            return;
        }
        if header[0] >> 4 == 4 {
            set_word(header, 4, u16::from_be_bytes([header[4], header[5]]).wrapping_add(segments as u16));
        }
        if self.protocol == TCP {
            let tcp = &mut header[self.transport.into()..];
            let sequence = u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]);
            tcp[4..8].copy_from_slice(&sequence.wrapping_add((segments * self.segment()) as u32).to_be_bytes());
            tcp[13] &= !CWR;
        }
    }

    /// Clears the flags that belong to the last segment alone.
    fn cut_short(self, header: &mut [u8]) {
        if self.protocol == TCP {
            header[usize::from(self.transport) + 13] &= !(FIN | PSH);
        }
    }
}
