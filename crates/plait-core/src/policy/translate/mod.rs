//! Gives a LAN other addresses towards the rest of the network, one for one and with no state.
//!
//! It happens at the TUN device, so routes, channels and access rules know only the addresses that other sites do.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use serde::{Serialize, Serializer};

use crate::wire::{
    checksum,
    headers::{Headers, ICMPV6, TCP, UDP, set_word, word},
    virtio::Virtio,
};

const DCCP: u8 = 33;
const UDP_LITE: u8 = 136;

/// `NET=REAL`: a LAN that is `real`, and that other sites know as `network`. The two are of one family and length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mapping {
    pub network: IpNet,
    pub real: IpNet,
}

impl Mapping {
    pub fn new(network: IpNet, real: IpNet) -> Result<Self, String> {
        if (network.max_prefix_len(), network.prefix_len()) != (real.max_prefix_len(), real.prefix_len()) {
            return Err(format!("{network} and {real} differ in size, so they cannot be mapped one for one"));
        }
        if network.trunc() == real.trunc() {
            return Err(format!("{network} is mapped to itself: write it once"));
        }
        Ok(Self { network: network.trunc(), real: real.trunc() })
    }
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let halves = text.split_once('=').and_then(|(network, real)| network.parse().ok().zip(real.parse().ok()));
        halves.ok_or("a mapping is written NET=REAL".into()).and_then(|(network, real)| Self::new(network, real))
    }
}

crate::deserialize_from_str!(Mapping);

impl Serialize for Mapping {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.network, self.real)
    }
}

pub struct Translator {
    to_network: Aliases,
    to_real: Aliases,
}

struct Aliases(JointPrefixMap<IpNet, IpNet>);

#[derive(Clone, Copy, PartialEq)]
enum End {
    Source,
    Destination,
}

impl Translator {
    pub fn new(mappings: &[Mapping]) -> Self {
        Self {
            to_network: Aliases(mappings.iter().map(|mapping| (mapping.real, mapping.network)).collect()),
            to_real: Aliases(mappings.iter().map(|mapping| (mapping.network, mapping.real)).collect()),
        }
    }

    /// What other sites know an address as.
    pub fn known_as(&self, address: IpAddr) -> IpAddr {
        self.to_network.get(address).unwrap_or(address)
    }

    /// Rewrites a frame that the TUN device gave: a virtio header and a packet. One that does not parse stays as it is.
    pub fn outbound(&self, frame: &mut [u8]) {
        self.to_network.rewrite_frame(frame, End::Source, End::Destination);
    }

    /// Rewrites a frame for the TUN device.
    pub fn inbound(&self, frame: &mut [u8]) {
        self.to_real.rewrite_frame(frame, End::Destination, End::Source);
    }
}

impl Aliases {
    fn get(&self, address: IpAddr) -> Option<IpAddr> {
        let (_, to) = self.0.get_lpm(&address.into())?;
        Some(match (address, to) {
            (IpAddr::V4(host), IpNet::V4(to)) => Ipv4Addr::into(to.network() | host & to.hostmask()),
            (IpAddr::V6(host), IpNet::V6(to)) => Ipv6Addr::into(to.network() | host & to.hostmask()),
            _ => return None,
        })
    }

    /// An ICMP error quotes a packet that went the other way (RFC 5508 section 4).
    fn rewrite_frame(&self, frame: &mut [u8], own: End, quoted_own: End) {
        let Some((virtio, packet)) = frame.split_first_chunk_mut() else { return };
        let Ok(headers) = Headers::parse(packet) else { return };
        let is_partial = Virtio::read(virtio).checksum.is_some_and(|(start, _)| start == headers.transport);
        if let Some(quoted) = headers.quoted(packet) {
            let (head, quote) = packet.split_at_mut(headers.payload);
            let before = checksum::fold(checksum::sum(quote));
            self.rewrite(quote, &quoted, quoted_own, false);
            if !is_partial {
                adjust(head, headers.transport + 2, before, checksum::fold(checksum::sum(quote)));
            }
        }
        self.rewrite(packet, &headers, own, is_partial);
    }

    /// If the transport's checksum `is_partial`, its field holds the pseudo-header's sum, and not its complement.
    fn rewrite(&self, packet: &mut [u8], headers: &Headers, end: End, is_partial: bool) {
        let Some(alias) = self.get(if end == End::Source { headers.source } else { headers.destination }) else {
            return;
        };
        let (old, new) = match alias {
            IpAddr::V4(alias) => replace(packet, if end == End::Source { 12 } else { 16 }, &alias.octets()),
            IpAddr::V6(alias) => replace(packet, if end == End::Source { 8 } else { 24 }, &alias.octets()),
        };
        if alias.is_ipv4() {
            adjust(packet, 10, old, new);
        }
        let offset = match headers.protocol {
            _ if headers.is_later_fragment() => return,
            // The pseudo-header then has the route's last address.
            _ if end == End::Destination && headers.is_source_routed(packet) => return,
            TCP => 16,
            UDP | UDP_LITE | DCCP => 6,
            ICMPV6 if alias.is_ipv6() => 2,
            _ => return,
        };
        let (at, is_udp) = (headers.transport + offset, matches!(headers.protocol, UDP | UDP_LITE));
        match word(packet, at) {
            Some(field) if is_partial => set_word(packet, at, !checksum::adjust(!field, old, new)),
            // To UDP, zero means "no checksum".
            Some(0) if is_udp => {}
            Some(field) if is_udp && checksum::adjust(field, old, new) == 0 => set_word(packet, at, 0xffff),
            _ => adjust(packet, at, old, new),
        }
    }
}

/// Returns the sums of the old bytes and of the new.
fn replace(packet: &mut [u8], at: usize, bytes: &[u8]) -> (u16, u16) {
    let field = &mut packet[at..at + bytes.len()];
    let old = checksum::fold(checksum::sum(field));
    field.copy_from_slice(bytes);
    (old, checksum::fold(checksum::sum(bytes)))
}

/// A quoted packet may end before its checksum.
fn adjust(packet: &mut [u8], at: usize, old: u16, new: u16) {
    if let Some(field) = word(packet, at) {
        set_word(packet, at, checksum::adjust(field, old, new));
    }
}

#[cfg(test)]
mod tests;
