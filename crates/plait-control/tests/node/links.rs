//! Dialling, and dialling again.

use plait_control::node::Node;
use plait_core::api::Event;

use crate::world::{CLOUD, OFFICE, World, path};

fn with_lte(metered: bool) -> World {
    let (mut world, mut lte) = (World::new(&["office"]), path("lte", CLOUD));
    lte.metered = metered;
    world.sites[OFFICE].settings.peers[0].paths.push(lte);
    world
}

fn silent(world: &mut World, path: &str) {
    world.event(OFFICE, CLOUD, |peer| Event::Silent { peer, path: path.into() });
}

#[test]
fn a_restarted_site_is_back_within_a_second_and_a_half_however_long_it_was_away() {
    for (site, away) in [(CLOUD, 0.0), (CLOUD, 0.3), (CLOUD, 900.0), (OFFICE, 0.0), (OFFICE, 900.0)] {
        let mut world = World::pair();
        world.kill(site);
        world.run(away);
        world.start(site);
        world.run(1.5);
        assert!(world.carries(CLOUD, OFFICE), "site {site} after {away} s");
    }
}

#[test]
fn a_site_that_stops_is_down_at_once() {
    let mut world = World::pair();
    world.input(CLOUD, Node::handle_stop);
    world.run(0.03);
    assert!(!world.report(OFFICE, CLOUD).reachable);
    world.run(0.3);
    assert!(
        world.dials.len() > 1 && world.report(OFFICE, CLOUD).last_error.unwrap().message.ends_with("it is stopping")
    );
}

#[test]
fn an_idle_link_says_nothing_between_rekeys() {
    let mut world = World::pair();
    world.transcript.clear();
    world.run(400.0);
    assert_eq!(world.transcript, []);
}

#[test]
fn if_both_dial_the_first_name_wins_in_any_order() {
    for (early, lead) in [(CLOUD, 0.0), (CLOUD, 0.05), (CLOUD, 3.0), (OFFICE, 0.05), (OFFICE, 3.0)] {
        let mut world = World::new(&["office"]);
        world.sites[CLOUD].settings.peers[0].paths.push(path("back", OFFICE));
        world.start(early);
        world.run(lead);
        world.start(1 - early);
        world.run(2.0);
        world.dials.clear();
        assert!(world.report(CLOUD, OFFICE).dials && !world.report(OFFICE, CLOUD).dials);
        assert!(world.losses(CLOUD, OFFICE, 5.0).is_empty() && world.dials.is_empty());
    }
}

#[test]
fn if_both_dial_and_only_the_later_name_gets_through_its_link_serves() {
    let mut world = World::new(&["office"]);
    world.sites[CLOUD].settings.peers[0].paths.push(path("back", OFFICE));
    world.cut.insert("back".into());
    let mut world = world.running();
    assert!(world.losses(CLOUD, OFFICE, 12.0).is_empty() && world.report(OFFICE, CLOUD).dials);
}

#[test]
fn a_link_on_a_dead_path_moves_to_a_live_one() {
    let mut world = with_lte(false).running();
    assert!(world.dials.iter().all(|attempt| attempt.path.name == "main"), "the second path waits its turn");
    world.cut.insert("main".into());
    silent(&mut world, "main");
    world.set_table(r#"[{"name": "data"}]"#);
    assert!(world.losses(CLOUD, OFFICE, 2.0).is_empty());
    assert_eq!(world.peer(OFFICE, CLOUD).unwrap().sending.len(), 1, "the new table has come");
}

#[test]
fn a_silent_path_whose_link_answers_is_not_dialled_again() {
    let mut world = World::pair();
    for _ in 0..10 {
        silent(&mut world, "main");
        world.run(3.0);
    }
    assert_eq!(world.dials.len(), 1);
}

#[test]
fn a_link_leaves_a_metered_path_when_it_can() {
    let mut world = with_lte(true);
    world.cut.insert("main".into());
    let mut world = world.running();
    world.run(30.0);
    assert!(world.carries(CLOUD, OFFICE));
    world.cut.clear();
    world.run(7.0);
    world.cut.insert("lte".into());
    world.dials.clear();
    world.set_table(r#"[{"name": "data"}]"#);
    world.run(1.0);
    assert_eq!((world.peer(OFFICE, CLOUD).unwrap().sending.len(), world.dials.len()), (1, 0));
}

#[test]
fn a_metered_path_is_dialled_sparingly_during_a_long_outage() {
    let mut world = with_lte(true);
    world.start(OFFICE);
    world.run(3600.0);
    let dials = world.dials.iter().filter(|attempt| attempt.path.name == "lte").count();
    assert!((100..200).contains(&dials), "{dials}");
}

#[test]
fn a_name_may_resolve_late_have_a_dead_address_and_move() {
    let mut world = World::new(&["office"]);
    let address = |last: u8| ([192, 0, 2, last], 7443).into();
    world.sites[OFFICE].settings.peers[0].paths[0].endpoint = "cloud.test:7443".into();
    let mut world = world.running();
    assert!(world.report(OFFICE, CLOUD).path_errors["main"].contains("cannot resolve cloud.test"));
    world.names.insert("cloud.test:7443".into(), vec![address(99), address(0)]);
    world.run(4.0);
    assert!(world.carries(CLOUD, OFFICE));
    let endpoint = |world: &World| world.peer(OFFICE, CLOUD).unwrap().config.paths[0].endpoint;
    assert_eq!(endpoint(&world), Some(address(0)));

    world.names.insert("cloud.test:7443".into(), vec![address(77)]);
    silent(&mut world, "main");
    world.run(1.0);
    assert_eq!(endpoint(&world), Some(address(77)));
}

#[test]
fn a_member_that_is_not_in_the_file_is_told_so_and_backs_off() {
    let mut world = World::new(&["office"]);
    world.sites[CLOUD].settings.peers.clear();
    let mut world = world.running();
    world.run(100.0);
    assert!(
        world.report(OFFICE, CLOUD).last_error.unwrap().message.contains("office is not a peer in the file of cloud")
    );
    assert!(world.dials.len() < 20, "{}", world.dials.len());
}

#[test]
fn a_removed_peer_loses_its_keys_at_both_ends() {
    let mut world = World::pair();
    world.reload(CLOUD, |cloud| cloud.settings.peers.clear());
    world.run(0.1);
    assert!(world.sites[CLOUD].plane.peers.is_empty() && world.sites[CLOUD].plane.site.routes.is_empty());
    assert!(world.peer(OFFICE, CLOUD).unwrap().receiving.is_empty());
}
