//! More than two sites, and the years after the first day.

use std::process::Command;

use plait_control::failure::{LinkFailureKind, RefusalKind, Unavailable};

use plait_core::{api::Event, policy::route::PeerId};
use plait_sim::{CLOUD, DAY, OFFICE, World};

pub const NORTH: usize = 1;
pub const SOUTH: usize = 2;
const YEAR: i64 = 365 * DAY as i64;

/// North and south also peer directly.
pub fn triangle() -> World {
    let mut world = World::new(&["north", "south"]);
    world.list(NORTH, SOUTH, true);
    world.list(SOUTH, NORTH, false);
    world.running()
}

fn learned(world: &World, site: usize) -> Vec<String> {
    world.report(site, CLOUD).learned.iter().map(ToString::to_string).collect()
}

#[test]
fn a_transit_hub_announces_each_branch_to_the_others_until_it_is_revoked() {
    let mut world = World::new(&["north", "south"]).running();
    assert!(learned(&world, NORTH).is_empty());
    world.reload(CLOUD, |cloud| cloud.settings.transit = true);
    world.enrol("west", false);
    world.reload(CLOUD, |_| ());
    world.run(0.1);
    assert_eq!(learned(&world, NORTH), ["10.2.0.0/16", "10.3.0.0/16"]);
    world.revoke("south", None);
    world.run(0.1);
    world.kill(CLOUD);
    world.run(5.0);
    assert_eq!(learned(&world, NORTH), ["10.3.0.0/16"], "routes outlive the link, so that nothing leaks");
}

#[test]
fn a_learnt_route_stands_behind_a_direct_one() {
    let mut world = triangle();
    world.reload(CLOUD, |cloud| cloud.settings.transit = true);
    world.run(0.1);
    let mut routes = world.ledger(NORTH).site.routing.routes.clone();
    routes.retain(|route| route.network == world.sites[SOUTH].settings.local[0]);
    routes.sort_by_key(|route| route.preference);
    let peers: Vec<_> = routes.iter().map(|route| route.peer).collect();
    assert_eq!(peers, [world.id(NORTH, SOUTH), world.id(NORTH, CLOUD)]);
}

#[test]
fn direct_peers_rekey_and_restart_while_the_authority_is_down() {
    let mut world = triangle();
    world.kill(CLOUD);
    world.run(1300.0);
    world.kill(SOUTH);
    world.start(SOUTH);
    world.run(1.0);
    assert!(world.carries(NORTH, SOUTH));
}

#[test]
fn a_new_channel_reaches_direct_peers_with_no_loss() {
    let mut world = triangle();
    world.set_table(r#"[{"name": "voice", "match": ["udp/5060"]}, {"name": "data"}]"#);
    assert!(world.losses(NORTH, SOUTH, 2.0).is_empty());
    assert!(world.channel(NORTH, SOUTH, "voice").keyed);
}

#[test]
fn a_site_cut_off_from_the_authority_gets_the_table_and_revocations_from_a_peer() {
    let mut world = World::new(&["north", "south", "west"]);
    for other in [NORTH, 3] {
        world.list(other, SOUTH, true);
        world.list(SOUTH, other, false);
    }
    world.sites[SOUTH].settings.peers[0].paths = vec![plait_sim::path("dead", CLOUD)];
    world.link(SOUTH, "dead").cut();
    let mut world = world.running();
    world.set_table(r#"[{"name": "voice", "match": ["udp/5060"]}, {"name": "data"}]"#);
    world.revoke("west", None);
    world.run(0.5);
    assert!(world.peer(SOUTH, 3).inbound_keys == 0 && world.report(SOUTH, 3).revoked);
    world.run(11.0);
    assert_eq!(world.losses(NORTH, SOUTH, 1.0), [5060], "it has no certificate for that, and nothing falls through");
}

#[test]
fn revocation_drops_keys_and_streams_at_once_and_survives_restarts() {
    let mut world = World::pair();
    let id = world.id(CLOUD, OFFICE);
    let stream = world.node(CLOUD).admit(id, "data").unwrap().cancelled;
    world.revoke("office", None);
    assert!(stream.is_cancelled() && world.peer(CLOUD, OFFICE).inbound_keys == 0);
    assert!(matches!(world.node(CLOUD).admit(id, "data"), Err(Unavailable::Permanent(_))));
    for site in [CLOUD, OFFICE] {
        world.run(1.0);
        world.kill(site);
        world.start(site);
    }
    world.run(20.0);
    assert!(world.peer(CLOUD, OFFICE).inbound_keys == 0 && world.report(CLOUD, OFFICE).revoked);
    assert_eq!(world.report(OFFICE, CLOUD).refused["data"].kind, RefusalKind::Revoked, "it was told");
}

#[test]
fn a_revocation_at_any_moment_of_a_round_leaves_no_key() {
    for milliseconds in (0..=120).step_by(20) {
        let mut world = World::pair();
        world.set_table(r#"[{"name": "ops", "match": ["udp/53", "udp/123"]}, {"name": "data"}]"#);
        world.run(0.04 + f64::from(milliseconds) / 1000.0);
        world.revoke("office", Some("data"));
        for _ in 0..50 {
            assert!(!world.channel(CLOUD, OFFICE, "data").keyed, "at {milliseconds} ms");
            world.run(0.01);
        }
        assert_eq!(world.losses(CLOUD, OFFICE, 0.1), [5060, 9]);
    }
}

#[test]
fn a_revoked_channel_is_not_issued_again_or_asked_for_in_a_loop() {
    let mut world = World::with_lifetime(&["office"], 30, 60).running();
    world.revoke("office", Some("data"));
    world.run(65.0);
    assert_eq!(world.losses(CLOUD, OFFICE, 1.0), [5060, 9]);
    assert_eq!(world.count("renew"), 6);
    for site in [CLOUD, OFFICE] {
        assert_eq!(world.report(site, 1 - site).refused["data"].kind, RefusalKind::Revoked);
    }
}

#[test]
fn a_channels_revocation_is_undone_even_after_its_certificate_has_expired() {
    for seconds in [1.0, 40.0] {
        let mut world = World::with_lifetime(&["north", "south"], 30, 60);
        world.list(NORTH, SOUTH, true);
        world.list(SOUTH, NORTH, false);
        let mut world = world.running();
        world.revoke("north", Some("data"));
        world.run(seconds);
        assert_eq!(world.losses(NORTH, SOUTH, 0.1), [5060, 9]);
        assert!(world.sites[CLOUD].store.authority().unrevoke("north", "data", world.now(CLOUD).wall).unwrap());
        world.reload(CLOUD, |_| ());
        world.run(1.0);
        assert!(world.carries(NORTH, CLOUD) && world.carries(NORTH, SOUTH), "after {seconds} s");
    }
}

#[test]
fn a_replaced_gateway_takes_over_and_the_old_one_stays_out() {
    let mut world = World::pair();
    let new = world.enrol("office", true);
    let lan = world.sites[new].settings.local.clone();
    world.reload(CLOUD, |cloud| cloud.settings.peers[0].routes = lan);
    world.start(new);
    world.run(1.0);
    assert!(world.losses(CLOUD, new, 12.0).is_empty() && !world.report(CLOUD, new).revoked);
    assert!(!world.report(OFFICE, CLOUD).reachable);
}

#[test]
fn renewal_loses_nothing_and_ends_no_stream_whoever_dials() {
    for authority_dials in [false, true] {
        let mut world = World::with_lifetime(&["office"], 6, 60);
        if authority_dials {
            world.sites[OFFICE].settings.peers[0].paths.clear();
            world.sites[CLOUD].settings.peers[0].paths.push(plait_sim::path("main", OFFICE));
        }
        let mut world = world.running();
        let stream = world.node(CLOUD).admit(world.id(CLOUD, OFFICE), "data").unwrap().cancelled;
        assert!(world.losses(CLOUD, OFFICE, 15.0).is_empty() && !stream.is_cancelled());

        for site in [OFFICE, CLOUD] {
            world.kill(site);
            world.run(20.0);
            world.start(site);
            world.run(3.0);
            assert!(world.carries(CLOUD, OFFICE), "after site {site}'s outage");
        }
    }
}

#[test]
fn keys_die_with_their_certificates_and_past_the_grace_a_site_stays_out() {
    let mut world = World::with_lifetime(&["office"], 30, 30).running();
    world.link(OFFICE, "main").blocks_tcp = true;
    world.run(31.0);
    assert!(world.peer(CLOUD, OFFICE).inbound_keys == 0);
    world.run(30.0);
    world.link(OFFICE, "main").blocks_tcp = false;
    world.run(60.0);
    assert!(world.peer(CLOUD, OFFICE).inbound_keys == 0);
    let failure = world.report(OFFICE, CLOUD).last_error.unwrap();
    assert!(failure.kind == LinkFailureKind::Certificate && failure.message.contains("expired"));
}

#[test]
fn a_clock_that_is_wrong_at_boot_does_no_lasting_harm() {
    for (site, skew) in [
        (OFFICE, -50 * YEAR),
        (OFFICE, YEAR),
        (CLOUD, -YEAR),
        (CLOUD, YEAR),
        (CLOUD, 3600),
        (CLOUD, -60 * YEAR),
        (CLOUD, 70 * YEAR),
    ] {
        let mut world = World::new(&["office"]);
        world.sites[site].skew = skew;
        let mut world = world.running();
        world.run(120.0);
        world.sites[site].skew = 0;
        world.run(12.0);
        assert!(world.carries(CLOUD, OFFICE), "site {site}, {skew} s: {:?}", world.report(OFFICE, CLOUD));
    }
}

#[test]
fn a_skewed_clock_is_measured_and_causes_no_storm_of_renewals() {
    let mut world = World::new(&["office"]);
    world.sites[OFFICE].skew = 2 * DAY as i64;
    let mut world = world.running();
    world.run(1000.0);
    assert!(world.carries(CLOUD, OFFICE) && world.count("renew") <= 11, "{}", world.count("renew"));
    assert_eq!((world.report(CLOUD, OFFICE).skew_ms.unwrap() + 500) / 1000, 2 * DAY as i64);
    world.sites[OFFICE].skew = 0;
    world.run(2.0);
    assert!(world.report(CLOUD, OFFICE).skew_ms.unwrap().abs() < 100);
}

#[test]
fn a_restored_authority_is_obeyed_and_takes_back_the_revocations_it_forgot() {
    let mut world = World::new(&["north", "south"]).running();
    let (folder, network) = (world.sites[CLOUD].store.folder().to_owned(), world.sites[CLOUD].network.clone());
    let backup = folder.with_extension("backup");
    assert!(Command::new("cp").arg("-a").args([&folder, &backup]).status().unwrap().success());
    world.set_table(r#"[{"name": "data"}]"#);
    world.revoke("south", None);
    world.run(1.0);

    world.kill(CLOUD);
    std::fs::remove_dir_all(&folder).unwrap();
    std::fs::rename(backup, folder).unwrap();
    world.sites[CLOUD].network = network;
    world.start(CLOUD);
    world.run(12.0);
    assert!(world.carries(CLOUD, NORTH) && world.keyed(NORTH, CLOUD).len() == 2);
    assert!(world.report(CLOUD, SOUTH).revoked && world.peer(CLOUD, SOUTH).inbound_keys == 0);
}

#[test]
fn a_member_is_back_as_soon_as_a_hubs_clock_that_was_set_back_is_right_again() {
    // The shorter time lies between two of the hub's own looks at the clock.
    for seconds in [0.6, 3.0] {
        let mut world = World::pair();
        world.run(0.1);
        world.sites[CLOUD].skew = -3600;
        world.input(CLOUD, |node, now| {
            node.handle_event(Event::RekeyDue { peer: PeerId(1), channel: "data".into() }, now)
        });
        world.run(seconds);
        world.sites[CLOUD].skew = 0;
        world.run(2.0);
        assert!(world.carries(CLOUD, OFFICE), "after {seconds} s");
    }
}

#[test]
fn a_hubs_clock_may_be_put_right_at_any_moment_of_a_handshake() {
    for ms in (5..200).step_by(15) {
        let mut world = World::pair();
        world.sites[CLOUD].skew = -3600;
        world.kill(OFFICE);
        world.start(OFFICE);
        world.run(f64::from(ms) / 1000.0);
        world.sites[CLOUD].skew = 0;
        world.run(2.0);
        assert!(world.carries(CLOUD, OFFICE), "after {ms} ms");
    }
}

#[test]
fn a_renewal_while_every_clock_is_far_behind_locks_nobody_out() {
    let mut world = World::pair();
    world.sites.iter_mut().for_each(|site| site.skew = -YEAR);
    world.run(10.0);
    assert!(world.count("granted") > 0);
    world.sites.iter_mut().for_each(|site| site.skew = 0);
    world.run(5.0);
    assert!(world.carries(CLOUD, OFFICE));
}
