//! Lost packets are sent again. Unless a test says otherwise: 50 Mbit/s, and a round trip of 50 ms.

use plait_core::drops::Dropped;
use plait_sim::{CLOUD, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

const DISTANT: Shape = FIBRE.delay_ms(25);

fn losing(world: World, data: &str, loss: f64, loss_burst: f64) -> World {
    let mut world = started(world, data);
    world.link(OFFICE, "main").set(|shape| (shape.loss, shape.loss_burst) = (loss, loss_burst));
    world
}

fn one_flow(world: &mut World, reverse: bool) -> f64 {
    let flow = world.send(OFFICE, CLOUD, Traffic { reverse, ..Traffic::tcp(DATA) });
    world.run(12.0);
    world.measure([flow], 10.0)[0].mbit()
}

#[test]
fn one_flow_fills_a_lossy_link() {
    let cases = [(0.001, 1.0, 40.0), (0.01, 1.0, 35.0), (0.02, 4.0, 28.0)];
    each(cases.into_iter().flat_map(|case| [(case, false), (case, true)]), |((loss, burst, least), reverse)| {
        assert_within(one_flow(&mut losing(linked(&[DISTANT]), "", loss, burst), reverse), least, 50.0);
    });
}

#[test]
fn status_shows_the_loss_before_and_after() {
    let mut world = losing(linked(&[DISTANT.mbit(20)]), "", 0.02, 1.0);
    one_flow(&mut world, false);
    let (path, channel) = (world.path(CLOUD, OFFICE, "main"), world.channel(CLOUD, OFFICE, "data"));
    assert!(path.loss > 0.01 && path.loss_after_repair.unwrap() < 0.003, "{path:?}");
    assert!(channel.rx_repaired > 300 && channel.rx_lost < channel.rx_repaired / 4, "{channel:?}");
}

#[test]
fn nothing_is_sent_again_with_repair_off_or_to_a_peer_without_it() {
    each([r#""repair": false"#, ""], |data| {
        let mut world = linked(&[DISTANT]);
        world.sites[CLOUD].features.0.retain(|_| !data.is_empty());
        let mut world = losing(world, data, 0.01, 1.0);
        assert_within(one_flow(&mut world, false), 1.0, 4.0);
        assert_eq!(world.channel(OFFICE, CLOUD, "data").tx_resent, 0);
        assert_eq!(world.channel(CLOUD, OFFICE, "data").drops.get(&Dropped::UnknownFrame), None);
    });
}

#[test]
fn small_exchanges_are_neither_lost_nor_held_up() {
    let mut world = losing(linked(&[DISTANT]), "", 0.01, 1.0);
    let ops = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
    world.run(5.0);
    let before = world.missing(ops).len();
    let [trips] = world.measure([ops], 30.0);
    assert!(trips.delay_ms(95) < 52.0 && trips.delay_ms(99) < 65.0, "{trips:?}");
    assert!(world.lost(ops) <= before);
}

#[test]
fn priority_holds_while_losses_are_repaired() {
    let race = Race::run(&mut losing(linked(&[DISTANT]), "", 0.01, 1.0), 14.0, 10.0);
    assert!(race.mbit > 38.0 && race.share > 0.6 && race.p95_ms < 70.0, "{race:?}");
}

#[test]
fn a_clean_link_pays_nothing() {
    let mut world = started(linked(&[FIBRE]), "");
    Race::run(&mut world, 0.0, 10.0);
    // What the link's buffer loses to slow start is congestion.
    for end in [OFFICE, CLOUD] {
        assert_eq!(world.peer(end, 1 - end).channels.iter().map(|channel| channel.tx_resent).sum::<u64>(), 0);
    }
}

#[test]
fn a_link_that_loses_a_third_is_sent_little_more_than_it_was_asked_to_carry() {
    let mut world = losing(linked(&[DISTANT]), "", 0.33, 1.0);
    world.link(OFFICE, "main").shapes[1 - UP].loss = 0.0;
    world.send(OFFICE, CLOUD, Traffic::flood(DATA, 10.0));
    world.run(20.0);
    let channel = world.channel(OFFICE, CLOUD, "data");
    assert_within(1400.0 * channel.tx_resent as f64 / channel.tx_bytes as f64, 0.0, 0.1);
}

#[test]
fn a_flow_keeps_its_order_through_repairs_and_rekeys() {
    let mut world = linked(&[DISTANT]);
    world.sites.iter_mut().for_each(|site| site.settings.rekey_after = std::time::Duration::from_secs(4));
    let mut world = losing(world, "", 0.01, 1.0);
    let flow = world.send(OFFICE, CLOUD, Traffic::flood(DATA, 5.0));
    world.run(5.0);
    let before = world.missing(flow).len();
    assert_eq!(world.measure([flow], 20.0)[0].reordered, 0);
    assert!(world.lost(flow) <= before && world.channel(OFFICE, CLOUD, "data").rekeys >= 4);
}
