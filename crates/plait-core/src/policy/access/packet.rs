//! What a packet is, as far as access goes.

use std::net::IpAddr;

use crate::wire::headers::{Headers, TCP, UDP, icmp_for, word};

/// These begin with two ports as well: DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u8; 3] = [33, 132, 136];

/// From the host that opened it, or that would if this packet were the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Connection {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// An echo's identifier stands for both. Zero for a protocol that has none.
    pub ports: (u16, u16),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Tcp,
    /// UDP, or a protocol of which nothing is known: it may open a flow, or answer one.
    Datagram,
    EchoRequest,
    EchoReply,
    /// An ICMP message that is no echo and no error.
    OneWay,
    /// An ICMP error on its way to the sender of a packet of this connection and kind.
    Error(Connection, Quoted),
    /// It could get round a rule, or cannot be told from one that does.
    Invalid,
}

/// The sides of a flow that could have sent a quoted packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Quoted {
    pub by_opener: bool,
    pub by_responder: bool,
}

impl Connection {
    pub fn of(headers: &Headers) -> Self {
        let Headers { source, destination, protocol, ports, .. } = *headers;
        Self { source, destination, protocol, ports }
    }

    pub fn reversed(&self) -> Self {
        Self { source: self.destination, destination: self.source, ports: (self.ports.1, self.ports.0), ..*self }
    }

    pub fn is_icmp(&self) -> bool {
        self.protocol == icmp_for(self.source)
    }
}

/// Reads a packet that is whole, or a first fragment.
pub(super) fn read(packet: &[u8], headers: &Headers) -> (Connection, Kind) {
    let (connection, kind) = read_transport(packet, headers);
    match kind {
        // The host that is addressed would pass it on to one that no rule was asked about.
        _ if headers.is_source_routed(packet) => (connection, Kind::Invalid),
        None => (connection, read_error(packet, headers).unwrap_or(Kind::Invalid)),
        Some(kind) => (connection, kind),
    }
}

/// Whether the headers alone say which flow a packet is of.
pub(super) fn is_plain(headers: &Headers) -> bool {
    headers.fragment.is_none()
        && headers.transport == if headers.source.is_ipv4() { 20 } else { 40 }
        && (matches!(headers.protocol, TCP | UDP)
            || !(headers.protocol == icmp_for(headers.source) || WITH_PORTS.contains(&headers.protocol)))
}

/// The kind is `None` for an ICMP error. `packet` may be a quote, which can end anywhere.
fn read_transport(packet: &[u8], headers: &Headers) -> (Connection, Option<Kind>) {
    let (connection, field) = (Connection::of(headers), |at| word(packet, headers.transport + at));
    let with = |ports: Option<(u16, u16)>, kind| match ports {
        Some(ports) => (Connection { ports, ..connection }, Some(kind)),
        None => (connection, Some(Kind::Invalid)),
    };
    match headers.protocol {
        TCP => with(field(0).zip(field(2)), Kind::Tcp),
        protocol if protocol == UDP || WITH_PORTS.contains(&protocol) => with(field(0).zip(field(2)), Kind::Datagram),
        _ if !connection.is_icmp() => (connection, Some(Kind::Datagram)),
        _ => match (headers.source.is_ipv4(), packet.get(headers.transport)) {
            (true, Some(8)) | (false, Some(128)) => with(field(4).zip(field(4)), Kind::EchoRequest),
            (true, Some(0)) | (false, Some(129)) => with(field(4).zip(field(4)), Kind::EchoReply),
            (true, Some(3..=5 | 11 | 12)) | (false, Some(..128 | 137)) => (connection, None),
            _ => (connection, Some(Kind::OneWay)),
        },
    }
}

fn read_error(packet: &[u8], headers: &Headers) -> Option<Kind> {
    // No error needs fragments (RFC 1812 section 4.3.2.3, RFC 4443 section 2.4), and a later one could rewrite the quote.
    let quoted = headers.quoted(packet).filter(|quoted| headers.fragment.is_none() && !quoted.is_later_fragment())?;
    let (connection, kind) = read_transport(&packet[headers.payload..], &quoted);
    let (by_opener, by_responder) = match kind? {
        Kind::Tcp | Kind::Datagram => (true, true),
        Kind::EchoRequest => (true, false),
        Kind::EchoReply => (false, true),
        _ => return None,
    };
    (quoted.source == headers.destination).then_some(Kind::Error(connection, Quoted { by_opener, by_responder }))
}
