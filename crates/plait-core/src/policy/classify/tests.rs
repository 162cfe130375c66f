use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;
use crate::{
    drops::Dropped,
    policy::fragments::{Fragments, MAX_FRAGMENTED},
    policy::table::Channel,
    testing::{Sample, seeded},
    wire::headers::{ICMP, ICMPV6},
};

const OPS: usize = 0;
const SYNC: usize = 1;
const DATA: usize = 2;

fn table_of(rules: &[Vec<String>]) -> Classifier {
    let channel = |(index, rules): (usize, &Vec<String>)| Channel {
        name: index.to_string(),
        rules: rules.iter().map(|rule| rule.parse().unwrap()).collect(),
        ..Channel::default()
    };
    let table = Table::new(rules.iter().chain([&Vec::new()]).enumerate().map(channel).collect()).unwrap();
    Classifier { table: table.into(), port_ranges: true }
}

fn table() -> Classifier {
    table_of(
        &[["icmp", "tcp/22", "udp/53"], ["tcp/5432", "dscp/46", "udp/900-999 10.0.0.7"]]
            .map(|rules| rules.map(String::from).to_vec()),
    )
}

fn channel_in(table: &Classifier, packet: &[u8]) -> usize {
    sent(table, packet, &mut Connections::default())
}

/// The sender's choice, which the receiver must accept.
fn sent(table: &Classifier, packet: &[u8], connections: &mut Connections) -> usize {
    let headers = Headers::parse(packet).unwrap();
    let channel = table.outbound(packet, &headers, connections);
    assert_eq!(table.inbound(packet, &headers, channel), channel);
    channel
}

fn channel(sample: Sample<'_>) -> usize {
    channel_in(&table(), &sample.bytes())
}

#[test]
fn a_chosen_source_port_opens_no_connection() {
    assert_eq!(channel(Sample::tcp(22, 5432).flags(SYN)), SYNC);
    assert_eq!(channel(Sample::tcp(22, 5432)), SYNC);
    assert_eq!(channel(Sample::tcp(22, 8080).flags(SYN)), DATA);
    assert_eq!(channel(Sample::tcp(22, 8080).flags(SYN | ACK)), OPS);
}

#[test]
fn all_terms_must_hold_and_the_first_channel_wins() {
    let at = |hosts, sample| channel(Sample { hosts, ..sample });
    assert_eq!([(1, 7), (7, 1), (1, 2)].map(|hosts| at(hosts, Sample::udp(40_000, 950))), [SYNC, SYNC, DATA]);
    assert_eq!(
        [Sample::udp(1, 53), Sample::tcp(1, 53)].map(|sample| channel(sample.class(46 << 2 | 1).v6())),
        [OPS, SYNC]
    );
}

#[test]
fn an_icmp_error_follows_the_packet_that_it_quotes() {
    let (v4, v6) = (Sample::tcp(40_000, 5432), Sample::tcp(40_000, 5432).v6());
    let icmp = |sample: Sample<'_>, protocol, kind, quote: &[u8]| {
        channel_in(&table(), &sample.wrap(protocol, &[&[kind, 0, 0, 0, 0, 0, 0, 0], quote].concat(), None))
    };
    assert_eq!(icmp(v4, ICMP, 3, &v4.bytes()[..28]), SYNC);
    assert_eq!(icmp(v6, ICMPV6, 2, &v6.bytes()), SYNC);
    assert_eq!(icmp(v4, ICMP, 8, &v4.bytes()), OPS, "an echo request quotes nothing");
    assert_eq!(icmp(v4, ICMP, 3, &[1, 2, 3]), OPS);
}

#[test]
fn later_fragments_follow_a_first_that_holds_the_whole_header() {
    for sample in [Sample::tcp(40_000, 5432), Sample::tcp(40_000, 5432).v6()] {
        let (table, start, mut fragments) = (table(), Instant::now(), Fragments::default());
        let header = sample.bytes().split_off(if sample.v6 { 40 } else { 20 });
        let mut send = |id, body: &[u8], offset, seconds| {
            let packet = Sample { id, ..sample }.wrap(TCP, body, Some((offset, true)));
            fragments.classify(&Headers::parse(&packet)?, start + Duration::from_secs(seconds), || {
                channel_in(&table, &packet)
            })
        };
        assert_eq!(send(1, &[0; 8], 24, 0), Err(Dropped::Fragment), "before its first");
        assert_eq!(send(1, &header[..8], 0, 0), Err(Dropped::Fragment), "a tiny first");
        assert_eq!((send(1, &header, 0, 0), send(1, &[0; 8], 24, 0)), (Ok(SYNC), Ok(SYNC)));
        assert_eq!(send(1, &[0; 8], 8, 0), Err(Dropped::Fragment), "over the flags");
        assert_eq!(send(1, &[0; 8], 24, 31), Err(Dropped::Fragment), "too late");
        assert!((2..2 + MAX_FRAGMENTED as u16).all(|id| send(id, &header, 0, 0).is_ok()));
        assert_eq!((send(1, &[0; 8], 24, 0), send(2, &[0; 8], 24, 0)), (Err(Dropped::Fragment), Ok(SYNC)));
    }
}

#[test]
fn with_no_handshake_seen_a_wide_range_yields_to_a_narrow_one_and_to_a_system_port() {
    let table = table_of(
        &[["tcp/40000-50000", "udp/40000-50000"], ["tcp/5432", "udp/5000-5100"]]
            .map(|rules| rules.map(String::from).to_vec()),
    );
    for (sample, service, expected) in [
        (Sample::tcp(0, 0), 5432, 1),
        (Sample::udp(0, 0), 5060, 1),
        (Sample::udp(0, 0), 443, 2),
        (Sample::udp(0, 0), 20_000, 0),
    ] {
        let taken =
            [(45_000, service), (service, 45_000)].map(|ports| channel_in(&table, &Sample { ports, ..sample }.bytes()));
        assert_eq!(taken, [expected; 2], "{service}");
    }
    let accepted =
        |sample: Sample<'_>, on| table.inbound(&sample.bytes(), &Headers::parse(&sample.bytes()).unwrap(), on) == on;
    assert!(!accepted(Sample::tcp(45_000, 5432), 0), "a range's key reaches no port that is named singly");
    assert!(!accepted(Sample::tcp(8080, 45_000).flags(SYN), 2), "and no other key opens a connection to the range");
}

#[test]
fn a_few_ports_that_no_client_would_pick_are_as_sure_as_one() {
    let table = table_of(&[["tcp/2379-2380", "udp/32765-32769"].map(String::from).to_vec()]);
    let data = Sample::tcp(50_000, 2379).bytes();
    assert_eq!(table.inbound(&data, &Headers::parse(&data).unwrap(), 1), 0, "no other channel's key reaches them");
    assert_eq!([32_765, 32_769].map(|port| channel_in(&table, &Sample::udp(800, port).bytes())), [0; 2]);
}

#[test]
fn remembered_connections_are_bounded_and_those_in_use_stay() {
    let (table, mut connections) = (table_of(&[vec!["tcp/10000-60000".to_owned()]]), Connections::default());
    let busy = Sample::tcp(10_000, 8080);
    sent(&table, &busy.flags(SYN).bytes(), &mut connections);
    for client in 10_001..60_000 {
        sent(&table, &Sample::tcp(client, 8080).flags(SYN).bytes(), &mut connections);
        assert!(client % 1000 > 0 || sent(&table, &busy.bytes(), &mut connections) == 1);
    }
    assert!(connections.recent.len() + connections.older.len() <= 2 * MAX_CONNECTIONS);
}

/// Protocol, first and last port, and a host.
type Naive = (bool, u16, u16, Option<u8>);

fn naive_rules() -> impl Strategy<Value = Vec<Vec<Naive>>> {
    let rule = (any::<bool>(), 1u16..30, 0u16..4, prop::option::of(1u8..4))
        .prop_map(|(tcp, first, more, host)| (tcp, first, first + more, host));
    prop::collection::vec(prop::collection::vec(rule, 1..4), 0..5)
}

fn table_from(channels: &[Vec<Naive>]) -> Classifier {
    let text = |(tcp, first, last, host): &Naive| {
        format!(
            "{}/{first}-{last} {}",
            if *tcp { "tcp" } else { "udp" },
            host.map_or(String::new(), |host| format!("10.0.0.{host}"))
        )
    };
    table_of(&channels.iter().map(|rules| rules.iter().map(text).collect()).collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn with_a_peer_that_lacks_port_ranges_any_named_destination_is_the_service(
        channels in naive_rules(),
        packets in prop::collection::vec((any::<[bool; 2]>(), (1u16..40, 1u16..40), (1u8..5, 1u8..5)), 30),
    ) {
        let table = Classifier { port_ranges: false, ..table_from(&channels) };
        for ([tcp, syn], ports, hosts) in packets {
            let names = |rule: &Naive, port| rule.0 == tcp && (rule.1..=rule.2).contains(&port);
            let port = if (tcp && syn) || channels.iter().flatten().any(|rule| names(rule, ports.1)) { ports.1 } else { ports.0 };
            let holds = |rule: &Naive| names(rule, port) && rule.3.is_none_or(|host| host == hosts.0 || host == hosts.1);
            let expected = channels.iter().position(|rules| rules.iter().any(holds)).unwrap_or(channels.len());
            let sample = Sample { protocol: if tcp { TCP } else { UDP }, hosts, ..Sample::tcp(ports.0, ports.1) };
            prop_assert_eq!(channel_in(&table, &sample.flags(if syn { SYN } else { ACK }).bytes()), expected);
        }
    }

    #[test]
    fn a_whole_connection_takes_its_services_channel_whatever_range_the_client_is_in(
        mut channels in naive_rules(), port in 1u16..40, client in 1u16..2000,
    ) {
        channels.iter_mut().flatten().for_each(|rule| (rule.1, rule.2) = (rule.1 + 40_000, rule.2 + 40_000));
        let (port, client) = (port + 40_000, client + 40_000);
        let (table, request) = (table_from(&channels), Sample::tcp(client, port));
        prop_assume!(table.table.narrowest_range(TCP, client) != Some(1));
        let reply = Sample { hosts: (2, 1), ..Sample::tcp(port, client) };
        let service = table.explain(&Headers::parse(&request.bytes()).unwrap()).0;
        for packets in [[request.flags(SYN), request], [reply.flags(SYN | ACK), reply]] {
            let mut connections = Connections::default();
            prop_assert_eq!(packets.map(|sample| sent(&table, &sample.bytes(), &mut connections)), [service; 2]);
        }
    }

    #[test]
    fn damaged_headers_give_a_channel_or_a_reason(v6: bool, len in 0usize..140, damage in prop::collection::vec((0usize..110, any::<u8>()), 0..6)) {
        let sample = Sample { v6, ..Sample::tcp(1, 2).payload(40) };
        let mut packet = sample.wrap(if v6 { ICMPV6 } else { ICMP }, &[&[3; 8], &sample.bytes()[..]].concat()[..len.min(88)], None);
        for (at, byte) in damage {
            let at = at % packet.len();
            packet[at] = byte;
        }
        let found = Headers::parse(&packet).and_then(|headers| Fragments::default().classify(&headers, Instant::now(), || channel_in(&table(), &packet)));
        prop_assert!(matches!(found, Ok(0..=DATA) | Err(Dropped::Malformed | Dropped::Fragment)));
    }
}
