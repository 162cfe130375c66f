//! A firewall by itself, and the packets that [`Sample`] does not make.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::*;
use crate::{policy::route::PeerId, testing::Sample, wire::headers::Headers};

/// From, to and allow, with spaces between them and commas inside them.
pub fn rule(text: &str) -> AccessRule {
    let lists: Vec<Vec<&str>> = text.split(' ').map(|list| list.split(',').collect()).collect();
    serde_json::from_value(serde_json::json!({ "from": lists[0], "to": lists[1], "allow": lists[2] })).unwrap()
}

/// Host 1 is at this site, and each other host is behind the peer of its number.
pub struct Bench {
    pub firewall: Arc<Firewall>,
    gates: [Gate; 2],
    pub now: Instant,
}

impl Bench {
    pub fn new(rules: &[&str]) -> Self {
        let firewall = Arc::new(Firewall::new(1));
        (0..=255).for_each(|peer| firewall.set_peer(PeerId(peer), &format!("peer{peer}")));
        let gates = [Direction::Inbound, Direction::Outbound].map(|direction| Gate::new(firewall.clone(), direction));
        let bench = Self { firewall, gates, now: Instant::now() };
        bench.set(rules);
        bench
    }

    pub fn set(&self, rules: &[&str]) {
        let rules: Vec<_> = rules.iter().copied().map(rule).collect();
        self.firewall.set_policy(Some(Arc::new(AccessPolicy::new(&rules, &[]))), self.now);
    }

    pub fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
    }

    pub fn check(&mut self, packet: &[u8]) -> Verdict {
        let headers = match Headers::parse(packet) {
            Ok(headers) => headers,
            Err(reason) => return Verdict::Drop(reason),
        };
        let (from, to) = if packet[0] >> 4 == 4 { (packet[15], packet[19]) } else { (packet[23], packet[39]) };
        let peer = PeerId(if from == 1 { to } else { from }.into());
        self.gates[usize::from(from == 1)].check(packet, &headers, || 1, peer, self.now)
    }

    pub fn passes(&mut self, sample: Sample<'_>) -> bool {
        self.check(&sample.bytes()) == Verdict::Pass
    }
}

pub fn back(sample: Sample<'_>) -> Sample<'_> {
    Sample { hosts: (sample.hosts.1, sample.hosts.0), ports: (sample.ports.1, sample.ports.0), ..sample }
}

/// Of the first of `kinds` over IPv4, and of the second over IPv6.
pub fn icmp(sample: Sample<'_>, kinds: [u8; 2], id: u16, rest: &[u8]) -> Vec<u8> {
    let body = [&[kinds[usize::from(sample.v6)], 0, 0, 0][..], &id.to_be_bytes(), &[0, 0], rest].concat();
    sample.wrap(if sample.v6 { 58 } else { 1 }, &body, None)
}

pub const REQUEST: [u8; 2] = [8, 128];
pub const REPLY: [u8; 2] = [0, 129];
pub const TOO_BIG: [u8; 2] = [3, 2];

/// What follows the IP header.
pub fn body(packet: &[u8]) -> &[u8] {
    &packet[if packet[0] >> 4 == 4 { 20 } else { 40 }..]
}
