//! Endpoints that are names: several addresses, and a resolver that fails or lies.

use std::net::SocketAddr;

use plait_sim::{CLOUD, OFFICE, World, path};

const NAME: &str = "cloud.test:7443";

/// The cloud is at 0.
fn address(last: u8) -> SocketAddr {
    ([192, 0, 2, last], 7443).into()
}

fn named(addresses: &[u8]) -> World {
    let mut world = World::new(&["office"]);
    world.sites[OFFICE].settings.peers[0].paths[0].endpoint = NAME.into();
    world.black_holes.extend((90..100).map(address));
    answer(&mut world, addresses);
    world
}

fn answer(world: &mut World, addresses: &[u8]) {
    world.names.insert(NAME.into(), addresses.iter().copied().map(address).collect());
}

fn restart_office(world: &mut World) {
    world.kill(OFFICE);
    world.dials.clear();
    world.start(OFFICE);
}

fn seconds_to_link(world: &mut World) -> f64 {
    world.until(5.0, |world| world.report(OFFICE, CLOUD).reachable)
}

#[test]
fn a_silent_address_costs_a_quarter_of_a_second_and_only_the_first_time() {
    let mut world = named(&[97, 98, 99, 0]);
    (0..2).for_each(|site| world.start(site));
    assert!((0.75..1.25).contains(&seconds_to_link(&mut world)));
    assert_eq!(Vec::from_iter(world.dials.iter().map(|dial| dial.address)), [97, 98, 99, 0].map(address));
    restart_office(&mut world);
    assert!(seconds_to_link(&mut world) < 0.5 && world.dials.len() == 1);
}

#[test]
fn silent_addresses_do_not_hold_up_the_retries_of_a_live_one() {
    let mut world = named(&[98, 0, 99]).running();
    world.kill(CLOUD);
    world.run(12.3);
    world.start(CLOUD);
    assert!(seconds_to_link(&mut world) < 1.75);
}

#[test]
fn a_restart_links_at_the_last_good_address_whether_the_lookup_hangs_fails_or_lies() {
    let faults: [fn(&mut World); 3] =
        [|world| world.resolver_hangs = true, |world| world.names.clear(), |world| answer(world, &[90])];
    for fault in faults {
        let mut world = named(&[99, 0]).running();
        fault(&mut world);
        for _ in 0..2 {
            restart_office(&mut world);
            assert!(world.node(OFFICE).routing().endpoints.contains(&address(0)) && world.dials.is_empty());
            assert!(seconds_to_link(&mut world) < 0.75);
            world.run(0.25);
            assert!(world.losses(CLOUD, OFFICE, 5.0).is_empty());
        }
    }
}

#[test]
fn a_path_that_never_had_the_link_is_remembered_too() {
    let (mut world, mut lte) = (World::new(&["office"]), path("lte", CLOUD));
    lte.endpoint = NAME.into();
    world.sites[OFFICE].settings.peers[0].paths.push(lte);
    answer(&mut world, &[0]);
    let mut world = world.running();
    world.resolver_hangs = true;
    world.link(OFFICE, "main").cut();
    restart_office(&mut world);
    // The cloud saw no reset, so it takes a second to rule out a clone.
    assert!(seconds_to_link(&mut world) < 1.75);
}

#[test]
fn what_is_remembered_belongs_to_its_name() {
    let mut world = named(&[0]).running();
    world.reload(OFFICE, |office| office.settings.peers[0].paths[0].endpoint = "other.test:7443".into());
    world.run(5.0);
    restart_office(&mut world);
    world.run(2.0);
    assert!(world.dials.is_empty());
}
