//! Networks and kernels as they are.

use std::time::Duration;

use plait_core::{
    api::{Encapsulation, Features},
    drops::Dropped,
};
use plait_sim::{CLOUD, DOWN, Gso, Nat, NatKind, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

fn one_path() -> World {
    started(linked(&[FIBRE]), "")
}

#[test]
fn joined_segments_stay_in_batches() {
    let mut world = started(with_rates(linked(&[Shape::new().delay_ms(1)]), &[1000]), "");
    let flow = world.send(OFFICE, CLOUD, Traffic { joined: true, ..Traffic::tcp(DATA) });
    world.run(0.1);
    assert_within(world.measure([flow], 0.2)[0].mbit(), 990.0 * GOODPUT, 1010.0 * GOODPUT);
    assert_eq!(world.largest_batch, 83, "a millisecond of the pace");
}

#[test]
fn a_frame_of_tiny_segments_goes_in_bounded_turns() {
    for (features, largest) in [(Features::default(), 176), (Features::supported(), 6)] {
        let mut world = linked(&[Shape::new().delay_ms(5)]);
        world.sites[CLOUD].features = features;
        let mut world = started(world, "");
        let flow = world.send(OFFICE, CLOUD, Traffic { joined: true, size: 41, ..Traffic::tcp(DATA) });
        assert!(world.measure([flow], 0.13)[0].packets > 5000);
        assert_eq!(world.largest_batch, largest);
    }
}

#[test]
fn a_black_holed_source_port_is_replaced_within_a_second() {
    // `ops` has the lane that probes the path. Traffic one way gives the other end no reason to look.
    for (port, directions) in
        [DATA, DNS].into_iter().flat_map(|port| [&[UP][..], &[DOWN], &[UP, DOWN]].map(|cut| (port, cut)))
    {
        let mut world = started(linked(&[Shape::new().delay_ms(30)]), "");
        let flows = [(OFFICE, CLOUD), (CLOUD, OFFICE)].map(|(from, to)| world.send(from, to, Traffic::udp(port)));
        world.run(2.0);
        let (busiest, _) = world.ports(OFFICE).into_iter().max_by_key(|(_, packets)| *packets).unwrap();
        directions
            .iter()
            .for_each(|direction| _ = world.link(OFFICE, "main").blocked_ports[*direction].insert(busiest));
        let gap = world.measure(flows, 6.0).map(|stats| stats.gap).into_iter().max().unwrap();
        // If only the listener hears nothing, it must first ask the dialler to look.
        let most = if (port, directions) == (DATA, &[UP]) { 1.4 } else { 1.0 };
        assert!(gap.as_secs_f64() < most, "port {port}, {directions:?}: {gap:?}");
    }
}

#[test]
fn a_lossy_path_stays_up_and_keeps_its_ports() {
    let mut world = started(linked(&[FIBRE]), "");
    world.link(OFFICE, "main").set(|shape| shape.loss = 0.05);
    let ports = |world: &World| world.ports(OFFICE).into_iter().map(|(port, _)| port).collect::<Vec<_>>();
    let (before, flow) = (ports(&world), world.send(OFFICE, CLOUD, Traffic::udp(DATA)));
    assert!(world.measure([flow], 120.0)[0].gap < Duration::from_millis(60));
    assert_eq!(ports(&world), before);
}

#[test]
fn every_kind_of_nat_may_forget_its_mappings_or_change_its_address() {
    for (kind, renumbers) in NatKind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let mut world = linked(&[FIBRE]);
        world.link(OFFICE, "main").nat = Some(Nat::new(kind));
        let mut world = started(world, "");
        world.run(300.0);
        assert!(world.carries(CLOUD, OFFICE), "{kind:?}: idle mappings are kept");
        let flow = world.send(CLOUD, OFFICE, Traffic::udp(DATA));
        world.run(1.0);
        if renumbers {
            world.link(OFFICE, "main").renumber()
        } else {
            world.link(OFFICE, "main").forget_mappings()
        }
        assert_within(world.measure([flow], 5.0)[0].gap.as_secs_f64(), 0.02, 0.3);
    }
}

#[test]
fn tcp_carries_traffic_while_udp_is_blocked() {
    let mut world = one_path();
    let transport = |world: &World| [OFFICE, CLOUD].map(|end| world.path(end, 1 - end, "main").transport);
    let flow = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
    world.run(1.0);
    world.link(OFFICE, "main").blocks_udp = true;
    assert_within(world.measure([flow], 5.0)[0].gap.as_secs_f64(), 1.6, 2.0);
    assert_eq!(transport(&world), [Encapsulation::Tcp; 2]);
    let bulk = world.send(OFFICE, CLOUD, Traffic::tcp(DATA));
    world.run(2.0);
    assert_within(world.measure([bulk], 3.0)[0].mbit(), 34.0, 50.0);
    world.stop(bulk);

    world.link(OFFICE, "main").blocks_udp = false;
    world.until(2.5, |world| transport(world) == [Encapsulation::Udp; 2]);
    assert!(world.losses(OFFICE, CLOUD, 10.0).is_empty(), "closing the carriers lost packets");
}

#[test]
fn an_mtu_that_shrinks_with_no_icmp_is_found_under_a_transfer_and_so_is_its_return() {
    let mut world = one_path();
    let [flow, large] =
        [Traffic::tcp(DATA), Traffic::echo(DNS).at(0.5, 8000)].map(|traffic| world.send(OFFICE, CLOUD, traffic));
    world.run(3.0);
    world.link(OFFICE, "main").set(|shape| shape.largest_packet = Some(1280));
    world.until(4.0, |world| [OFFICE, CLOUD].iter().all(|end| world.path(*end, 1 - end, "main").mtu == 1218));
    world.run(3.0);
    let [bulk, large] = world.measure([flow, large], 3.0);
    assert!(bulk.mbit() > 35.0 && large.packets >= 23, "{bulk:?} {large:?}");
    world.link(OFFICE, "main").set(|shape| shape.largest_packet = None);
    world.until(31.0, |world| world.path(OFFICE, CLOUD, "main").mtu == 1438);
}

#[test]
fn gso_that_fails_is_given_up_and_tried_again() {
    for fault in [Gso::Refused, Gso::Vanishes] {
        let mut world = started(with_rates(linked(&[FIBRE]), &[20]), "");
        let goes_singly = |world: &mut World| world.path(OFFICE, CLOUD, "main").offload_fallback;
        let flow = world.send(OFFICE, CLOUD, Traffic { joined: true, size: 600, ..Traffic::tcp(DATA) });
        world.run(1.0);
        world.sites[OFFICE].gso = fault;
        world.until(2.0, goes_singly);
        world.run(3.0);
        let [stats] = world.measure([flow], 1.0);
        assert!(stats.mbit() > 16.0, "{fault:?}: {stats:?}, {:?}", world.path(OFFICE, CLOUD, "main"));
        world.stop(flow);
        world.run(65.0);
        assert!(goes_singly(&mut world), "{fault:?}: a trial that fails changes nothing");
        world.sites[OFFICE].gso = Gso::Works;
        world.until(31.0, |world| !goes_singly(world));
    }
}

#[test]
fn a_socket_that_cannot_be_opened_is_named_and_tried_again() {
    let mut world = linked(&[FIBRE]);
    paths(&mut world)[0].transport = plait_core::api::Transport::Udp;
    world.sites[OFFICE].out_of_sockets = true;
    let mut world = started(world, "");
    let error = world.path(OFFICE, CLOUD, "main").last_error;
    assert_eq!(error.as_deref(), Some("cannot reach 192.0.2.0:7443: too many open files"));
    world.sites[OFFICE].out_of_sockets = false;
    world.run(5.0);
    assert!(world.carries(CLOUD, OFFICE));
}

#[test]
fn a_peer_that_is_removed_leaves_no_socket() {
    let mut world = started(linked(&[FIBRE, LTE]), "");
    assert_eq!(world.ports(OFFICE).len(), 6);
    world.reload(OFFICE, |office| office.settings.peers.clear());
    assert_eq!(world.ports(OFFICE), []);
}

#[test]
fn the_memory_of_a_burst_of_flows_is_given_back_while_others_go_on() {
    let mut world = started(with_rates(linked(&[FIBRE]), &[10]), "");
    world.send(OFFICE, CLOUD, Traffic::udp(DATA));
    let held = |world: &World| world.snapshot(OFFICE).site.buffer_bytes;
    let flows: Vec<_> = (0..3000).map(|_| world.send(OFFICE, CLOUD, Traffic::flood(DATA, 0.1))).collect();
    world.run(1.0);
    assert!(held(&world) > 8 << 20, "{}", held(&world));
    flows.into_iter().for_each(|flow| world.stop(flow));
    world.run(20.0);
    assert!(held(&world) < 80_000, "{}", held(&world));
}

#[test]
fn a_source_outside_the_peers_routes_is_dropped_and_counted() {
    let mut world = one_path();
    let flow = world.send(OFFICE, CLOUD, Traffic { forged: Some([10, 9, 0, 0].into()), ..Traffic::udp(DATA) });
    world.run(0.995);
    assert_eq!((world.lost(flow), world.channel(CLOUD, OFFICE, "data").drops[&Dropped::Source]), (100, 100));
}

#[test]
fn a_link_that_repeats_packets_delivers_each_once() {
    let mut world = started(linked(&[Shape { duplicate: 0.5, ..FIBRE }]), "");
    assert!(world.losses(OFFICE, CLOUD, 2.0).is_empty());
    assert!(world.channel(CLOUD, OFFICE, "data").drops[&Dropped::Replay] > 150);
}

/// A connection to `port` from one inside the range of the channel `media`, and the channels that carried it.
fn from_inside_a_range(features: [Features; 2], port: u16, reverse: bool) -> Vec<String> {
    let mut world = linked(&[FIBRE]);
    world.set_table(&channels("", "").replacen('[', r#"[{"name": "media", "match": ["tcp/40000-50000"]},"#, 1));
    world.sites.iter_mut().zip(features).for_each(|(site, features)| site.features = features);
    let mut world = world.running();
    let flow = world.send(OFFICE, CLOUD, Traffic { client_port: 45_000, reverse, ..Traffic::tcp(port) });
    let [stats] = world.measure([flow], 1.0);
    assert!(stats.mbit() > 10.0, "{stats:?}");
    stats.channels.into_iter().collect()
}

#[test]
fn a_port_range_does_not_capture_the_connections_of_a_client_whose_port_is_in_it() {
    for (port, channel) in [(SYNC, "sync"), (443, "data"), (8080, "data"), (41_000, "media")] {
        for reverse in [false, true] {
            assert_eq!(
                from_inside_a_range([(); 2].map(|()| Features::supported()), port, reverse),
                [channel],
                "{port}"
            );
        }
    }
}

#[test]
fn with_a_peer_of_the_first_release_both_ends_classify_as_that_does() {
    for features in [[Features::default(), Features::supported()], [Features::supported(), Features::default()]] {
        assert_eq!(from_inside_a_range(features, SYNC, true), ["media", "sync"]);
    }
}

#[test]
fn a_path_that_dies_while_its_carriers_are_still_open_is_left_as_quickly() {
    let mut world = linked(&[FIBRE, LTE]);
    world.link(OFFICE, "main").blocks_udp = true;
    let mut world = started(world, "");
    let flow = world.send(OFFICE, CLOUD, Traffic::echo(DATA));
    world.link(OFFICE, "main").blocks_udp = false;
    world.until(2.0, |world| world.path(CLOUD, OFFICE, "main").transport == Encapsulation::Udp);
    world.run(1.0);
    assert!(uses(&world, "data", &["main"]));
    world.link(OFFICE, "main").cut();
    assert_within(world.measure([flow], 4.0)[0].gap.as_secs_f64(), 0.25, 0.45);
}

#[test]
fn a_new_channels_carrier_does_not_hide_that_the_others_have_died() {
    let mut world = linked(&[FIBRE, LTE]);
    world.link(OFFICE, "main").nat = Some(Nat::new(NatKind::RestrictedCone));
    ["main", "lte"].into_iter().for_each(|path| world.link(OFFICE, path).blocks_udp = true);
    // The link is then on the other path, and brings the new table at once.
    world.link(OFFICE, "main").blocks_tcp = true;
    world.set_table(r#"[{"name": "data"}]"#);
    let mut world = world.running();
    world.run(2.0);
    world.link(OFFICE, "main").blocks_tcp = false;
    let flow = world.send(OFFICE, CLOUD, Traffic::echo(DATA));
    world.until(60.0, |world| uses(world, "data", &["main"]));
    world.run(1.0);
    world.link(OFFICE, "main").renumber();
    world.set_table(&channels("", ""));
    assert_within(world.measure([flow], 15.0)[0].gap.as_secs_f64(), 1.5, 3.0);
}

#[test]
fn a_channel_that_comes_back_does_not_go_to_an_address_that_the_nat_has_given_up() {
    let mut world = linked(&[FIBRE]);
    world.link(OFFICE, "main").nat = Some(Nat::new(NatKind::RestrictedCone));
    let mut world = started(world, "");
    world.set_table(r#"[{"name": "data"}]"#);
    world.run(0.5);
    world.link(OFFICE, "main").forget_mappings();
    world.send(OFFICE, CLOUD, Traffic::echo(DATA));
    world.run(1.0);
    world.set_table(&channels("", ""));
    assert!(world.losses(CLOUD, OFFICE, 1.0).is_empty());
}
