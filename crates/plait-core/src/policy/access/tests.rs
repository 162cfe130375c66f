use std::{
    fmt::Debug,
    sync::{Arc, Mutex},
};

use tracing::{Event, Metadata, field::Field, span};

use super::{firewall::KEEP_ALIVES, testing::*, *};
use crate::{
    drops::Dropped,
    policy::route::PeerId,
    testing::Sample,
    wire::headers::{ACK, Headers, RST, SYN, TCP, UDP},
};

const REFUSED: Verdict = Verdict::Drop(Dropped::Access);
const DATABASE: &str = "10.0.0.1,fd00::1 10.0.0.2,fd00::2 tcp/5432,udp/53,icmp";

fn families(sample: Sample<'_>) -> [Sample<'_>; 2] {
    [sample, sample.v6()]
}

fn connect(bench: &mut Bench, client: Sample<'_>) {
    assert!(bench.passes(client.flags(SYN)) && bench.passes(back(client).flags(SYN | ACK)) && bench.passes(client));
}

/// Puts an IPv6 extension header, less its first byte, before all others.
fn extended(mut packet: Vec<u8>, kind: u8, rest: &[u8]) -> Vec<u8> {
    let header = [&[std::mem::replace(&mut packet[6], kind)], rest].concat();
    packet[5] += header.len() as u8;
    packet.splice(40..40, header);
    packet
}

#[test]
fn a_chosen_source_port_opens_nothing() {
    for sample in families(Sample::tcp(5432, 22)).into_iter().chain(families(Sample::udp(53, 161))) {
        let mut bench = Bench::new(&[DATABASE]);
        for flags in [SYN, SYN | ACK, ACK, RST, 0] {
            assert!(
                !bench.passes(sample.flags(flags)) && !bench.passes(Sample { hosts: (2, 1), ..sample }.flags(flags))
            );
        }
        assert_eq!(bench.firewall.flows(), 0);
    }
}

#[test]
fn a_flow_lets_no_connection_be_opened_the_other_way() {
    for client in families(Sample::tcp(40_000, 5432)) {
        let mut bench = Bench::new(&[DATABASE]);
        connect(&mut bench, client);
        assert!(bench.passes(back(client)) && !bench.passes(back(client).flags(SYN)));
        assert_eq!(bench.check(&icmp(client, REQUEST, 7, &[])), Verdict::Pass);
        let answers = [(REPLY, 7), (REPLY, 8), (REQUEST, 7)].map(|(kind, id)| icmp(back(client), kind, id, &[]));
        assert_eq!(answers.map(|answer| bench.check(&answer)), [Verdict::Pass, REFUSED, REFUSED]);
    }
}

#[test]
fn an_sctp_association_admits_only_its_own_ports() {
    let (mut bench, client) = (Bench::new(&["10.0.0.1 any proto/132"]), Sample::udp(9, 3868));
    let mut check = |sample: Sample<'_>| bench.check(&sample.wrap(132, body(&sample.bytes()), None));
    let other = back(Sample::udp(10, 3868));
    assert_eq!([client, back(client), other].map(&mut check), [Verdict::Pass, Verdict::Pass, REFUSED]);
}

#[test]
fn a_scan_with_acknowledgments_is_not_answered_and_is_held_to_a_rate() {
    let (mut bench, victim) = (Bench::new(&[DATABASE]), Sample::tcp(22, 5432));
    let verdicts: Vec<_> = (0..2 * KEEP_ALIVES).map(|_| bench.check(&back(victim).bytes())).collect();
    assert_eq!(verdicts.iter().filter(|verdict| **verdict == Verdict::KeepAlive).count(), KEEP_ALIVES as usize);
    assert!(!bench.passes(victim.flags(RST)) && !verdicts.contains(&Verdict::Pass));
    assert_eq!(bench.firewall.flows(), 0);
}

#[test]
fn a_revoked_connection_does_not_live_on_as_one_opened_from_its_other_end() {
    let (mut bench, client) = (Bench::new(&[DATABASE, "10.0.0.2 any tcp"]), Sample::tcp(40_000, 5432));
    connect(&mut bench, client);
    bench.set(&["10.0.0.2 any tcp"]);
    bench.firewall.sweep(bench.now);
    assert_eq!([client, back(client)].map(|sample| bench.check(&sample.bytes())), [REFUSED; 2]);
    connect(&mut bench, back(client));
}

#[test]
fn a_wrong_guess_at_the_opener_ends_no_allowed_connection() {
    let (mut bench, client) = (Bench::new(&["any any any"]), Sample::tcp(40_000, 5432));
    assert!(bench.passes(back(client)) && bench.passes(client));
    bench.set(&[DATABASE]);
    assert!(bench.passes(client) && bench.passes(back(client)));
}

#[test]
fn fragments_cannot_hide_or_rewrite_the_ports() {
    for client in families(Sample::tcp(40_000, 5432).payload(20)) {
        let (mut bench, whole) = (Bench::new(&[DATABASE]), client.bytes());
        let mut check = |range: std::ops::Range<usize>| {
            bench.check(&client.wrap(TCP, &body(&whole)[range.clone()], Some((range.start as u16, range.end < 40))))
        };
        let (pass, bad) = (Verdict::Pass, Verdict::Drop(Dropped::Fragment));
        assert_eq!([24..40, 0..8, 8..40, 0..24, 8..40, 24..40].map(&mut check), [bad, bad, bad, pass, bad, pass]);
    }
}

#[test]
fn a_second_first_fragment_does_not_lay_open_the_header_of_the_first() {
    let (mut bench, client) = (Bench::new(&[DATABASE]), Sample::udp(40_000, 53).v6());
    let padded = extended(client.bytes(), 60, &[0, 1, 4, 0, 0, 0, 0]);
    for (next, packet) in [(60, padded), (UDP, client.bytes())] {
        assert_eq!(bench.check(&client.wrap(next, body(&packet), Some((0, true)))), Verdict::Pass);
    }
    let ports = Sample::udp(40_000, 161).bytes();
    assert_eq!(bench.check(&client.wrap(UDP, body(&ports), Some((8, false)))), Verdict::Drop(Dropped::Fragment));
}

#[test]
fn extension_headers_hide_nothing_and_source_routes_are_refused() {
    let (mut bench, allowed) = (Bench::new(&[DATABASE]), Sample::udp(40_000, 53));
    assert!(bench.passes(allowed) && bench.passes(allowed.v6()));
    let padded = |sample: Sample<'_>| extended(sample.v6().bytes(), 60, &[0, 1, 4, 0, 0, 0, 0]);
    let routed = |left| extended(extended(padded(allowed), 43, &[0, 4, left, 0, 0, 0, 0]), 0, &[0, 1, 4, 0, 0, 0, 0]);
    let with_options = |options: [u8; 8]| {
        let mut packet = allowed.bytes();
        (packet[0], packet[3]) = (0x47, packet[3] + 8);
        packet.splice(20..20, options);
        packet
    };
    for packet in [padded(allowed), routed(0), with_options([1, 7, 7, 4, 131, 0, 0, 0])] {
        assert_eq!(bench.check(&packet), Verdict::Pass, "{packet:?}");
    }
    let options = [[1, 131, 7, 4, 10, 0, 0, 3], [137, 7, 4, 10, 0, 0, 3, 0], [7, 0, 0, 0, 0, 0, 0, 0]];
    for packet in [padded(Sample::udp(53, 161)), routed(1)].into_iter().chain(options.map(with_options)) {
        assert_eq!(bench.check(&packet), REFUSED, "{packet:?}");
    }
}

#[test]
fn no_rule_lets_an_icmp_error_pass_without_a_flow() {
    for client in families(Sample::tcp(40_000, 5432)) {
        let (mut bench, whole) = (Bench::new(&["any any any"]), client.bytes());
        let (router, ip) = (Sample { hosts: (9, 1), ..client }, whole.len() - body(&whole).len());
        let error = icmp(router, TOO_BIG, 0, &whole[..ip + 8]);
        assert_eq!(bench.check(&error), REFUSED);
        connect(&mut bench, client);
        assert_eq!(bench.check(&error), Verdict::Pass);
        for packet in [
            icmp(router, TOO_BIG, 0, &whole[..ip + 3]),
            icmp(router, [5, 137], 0, &whole),
            icmp(Sample { hosts: (1, 9), ..client }, TOO_BIG, 0, &error),
            router.wrap(if client.v6 { 58 } else { 1 }, body(&error), Some((0, true))),
        ] {
            assert_eq!(bench.check(&packet), REFUSED, "{packet:?}");
        }
    }
}

#[test]
fn a_full_peer_pushes_out_no_other_s_flow_and_the_memory_comes_back() {
    let (mut bench, quiet) = (Bench::new(&["any any udp/1-9"]), Sample { hosts: (3, 1), ..Sample::udp(999, 1) });
    let flow =
        |number: usize| Sample { hosts: (2, 1), ..Sample::udp(100 + (number / 8) as u16, 1 + number as u16 % 8) };
    assert!(bench.passes(quiet) && (0..MAX_PEER_FLOWS + 10).all(|number| bench.passes(flow(number))));
    assert_eq!([quiet, flow(9), flow(10)].map(|sample| bench.passes(back(sample))), [true, false, true]);
    assert_eq!(bench.firewall.flows(), MAX_PEER_FLOWS + 1);
    bench.wait(300);
    let end = bench.now + std::time::Duration::from_secs(1);
    while bench.now < end {
        bench.now = bench.firewall.sweep(bench.now).unwrap();
    }
    assert_eq!((bench.firewall.flows(), bench.firewall.footprint()), (0, 0));
}

#[test]
fn threads_share_their_flows_while_the_rules_are_reloaded() {
    let bench = Bench::new(&[DATABASE]);
    let open = |ports: std::ops::Range<u16>| {
        let mut gates = [Direction::Outbound, Direction::Inbound].map(|way| Gate::new(bench.firewall.clone(), way));
        for request in ports.map(|port| Sample::udp(port, 53)) {
            for (gate, packet) in gates.iter_mut().zip([request.bytes(), back(request).bytes()]) {
                let verdict = gate.check(&packet, &Headers::parse(&packet).unwrap(), || 1, PeerId(2), bench.now);
                assert_eq!(verdict, Verdict::Pass);
            }
        }
    };
    std::thread::scope(|scope| {
        (1..5).for_each(|thread| _ = scope.spawn(move || open(thread * 1000..thread * 1000 + 2000)));
        (0..100).for_each(|_| bench.set(&[DATABASE]));
    });
    assert_eq!(bench.firewall.flows(), 5000);
}

#[test]
fn rules_past_the_limits_allow_nothing() {
    let ends = ["10.0.0.1", "10.0.0.2"].map(|address| address.parse().unwrap());
    let decide = |filler: &AccessRule, count| {
        let rules = [vec![filler.clone(); count], vec![rule("any any tcp/1")]].concat();
        AccessPolicy::new(&rules, &[]).explain(TCP, ends[0], ends[1], 1)
    };
    let (small, text) = (rule("any any udp"), "from any to any allow tcp/1".to_owned());
    let large = AccessRule { from: vec![Selector::Any; MAX_TERMS / 2 - 2], ..small.clone() };
    assert_eq!(decide(&small, MAX_RULES - 1), Access::Allowed { rule: MAX_RULES, text });
    assert_eq!([decide(&small, MAX_RULES), decide(&large, 2)], [Access::Refused, Access::Refused]);
}

#[test]
fn refusals_are_sampled_with_their_number() {
    let (mut bench, events) = (Bench::new(&[]), Arc::new(Events::default()));
    let from = |peer| Sample { hosts: (peer, 1), ..Sample::tcp(40_000, 22).flags(SYN) };
    // With only one, tracing asks whichever thread logs first whether to log at all, and that may be another test's.
    let _second = tracing::Dispatch::new(Events::default());
    tracing::subscriber::with_default(events.clone(), || {
        (0..1000).for_each(|_| _ = bench.passes(from(2)));
        assert_eq!(std::mem::take(&mut *events.0.lock().unwrap()).len(), 3);
        bench.wait(60);
        (2..=255).for_each(|peer| _ = bench.passes(from(peer)));
    });
    let events = events.0.lock().unwrap();
    let first = r#"event="access_refused" peer="peer2" source=10.0.0.2 destination=10.0.0.1 protocol="tcp" port=22 reason="no_rule" refused=998"#;
    assert!(events.len() == 20 && events[0].ends_with(first), "{events:?}");
}

#[derive(Default)]
struct Events(Mutex<Vec<String>>);

impl tracing::Subscriber for Events {
    fn event(&self, event: &Event<'_>) {
        let mut fields = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| fields.push(format!("{field}={value:?}")));
        self.0.lock().unwrap().push(fields.join(" "));
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
