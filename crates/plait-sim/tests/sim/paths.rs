//! Several paths to one peer, and how channels use them.

use std::time::Duration;

use plait_core::drops::Dropped;
use plait_sim::{CLOUD, DOWN, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

const BOND: &str = r#""multipath": "bond""#;

fn two_paths(data: &str) -> World {
    started(linked(&[FIBRE, LTE]), data)
}

fn settled_mbit(world: &mut World, flows: usize) -> f64 {
    let flows: Vec<_> = (0..flows).map(|_| world.send(OFFICE, CLOUD, Traffic::tcp(DATA))).collect();
    world.run(8.0);
    flows.iter().for_each(|flow| drop(world.stats(*flow)));
    world.run(8.0);
    flows.iter().map(|flow| world.stats(*flow).mbit()).sum()
}

#[test]
fn failover_is_quick_whichever_way_a_path_dies_and_traffic_returns_on_time() {
    for (cut, phase) in
        [[true, true], [true, false], [false, true]].into_iter().flat_map(|cut| (0..5).map(move |phase| (cut, phase)))
    {
        let mut world = two_paths("");
        let flow = world.send(OFFICE, CLOUD, Traffic::echo(DATA));
        world.run(1.0 + 0.011 * f64::from(phase));
        world.link(OFFICE, "main").cut = cut;
        let [trips] = world.measure([flow], 2.0);
        assert_within(trips.gap.as_secs_f64(), 0.25, 0.45);
        assert!(uses(&world, "data", &["lte"]), "{cut:?}");

        let lost = world.missing(flow).len();
        world.link(OFFICE, "main").mend();
        assert_within(world.until(12.0, |world| uses(world, "data", &["main"])), 10.0, 10.7);
        assert!(world.lost(flow) <= lost, "the return lost packets");
    }
}

#[test]
fn a_transfer_is_back_at_the_second_paths_rate_soon_after_a_cut() {
    let mut world = started(with_rates(linked(&[FIBRE, LTE]), &[48, 29]), "");
    let flow = world.send(OFFICE, CLOUD, Traffic::tcp(DATA));
    world.run(3.0);
    world.link(OFFICE, "main").cut();
    // CUBIC takes this long to grow into a round trip that is three times as long.
    world.run(8.0);
    assert_within(world.measure([flow], 3.0)[0].mbit(), 0.9 * 29.0 * GOODPUT, 29.0 * GOODPUT);
}

#[test]
fn a_path_that_came_back_waits_out_failback_after_whatever_other_channels_need() {
    let mut world = linked(&[FIBRE, LTE]);
    paths(&mut world)[1].channels = Some(vec!["ops".into(), "sync".into()]);
    let mut world = started(world, "");
    world.send(OFFICE, CLOUD, Traffic::echo(DNS));
    world.link(OFFICE, "main").cut();
    world.until(1.0, |world| uses(world, "ops", &["lte"]));
    world.link(OFFICE, "main").mend();
    world.until(0.3, |world| uses(world, "data", &["main"]));
    assert_within(world.until(11.0, |world| !uses(world, "ops", &["lte"])), 9.8, 10.0);
}

#[test]
fn a_channel_that_had_to_take_a_path_keeps_it_when_the_other_returns() {
    let mut world = two_paths("");
    world.send(OFFICE, CLOUD, Traffic::echo(DATA));
    ["main", "lte"].into_iter().for_each(|name| world.link(OFFICE, name).cut());
    world.run(3.0);
    for name in ["lte", "main"] {
        world.link(OFFICE, name).mend();
        world.run(2.0);
        assert!(uses(&world, "data", &["lte"]));
    }
}

#[test]
fn a_deep_queue_is_not_a_dead_path() {
    let mut world = started(with_rates(linked(&[Shape::new().delay_ms(20).mbit(5).buffer_ms(3000), LTE]), &[50]), "");
    world.send(OFFICE, CLOUD, Traffic::flood(DATA, 10.0));
    for _ in 0..1000 {
        world.run(0.01);
        assert!(uses(&world, "data", &["main"]));
    }
    assert_within(world.path(OFFICE, CLOUD, "main").rtt_ms.unwrap(), 2900.0, 3100.0);
}

#[test]
fn duplicate_loses_nothing_when_a_path_dies() {
    for name in ["main", "lte"] {
        let mut world = two_paths(r#""multipath": "duplicate""#);
        let flow = world.send(OFFICE, CLOUD, Traffic::echo(DATA));
        world.run(1.0);
        world.link(OFFICE, name).cut();
        world.run(2.0);
        assert_eq!((world.lost(flow), world.stats(flow).reordered), (0, 0));
        assert!(world.channel(CLOUD, OFFICE, "data").drops[&Dropped::Duplicate] >= 95);
    }
}

/// `data` is duplicated onto a slower path, which is the only one that the other channels may use.
fn copies_beside(sync: &str, data: &str) -> World {
    let mut world = with_rates(linked(&[FIBRE, LTE]), &[48, 10]);
    let table = channels(&format!(r#""paths": ["lte"] {sync}"#), &format!(r#""multipath": "duplicate" {data}"#));
    world.set_table(&table);
    let mut world = world.running();
    world.run(2.0);
    world
}

#[test]
fn copies_take_no_more_of_a_path_than_their_priority_allows() {
    for (sync, data, share) in
        [("", "", 1.0), (r#", "priority": 2"#, r#", "priority": 2"#, 0.5), ("", r#", "priority": 0"#, 0.02)]
    {
        let mut world = copies_beside(sync, data);
        world.send(OFFICE, CLOUD, Traffic::flood(DATA, 40.0));
        let flow = world.send(OFFICE, CLOUD, Traffic::tcp(SYNC));
        world.run(5.0);
        assert_within(world.measure([flow], 5.0)[0].mbit() / (10.0 * GOODPUT), 0.8 * share, 1.1 * share);
    }
}

#[test]
fn an_urgent_channel_is_copied_onto_a_path_that_is_full() {
    let mut world = copies_beside("", r#", "priority": 0"#);
    world.send(OFFICE, CLOUD, Traffic::tcp(SYNC));
    let flow = world.send(OFFICE, CLOUD, Traffic::echo(DATA));
    world.run(3.0);
    world.link(OFFICE, "main").cut();
    world.run(2.0);
    assert_eq!(world.lost(flow), 0);
}

#[test]
fn two_unlike_paths_add_up() {
    for (mode, flows) in [(BOND, 1), (r#""multipath": "balance""#, 8)] {
        let mut world = started(with_rates(linked(&[FIBRE, LTE]), &[48, 29]), mode);
        assert_within(settled_mbit(&mut world, flows), 0.95 * 77.0 * GOODPUT, 77.0 * GOODPUT);
    }
}

#[test]
fn a_bond_keeps_a_flow_in_order_and_light_traffic_off_the_slow_path() {
    let mut world = started(with_rates(linked(&[FIBRE, LTE]), &[4, 4]), BOND);
    let light = world.send(OFFICE, CLOUD, Traffic::udp(DATA));
    assert_within(world.measure([light], 1.0)[0].delay_ms(100), 10.0, 11.0);
    world.stop(light);
    let flow = world.send(OFFICE, CLOUD, Traffic::flood(DATA, 6.0));
    world.run(5.0);
    assert_eq!((world.lost(flow), world.stats(flow).reordered), (0, 0));
}

#[test]
fn a_bond_outlives_a_path() {
    let mut world = started(with_rates(linked(&[FIBRE, LTE]), &[48, 29]), BOND);
    let flow = world.send(OFFICE, CLOUD, Traffic::tcp(DATA));
    world.run(4.0);
    world.link(OFFICE, "main").cut();
    world.run(3.0);
    assert_within(world.measure([flow], 4.0)[0].mbit(), 0.9 * 29.0 * GOODPUT, 29.0 * GOODPUT);
}

#[test]
fn a_bond_leaves_out_a_path_that_is_very_lossy_or_far_slower() {
    for second in [Shape { loss: 0.15, ..LTE }, LTE.delay_ms(150)] {
        let mut world = started(with_rates(linked(&[FIBRE, second]), &[48, 29]), BOND);
        assert_within(settled_mbit(&mut world, 1), 0.95 * 48.0 * GOODPUT, 1.1 * 48.0 * GOODPUT);
    }
}

#[test]
fn lanes_lift_one_flow_past_a_cap_on_each_flow() {
    let capped = Shape::new().delay_ms(10).flow_mbit(5);
    let [one, ten] =
        [1, 10].map(|lanes| settled_mbit(&mut started(linked(&[capped]), &format!(r#"{BOND}, "lanes": {lanes}"#)), 1));
    assert_within(one, 4.3, 5.0 * GOODPUT);
    assert_within(ten / one, 9.0, 10.8);
}

#[test]
fn a_channel_prefers_the_paths_that_it_names() {
    let world = two_paths(r#""paths": ["lte", "main"]"#);
    assert!(uses(&world, "data", &["lte"]) && uses(&world, "sync", &["main"]));
}

#[test]
fn a_metered_path_is_quiet_and_a_last_resort_for_the_channels_that_it_admits() {
    let mut world = linked(&[FIBRE, LTE]);
    (paths(&mut world)[1].metered, paths(&mut world)[1].channels) = (true, Some(vec!["ops".into(), "sync".into()]));
    let mut world = started(world, "");
    let spent = |world: &mut World| world.link(OFFICE, "lte").carried[UP] + world.link(OFFICE, "lte").carried[DOWN];
    let before = spent(&mut world);
    world.run(3600.0);
    assert_within((spent(&mut world) - before) as f64 * 24.0 * 30.0 / 1e6, 20.0, 45.0);

    let [ops, data] = [DNS, DATA].map(|port| world.send(OFFICE, CLOUD, Traffic::echo(port)));
    world.run(1.0);
    world.link(OFFICE, "main").cut();
    let [ops, data] = world.measure([ops, data], 3.0);
    assert!(ops.gap < Duration::from_millis(450) && data.packets <= 2, "{ops:?} {data:?}");
    assert!(world.channel(OFFICE, CLOUD, "data").drops[&Dropped::NoPath] > 250);
}
