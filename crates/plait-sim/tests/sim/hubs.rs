//! Several hubs: traffic moves to one that works, and never circles.

use std::{collections::BTreeSet, time::Duration};

use plait_core::api::Features;
use plait_sim::{CLOUD, DAY, Traffic, World};
use serde_json::json;

use crate::{
    fleet::{NORTH, SOUTH},
    setup::{assert_within, each},
};

pub const SPARE: usize = 3;

/// Managed members under `transit`, of which some are hubs. None runs yet.
pub fn network(seed: u64, members: &[&str], hubs: &[usize]) -> World {
    let mut world = World::seeded(seed, members, 90 * DAY, 90 * DAY);
    world.sites[CLOUD].settings.transit = true;
    for site in 1..world.sites.len() {
        (world.sites[site].settings.managed, world.sites[site].listens) = (true, false);
        world.link(site, "main");
    }
    hubs.iter().for_each(|hub| world.promote(*hub));
    world
}

pub fn settled(world: World) -> World {
    let mut world = world.running();
    world.run(3.0);
    world
}

fn two_hubs() -> World {
    settled(network(0, &["north", "south", "spare"], &[SPARE]))
}

/// The bytes that a hub has passed on to a member.
pub fn carried(world: &World, hub: usize, to: usize) -> u64 {
    world.peer(hub, to).channels.iter().map(|channel| channel.tx_bytes).sum()
}

#[test]
fn a_further_hub_is_used_with_no_edit_and_carries_nothing_while_the_authority_does() {
    let mut world = settled(network(0, &["north", "south", "spare"], &[]));
    world.kill(SPARE);
    world.promote(SPARE);
    world.start(SPARE);
    assert!(world.losses(NORTH, SOUTH, 3.0).is_empty());
    assert_eq!([carried(&world, SPARE, NORTH), carried(&world, SPARE, SOUTH)], [0, 0]);
    assert!([CLOUD, NORTH, SOUTH].iter().all(|site| world.carries(*site, SPARE)));
}

#[test]
fn traffic_moves_within_a_second_and_a_half_and_comes_back_with_no_loss() {
    type Fault = fn(&mut World, bool);
    let faults: [Fault; 5] = [
        |world, begins| if begins { world.crash(CLOUD) } else { world.start(CLOUD) },
        |world, begins| if begins { world.kill(CLOUD) } else { world.start(CLOUD) },
        |world, begins| world.sever(CLOUD, SOUTH, begins),
        |world, begins| world.sever(CLOUD, NORTH, begins),
        |world, begins| world.link(CLOUD, "listen").cut[plait_sim::UP] = begins,
    ];
    let one_way = Traffic { interval: Some(Duration::from_millis(100)), ..Traffic::udp(9) };
    each(faults.iter().flat_map(|fault| [(*fault, Traffic::echo(9)), (*fault, one_way)]), |(fault, traffic)| {
        let mut world = two_hubs();
        let flow = world.send(NORTH, SOUTH, traffic);
        world.run(2.0);
        world.stats(flow);
        fault(&mut world, true);
        world.run(20.0);
        assert_within(world.stats(flow).gap.as_secs_f64(), 0.0, 1.5);
        world.stop(flow);
        fault(&mut world, false);
        assert!(world.losses(NORTH, SOUTH, 8.0).is_empty());
        let before = carried(&world, SPARE, SOUTH);
        assert!(world.losses(NORTH, SOUTH, 0.5).is_empty() && carried(&world, SPARE, SOUTH) == before);
    });
}

#[test]
fn a_hub_that_has_lost_a_member_reaches_it_through_another() {
    let mut world = two_hubs();
    world.sever(CLOUD, NORTH, true);
    world.run(3.0);
    assert!(world.losses(CLOUD, NORTH, 1.0).is_empty());
}

#[test]
fn what_no_hub_can_deliver_does_not_circle_between_them() {
    let mut world = settled(network(0, &["north", "south", "spare", "third"], &[SPARE, 4]));
    let flood = Traffic { interval: Some(Duration::from_millis(1)), ..Traffic::udp(9) };
    let flows = [NORTH, CLOUD, SPARE, 4].map(|from| world.send(from, SOUTH, flood));
    world.run(1.0);
    world.crash(SOUTH);
    world.run(3.0);
    let between_hubs = |world: &World| carried(world, CLOUD, SPARE) + carried(world, SPARE, CLOUD);
    let before = between_hubs(&world);
    assert!(before > 0, "each tried the other, until it heard");
    assert!(world.measure(flows, 1.0).iter().all(|stats| stats.packets == 0));
    assert_eq!(between_hubs(&world), before);
}

#[test]
fn under_access_rules_both_directions_cross_the_same_hub() {
    let mut world = two_hubs();
    let rules = json!([{"from": ["site:north"], "to": ["site:south"], "allow": ["udp/9"]}]);
    world.declare(|declared| declared.access = serde_json::from_value(rules).unwrap());
    world.sever(CLOUD, SOUTH, true);
    world.run(3.0);
    let flows = [(NORTH, SOUTH), (SOUTH, NORTH)].map(|(from, to)| world.send(from, to, Traffic::echo(9)));
    world.run(1.0);
    assert_eq!(world.lost(flows[0]), 0);
    assert_eq!(world.stats(flows[1]).packets, 0);
}

#[test]
fn a_further_hub_passes_on_a_revocation_and_serves_a_member_that_restarts_without_the_authority() {
    let mut world = settled(network(0, &["north", "south", "spare", "west"], &[SPARE]));
    world.sever(CLOUD, NORTH, true);
    world.revoke("west", None);
    world.run(1.0);
    assert_eq!(world.node(NORTH).credentials().revocations(), world.node(CLOUD).credentials().revocations());
    assert!(world.node(SPARE).id("west").is_none());
    world.crash(CLOUD);
    for site in [NORTH, SPARE] {
        world.kill(site);
        world.start(site);
    }
    world.run(3.0);
    assert!(world.losses(NORTH, SOUTH, 1.0).is_empty());
}

#[test]
fn a_member_of_the_first_release_stays_on_the_authority_and_is_reached_there() {
    let mut world = network(0, &["north", "south", "spare"], &[SPARE]);
    (world.sites[SOUTH].features, world.sites[SOUTH].settings.managed) = (Features::default(), false);
    let mut world = settled(world);
    assert!(world.node(SPARE).id("south").is_none());
    assert!(world.losses(NORTH, SOUTH, 1.0).is_empty() && world.losses(SPARE, SOUTH, 1.0).is_empty());
}

#[test]
fn any_two_of_fifty_sites_that_a_working_hub_joins_reach_each_other_within_three_seconds() {
    const HUBS: [usize; 3] = [CLOUD, 1, 2];
    const SITES: usize = 53;
    let names: Vec<_> = (1..SITES).map(|number| format!("site{number}")).collect();
    let mut world = network(7, &Vec::from_iter(names.iter().map(String::as_str)), &HUBS[1..]);
    for site in 0..SITES {
        world.link(site, "main").set(|shape| shape.delay = Duration::from_micros(5000 + 700 * site as u64));
    }
    let mut world = settled(world);
    let (mut severed, mut tried) = (BTreeSet::new(), [0, 0]);
    for round in 0..25 {
        let hub = HUBS[world.random.usize(..3)];
        match (world.sites[hub].is_running(), world.random.u8(..4)) {
            (false, _) => world.start(hub),
            (true, 0) => world.crash(hub),
            (true, 1) => world.kill(hub),
            (true, _) => {}
        }
        for _ in 0..15 {
            let pair = (HUBS[world.random.usize(..3)], world.random.usize(3..SITES));
            let is_severed = !severed.remove(&pair) && severed.insert(pair);
            world.sever(pair.0, pair.1, is_severed);
        }
        world.run(3.0);
        let joins = |world: &World, hub: usize, pair: [usize; 2]| {
            world.sites[hub].is_running() && pair.iter().all(|site| !severed.contains(&(hub, *site)))
        };
        let step = world.random.usize(1..50);
        let pairs = (0..50).map(|member| [3 + member, 3 + (member + step) % 50]);
        let flows: Vec<_> = pairs.map(|pair| (pair, world.send(pair[0], pair[1], Traffic::echo(9)))).collect();
        world.run(0.05);
        flows.iter().for_each(|(_, flow)| world.stop(*flow));
        world.run(0.5);
        for (pair, flow) in flows {
            let is_joined = HUBS.iter().any(|hub| joins(&world, *hub, pair));
            let links = || {
                let hubs = HUBS.iter().filter(|hub| joins(&world, **hub, pair));
                Vec::from_iter(
                    hubs.flat_map(|hub| pair.map(|site| world.report(site, *hub)))
                        .map(|it| (it.name, it.reachable, it.last_error)),
                )
            };
            assert!(world.missing(flow).is_empty() || !is_joined, "round {round}: {pair:?}: {:?}", links());
            tried[usize::from(is_joined)] += 1;
        }
    }
    assert!(tried[0] > 50 && tried[1] > 500, "{tried:?}");
}

#[test]
fn a_takeover_of_any_site_keeps_traffic_on_the_hub_that_works() {
    each([CLOUD, NORTH, SOUTH, SPARE], |site| {
        let mut world = two_hubs();
        world.sever(CLOUD, SOUTH, true);
        world.run(3.0);
        world.after(Duration::from_millis(500), move |world| _ = world.take_over(site, None));
        assert!(world.losses(NORTH, SOUTH, 4.0).is_empty());
    });
}

#[test]
fn a_takeover_of_any_site_moves_no_traffic_to_the_spare() {
    each([CLOUD, NORTH, SOUTH, SPARE], |site| {
        let mut world = two_hubs();
        // The spare is then the first to link again.
        world.sites[site].settings.peers.reverse();
        world.after(Duration::from_millis(500), move |world| _ = world.take_over(site, None));
        assert!(world.losses(NORTH, SOUTH, 4.0).is_empty());
        assert_eq!([carried(&world, SPARE, NORTH), carried(&world, SPARE, SOUTH)], [0, 0]);
    });
}
