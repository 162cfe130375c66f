//! What matters goes first, on a link whose own queue knows nothing of it.

use plait_core::{api::Limit, drops::Dropped, units::Rate};
use plait_sim::{CLOUD, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

/// What TCP gets of a pace of 48 Mbit/s.
const PACED: f64 = 48.0 * GOODPUT;

fn stated(sync: &str, data: &str) -> World {
    let mut world = with_rates(linked(&[FIBRE]), &[48]);
    world.set_table(&channels(sync, data));
    world.running()
}

/// Mbit/s of one flow to each port, once they have settled.
fn race<const N: usize>(world: &mut World, ports: [u16; N]) -> [f64; N] {
    let flows = ports.map(|port| world.send(OFFICE, CLOUD, Traffic::tcp(port)));
    world.run(4.0);
    let stats = world.measure(flows, 8.0);
    flows.into_iter().for_each(|flow| world.stop(flow));
    stats.map(|stats| stats.mbit())
}

#[test]
fn ops_stays_quick_on_a_full_link_in_either_direction() {
    for (rates, most_ms, least_mbit) in [(&[48][..], 1.5, 0.99 * PACED), (&[], 9.0, 0.93 * 49.5 * GOODPUT)] {
        for reverse in [false, true] {
            let mut world = started(with_rates(linked(&[FIBRE]), rates), "");
            let [a, b, c, d] = [(); 4].map(|()| world.send(OFFICE, CLOUD, Traffic { reverse, ..Traffic::tcp(DATA) }));
            world.run(3.0);
            let ops = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
            let [trips, bulk @ ..] = world.measure([ops, a, b, c, d], 10.0);
            assert_within(trips.delay_ms(95) - 20.0, 0.0, most_ms);
            assert_within(bulk.iter().map(|flow| flow.mbit()).sum(), least_mbit, 49.6 * GOODPUT);
            assert_eq!(world.lost(ops), 0);
        }
    }
}

#[test]
fn ops_passes_a_flood_which_waits_and_is_dropped_in_plait() {
    let mut world = stated("", "");
    world.send(OFFICE, CLOUD, Traffic::flood(DATA, 150.0));
    let ops = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
    let [trips] = world.measure([ops], 5.0);
    assert_within(trips.delay_ms(100), 20.0, 22.5);
    let data = world.channel(OFFICE, CLOUD, "data");
    assert!(data.limited_by == Limit::Path && data.drops[&Dropped::Queue] > 30_000, "{data:?}");
    assert_eq!(world.lost(ops), 0);
}

#[test]
fn the_higher_priority_takes_the_link_and_the_lower_keeps_its_floor() {
    // A pace that is found is now and then above what one flow of `sync` fills.
    for (mut world, most) in [(stated("", ""), 0.023), (started(linked(&[FIBRE]), ""), 0.04)] {
        let [sync, data] = race(&mut world, [SYNC, DATA]);
        assert_within(data / (sync + data), 0.017, most);
        assert_within(sync + data, 0.96 * PACED, 49.6 * GOODPUT);
        assert_eq!(world.channel(OFFICE, CLOUD, "data").limited_by, Limit::Priority);
    }
}

#[test]
fn a_backup_over_ssh_keeps_only_its_priority_rate_ahead_of_the_database() {
    let [backup, sync] = race(&mut stated("", ""), [22, SYNC]);
    assert_within(backup / (backup + sync), 0.095, 0.125);
}

#[test]
fn equal_priorities_share_by_weight() {
    let [sync, data] = race(&mut stated(r#""priority": 5, "weight": 3"#, ""), [SYNC, DATA]);
    assert_within(sync / data, 2.9, 3.1);
}

#[test]
fn a_floor_holds_against_a_higher_priority_and_a_ceiling_on_an_empty_link() {
    let mut world = stated("", r#""min_rate": "25%", "max_rate": "20mbit""#);
    assert_within(race(&mut world, [SYNC, DATA])[1] / PACED, 0.245, 0.26);
    assert_within(race(&mut world, [DATA])[0], 19.9 * GOODPUT, 20.02 * GOODPUT);
    assert_eq!(world.channel(OFFICE, CLOUD, "data").limited_by, Limit::MaxRate);
}

#[test]
fn a_sender_with_ecn_is_marked_and_loses_nothing() {
    let marking = Shape { mark_above: Some(std::time::Duration::from_millis(2)), ..FIBRE };
    for (mut world, marked_by) in
        [(stated("", ""), "Plait"), (with_rates(linked(&[marking]), &[90]).running(), "the link")]
    {
        let flow = world.send(OFFICE, CLOUD, Traffic { ecn: true, ..Traffic::tcp(DATA) });
        let [stats] = world.measure([flow], 10.0);
        assert!(stats.marked > 0 && stats.mbit() > 35.0, "{marked_by}: {stats:?}");
        assert!(world.channel(OFFICE, CLOUD, "data").drops.is_empty(), "{marked_by}");
    }
}

/// A hub with `site.rate`, which dials nobody, and sends to its members.
fn hub(members: usize, rate: u64) -> World {
    let names: Vec<_> = (0..members).map(|member| format!("branch{member}")).collect();
    let mut world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
    world.set_table(&channels("", ""));
    world.sites[CLOUD].settings.rate = Some(Rate(rate));
    let mut world = world.running();
    world.run(3.0);
    world
}

#[test]
fn peers_share_the_sites_rate_by_priority() {
    let mut world = hub(3, 20_000_000);
    let flows = [(1, SYNC), (2, SYNC), (3, DATA)].map(|(to, port)| world.send(CLOUD, to, Traffic::tcp(port)));
    world.run(4.0);
    let [first, second, data] = world.measure(flows, 10.0).map(|stats| stats.mbit());
    assert_within(first / second, 0.95, 1.05);
    assert_within(data / (first + second + data), 0.015, 0.03);
}

#[test]
fn probes_count_against_the_sites_rate() {
    let mut world = hub(10, 1_000_000);
    (1..=10).for_each(|to| _ = world.send(CLOUD, to, Traffic::flood(DATA, 0.2)));
    world.run(2.0);
    let before = world.link(CLOUD, "listen").carried[UP];
    world.run(10.0);
    // Ethernet adds 14 bytes to each of about 480 packets a second.
    assert_within((world.link(CLOUD, "listen").carried[UP] - before) as f64 * 8e-7, 1.0, 1.07);
}

#[test]
fn the_floor_holds_from_the_start_whatever_a_channel_sent_while_the_link_was_free() {
    let mut world = with_rates(linked(&[FIBRE]), &[3]).running();
    let light = world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(0.02, 128));
    world.run(30.0);
    world.send(OFFICE, CLOUD, Traffic::tcp(SYNC));
    assert_within(world.measure([light], 5.0)[0].gap.as_secs_f64(), 0.05, 0.3);
}

#[test]
fn probes_take_no_more_than_half_of_the_sites_rate_from_traffic() {
    let mut world = hub(10, 200_000);
    (2..=10).for_each(|from| _ = world.send(from, CLOUD, Traffic::udp(DATA)));
    let flow = world.send(CLOUD, 1, Traffic::flood(DATA, 0.3));
    world.run(2.0);
    assert_within(world.measure([flow], 20.0)[0].mbit(), 0.085, 0.1);
}
