//! What probes show of a path.

use std::time::Duration;

use plait_core::api::PathSnapshot;
use plait_sim::{CLOUD, DOWN, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

/// `main` as the office and the cloud see it.
fn main_path(world: &World) -> [PathSnapshot; 2] {
    [OFFICE, CLOUD].map(|end| world.path(end, 1 - end, "main"))
}

fn is_up(world: &World) -> [bool; 2] {
    main_path(world).map(|path| path.up)
}

/// About a thousand packets a second from the office, on `main`.
fn busy(shapes: &[Shape]) -> World {
    let mut world = started(with_rates(linked(shapes), &[100]), r#""paths": ["main"]"#);
    world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(0.9871, 125));
    world.run(2.0);
    world
}

#[test]
fn a_path_cut_either_way_dies_at_both_ends_and_comes_back() {
    for delay in [1, 10, 50, 150] {
        for cut in [[true, true], [true, false], [false, true]] {
            let mut world = busy(&[Shape::new().delay_ms(delay), LTE]);
            let round_trip = delay as f64 / 500.0;
            world.link(OFFICE, "main").cut = cut;
            world.until(0.36 + 1.5 * round_trip, |world| is_up(world) == [false; 2]);
            world.run(5.0);
            assert_eq!(is_up(&world), [false; 2]);
            world.link(OFFICE, "main").mend();
            world.until(1.1 + 3.0 * round_trip, |world| is_up(world) == [true; 2]);
        }
    }
}

#[test]
fn a_deep_queue_that_drops_most_probes_is_not_death() {
    let mut world = busy(&[Shape::new().delay_ms(20).mbit(2).buffer_ms(3000), LTE]);
    // Each flow is out of step with the probes, or none of them would ever find room.
    for (mbit, seconds) in [(0.5, 12), (9.713, 30)] {
        world.send(OFFICE, CLOUD, Traffic::udp(DATA).at(mbit, 125));
        for _ in 0..seconds * 100 {
            world.run(0.01);
            assert_eq!(is_up(&world), [true; 2]);
        }
    }
    assert!(main_path(&world)[0].tx_loss > 0.8, "{:?}", main_path(&world)[0]);
}

#[test]
fn loss_and_delay_are_told_apart_by_direction() {
    let mut world = busy(&[Shape::new().delay_ms(10)]);
    world.link(OFFICE, "main").shapes[UP].loss = 0.1;
    world.link(OFFICE, "main").shapes[DOWN].delay = Duration::from_millis(40);
    world.run(20.0);
    let [near, far] = main_path(&world);
    [near.tx_loss, far.rx_loss].into_iter().for_each(|loss| assert_within(loss, 0.08, 0.12));
    [near.rx_loss, far.tx_loss].into_iter().for_each(|loss| assert_within(loss, 0.0, 0.01));
    let delays = [near.tx_delay_ms, far.rx_delay_ms, near.rx_delay_ms, far.tx_delay_ms];
    assert_eq!(delays.map(f64::round), [0.0, 0.0, 30.0, 30.0]);
    assert_eq!([near.base_rtt_ms, near.rtt_ms].map(|ms| ms.unwrap().round()), [20.0, 50.0]);
    world.run(60.0);
    assert_eq!(main_path(&world)[0].base_rtt_ms.unwrap().round(), 50.0, "a longer route becomes the base");
}

#[test]
fn a_restarted_peer_is_not_taken_for_loss() {
    let mut world = busy(&[Shape::new().delay_ms(10)]);
    world.kill(CLOUD);
    world.start(CLOUD);
    world.run(0.5);
    assert_eq!((is_up(&world), main_path(&world)[0].tx_loss), ([true; 2], 0.0));
}
