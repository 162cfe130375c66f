//! Reads an inner packet's IP and transport headers.

use std::{
    hash::BuildHasher,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use rustc_hash::FxBuildHasher;

use crate::{drops::Dropped, wire::checksum};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const ECE: u8 = 0x40;
pub const CWR: u8 = 0x80;

const MAX_EXTENSION_HEADERS: usize = 8;

/// Every offset in here lies inside the packet that was parsed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Headers {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// Where the transport header starts.
    pub transport: usize,
    /// Where a TCP, UDP or ICMP payload starts.
    pub payload: usize,
    /// Source and destination; zero for other protocols and for later fragments.
    pub ports: (u16, u16),
    pub tcp_flags: u8,
    pub fragment: Option<Fragment>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fragment {
    pub id: u32,
    /// In bytes.
    pub offset: u16,
}

impl Headers {
    pub fn parse(packet: &[u8]) -> Result<Self, Dropped> {
        let whole = Self::parse_ip(packet).filter(|_| stated_len(packet) == Some(packet.len()));
        let mut headers = whole.ok_or(Dropped::Malformed)?;
        if headers.is_later_fragment() {
            return Ok(headers);
        }
        // A first fragment must hold the whole transport header (RFC 1858 section 3, RFC 7112 section 5).
        let short = if headers.fragment.is_some() { Dropped::Fragment } else { Dropped::Malformed };
        let rest = &packet[headers.transport..];
        let len = match headers.protocol {
            TCP => rest.get(12).map(|offset| usize::from(offset >> 4) * 4).filter(|len| *len >= 20).ok_or(short)?,
            UDP | ICMP | ICMPV6 => 8,
            _ => 0,
        };
        headers.read_transport(rest.get(..len).ok_or(short)?);
        headers.payload += len;
        Ok(headers)
    }

    /// If this is an ICMP error, the headers of the packet that it quotes.
    pub fn quoted(&self, packet: &[u8]) -> Option<Self> {
        let is_error = match (self.protocol, self.source) {
            (ICMP, IpAddr::V4(_)) => matches!(packet.get(self.transport)?, 3 | 11 | 12),
            (ICMPV6, IpAddr::V6(_)) => *packet.get(self.transport)? < 128,
            _ => false,
        };
        let quote = packet.get(self.payload..).filter(|_| is_error && !self.is_later_fragment())?;
        let mut quoted = Self::parse_ip(quote)?;
        if !quoted.is_later_fragment() {
            quoted.read_transport(&quote[quoted.transport..]);
        }
        Some(quoted)
    }

    pub fn is_redirect(&self, packet: &[u8]) -> bool {
        let kind = match (self.protocol, self.source) {
            (ICMP, IpAddr::V4(_)) => 5,
            (ICMPV6, IpAddr::V6(_)) => 137,
            _ => return false,
        };
        !self.is_later_fragment() && packet.get(self.transport) == Some(&kind)
    }

    /// Whether it names further hosts to visit, by an IPv4 option (RFC 791 section 3.1) or by a routing header with
    /// segments left (RFC 8200 section 4.4). Options that do not parse count as that.
    pub(crate) fn is_source_routed(&self, packet: &[u8]) -> bool {
        let (header, is_ipv4) = (&packet[..self.transport], self.source.is_ipv4());
        let (mut next, mut at) = (header[6], if is_ipv4 { 20 } else { 40 });
        loop {
            at += match (is_ipv4, header.get(at..).unwrap_or_default()) {
                (_, []) | (true, [0, ..]) => return false,
                (true, [1, ..]) => 1,
                (true, [131 | 137, ..]) => return true,
                (true, [_, len @ 2..=255, ..]) => usize::from(*len),
                (false, [_, _, _, 1..=255, ..]) if next == 43 => return true,
                (false, [after, len, ..]) => match std::mem::replace(&mut next, *after) {
                    44 => 8,
                    _ => 8 + usize::from(*len) * 8,
                },
                _ => return true,
            };
        }
    }

    /// A TCP segment that says nothing but what has arrived.
    pub fn is_pure_ack(&self, packet: &[u8]) -> bool {
        self.tcp_flags & !(ECE | CWR) == ACK && self.payload == packet.len() && self.fragment.is_none()
    }

    /// A whole TCP header's sequence and acknowledgment numbers.
    pub(crate) fn tcp_numbers(&self, packet: &[u8]) -> (u32, u32) {
        let both = packet[self.transport + 4..].first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
        ((both >> 32) as u32, both as u32)
    }

    pub fn is_later_fragment(&self) -> bool {
        self.fragment.is_some_and(|fragment| fragment.offset > 0)
    }

    /// The same for all packets of one direction of a flow, and for all fragments of a packet.
    pub fn flow(&self, seed: u32) -> u32 {
        let transport = if self.fragment.is_some() { (0, (0, 0)) } else { (self.protocol, self.ports) };
        let hash = FxBuildHasher.hash_one((seed, self.source, self.destination, transport));
        (hash ^ hash >> 32) as u32
    }

    /// The sum of the pseudo-header, but for the length.
    pub(crate) fn pseudo_sum(&self, packet: &[u8]) -> u32 {
        let addresses = if self.source.is_ipv4() { 12..20 } else { 8..40 };
        checksum::sum(&packet[addresses]) + u32::from(self.protocol)
    }

    /// Whether a whole TCP or UDP packet's checksum is right.
    pub(crate) fn checksum_holds(&self, packet: &[u8]) -> bool {
        let transport = &packet[self.transport..];
        checksum::fold(self.pseudo_sum(packet) + transport.len() as u32 + checksum::sum(transport)) == 0xffff
    }

    /// Where a TCP or UDP header holds its checksum, from its start.
    pub(crate) fn checksum_offset(protocol: u8) -> usize {
        if protocol == TCP { 16 } else { 6 }
    }

    /// Each TCP option's kind and its offset in the packet.
    pub(crate) fn tcp_options<'a>(&self, packet: &'a [u8]) -> impl Iterator<Item = (u8, usize)> + 'a {
        let (options, mut at) = (&packet[..self.payload], self.transport + 20);
        std::iter::from_fn(move || {
            let (kind, start) = (*options.get(at).filter(|kind| **kind != 0)?, at);
            at += if kind == 1 { 1 } else { usize::from(*options.get(at + 1).filter(|len| **len >= 2)?) };
            (at <= options.len()).then_some((kind, start))
        })
    }

    fn read_transport(&mut self, header: &[u8]) {
        if let (TCP | UDP, Some(source), Some(destination)) = (self.protocol, word(header, 0), word(header, 2)) {
            self.ports = (source, destination);
        }
        if self.protocol == TCP {
            self.tcp_flags = header.get(13).copied().unwrap_or(0);
        }
    }

    fn parse_ip(packet: &[u8]) -> Option<Self> {
        let new = |source, destination, protocol, traffic_class, transport, fragment| {
            let (payload, ports, tcp_flags) = (transport, (0, 0), 0);
            Self { source, destination, protocol, traffic_class, transport, payload, ports, tcp_flags, fragment }
        };
        match packet.first()? >> 4 {
            4 => {
                let transport = usize::from(packet[0] & 15) * 4;
                let header = packet.get(..transport).filter(|header| header.len() >= 20)?;
                let address = |at: usize| header[at..].first_chunk::<4>().map(|bytes| Ipv4Addr::from(*bytes).into());
                let (id, bits) = (word(header, 4)?.into(), word(header, 6)?);
                let fragment = (bits & 0x3fff != 0).then_some(Fragment { id, offset: bits << 3 });
                Some(new(address(12)?, address(16)?, header[9], header[1], transport, fragment))
            }
            6 => {
                let header = packet.get(..40)?;
                let address = |at: usize| header[at..].first_chunk::<16>().map(|bytes| Ipv6Addr::from(*bytes).into());
                let (protocol, transport, fragment) = skip_extensions(packet)?;
                let class = (word(header, 0)? >> 4) as u8;
                Some(new(address(8)?, address(24)?, protocol, class, transport, fragment))
            }
            _ => None,
        }
    }
}

/// The protocol after an IPv6 packet's extension headers, where it starts, and any fragment header on the way.
fn skip_extensions(packet: &[u8]) -> Option<(u8, usize, Option<Fragment>)> {
    let (mut next, mut at, mut fragment) = (packet[6], 40, None::<Fragment>);
    for _ in 0..=MAX_EXTENSION_HEADERS {
        if !matches!(next, 0 | 43 | 44 | 60) || fragment.is_some_and(|fragment| fragment.offset > 0) {
            return (at <= packet.len()).then_some((next, at, fragment));
        }
        let header = packet.get(at..)?.first_chunk::<8>()?;
        if next == 44 {
            let id = u32::from_be_bytes(*header.last_chunk()?);
            if fragment.replace(Fragment { id, offset: word(header, 2)? & !7 }).is_some() {
                return None;
            }
        }
        at += if next == 44 { 8 } else { 8 + usize::from(header[1]) * 8 };
        next = header[0];
    }
    None
}

/// The number that ICMP has in an address's family.
pub(crate) fn icmp_for(address: IpAddr) -> u8 {
    if address.is_ipv4() { ICMP } else { ICMPV6 }
}

/// The length that an IP header gives its packet, unless that is too short for the header.
pub(crate) fn stated_len(packet: &[u8]) -> Option<usize> {
    match packet.first()? >> 4 {
        4 => word(packet, 2).map(usize::from).filter(|len| *len >= 20),
        6 => Some(40 + usize::from(word(packet, 4)?)),
        _ => None,
    }
}

pub(crate) fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Writes a packet's length into its IP header, which is `header`, and renews an IPv4 header's checksum.
pub(crate) fn set_ip_length(header: &mut [u8], len: usize) {
    if header[0] >> 4 == 6 {
        return set_word(header, 4, (len - 40) as u16);
    }
    set_word(header, 2, len as u16);
    set_word(header, 10, 0);
    set_word(header, 10, !checksum::fold(checksum::sum(header)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Sample;

    #[test]
    fn finds_the_ports_behind_ipv6_extension_headers() {
        let mut packet = Sample::tcp(1000, 22).v6().bytes();
        packet.splice(40..40, [TCP, 0, 1, 4, 0, 0, 0, 0]);
        packet[6] = 60;
        packet[5] += 8;
        let headers = Headers::parse(&packet).unwrap();
        assert_eq!((headers.protocol, headers.transport, headers.ports), (TCP, 48, (1000, 22)));
    }

    #[test]
    fn a_wrong_length_is_malformed() {
        let packet = Sample::udp(1, 2).payload(10).bytes();
        assert_eq!(Headers::parse(&packet[..packet.len() - 1]), Err(Dropped::Malformed));
        assert_eq!(Headers::parse(&[]), Err(Dropped::Malformed));
    }
}
