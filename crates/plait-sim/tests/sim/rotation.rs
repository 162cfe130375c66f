//! A change of CA, under traffic.

use std::time::Duration;

use plait_core::api::Features;
use plait_pki::{CompanyCa, CompanyKey};
use plait_sim::{CLOUD, DAY, OFFICE, World};

use crate::fleet::{NORTH, SOUTH, triangle};

/// Tries to retire the old CA, and returns the sites that are in the way.
fn retire(world: &mut World) -> Vec<String> {
    let rotation = world.command(|authority, now| authority.retire(now)).expect("there are two CAs");
    rotation.sites.iter().map(ToString::to_string).collect()
}

fn trusted(world: &World, site: usize) -> String {
    std::fs::read_to_string(world.sites[site].store.folder().join("trust.pem")).unwrap()
}

/// Starts to move to a company's CA that lasts this many seconds.
fn rotate_to_company(world: &mut World, lifetime: u64) {
    let (mut params, key) = (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    let now = world.now(CLOUD).wall;
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
    (params.not_before, params.not_after) = (now.into(), (now + Duration::from_secs(lifetime)).into());
    let chain = [params.self_signed(&key).unwrap().der().clone()];
    let key = CompanyKey::File(key.serialize_der().try_into().unwrap());
    let ca = CompanyCa::new(&chain, &key, &world.sites[CLOUD].store, now).unwrap();
    world.command(|authority, now| authority.rotate_to(&ca, now));
}

#[test]
fn moving_to_a_companys_ca_and_to_its_next_loses_no_packet_and_no_sleeper() {
    let mut world = triangle();
    for _ in 0..2 {
        world.kill(NORTH);
        let flow = world.send(CLOUD, SOUTH, plait_sim::Traffic::udp(9));
        rotate_to_company(&mut world, 400 * DAY);
        world.run(5.0);
        assert_eq!((retire(&mut world), world.lost(flow)), (vec!["north".to_owned()], 0));
        world.kill(CLOUD);
        world.start(NORTH);
        world.run(1.0);
        assert!(world.carries(NORTH, SOUTH));
        world.start(CLOUD);
        world.run(5.0);
        assert!(retire(&mut world).is_empty());
        assert!(world.losses(NORTH, SOUTH, 30.0).is_empty());
        assert_eq!(trusted(&world, NORTH), trusted(&world, CLOUD));
    }
}

#[test]
fn a_companys_ca_runs_out_quietly_and_the_next_brings_the_members_back() {
    let mut world = World::pair();
    rotate_to_company(&mut world, 600);
    world.run(5.0);
    assert!(retire(&mut world).is_empty());
    let before = world.count("renew");
    world.run(580.0);
    assert!(before > 0 && world.count("renew") <= before + 1 && world.carries(OFFICE, CLOUD));
    world.run(60.0);
    assert!(!world.carries(OFFICE, CLOUD));
    rotate_to_company(&mut world, 400 * DAY);
    world.until(120.0, |world| world.carries(OFFICE, CLOUD));
}

#[test]
fn two_rotations_lose_no_packet_on_any_link() {
    let mut world = triangle();
    for _ in 0..2 {
        let before = trusted(&world, CLOUD);
        let flows = [(NORTH, CLOUD), (CLOUD, SOUTH), (NORTH, SOUTH), (SOUTH, NORTH)];
        let flows = flows.map(|(from, to)| world.send(from, to, plait_sim::Traffic::udp(9)));
        assert!(world.command(|authority, now| authority.rotate(now)));
        assert_eq!(retire(&mut world), ["north", "south"]);
        world.run(3.0);
        assert!(retire(&mut world).is_empty());
        world.run(30.0);
        assert_eq!(flows.map(|flow| world.lost(flow)), [0; 4]);
        let after = trusted(&world, CLOUD);
        assert!(!after.contains(&before) && [NORTH, SOUTH].iter().all(|site| trusted(&world, *site) == after));
    }
}

#[test]
fn a_site_that_slept_through_it_links_with_a_peer_that_has_moved_and_then_moves() {
    let mut world = triangle();
    world.kill(NORTH);
    world.command(|authority, now| authority.rotate(now));
    world.run(5.0);
    assert_eq!(retire(&mut world), ["north"]);
    world.kill(CLOUD);
    world.start(NORTH);
    world.run(1.0);
    assert!(world.carries(NORTH, SOUTH));

    // South has moved, and misses the end.
    world.kill(SOUTH);
    world.start(CLOUD);
    world.run(5.0);
    assert!(retire(&mut world).is_empty());
    world.run(1.0);
    world.start(SOUTH);
    world.run(2.0);
    assert!(world.carries(SOUTH, CLOUD) && world.carries(SOUTH, NORTH));
    assert_eq!(trusted(&world, SOUTH), trusted(&world, CLOUD));
}

#[test]
fn a_member_has_not_moved_until_its_disk_has_the_new_ca() {
    let mut world = World::pair();
    world.sites[OFFICE].set_disk_full(true);
    world.command(|authority, now| authority.rotate(now));
    assert!(world.losses(OFFICE, CLOUD, 10.0).is_empty());
    assert_eq!(retire(&mut world), ["office"]);
    world.sites[OFFICE].set_disk_full(false);
    world.run(5.0);
    assert!(retire(&mut world).is_empty());
}

#[test]
fn members_return_to_an_authority_restored_from_before_the_rotation() {
    let mut world = triangle();
    let backup = world.clone_site(CLOUD);
    world.command(|authority, now| authority.rotate(now));
    world.run(5.0);
    world.kill(CLOUD);
    world.sites[CLOUD].store = world.sites[backup].store.clone();
    world.start(CLOUD);
    world.run(10.0);
    [NORTH, SOUTH].into_iter().for_each(|site| world.kill(site));
    [NORTH, SOUTH].into_iter().for_each(|site| world.start(site));
    world.run(2.0);
    assert!(world.carries(NORTH, CLOUD) && world.carries(NORTH, SOUTH));
    assert_eq!(trusted(&world, NORTH), trusted(&world, CLOUD));
}

#[test]
fn an_authority_restored_from_before_the_retirement_learns_of_it() {
    let mut world = triangle();
    world.command(|authority, now| authority.rotate(now));
    let backup = world.clone_site(CLOUD);
    world.run(5.0);
    assert!(retire(&mut world).is_empty());
    world.run(1.0);
    world.kill(CLOUD);
    world.sites[CLOUD].store = world.sites[backup].store.clone();
    world.start(CLOUD);
    world.run(3.0);
    assert!(world.carries(NORTH, CLOUD) && trusted(&world, NORTH) == trusted(&world, CLOUD));
    world.revoke("south", None);
    world.run(1.0);
    assert!(!world.report(NORTH, SOUTH).reachable);
}

#[test]
fn a_network_that_nobody_tends_outlives_its_first_ca() {
    const YEAR: i64 = 365 * DAY as i64;
    let mut world = World::with_lifetime(&["office"], 4 * 365 * DAY, 4 * 365 * DAY).running();
    let first = trusted(&world, CLOUD);
    for year in [3, 6, 9, 12, 15, 17, 19, 21, 24] {
        world.sites.iter_mut().for_each(|site| site.skew = year * YEAR);
        world.run(10.0);
        assert!(world.carries(OFFICE, CLOUD), "year {year}");
        let bundle = trusted(&world, OFFICE);
        assert_eq!(
            (bundle.matches("BEGIN").count(), bundle.contains(&first)),
            (1 + usize::from(year == 19), year <= 19)
        );
    }
}

#[test]
fn a_member_of_the_first_release_holds_a_rotation_back_by_name() {
    let mut world = World::new(&["office"]);
    world.sites[OFFICE].features = Features::default();
    let world = world.running();
    let refusal = world.sites[CLOUD].store.authority().rotate(world.now(CLOUD).wall).unwrap_err();
    assert!(refusal.to_string().starts_with("office runs a release without directory"), "{refusal}");
    assert_eq!(world.count("documents"), 0);
}
