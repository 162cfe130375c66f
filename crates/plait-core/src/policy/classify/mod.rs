//! Finds a packet's channel. The sender chooses it by these rules, and the receiver checks it by them.
//!
//! A rule's ports are the service's, so the first question is which of a packet's two ports that is.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use super::{
    rule::{Facts, Rule},
    table::Table,
};
use crate::wire::headers::{ACK, Headers, SYN, TCP, UDP};

/// Clients seldom send from a port below the first of these, and mostly from the second on (RFC 6056 section 2.1).
const FIRST_USER_PORT: u16 = 1024;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
/// A range of so many ports also catches clients behind NATs, which use any.
const WIDE: usize = 128;
/// [`Connections`] holds at least so many, and at most twice as many. One that it forgets is classified by its ports.
pub const MAX_CONNECTIONS: usize = 16_384;

/// A table, as it is used with one peer.
#[derive(Clone, PartialEq)]
pub struct Classifier {
    pub table: Arc<Table>,
    /// Whether the peer has [`Feature::PortRanges`](crate::api::Feature::PortRanges). If not, a range counts as
    /// surely as a single port.
    pub port_ranges: bool,
}

/// The end of a packet at which the service is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Source,
    Destination,
}

struct Guess {
    service: End,
    /// Whether it rests on a range in which a TCP client's own port may well have fallen.
    unsure: bool,
}

/// The TCP connections, as this site sends on them, whose handshake showed that their ports mislead.
#[derive(Default)]
pub struct Connections {
    recent: BTreeMap<(SocketAddr, SocketAddr), End>,
    older: BTreeMap<(SocketAddr, SocketAddr), End>,
}

impl Classifier {
    /// The channel of a packet to send, which is whole or a first fragment. An ICMP error follows what it quotes.
    pub fn outbound(&self, packet: &[u8], headers: &Headers, connections: &mut Connections) -> usize {
        let quoted = headers.quoted(packet);
        let headers = quoted.as_ref().unwrap_or(headers);
        let Guess { mut service, unsure } = self.guess(headers);
        if unsure && quoted.is_none() {
            service = connections.service(headers, service);
        }
        self.first_match(headers, handshake(headers, unsure).unwrap_or(service)).0
    }

    /// The channel of such a packet that `came_on` a channel. The sender may know more than the ports show.
    pub fn inbound(&self, packet: &[u8], headers: &Headers, came_on: usize) -> usize {
        let quoted = headers.quoted(packet);
        let headers = quoted.as_ref().unwrap_or(headers);
        let Guess { service, unsure } = self.guess(headers);
        let certain = handshake(headers, unsure);
        let (channel, _) = self.first_match(headers, certain.unwrap_or(service));
        if channel == came_on || !unsure || certain.is_some() {
            return channel;
        }
        self.first_match(headers, if service == End::Source { End::Destination } else { End::Source }).0
    }

    /// The channel of a request, and the rule that chose it, if one did.
    pub fn explain(&self, headers: &Headers) -> (usize, Option<&Rule>) {
        self.first_match(headers, End::Destination)
    }

    /// The service's port is the one that a rule names the more narrowly. So a reply takes its request's channel.
    fn guess(&self, headers: &Headers) -> Guess {
        let (protocol, (from, to)) = (headers.protocol, headers.ports);
        let sure = |service| Guess { service, unsure: false };
        if !matches!(protocol, TCP | UDP) {
            return sure(End::Source);
        }
        let [source, destination] = [from, to].map(|port| self.table.narrowest_range(protocol, port));
        let is_sure = |port, width| !self.port_ranges || width == 1 || (width < WIDE && port < FIRST_EPHEMERAL_PORT);
        if destination.is_some_and(|width| is_sure(to, width)) {
            return sure(End::Destination);
        }
        if source.map_or(destination.is_none(), |width| is_sure(from, width)) {
            return sure(End::Source);
        }
        let unnamed = |port| if port < FIRST_USER_PORT { WIDE - 1 } else { usize::MAX };
        let by_destination = destination.unwrap_or(unnamed(to)) <= source.unwrap_or(unnamed(from));
        Guess { service: if by_destination { End::Destination } else { End::Source }, unsure: protocol == TCP }
    }

    fn first_match(&self, headers: &Headers, service: End) -> (usize, Option<&Rule>) {
        let Headers { source, destination, protocol, ports: (from, to), .. } = *headers;
        let service_port = if service == End::Destination { to } else { from };
        let facts = Facts { source, destination, protocol, service_port, dscp: headers.traffic_class >> 2 };
        let mut channels = self.table.channels().iter().enumerate();
        let found =
            channels.find_map(|(index, channel)| Some((index, channel.rules.iter().find(|rule| rule.holds(&facts))?)));
        found.map_or((self.table.rest(), None), |(index, rule)| (index, Some(rule)))
    }
}

/// What a TCP handshake shows. A SYN always goes by its destination, so a chosen source port opens no connection.
fn handshake(headers: &Headers, unsure: bool) -> Option<End> {
    match headers.tcp_flags & (SYN | ACK) {
        SYN => Some(End::Destination),
        both if unsure && both == SYN | ACK => Some(End::Source),
        _ => None,
    }
}

impl Connections {
    fn service(&mut self, headers: &Headers, guess: End) -> End {
        let key =
            (SocketAddr::new(headers.source, headers.ports.0), SocketAddr::new(headers.destination, headers.ports.1));
        let shown = handshake(headers, true);
        if let (None, Some(known)) = (shown, self.recent.get(&key)) {
            return *known;
        }
        let service = shown.or(self.older.remove(&key)).unwrap_or(guess);
        if service == guess {
            self.recent.remove(&key);
        } else if self.recent.insert(key, service).is_none() && self.recent.len() >= MAX_CONNECTIONS {
            self.age();
        }
        service
    }

    /// Forgets those that have sent nothing since this was last called.
    pub fn age(&mut self) {
        self.older = std::mem::take(&mut self.recent);
    }

    /// Each with whether the service is at its first address.
    pub(crate) fn export(&self) -> Vec<(SocketAddr, SocketAddr, bool)> {
        self.recent.iter().chain(&self.older).map(|((from, to), end)| (*from, *to, *end == End::Source)).collect()
    }

    pub(crate) fn import(&mut self, state: &[(SocketAddr, SocketAddr, bool)]) {
        for (index, (from, to, at_source)) in state.iter().enumerate().take(2 * MAX_CONNECTIONS - 1) {
            let map = if index < MAX_CONNECTIONS - 1 { &mut self.recent } else { &mut self.older };
            map.insert((*from, *to), if *at_source { End::Source } else { End::Destination });
        }
    }

    pub fn footprint(&self) -> usize {
        (self.recent.len() + self.older.len()) * size_of::<(SocketAddr, SocketAddr, End)>()
    }
}

#[cfg(test)]
mod tests;
