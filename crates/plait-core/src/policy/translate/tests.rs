//! Packets are compared with those that an independent library builds for the other addresses.

use etherparse::{IcmpEchoHeader, Icmpv4Type, Icmpv6Type, PacketBuilder, icmpv4, icmpv6};

use super::*;
use crate::{tx::segment::Packet, wire::virtio};

#[derive(Debug, Clone, Copy)]
enum Kind {
    Tcp,
    Udp,
    Ping,
}

fn translator() -> Translator {
    Translator::new(&["10.77.1.0/24=192.168.1.0/24", "fd77:1::/48=fd00:aa:bb::/48"].map(|text| text.parse().unwrap()))
}

/// A host's real address, the one that others know, and a distant host.
fn hosts(random: &mut fastrand::Rng) -> [IpAddr; 3] {
    let last = random.u8(..);
    let texts = match random.bool() {
        true => [format!("192.168.1.{last}"), format!("10.77.1.{last}"), "10.20.0.9".into()],
        false => [format!("fd00:aa:bb:7::{last:x}"), format!("fd77:1:0:7::{last:x}"), "fd20::9".into()],
    };
    texts.map(|text| text.parse().unwrap())
}

fn build(kind: Option<Kind>, source: IpAddr, destination: IpAddr, payload: &[u8]) -> Vec<u8> {
    let ip = match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => PacketBuilder::ipv4(source.octets(), destination.octets(), 64),
        (IpAddr::V6(source), IpAddr::V6(destination)) => PacketBuilder::ipv6(source.octets(), destination.octets(), 64),
        _ => unreachable!(),
    };
    let (mut out, echo) = (Vec::new(), IcmpEchoHeader { id: 1, seq: 2 });
    match (kind, source.is_ipv4()) {
        (Some(Kind::Tcp), _) => ip.tcp(1, 2, 3, 4).ack(5).write(&mut out, payload),
        (Some(Kind::Udp), _) => ip.udp(1, 2).write(&mut out, payload),
        (Some(Kind::Ping), true) => ip.icmpv4(Icmpv4Type::EchoRequest(echo)).write(&mut out, payload),
        (Some(Kind::Ping), false) => ip.icmpv6(Icmpv6Type::EchoRequest(echo)).write(&mut out, payload),
        (None, true) => {
            ip.icmpv4(Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port)).write(&mut out, payload)
        }
        (None, false) => {
            ip.icmpv6(Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port)).write(&mut out, payload)
        }
    }
    .unwrap();
    out
}

fn through(way: fn(&Translator, &mut [u8]), packet: &[u8]) -> Vec<u8> {
    let mut frame = [&[0; virtio::LEN], packet].concat();
    way(&translator(), &mut frame);
    frame.split_off(virtio::LEN)
}

#[test]
fn packets_and_the_errors_that_quote_them_come_out_as_if_built_for_the_other_address() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let ([real, known, far], kind) = (hosts(&mut random), random.choice([Kind::Tcp, Kind::Udp, Kind::Ping]));
        let payload: Vec<_> = (0..random.usize(..99)).map(|_| random.u8(..)).collect();
        let (from, to) = (|own| build(kind, own, far, &payload), |own| build(kind, far, own, &payload));
        assert_eq!(through(Translator::outbound, &from(real)), from(known), "{kind:?}");
        assert_eq!(through(Translator::inbound, &to(known)), to(real), "{kind:?}");
        assert_eq!(through(Translator::outbound, &to(real)), to(real), "only the site's own end is mapped");

        let cut = if real.is_ipv4() { 28 } else { 48 } + 2 * random.usize(..20);
        let quote = |packet: Vec<u8>| packet[..cut.min(packet.len())].to_vec();
        let (sent, heard) =
            (|own| build(None, own, far, &quote(to(own))), |own| build(None, far, own, &quote(from(own))));
        assert_eq!(through(Translator::outbound, &sent(real)), sent(known), "{kind:?}");
        assert_eq!(through(Translator::inbound, &heard(known)), heard(real), "{kind:?}");
    }
}

#[test]
fn a_checksum_that_the_kernel_left_unfinished_is_finished_for_the_new_address() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let ([real, known, far], kind) = (hosts(&mut random), random.choice([Kind::Tcp, Kind::Udp]));
        let mut packet = build(kind, real, far, b"plait");
        let headers = Headers::parse(&packet).unwrap();
        let (start, offset) = (headers.transport, Headers::checksum_offset(headers.protocol));
        let pseudo = checksum::fold(headers.pseudo_sum(&packet) + (packet.len() - start) as u32);
        set_word(&mut packet, start + offset, pseudo);
        let mut frame = [&[0; virtio::LEN], &packet[..]].concat();
        Virtio { checksum: Some((start, offset)), ..Virtio::default() }.write(&mut frame);
        translator().outbound(&mut frame);
        let mut finished = Vec::new();
        Packet::unjoin(&frame, |single| finished = single[virtio::LEN..].to_vec());
        assert_eq!(finished, build(kind, known, far, b"plait"));
    }
}

#[test]
fn a_later_fragment_and_a_datagram_with_no_checksum_keep_their_payload() {
    let [real, known, far] = ["192.168.1.9", "10.77.1.9", "10.20.0.9"].map(|text| text.parse().unwrap());
    for (at, value) in [(6, 100), (26, 0)] {
        let mut packet = build(Some(Kind::Udp), real, far, b"plait");
        set_word(&mut packet, at, value);
        let mapped = through(Translator::outbound, &packet);
        assert_eq!((Headers::parse(&mapped).unwrap().source, &mapped[20..]), (known, &packet[20..]));
    }
}

#[test]
fn only_networks_of_one_size_are_mapped() {
    for bad in ["10.0.0.0/24=10.1.0.0/25", "10.0.0.0/24=fd00::/24", "10.0.0.0/24=10.0.0.0/24", "10.0.0.0/24"] {
        assert!(bad.parse::<Mapping>().is_err(), "{bad}");
    }
}
