//! The network as the authority runs it.

use std::{collections::BTreeSet, time::Duration};

use ipnet::IpNet;
use plait_control::settings::Unconfirmed;
use plait_pki::{Declared, Terms, Versions};
use plait_sim::{CLOUD, DAY, OFFICE, UP, World, path};

use crate::{
    fleet::{NORTH, SOUTH},
    setup::assert_within,
};

pub fn managed(mut world: World) -> World {
    world.sites.iter_mut().skip(1).for_each(|site| site.settings.managed = true);
    world.running()
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn routes(world: &World, site: usize) -> BTreeSet<IpNet> {
    world.ledger(site).site.routing.routes.iter().map(|route| route.network).collect()
}

fn versions(world: &World, site: usize) -> Versions {
    world.node(site).credentials().documents().versions()
}

fn set_endpoints(world: &mut World, endpoints: &[&str]) {
    let endpoints = endpoints.iter().map(|endpoint| endpoint.to_string()).collect();
    world.declare(|declared| declared.sites.0.get_mut("cloud").unwrap().endpoints = endpoints);
    world.run(1.0);
}

fn restart(world: &mut World, site: usize) {
    world.kill(site);
    world.start(site);
}

#[test]
fn a_network_moves_between_sites_though_their_files_still_list_it() {
    let mut world = World::new(&["north", "south"]);
    let moving = net("172.16.0.0/24");
    world.sites[CLOUD].settings.transit = true;
    world.sites[NORTH].settings.peers[0].learn.push(moving);
    world.sites[NORTH].settings.local.push(moving);
    world.sites[CLOUD].settings.peers[0].routes.push(moving);
    let mut world = managed(world);
    let rounds = world.count("offer");
    world.reload(CLOUD, |cloud| {
        cloud.settings.peers[0].routes.pop();
        cloud.settings.peers[1].routes.push(moving);
    });
    assert!(world.losses(NORTH, CLOUD, 3.0).is_empty());
    assert!(world.ledger(SOUTH).site.routing.local.contains(&moving));
    assert!(!world.ledger(NORTH).site.routing.local.contains(&moving) && routes(&world, NORTH).contains(&moving));
    assert_eq!(world.count("offer"), rounds, "nothing is rekeyed");
}

#[test]
fn a_site_that_is_not_managed_keeps_to_its_file_and_says_what_it_lacks() {
    let mut world = World::pair();
    let (theirs, ours) = (net("172.16.0.0/24"), net("172.17.0.0/24"));
    world.reload(CLOUD, |cloud| {
        cloud.settings.local.push(theirs);
        cloud.settings.peers[0].routes.push(ours);
    });
    world.run(1.0);
    assert!(!routes(&world, OFFICE).contains(&theirs) && !world.ledger(OFFICE).site.routing.local.contains(&ours));
    assert_eq!(world.node(OFFICE).report().unfollowed, [ours, theirs]);
    assert_eq!((world.report(CLOUD, OFFICE).managed, world.report(CLOUD, OFFICE).departs), (Some(false), true));
    world.reload(OFFICE, |office| office.settings.managed = true);
    assert!(routes(&world, OFFICE).contains(&theirs) && world.ledger(OFFICE).site.routing.local.contains(&ours));
}

#[test]
fn a_member_that_was_away_catches_up_through_any_peer_and_is_sent_only_the_change() {
    let names: Vec<_> = (0..12).map(|number| format!("branch{number}")).collect();
    let mut world = World::new(&Vec::from_iter(names.iter().map(String::as_str)));
    world.list(NORTH, SOUTH, true);
    world.list(SOUTH, NORTH, false);
    let mut world = managed(world);
    world.kill(NORTH);
    world.run(0.1);
    world.transcript.clear();
    world.reload(CLOUD, |cloud| cloud.settings.peers[1].routes.push(net("172.16.0.0/24")));
    world.run(1.0);
    world.kill(CLOUD);
    world.start(NORTH);
    world.run(1.0);
    assert!(world.report(NORTH, SOUTH).routes.contains(&net("172.16.0.0/24")));
    let sent: Vec<_> = world.transcript.iter().filter(|(_, json)| json.contains(r#""type":"documents""#)).collect();
    assert_eq!(sent.len(), 12);
    assert!(sent.iter().all(|(_, json)| json.contains("branch1\"") && !json.contains("branch5")), "{sent:?}");
}

#[test]
fn members_follow_a_restored_authority_whose_history_differs() {
    for edits_before_linking in [false, true] {
        let mut world = managed(World::new(&["office"]));
        let restored = world.clone_site(CLOUD);
        world.reload(CLOUD, |cloud| cloud.settings.peers[0].routes.push(net("172.16.0.0/24")));
        world.run(5.0);
        world.kill(CLOUD);
        let (store, settings) = (world.sites[restored].store.clone(), world.sites[restored].settings.clone());
        (world.sites[CLOUD].store, world.sites[CLOUD].settings) = (store, settings);
        if edits_before_linking {
            world.sites[CLOUD].settings.local.push(net("172.17.0.0/24"));
        }
        world.start(CLOUD);
        world.run(3.0);
        assert_eq!(versions(&world, OFFICE), versions(&world, CLOUD));
        assert_eq!(world.ledger(OFFICE).site.routing.local, world.sites[OFFICE].settings.local);
        assert_eq!(world.count("resend"), 1);
    }
}

#[test]
fn a_member_moves_to_the_hubs_new_endpoint_with_no_loss_and_finds_it_after_a_restart() {
    let mut world = managed(World::new(&["office"]));
    let (old, address) = (path("main", CLOUD).endpoint, "192.0.2.0:7443".parse().unwrap());
    world.names.insert("new.test:7443".into(), vec![address]);
    set_endpoints(&mut world, &[&old]);
    world.declare(|declared| declared.sites.0.get_mut("cloud").unwrap().endpoints = vec!["new.test:7443".into()]);
    assert!(world.losses(OFFICE, CLOUD, 3.0).is_empty());
    assert_eq!(world.dials.last().unwrap().path.endpoint, "new.test:7443");
    assert_eq!(world.report(OFFICE, CLOUD).former_endpoint, None);
    world.dials.clear();
    restart(&mut world, OFFICE);
    world.run(1.0);
    assert!(world.carries(OFFICE, CLOUD) && world.dials.iter().all(|dial| dial.path.endpoint != old));
}

#[test]
fn endpoints_that_lead_nowhere_cut_nobody_off() {
    let mut world = managed(World::new(&["office"]));
    let good = path("main", CLOUD).endpoint;
    world.black_holes.insert("203.0.113.1:7443".parse().unwrap());
    for endpoint in [&good, "203.0.113.1:7443", "typo.test:7443", "203.0.113.2:7443"] {
        set_endpoints(&mut world, &[endpoint]);
        assert!(world.losses(OFFICE, CLOUD, 2.0).is_empty(), "{endpoint}");
    }
    restart(&mut world, OFFICE);
    world.run(3.0);
    assert!(world.losses(OFFICE, CLOUD, 30.0).is_empty());
    assert_eq!(world.report(OFFICE, CLOUD).former_endpoint, Some(good));
}

#[test]
fn a_path_with_an_endpoint_of_its_own_keeps_it() {
    let mut world = World::new(&["office"]);
    world.sites[OFFICE].settings.peers[0].paths[0].endpoint = "private.test:7443".into();
    world.names.insert("private.test:7443".into(), vec!["192.0.2.0:7443".parse().unwrap()]);
    let mut world = managed(world);
    set_endpoints(&mut world, &["a.test:7443"]);
    set_endpoints(&mut world, &[&path("main", CLOUD).endpoint]);
    restart(&mut world, OFFICE);
    world.run(5.0);
    assert!(world.dials.iter().all(|dial| dial.path.endpoint == "private.test:7443"));
}

/// Runs while the office's uplink depends on a host in `needed`, so that it sends nothing while that is guarded.
/// Returns the seconds for which it was cut off.
fn run_depending_on(world: &mut World, needed: IpNet, seconds: u32) -> f64 {
    let mut cut_off = 0;
    for _ in 0..seconds * 4 {
        let is_captured = world.node(OFFICE).routing().networks().covers(needed);
        world.link(OFFICE, "main").cut[UP] = is_captured;
        cut_off += u32::from(is_captured);
        world.run(0.25);
    }
    f64::from(cut_off) / 4.0
}

#[test]
fn a_route_that_cuts_a_member_off_is_taken_back_there() {
    let mut world = World::new(&["office"]);
    world.sites[CLOUD].settings.transit = true;
    let (mut world, needed, harmless) = (managed(world), net("10.77.0.0/24"), net("10.78.0.0/24"));
    world.reload(CLOUD, |cloud| cloud.settings.local.push(needed));
    assert_within(run_depending_on(&mut world, needed, 40), 15.0, 17.0);
    assert!(world.carries(OFFICE, CLOUD) && world.node(OFFICE).report().taken_back);
    assert_eq!(world.node(OFFICE).routing().unconfirmed, Unconfirmed { networks: vec![needed], withdrawn: true });

    restart(&mut world, OFFICE);
    // Three tries, and no more.
    assert_within(run_depending_on(&mut world, needed, 600), 45.0, 51.0);
    assert!(world.carries(OFFICE, CLOUD));

    world.reload(CLOUD, |cloud| *cloud.settings.local.last_mut().unwrap() = harmless);
    assert_eq!(run_depending_on(&mut world, needed, 60), 0.0);
    assert!(routes(&world, OFFICE).contains(&harmless) && !world.node(OFFICE).report().taken_back);
}

#[test]
fn a_route_is_not_given_up_just_because_the_hub_is_away() {
    let added = net("172.16.0.0/24");
    for (hub_stays, most_seconds_without) in [(2.0, 0), (0.5, 70)] {
        let mut world = managed(World::new(&["office"]));
        world.reload(CLOUD, |cloud| cloud.settings.local.push(added));
        world.run(hub_stays);
        world.crash(CLOUD);
        let without = (0..600).filter(|_| (world.run(1.0), !routes(&world, OFFICE).contains(&added)).1).count();
        assert!(without <= most_seconds_without, "{without} s");
        world.start(CLOUD);
        world.run(120.0);
        assert!(routes(&world, OFFICE).contains(&added) && !world.node(OFFICE).report().taken_back);
    }
}

#[test]
fn an_ephemeral_site_is_removed_once_it_has_been_away_for_its_time() {
    let mut world = World::new(&[]).running();
    let [brief, lasting] = [Some(600), None].map(|ephemeral| {
        let terms = Terms { ephemeral, routes_within: vec![net("10.0.0.0/8")], ..Terms::default() };
        world.command(|authority, now| {
            authority.invite_group(&terms, &["cloud:7443".into()], Duration::from_secs(DAY), now)
        })
    });
    let sites =
        [(&brief, "steady"), (&brief, "crashed"), (&lasting, "kept")].map(|(token, name)| world.join_with(token, name));
    world.join_with(&brief, "unborn");
    sites.into_iter().for_each(|site| world.start(site));
    world.run(500.0);
    assert!(sites.into_iter().all(|site| world.carries(site, CLOUD)));
    world.link(CLOUD, "listen").cut();
    world.run(700.0);
    world.link(CLOUD, "listen").mend();
    world.run(60.0);
    assert!(sites.into_iter().all(|site| world.carries(site, CLOUD)), "the hub's own outage is nobody's absence");
    sites[1..].iter().for_each(|site| world.crash(*site));
    let peers = |world: &World| Vec::from_iter(world.node(CLOUD).report().peers.into_iter().map(|peer| peer.name));
    world.run(590.0);
    assert_eq!(peers(&world), ["crashed", "kept", "steady"]);
    world.run(30.0);
    assert_eq!(peers(&world), ["kept", "steady"]);
    world.start(sites[1]);
    world.run(5.0);
    assert!(!world.report(sites[1], CLOUD).reachable && world.carries(sites[0], CLOUD));
}

fn edit(world: &mut World) {
    let (member, network) = (world.random.usize(..world.sites.len() - 1), world.random.u8(..));
    let (route, name) = (net(&format!("172.16.{network}.0/24")), world.sites[member + 1].name.clone());
    let tag = |declared: &mut Declared| {
        let (tags, tag) = (&mut declared.sites.0.get_mut(&*name).unwrap().tags, "branch".parse().unwrap());
        _ = tags.remove(&tag) || tags.insert(tag);
    };
    let rule = serde_json::json!({"from": ["tag:branch"], "to": ["site:cloud"], "allow": [format!("udp/{}", u16::from(network) + 1)]});
    match world.random.u8(..4) {
        0 => world.declare(tag),
        1 => world.declare(|declared| declared.access = vec![serde_json::from_value(rule).unwrap()]),
        choice => world.reload(CLOUD, |cloud| {
            let settings = &mut cloud.settings;
            let lists = settings.peers.iter_mut().map(|peer| &mut peer.routes).chain([&mut settings.local]);
            lists.for_each(|routes| routes.retain(|known| *known != route));
            if choice == 2 { &mut settings.local } else { &mut settings.peers[member].routes }.push(route);
        }),
    }
}

#[test]
fn two_hundred_members_reach_the_authoritys_state_through_any_faults_and_never_go_back() {
    const MEMBERS: usize = 200;
    let names: Vec<_> = (1..=MEMBERS).map(|number| format!("m{number}")).collect();
    let mut world = World::seeded(16, &Vec::from_iter(names.iter().map(String::as_str)), 90 * DAY, 90 * DAY);
    // Some pairs also peer directly, over a link of their own.
    for site in (1..MEMBERS).step_by(5) {
        world.list(site, site + 1, true);
        world.sites[site].settings.peers[1].paths = vec![path("side", site + 1)];
        world.list(site + 1, site, false);
    }
    for site in 0..=MEMBERS {
        world.sites[site].settings.managed = true;
        world.start(site);
        world.run(0.005);
    }
    let mut seen = vec![Versions::new(); MEMBERS + 1];
    let mut watch = |world: &mut World, seconds| {
        world.run(seconds);
        for site in (0..=MEMBERS).filter(|site| world.sites[*site].is_running()) {
            let now = versions(world, site);
            assert!(seen[site].iter().all(|(kind, number)| now[kind] >= *number), "site {site} went back");
            seen[site] = now;
        }
    };
    for step in 0..24 {
        for _ in 0..12 {
            let site = world.random.usize(1..=MEMBERS);
            match world.random.u8(..4) {
                _ if !world.sites[site].is_running() => world.start(site),
                0 => world.kill(site),
                1 => world.crash(site),
                _ => world.link(site, "main").cut = [world.random.bool(), world.random.bool()],
            }
        }
        if step % 2 == 0 {
            edit(&mut world);
        }
        // Often before the edit has reached everyone.
        let pause = world.random.f64().powi(3);
        watch(&mut world, pause);
        if step == 12 {
            restart(&mut world, CLOUD);
        }
    }
    for site in 1..=MEMBERS {
        world.link(site, "main").mend();
        if !world.sites[site].is_running() {
            world.start(site);
        }
    }
    let is_level = |world: &World| (1..=MEMBERS).all(|site| versions(world, site) == versions(world, CLOUD));
    let seconds = (0..60).take_while(|_| (watch(&mut world, 1.0), !is_level(&world)).1).count();
    assert!(seconds < 60, "some member is still behind");
    let hub = world.sites[CLOUD].settings.clone();
    for (site, peer) in (1..).zip(&hub.peers) {
        let sorted = |networks: &[IpNet]| BTreeSet::from_iter(networks.iter().copied());
        assert_eq!(sorted(&world.ledger(site).site.routing.local), sorted(&peer.routes), "site {site}");
        assert_eq!(sorted(&world.report(site, CLOUD).routes), sorted(&hub.local), "site {site}");
    }
}
