//! Direct links between members.

use plait_control::{message::Message, node::PeerReport};
use plait_core::{
    api::{Features, PeerSnapshot},
    drops::Dropped::NoPath,
};
use plait_sim::{
    CLOUD, Nat,
    NatKind::{self, PortRestrictedCone, Symmetric},
    Shape, Traffic, UP, World,
};
use serde_json::json;

use crate::{
    fleet::{NORTH, SOUTH},
    hubs::{SPARE, carried, network, settled},
    setup::{DATA, DNS, SYNC, assert_within, channels, each},
};

/// North and south, each behind a NAT or none. None runs yet.
fn behind(nats: [Option<NatKind>; 2]) -> World {
    let mut world = network(0, &["north", "south", "spare"], &[]);
    world.sites[CLOUD].settings.mesh = Some(true);
    for (site, kind) in [NORTH, SOUTH].into_iter().zip(nats) {
        world.link(site, "main").nat = kind.map(Nat::new);
    }
    world
}

pub fn usual() -> World {
    behind([Some(PortRestrictedCone); 2])
}

/// Starts the sites, and has north and south talk until they have their link.
pub fn meshed(world: World) -> World {
    let mut world = settled(world);
    assert!(world.losses(NORTH, SOUTH, 2.0).is_empty());
    assert!(is_direct(&world), "{:?}", world.node(NORTH).report().indirect);
    world
}

fn direct(world: &World, site: usize) -> Option<PeerReport> {
    world.node(site).report().peers.into_iter().find(|peer| peer.is_direct)
}

pub fn is_direct(world: &World) -> bool {
    [NORTH, SOUTH].iter().all(|site| direct(world, *site).is_some())
}

fn link(world: &World, site: usize) -> PeerSnapshot {
    world.snapshot(site).peers.remove(&direct(world, site).unwrap().id).unwrap()
}

fn through_hub(world: &World) -> u64 {
    carried(world, CLOUD, NORTH) + carried(world, CLOUD, SOUTH)
}

fn why_not(world: &World, site: usize) -> String {
    world.node(site).report().indirect.pop().expect("a reason is given").1.message
}

/// docs/mesh.md has this table.
#[test]
fn every_pair_of_nats_loses_no_packet_and_goes_direct_unless_a_symmetric_one_meets_a_strict_one() {
    let kinds = || [None].into_iter().chain(NatKind::ALL.map(Some));
    each(kinds().flat_map(|north| kinds().map(move |south| [north, south])), |nats| {
        let is_strict = |kind: &Option<NatKind>| matches!(kind, Some(PortRestrictedCone | Symmetric));
        let can_pass = !(nats.iter().all(is_strict) && nats.contains(&Some(Symmetric)));
        let mut world = settled(behind(nats));
        assert!(world.losses(NORTH, SOUTH, 12.0).is_empty());
        let before = through_hub(&world);
        assert!(world.losses(NORTH, SOUTH, 1.0).is_empty());
        assert_eq!((is_direct(&world), through_hub(&world) == before), (can_pass, can_pass));
        assert!(can_pass || [NORTH, SOUTH].iter().all(|site| why_not(&world, *site).contains("no UDP passes between")));
    });
}

#[test]
fn a_site_that_listens_is_reached_from_behind_any_nat_and_one_way_traffic_is_enough() {
    each([(NORTH, SOUTH), (SOUTH, NORTH)], |(from, to)| {
        let mut world = behind([Some(Symmetric); 2]);
        world.sites[SOUTH].listens = true;
        let mut world = settled(world);
        let flow = world.send(from, to, Traffic::udp(9));
        assert_within(world.until(5.0, |world| is_direct(world)), 0.0, 1.5);
        world.run(1.0);
        assert_eq!(world.lost(flow), 0);
    });
}

#[test]
fn nats_that_cannot_be_passed_are_tried_ever_less_often_and_with_a_few_packets() {
    let mut world = behind([Some(Symmetric); 2]);
    world.sites[NORTH].settings.rekey_after *= 10;
    let mut world = settled(world);
    world.send(NORTH, SOUTH, Traffic::echo(9).at(0.002, 128));
    world.run(3600.0);
    let relayed = world.transcript.iter().filter(|(_, json)| json.starts_with(r#"{"type":"relayed""#));
    let (attempts, bytes) = (world.count("observed") / 2, relayed.map(|(_, json)| json.len()).sum::<usize>());
    assert!((5..=9).contains(&attempts) && bytes < 60_000 * attempts, "{attempts} attempts, {bytes} bytes");
}

#[test]
fn the_hub_takes_over_within_a_second_and_the_link_returns() {
    each([false, true], |one_way| {
        let mut world = meshed(usual());
        let flow = world.send(NORTH, SOUTH, Traffic::echo(9));
        world.run(1.0);
        world.stats(flow);
        world.sever(NORTH, SOUTH, true);
        if one_way {
            world.link(NORTH, "main").blocked_sites.clear();
        }
        world.run(20.0);
        assert_within(world.stats(flow).gap.as_secs_f64(), 0.1, 1.0);
        world.sever(NORTH, SOUTH, false);
        assert!(world.losses(NORTH, SOUTH, 40.0).is_empty() && is_direct(&world));
    });
}

#[test]
fn what_waits_for_a_link_that_dies_is_counted_where_status_shows_it() {
    let mut world = meshed(usual());
    let id = direct(&world, NORTH).unwrap().id;
    world.link(NORTH, "main").set(|shape| *shape = shape.mbit(5));
    world.send(NORTH, SOUTH, Traffic::flood(DATA, 10.0));
    world.run(5.0);
    world.sever(NORTH, SOUTH, true);
    world.until(3.0, |world| direct(world, NORTH).is_none());
    let snapshot = world.snapshot(NORTH);
    assert!(snapshot.peers[&id].channels.iter().all(|channel| !channel.drops.contains_key(&NoPath)));
    assert!(snapshot.site.drops[&NoPath] > 0);
}

#[test]
fn a_link_outlives_the_hubs_through_rekeys_on_a_lossy_path_and_an_outage() {
    let mut world = usual();
    world.sites[SOUTH].settings.rekey_after = std::time::Duration::from_secs(20);
    let mut world = meshed(world);
    world.crash(CLOUD);
    assert!(world.losses(NORTH, SOUTH, 60.0).is_empty());
    let served = world.node(NORTH).routing().direct;
    assert!(served.contains(&world.sites[SOUTH].settings.local[0]), "the kernel keeps the route");

    world.send(NORTH, SOUTH, Traffic::echo(9).at(0.01, 128));
    world.link(NORTH, "main").set(|shape| shape.loss = 0.05);
    world.run(200.0);
    world.link(NORTH, "main").set(|shape| shape.loss = 0.0);
    assert!(link(&world, NORTH).channels.iter().all(|channel| channel.rekeys >= 10));
    world.sever(NORTH, SOUTH, true);
    world.run(15.0);
    world.sever(NORTH, SOUTH, false);
    world.run(2.0);
    assert!(world.losses(NORTH, SOUTH, 1.0).is_empty());
}

#[test]
fn an_idle_link_goes_and_traffic_that_begins_at_that_moment_is_not_lost() {
    each([-0.06, -0.02, 0.0, 0.02, 1.0, 2.99, 10.0], |offset: f64| {
        let idle_for = meshed(usual()).until(130.0, |world| {
            world.run(0.01);
            !is_direct(world)
        });
        assert_within(idle_for, 115.0, 125.0);
        let mut world = meshed(usual());
        world.run(idle_for + offset);
        assert!(offset < 10.0 || [NORTH, SOUTH].iter().all(|site| world.snapshot(*site).peers.len() == 1));
        assert!(world.losses(NORTH, SOUTH, 15.0).is_empty() && is_direct(&world));
    });
}

#[test]
fn a_link_comes_back_after_either_end_restarts_or_its_nat_changes() {
    let faults: [fn(&mut World, usize); 3] = [
        |world, site| world.link(site, "main").forget_mappings(),
        |world, site| world.link(site, "main").renumber(),
        |world, site| {
            world.crash(site);
            world.start(site);
        },
    ];
    each(faults.iter().flat_map(|fault| [(*fault, NORTH), (*fault, SOUTH)]), |(fault, site)| {
        let mut world = meshed(usual());
        world.send(NORTH, SOUTH, Traffic::echo(9));
        world.run(10.0);
        fault(&mut world, site);
        world.run(5.0);
        assert!(world.losses(NORTH, SOUTH, 15.0).is_empty() && is_direct(&world));
    });
}

#[test]
fn a_direct_link_has_priorities_and_repair() {
    let mut world = usual();
    world.set_table(&channels("", ""));
    world.link(NORTH, "main").shapes[UP] = Shape::new().delay_ms(10).mbit(20).buffer_ms(200);
    let mut world = meshed(world);
    let (before, [sync, data]) =
        (through_hub(&world), [SYNC, DATA].map(|port| world.send(NORTH, SOUTH, Traffic::tcp(port))));
    world.run(8.0);
    let ops = world.send(NORTH, SOUTH, Traffic::echo(DNS));
    let [trips, first, second] = world.measure([ops, sync, data], 5.0);
    assert!(first.mbit() > 14.0 && second.mbit() < 3.0 && trips.delay_ms(95) < 90.0, "{trips:?} {first:?} {second:?}");
    world.link(SOUTH, "main").set(|shape| shape.loss = 0.01);
    world.run(10.0);
    assert!(link(&world, SOUTH).channels.iter().any(|channel| channel.rx_repaired > 50));
    assert_eq!(through_hub(&world), before);
}

#[test]
fn a_channel_that_either_uplink_may_not_carry_stays_on_the_hub() {
    each([NORTH, SOUTH], |site| {
        let mut world = usual();
        let paths = &mut world.sites[site].settings.peers[0].paths;
        paths[0].channels = Some(vec!["data".into()]);
        paths.push(plait_sim::path("mpls", CLOUD));
        let mut world = meshed(world);
        let sent = |world: &World| ["ops", "data"].map(|name| world.channel(CLOUD, SOUTH, name).tx_bytes);
        let before = sent(&world);
        assert!(world.losses(NORTH, SOUTH, 1.0).is_empty());
        assert!(sent(&world)[0] > before[0] && sent(&world)[1] == before[1]);
    });
}

#[test]
fn rules_a_new_table_and_a_revocation_all_reach_a_direct_link() {
    let mut world = meshed(usual());
    world.set_table(r#"[{"name": "voice", "match": ["udp/5060"], "priority": 0}, {"name": "data"}]"#);
    assert!(!world.losses(NORTH, SOUTH, 3.0).contains(&9));
    assert!(
        link(&world, NORTH).channels.iter().all(|channel| channel.up)
            && link(&world, NORTH).channels[0].name == "voice"
    );

    let rules = json!([{"from": ["site:north"], "to": ["site:south"], "allow": ["udp/9"]}]);
    world.declare(|declared| declared.access = serde_json::from_value(rules).unwrap());
    world.run(0.5);
    let flows = [(NORTH, SOUTH), (SOUTH, NORTH)].map(|(from, to)| world.send(from, to, Traffic::echo(9)));
    assert_eq!(world.measure(flows, 1.0).map(|stats| stats.packets > 0), [true, false]);

    world.revoke("north", None);
    world.run(0.3);
    assert!(world.measure(flows, 5.0)[0].packets == 0 && world.snapshot(SOUTH).peers.len() == 1);
}

#[test]
fn traffic_that_the_rules_refuse_makes_no_link() {
    let mut world = settled(usual());
    let rules = json!([{"from": ["any"], "to": ["site:cloud"], "allow": ["any"]}]);
    world.declare(|declared| declared.access = serde_json::from_value(rules).unwrap());
    world.run(0.5);
    world.losses(NORTH, SOUTH, 2.0);
    assert_eq!(world.count("meet"), 0);
}

#[test]
fn a_site_that_cannot_take_part_stays_on_the_hub_and_the_other_knows_why() {
    type Case = (fn(&mut World), Option<&'static str>);
    let cases: [Case; 6] = [
        (|world| world.sites[SOUTH].settings.mesh = Some(false), Some("`mesh = false`")),
        (|world| world.sites[SOUTH].settings.managed = false, Some("not managed")),
        (|world| world.sites[SOUTH].settings.peers[0].paths[0].metered = true, Some("unmetered")),
        (|world| world.link(SOUTH, "main").blocks_udp = true, Some("no UDP passes from south to cloud")),
        (|world| world.sites[SOUTH].features = Features::default(), None),
        (|world| world.sites[CLOUD].settings.mesh = None, None),
    ];
    each(cases, |(change, reason)| {
        let mut world = usual();
        change(&mut world);
        let mut world = settled(world);
        assert!(world.losses(NORTH, SOUTH, 6.0).is_empty() && direct(&world, NORTH).is_none());
        match reason {
            Some(reason) => assert!(why_not(&world, NORTH).contains(reason), "{}", why_not(&world, NORTH)),
            None => assert_eq!(world.count("meet"), 0),
        }
    });
}

#[test]
fn turning_the_mesh_off_moves_traffic_back_with_no_loss() {
    let mut world = meshed(usual());
    world.after(std::time::Duration::from_secs(1), |world| world.reload(CLOUD, |cloud| cloud.settings.mesh = None));
    assert!(world.losses(NORTH, SOUTH, 6.0).is_empty());
    assert_eq!(world.snapshot(NORTH).peers.len(), 1);
}

#[test]
fn members_meet_through_a_further_hub_while_the_authority_is_down() {
    let mut world = usual();
    world.promote(SPARE);
    let mut world = settled(world);
    world.crash(CLOUD);
    meshed_again(&mut world);
}

fn meshed_again(world: &mut World) {
    world.run(3.0);
    assert!(world.losses(NORTH, SOUTH, 2.0).is_empty() && is_direct(world));
}

/// What the hub has relayed to south so far.
fn relayed(world: &World) -> Vec<Vec<u8>> {
    let messages = world.transcript.iter().filter_map(|(_, json)| Message::decode(json.as_bytes()).ok());
    let segment = |message| match message {
        Message::Relayed { site, segment } if site == *"north" => Some(segment),
        _ => None,
    };
    messages.filter_map(segment).collect()
}

fn hub_says(world: &mut World, to: usize, message: Message) {
    let hub = world.id(to, CLOUD);
    world.input(to, |node, now| node.handle_message(node.link(hub).unwrap(), message, now));
}

#[test]
fn a_hub_that_withdraws_a_network_neither_draws_nor_stops_the_traffic_of_its_link() {
    each([false, true], |widens| {
        let mut world = meshed(usual());
        let directory = world.node(NORTH).credentials().directory().clone();
        let removed = Vec::from_iter(directory.get("south").unwrap().networks());
        let added = removed.iter().filter_map(|network| network.supernet()).filter(|_| widens).collect();
        let has_route =
            |world: &World| removed.iter().all(|it| world.node(NORTH).routing().peers["cloud"].learned.contains(it));
        let before = through_hub(&world);
        hub_says(&mut world, NORTH, Message::RouteChanges { added, removed: removed.clone() });
        assert!(world.losses(NORTH, SOUTH, 3.0).is_empty() && through_hub(&world) == before && has_route(&world));

        world.sever(NORTH, SOUTH, true);
        world.until(60.0, |world| !has_route(world));
    });
}

#[test]
fn a_hub_reads_nothing_of_a_link_and_cannot_disturb_one_that_is_up() {
    let mut world = meshed(usual());
    let seen = relayed(&world);
    let holds = |text: &str| seen.iter().any(|segment| segment.windows(text.len()).any(|part| part == text.as_bytes()));
    assert!(holds("plait-direct/1") && !holds("north") && !holds("spis"));

    let (before, session, north) = (through_hub(&world), &seen[0][..4], world.node(NORTH).credentials().site().clone());
    for offset in (0..40_000_u64).step_by(4000) {
        let segment = [session, &offset.to_be_bytes(), &[0; 8], &[23; 8000]].concat();
        hub_says(&mut world, SOUTH, Message::Relayed { site: north.clone(), segment });
    }
    world.run(6.0);
    hub_says(&mut world, SOUTH, Message::Meet { site: north, attempt: 1, address: "203.0.113.9:1".parse().ok() });
    assert!(world.losses(NORTH, SOUTH, 5.0).is_empty() && through_hub(&world) == before);
}

#[test]
fn a_hub_cannot_pass_one_member_off_as_another() {
    let mut world = settled(usual());
    // Spare wants south, and the hub swaps that name for north's in both directions.
    world.tamper = Some(Box::new(|to, json| match to {
        SPARE => json.replace(r#""site":"north""#, r#""site":"south""#),
        _ => json.replace(r#""site":"south""#, r#""site":"north""#),
    }));
    world.send(SPARE, SOUTH, Traffic::udp(9));
    world.run(5.0);
    assert!(relayed(&world).len() > 1 && direct(&world, SPARE).is_none());
    assert!(why_not(&world, SPARE).contains("no good certificate for south"), "{}", why_not(&world, SPARE));
}

#[test]
fn a_member_cannot_name_the_address_to_which_another_sends() {
    let mut world = settled(usual());
    world.tamper = Some(Box::new(|to, json| match to {
        CLOUD => json.replace(r#"{"type":"meet","#, r#"{"type":"meet","address":"203.0.113.9:53","#),
        _ => json,
    }));
    meshed_again(&mut world);
    assert!(world.transcript.iter().all(|(_, json)| !json.contains("203.0.113.9")));
}

#[test]
fn a_member_that_reaches_the_other_by_a_wide_route_takes_its_direct_traffic() {
    each(["10.0.0.0/8", "10.1.0.0/16"], |route| {
        let mut world = usual();
        let hub = &mut world.sites[SOUTH].settings.peers[0];
        hub.routes.push(route.parse().unwrap());
        hub.learn.clear();
        assert!(meshed(world).losses(NORTH, SOUTH, 1.0).is_empty());
    });
}

#[test]
fn a_member_cannot_flood_another_through_the_hub() {
    let mut world = settled(usual());
    let (north, south) = (world.id(CLOUD, NORTH), world.node(SOUTH).credentials().site().clone());
    for _ in 0..500 {
        let message = Message::Relay { site: south.clone(), segment: vec![0; 8000] };
        world.input(CLOUD, |node, now| node.handle_message(node.link(north).unwrap(), message, now));
    }
    assert!((20..40).contains(&world.count("relayed")));
}

#[test]
fn a_link_goes_through_takeovers_at_either_end_with_no_hub_and_no_loss() {
    each([&[NORTH][..], &[SOUTH], &[NORTH, SOUTH], &[SOUTH, SOUTH]], |sites| {
        let mut world = meshed(usual());
        world.crash(CLOUD);
        for millis in [500, 1000, 1090, 1300] {
            let take_over = move |world: &mut World| sites.iter().for_each(|site| _ = world.take_over(*site, None));
            world.after(std::time::Duration::from_millis(millis), take_over);
        }
        let rounds = link(&world, NORTH).inbound_keys;
        assert!(
            world.losses(NORTH, SOUTH, 4.0).is_empty() && link(&world, NORTH).inbound_keys > rounds,
            "new keys follow"
        );
        assert!(world.losses(NORTH, SOUTH, 30.0).is_empty() && is_direct(&world));
    });
}
