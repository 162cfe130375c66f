//! What small packets and idle peers cost on the wire.

use plait_core::api::{Feature, Features};
use plait_sim::{CLOUD, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

const LINK: Shape = Shape::new().delay_ms(10).mbit(10).buffer_ms(200);
/// A probe or an echo, with its Ethernet header.
const PROBE_BYTES: f64 = 114.0;

#[test]
fn small_packets_that_wait_share_their_overhead_if_the_peer_can_unpack_them() {
    let first_release = Features::from_iter([Feature::Repair]);
    for (features, least, most) in [(Features::supported(), 11_800.0, 12_900.0), (first_release, 6_500.0, 7_400.0)] {
        let mut world = linked(&[LINK]);
        world.sites[CLOUD].features = features;
        let mut world = started(world, "");
        let flood = world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(11.5, 92));
        world.run(4.0);
        let ops = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
        let [flood, trips] = world.measure([flood, ops], 3.0);
        assert_within(flood.packets as f64 / 3.0 + 100.0, least, most);
        assert_within(trips.delay_ms(95), 20.0, 32.0);
        assert_eq!(flood.reordered, 0);
    }
}

#[test]
fn no_packet_waits_for_others_to_join_it() {
    let mut world = started(with_rates(linked(&[LINK]), &[9]), "");
    let flow = world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(2.0, 92));
    assert_within(world.measure([flow], 2.0)[0].delay_ms(100), 10.0, 10.6);
}

#[test]
fn the_packets_of_a_lost_pack_are_repaired() {
    let mut world = started(with_rates(linked(&[Shape { loss: 0.01, ..LINK }]), &[9]), "");
    let flow = world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(7.0, 92));
    world.run(6.0);
    let [stats] = world.measure([flow], 4.0);
    assert_within(stats.packets as f64 / (4.0 * 7e6 / 8.0 / 92.0), 0.996, 1.004);
}

/// The probes and echoes that a hub sends to each member in a second, beside so many bytes of traffic.
fn probes(world: &mut World, traffic: f64) -> f64 {
    world.run(12.0);
    let before = world.link(CLOUD, "listen").carried[UP];
    world.run(40.0);
    let bytes = (world.link(CLOUD, "listen").carried[UP] - before) as f64;
    (bytes / 40.0 / (world.sites.len() - 1) as f64 - traffic) / PROBE_BYTES
}

#[test]
fn a_listener_only_answers_while_idle_and_light_traffic_is_probed_closely_only_if_it_could_move() {
    // Ten packets a second, of 206 bytes on the wire.
    let light = Traffic::udp(DATA).at(0.01024, 128);
    for (shapes, idle, busy) in [(&[LINK][..], 1.3, (2.0, 3.5)), (&[LINK, LTE], 2.6, (40.0, 48.0))] {
        let mut world = started(linked(shapes), "");
        assert_within(probes(&mut world, 0.0), 0.8 * idle, idle);
        world.send(CLOUD, OFFICE, light);
        assert_within(probes(&mut world, 2060.0), busy.0, busy.1);
    }
}

#[test]
fn light_exchanges_soon_show_that_their_only_path_has_died() {
    let mut world = started(linked(&[LINK]), "");
    world.send(OFFICE, CLOUD, Traffic::echo(DNS).at(0.01024, 128));
    world.run(5.3);
    world.link(OFFICE, "main").shapes.iter_mut().for_each(|shape| shape.loss = 1.0);
    world.run(1.3);
    assert!(!world.path(OFFICE, CLOUD, "main").up);
}

#[test]
fn a_large_hubs_idle_members_probe_less_often_and_it_still_notices_one_go() {
    let names: Vec<_> = (0..130).map(|member| format!("branch{member}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.set_table(r#"[{"name": "data"}]"#);
    for site in 0..world.sites.len() {
        world.start(site);
        world.run(0.007);
    }
    assert_within(probes(&mut world, 0.0), 0.33, 0.42);
    world.link(1, "main").shapes.iter_mut().for_each(|shape| shape.loss = 1.0);
    world.run(4.8);
    assert!(!world.path(CLOUD, 1, "main").up && world.path(CLOUD, 2, "main").up);
}

#[test]
fn a_hub_that_has_renewed_does_not_have_all_its_members_dial_at_once() {
    let names: Vec<_> = (0..20).map(|member| format!("branch{member}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>()).running();
    world.run(2.0);
    let before = world.dials.len();
    // It reissues certificates of its own that outlast the lifetime.
    world.reload(CLOUD, |cloud| cloud.network.as_mut().unwrap().policy.cert_lifetime /= 2);
    world.run(2.0);
    assert_within((world.dials.len() - before) as f64, 0.0, 7.0);
    world.run(20.0);
    assert_eq!(world.dials.len() - before, 20);
}
