//! A new process takes a running site over.

use plait_core::api::{Encapsulation, Features, Pacing};
use plait_crypto::Cipher;
use plait_sim::{CLOUD, FlowId, Mishap, OFFICE, Shape, Survivor, Traffic, World, path};
use serde_json::json;

use crate::{
    fleet::{NORTH, SOUTH, triangle},
    setup::{DATA, DNS, FIBRE, LTE, channels, each, linked, paths, started, with_rates},
};

const TAKEN: Survivor = Survivor::New { has_keys: true };

/// A thousand packets a second each way, on each of two channels.
fn steady(world: &mut World, a: usize, b: usize) -> [FlowId; 4] {
    [(a, b, DNS), (b, a, DNS), (a, b, 9), (b, a, 9)]
        .map(|(from, to, port)| world.send(from, to, Traffic::udp(port).at(1.0, 128)))
}

fn lost(world: &mut World, flows: &[FlowId]) -> usize {
    flows.iter().for_each(|flow| world.stop(*flow));
    world.run(1.5);
    flows.iter().map(|flow| world.missing(*flow).len()).sum()
}

/// The pauses fall on every stage of the new link and its round.
fn take_over_often(world: &mut World, site: usize) {
    for pause in [0.5, 0.001, 0.03, 0.065, 0.075, 0.085, 0.095, 0.105, 0.115, 0.125, 0.135, 0.3, 1.0] {
        world.run(pause);
        assert_eq!(world.take_over(site, None), TAKEN);
    }
    world.run(1.0);
}

#[test]
fn no_packet_is_lost_on_the_dialler_or_the_listener_and_new_keys_follow() {
    each([OFFICE, CLOUD], |site| {
        let mut world = started(linked(&[FIBRE]), "");
        let (flows, ports) = (steady(&mut world, OFFICE, CLOUD), world.ports(OFFICE));
        take_over_often(&mut world, site);
        world.take_over(site, None);
        let rounds = world.count("switched");
        world.until(0.5, |world| world.count("switched") > rounds);
        assert_eq!(lost(&mut world, &flows), 0);
        assert!(world.ports(OFFICE).iter().all(|(port, _)| ports.iter().any(|(before, _)| before == port)));
        assert_eq!(world.report(1 - site, site).last_error.map(|error| error.to_string()), None);
    });
}

#[test]
fn what_is_queued_goes_with_it_and_in_order() {
    let mut world = started(with_rates(linked(&[FIBRE]), &[10]), "");
    let flows = [9, 10, 11].map(|port| world.send(OFFICE, CLOUD, Traffic::flood(port, 20.0)));
    world.run(0.015);
    flows.iter().for_each(|flow| world.stop(*flow));
    world.take_over(OFFICE, None);
    let stats = world.measure(flows, 0.5);
    assert!(stats.iter().all(|stats| stats.packets > 20 && stats.reordered == 0), "{stats:?}");
    assert_eq!(lost(&mut world, &flows), 0);
}

#[test]
fn a_pace_that_was_found_holds_and_the_peer_sees_no_change() {
    each([OFFICE, CLOUD], |site| {
        let mut world = started(linked(&[FIBRE]), "");
        let bulk = [false, true].map(|reverse| world.send(OFFICE, CLOUD, Traffic { reverse, ..Traffic::tcp(DATA) }));
        world.run(8.0);
        let (ops, before) = (world.send(OFFICE, CLOUD, Traffic::echo(DNS)), world.path(site, 1 - site, "main"));
        world.take_over(site, None);
        let after = world.path(site, 1 - site, "main");
        assert_eq!((after.pacing, after.mtu, after.base_rtt_ms), (Pacing::Queue, before.mtu, before.base_rtt_ms));
        let [trips, up, down] = world.measure([ops, bulk[0], bulk[1]], 3.0);
        assert!(
            trips.delay_ms(95) < 35.0 && up.mbit().min(down.mbit()) > 38.0,
            "{trips:?} {} {}",
            up.mbit(),
            down.mbit()
        );
        assert!(world.path(1 - site, site, "main").loss < 0.001);
        assert_eq!(world.lost(ops), 0);
    });
}

#[test]
fn a_lossy_link_is_repaired_across_it() {
    each([OFFICE, CLOUD], |site| {
        let mut world = started(linked(&[Shape { loss: 0.02, ..FIBRE }]), "");
        world.run(3.0);
        let flows = [(OFFICE, CLOUD), (CLOUD, OFFICE)].map(|(from, to)| world.send(from, to, Traffic::flood(9, 10.0)));
        world.run(1.5);
        let start = world.time();
        take_over_often(&mut world, site);
        let end = world.time();
        world.run(1.0);
        let missing = flows.map(|flow| world.missing(flow).into_iter().filter(|at| (start..end).contains(at)).count());
        assert_eq!(missing, [0, 0]);
    });
}

#[test]
fn a_bond_loses_nothing_and_keeps_its_order() {
    each([(OFFICE, "bond"), (CLOUD, "bond"), (OFFICE, "duplicate"), (CLOUD, "duplicate")], |(site, mode)| {
        let mut world =
            started(with_rates(linked(&[FIBRE, LTE]), &[45, 25]), &format!(r#""multipath": "{mode}", "lanes": 2"#));
        let mbit = if mode == "bond" { 50.0 } else { 10.0 };
        let flow = world.send(OFFICE, CLOUD, Traffic::flood(9, mbit));
        world.run(2.0);
        let (start, _) = (world.time(), world.stats(flow));
        take_over_often(&mut world, site);
        assert_eq!(world.stats(flow).reordered, 0);
        lost(&mut world, &[flow]);
        assert_eq!(world.missing(flow).into_iter().filter(|at| *at >= start).count(), 0);
    });
}

#[test]
fn what_a_reorder_buffer_holds_is_released_though_nothing_follows() {
    let mut world = started(with_rates(linked(&[FIBRE, LTE]), &[45, 25]), r#""multipath": "bond", "repair": false"#);
    let flow = world.send(OFFICE, CLOUD, Traffic::flood(9, 60.0));
    world.run(0.3);
    world.link(OFFICE, "lte").cut = [true; 2];
    world.run(0.02);
    world.stop(flow);
    world.run(0.04);
    world.take_over(CLOUD, None);
    assert!(world.measure([flow], 0.5)[0].packets > 10);
}

#[test]
fn packets_in_parts_are_joined_across_it() {
    let mut world = started(linked(&[FIBRE]), r#""repair": false"#);
    let flow = world.send(OFFICE, CLOUD, Traffic::udp(9).at(35.0, 8000));
    take_over_often(&mut world, CLOUD);
    assert_eq!(lost(&mut world, &[flow]), 0);
}

#[test]
fn a_path_over_tcp_keeps_its_carriers() {
    each([OFFICE, CLOUD], |site| {
        let mut world = linked(&[FIBRE]);
        paths(&mut world)[0].transport = plait_core::api::Transport::Tcp;
        let mut world = started(world, "");
        let flows = steady(&mut world, OFFICE, CLOUD);
        take_over_often(&mut world, site);
        assert_eq!((lost(&mut world, &flows), world.path(site, 1 - site, "main").transport), (0, Encapsulation::Tcp));
    });
}

#[test]
fn replies_pass_by_the_flows_that_were_handed_over() {
    each([OFFICE, CLOUD], |site| {
        let mut world = World::pair();
        let rules = json!([{"from": ["site:office"], "to": ["site:cloud"], "allow": ["udp/9"]}]);
        world.declare(|declared| declared.access = serde_json::from_value(rules).unwrap());
        world.run(0.5);
        // Requests are further apart than a round trip, so none opens the flow again in time.
        let flow = world.send(OFFICE, CLOUD, Traffic::echo(9).at(0.01, 128));
        world.run(0.01);
        world.take_over(site, None);
        let refused = world.send(CLOUD, OFFICE, Traffic::echo(9));
        let [allowed, refused] = world.measure([flow, refused], 0.08);
        assert_eq!((allowed.packets, refused.packets), (1, 0));
    });
}

#[test]
fn a_hub_and_its_members_take_turns_whatever_their_releases_and_whoever_dials() {
    let mut world = World::new(&["north", "south"]);
    world.sites[CLOUD].settings.transit = true;
    world.sites[CLOUD].settings.peers[0].paths = vec![path("main", NORTH)];
    world.sites[SOUTH].features = Features::default();
    let mut world = world.running();
    world.run(5.0);
    let flows = steady(&mut world, NORTH, SOUTH);
    for site in [CLOUD, NORTH, SOUTH, NORTH, CLOUD] {
        world.run(4.0);
        world.sites[site].settings.peers.reverse();
        assert_eq!(world.take_over(site, None), TAKEN);
    }
    world.run(6.0);
    assert_eq!(lost(&mut world, &flows), 0);
}

#[test]
fn a_revocation_and_a_changed_file_hold_for_the_carried_keys_at_once() {
    let mut world = triangle();
    world.set_table(&channels("", r#""cipher": "aes-128-gcm""#));
    world.run(2.0);
    let now = world.now(CLOUD).wall;
    world.sites[CLOUD].store.authority().revoke("north", None, now).unwrap();
    world.sites[CLOUD].settings.min_cipher = Cipher::Aes256Gcm;
    assert_eq!([NORTH, SOUTH].map(|member| world.keyed(CLOUD, member).len()), [3, 3]);
    world.take_over(CLOUD, None);
    assert_eq!(world.peer(CLOUD, NORTH).inbound_keys, 0);
    assert_eq!(world.keyed(CLOUD, SOUTH), ["ops", "sync"]);

    world.sites[CLOUD].settings.peers.retain(|peer| peer.name != "south");
    world.take_over(CLOUD, None);
    assert_eq!(world.losses(SOUTH, CLOUD, 0.1), [53, 5060, 9]);
}

#[test]
fn carried_keys_serve_with_no_link_and_still_expire() {
    let mut world = World::pair();
    world.link(OFFICE, "main").blocks_tcp = true;
    world.take_over(OFFICE, None);
    world.run(3000.0);
    assert!(world.carries(OFFICE, CLOUD));
    world.take_over(OFFICE, None);
    world.run(1300.0);
    assert_eq!(world.peer(OFFICE, CLOUD).inbound_keys, 0);
}

#[test]
fn whichever_process_fails_at_whichever_step_no_nonce_repeats_and_the_site_serves() {
    use Mishap::*;
    let (old, new) = (|has_keys| Survivor::Old { has_keys }, |has_keys| Survivor::New { has_keys });
    let cases = [
        (OldDies(0), new(false)),
        (OldDies(1), new(false)),
        (OldDies(2), new(true)),
        (OldDies(3), new(true)),
        (OldDiesWriting(0), new(false)),
        (OldDiesWriting(1), new(false)),
        (OldDiesWriting(2), new(false)),
        (OldDiesWriting(3), new(true)),
        (NewDies(1), old(true)),
        (NewDies(2), old(true)),
        (NewDies(3), old(false)),
        (NewDiesWorking(1), old(true)),
        (NewDiesWorking(2), old(true)),
        (NewDiesWorking(3), old(false)),
        (NewHangs(1), old(true)),
        (NewHangs(2), old(true)),
        (NewHangs(3), old(false)),
        (NewHangsUnwarned(1), old(true)),
        (NewHangsUnwarned(2), old(false)),
        (NewHangsUnwarned(3), old(false)),
    ];
    each(cases.into_iter().flat_map(|case| [(OFFICE, case), (CLOUD, case)]), |(site, (mishap, expected))| {
        let mut world = started(linked(&[FIBRE]), "");
        let flows = steady(&mut world, OFFICE, CLOUD);
        world.run(0.3);
        let survivor = world.take_over(site, Some(mishap));
        world.run(1.0);
        let lost = lost(&mut world, &flows);
        assert!(world.carries(OFFICE, CLOUD));
        assert_eq!(survivor, expected);
        assert!(lost == 0 || survivor == old(false) || survivor == new(false), "{lost} were lost");

        let flows = steady(&mut world, OFFICE, CLOUD);
        assert_eq!(world.take_over(site, None), TAKEN);
        world.run(0.5);
        assert_eq!(self::lost(&mut world, &flows), 0);
    });
}

#[test]
fn keys_travel_only_in_the_part_that_is_wiped() {
    let world = World::pair();
    let [site, traffic] = world.export(OFFICE);
    let has = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    for key in world.ledger(OFFICE).sending.values().flatten() {
        assert!(has(&traffic.1.secrets, &key.secret));
        assert!([&site.1.bytes, &traffic.1.bytes].iter().all(|bytes| !has(bytes, &key.secret)));
    }
}

#[test]
fn a_new_table_ends_only_those_draining_streams_whose_channel_it_changes() {
    let mut world = started(linked(&[FIBRE]), "");
    let streams =
        ["sync", "data"].map(|name| world.node(CLOUD).admit(world.id(CLOUD, OFFICE), name).unwrap().cancelled);
    // Like a process that has handed over, it can make no new keys.
    world.crash(OFFICE);
    world.input(CLOUD, |node, _| node.retire());
    world.set_table(&channels("", r#""cipher": "aes-128-gcm""#));
    world.run(30.0);
    assert_eq!(streams.map(|stream| stream.is_cancelled()), [false, true]);
}
