//! Finds a packet's channel. Sender and receiver both use this, so they always agree.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::{
    drops::Dropped,
    policy::{
        rule::{Facts, Rule},
        table::Table,
    },
    wire::headers::{ACK, Headers, SYN, TCP, UDP},
};

/// The fragmented packets that are remembered. Past this, the oldest is forgotten.
pub const MAX_FRAGMENTED: usize = 1024;
const FRAGMENT_LIFETIME: Duration = Duration::from_secs(30);

/// The index of the channel of a packet that is whole or a first fragment. An ICMP error follows what it quotes.
pub fn classify(table: &Table, packet: &[u8], headers: &Headers) -> usize {
    first_match(table, headers.quoted(packet).as_ref().unwrap_or(headers)).0
}

/// The channel's index, and the rule that chose it, if one did.
pub fn first_match<'a>(table: &'a Table, headers: &Headers) -> (usize, Option<&'a Rule>) {
    let Headers { source, destination, protocol, ports: (from, to), .. } = *headers;
    // So a reply takes its request's channel, and a chosen source port opens no TCP connection.
    let opens = headers.tcp_flags & (SYN | ACK) == SYN;
    let by_destination = matches!(protocol, TCP | UDP) && (opens || table.names_port(protocol, to));
    let service_port = if by_destination { to } else { from };
    let facts = Facts { source, destination, protocol, service_port, dscp: headers.traffic_class >> 2 };
    let mut channels = table.channels().iter().enumerate();
    let found =
        channels.find_map(|(index, channel)| Some((index, channel.rules.iter().find(|rule| rule.holds(&facts))?)));
    found.map_or((table.rest(), None), |(index, rule)| (index, Some(rule)))
}

/// The channels of recent first fragments, which the later ones follow.
#[derive(Default)]
pub struct Fragments {
    firsts: HashMap<Key, First>,
    by_age: VecDeque<Key>,
}

type Key = (IpAddr, IpAddr, u8, u32);

struct First {
    channel: usize,
    header_len: usize,
    at: Instant,
}

impl Fragments {
    /// Classifies any packet.
    pub fn classify(
        &mut self,
        table: &Table,
        packet: &[u8],
        headers: &Headers,
        now: Instant,
    ) -> Result<usize, Dropped> {
        let Some(fragment) = headers.fragment else { return Ok(classify(table, packet, headers)) };
        // IPv6 reassembles whatever protocol the later fragments name (RFC 8200 section 4.5).
        let protocol = if headers.source.is_ipv4() { headers.protocol } else { 0 };
        let key = (headers.source, headers.destination, protocol, fragment.id);
        if fragment.offset > 0 {
            let first = self.firsts.get(&key).filter(|first| now - first.at < FRAGMENT_LIFETIME);
            // One that overlaps the transport header could rewrite it (RFC 1858 section 4).
            let first = first.filter(|first| usize::from(fragment.offset) >= first.header_len);
            return first.map(|first| first.channel).ok_or(Dropped::Fragment);
        }
        let channel = classify(table, packet, headers);
        let header_len = headers.payload - if headers.source.is_ipv4() { headers.transport } else { 48 };
        if self.firsts.insert(key, First { channel, header_len, at: now }).is_none() {
            self.by_age.push_back(key);
        }
        if self.by_age.len() > MAX_FRAGMENTED {
            self.by_age.pop_front().and_then(|oldest| self.firsts.remove(&oldest));
        }
        Ok(channel)
    }
}

#[cfg(test)]
mod tests;
