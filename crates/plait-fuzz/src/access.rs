//! The access rules: their syntax, and the packets that they judge.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{
    policy::{
        access::{Access, AccessPolicy, AccessRule, Direction, Firewall, Gate, SiteNetworks, Verdict},
        route::PeerId,
    },
    wire::{
        headers::{ACK, Headers, SYN, TCP, UDP},
        keep_alive::KeepAlive,
    },
};

use crate::packets::{items, packet_seeds, series};

const RULES: &str = r#"[
    {"from": ["tag:branch"], "to": ["10.0.0.2", "fd00::2/127"], "allow": ["tcp/2", "udp/2-9", "icmp", "proto/132"]},
    {"from": ["site:north"], "to": ["any"], "allow": ["proto/47"]}
]"#;

fn policy(rules: &[AccessRule]) -> Arc<AccessPolicy> {
    let networks = ["10.0.0.1/32", "fd00::1/128"].map(|network| network.parse().unwrap()).into();
    Arc::new(AccessPolicy::new(rules, &[SiteNetworks { name: "north".into(), tags: vec!["branch".into()], networks }]))
}

/// Each item is a packet, or a pause if it is a single byte.
pub fn firewall(input: &[u8]) {
    let (mut now, peer, mut opened) = (Instant::now(), PeerId(0), Vec::new());
    let rules = policy(&serde_json::from_str::<Vec<_>>(RULES).unwrap());
    let [mut open, mut closed] = [rules.clone(), policy(&[])].map(|policy| {
        let firewall = Arc::new(Firewall::new(1));
        firewall.set_peer(peer, "peer");
        firewall.set_policy(Some(policy), now);
        Gate::new(firewall, Direction::Inbound)
    });
    for packet in items(input) {
        if let [pause] = packet {
            now += Duration::from_secs((*pause).into());
        }
        let Ok(headers) = Headers::parse(packet) else { continue };
        assert!(matches!(closed.check(packet, &headers, || 1, peer, now), Verdict::Drop(_)));
        let Headers { source, destination, protocol, ports: (from, to), .. } = headers;
        let allows = |source, destination, port| rules.explain(protocol, source, destination, port) != Access::Refused;
        match open.check(packet, &headers, || 1, peer, now) {
            Verdict::Pass if headers.is_later_fragment() || !matches!(protocol, TCP | UDP) => {}
            Verdict::Pass if allows(source, destination, to) => opened.push((protocol, source, from, destination, to)),
            Verdict::Pass => {
                assert!(opened.contains(&(protocol, destination, to, source, from)));
                assert_ne!(headers.tcp_flags & (SYN | ACK), SYN);
            }
            Verdict::KeepAlive => {
                let made = KeepAlive::new(packet, &headers);
                assert_eq!(Headers::parse(made.bytes()), Ok(made.headers));
                assert!(made.headers.is_pure_ack(made.bytes()) && allows(destination, source, from));
            }
            Verdict::Drop(_) => {}
        }
    }
}

pub fn firewall_seeds() -> Vec<Vec<u8>> {
    let reply =
        "4500003500000000400600000a0000020a000001 00020001000000000000000080100100000000000101080a0000000100000002 07";
    let packets = [
        reply,
        "4600002c00000000400600000a0000010a00000201070304 0001000200000000000000005002010000000000",
        reply,
        "4500003800000000400100000a0000090a000001 0304000000000000 4500002800004000400600000a0000010a000002 0001000200000000",
        "6000000000102b40fd000000000000000000000000000001fd000000000000000000000000000002 3a00040000000000 8000000000070000",
        "ff",
        reply,
    ];
    [vec![series(packets.map(|packet| hex::decode(packet.replace(' ', "")).unwrap()))], packet_seeds()].concat()
}

/// Rules in JSON, as the authority's document holds them.
pub fn rules(input: &[u8]) {
    let Ok(rules) = serde_json::from_slice::<Vec<AccessRule>>(input) else { return };
    let written = serde_json::to_vec(&rules).unwrap();
    assert_eq!(serde_json::from_slice::<Vec<AccessRule>>(&written).unwrap(), rules);
    let [from, to] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
    let alone = |index| policy(&rules[index..=index]).explain(TCP, from, to, 2) != Access::Refused;
    let allowed = |index: usize| Access::Allowed { rule: index + 1, text: rules[index].to_string() };
    let expected = (0..rules.len()).find(|index| alone(*index)).map_or(Access::Refused, allowed);
    assert_eq!(policy(&rules).explain(TCP, from, to, 2), expected);
}

pub fn rule_seeds() -> Vec<Vec<u8>> {
    vec![RULES.into()]
}
