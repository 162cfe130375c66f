//! What surrounds an ESP packet: IP and UDP headers (RFC 3948), or on a carrier its length.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
};

pub const UDP_HEADER: usize = 8;

/// The two ends of a datagram. IPv4 addresses are never in their IPv6 form.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Endpoints {
    pub remote: SocketAddr,
    /// Known on a listening socket.
    pub local: Option<IpAddr>,
}

/// The length of both headers. Over TCP, which has no `endpoints`, IPv4's stand in.
pub fn header_len(endpoints: Option<Endpoints>) -> usize {
    UDP_HEADER + if endpoints.is_some_and(|endpoints| endpoints.remote.is_ipv6()) { 40 } else { 20 }
}

/// An estimate of a stream's bytes with their TLS, TCP and IP headers.
pub fn stream_on_wire(bytes: u64) -> u64 {
    bytes + bytes / 22
}

/// Where the packet lies whose 16-bit length stands `at` that place, if all of it has come.
pub fn next_carried(bytes: &[u8], at: usize) -> Option<Range<usize>> {
    let end = at + 2 + usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    (end <= bytes.len()).then_some(at + 2..end)
}
