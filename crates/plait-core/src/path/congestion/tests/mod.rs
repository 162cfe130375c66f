//! The finder against a simulated path. Unless a test says otherwise: 50 Mbit/s, 20 ms round trip, 200 ms of buffer.

mod network;

use std::time::{Duration, Instant};

use super::{RateFinder, Report};
use network::{Network, Seen, Sender, steady, tcp};

/// The usual path, once `load` has settled on it.
fn settled(load: Vec<Sender>) -> Network {
    let mut network = Network::new(50.0, 20.0).with(load);
    network.run(5.0);
    network
}

#[track_caller]
fn assert_full_and_quick(seen: Seen) {
    assert!(seen.share > 0.92 && seen.wait_ms(95) < 12.0, "{seen:?}");
}

#[test]
fn the_queue_stays_short_at_every_rate_and_distance() {
    for mbit in [1.0, 10.0, 100.0, 1_000.0, 10_000.0] {
        for round_trip in [1.0, 20.0, 100.0, 300.0] {
            for load in [tcp(4), steady(2.0 * mbit)] {
                let mut network = Network::new(mbit, round_trip).with(load);
                network.run(3.0 + round_trip / 30.0);
                let seen = network.run(20.0);
                // A single packet holds the slowest link for 12 ms.
                let most = if mbit < 10.0 {
                    60.0
                } else if round_trip > 100.0 {
                    25.0
                } else {
                    20.0
                };
                assert!(seen.share > 0.85 && seen.wait_ms(95) < most, "{mbit} Mbit/s, {round_trip} ms: {seen:?}");
            }
        }
    }
}

#[test]
fn slow_start_is_reined_in_within_a_second() {
    let mut network = Network::new(50.0, 20.0).with(tcp(4));
    network.run(1.0);
    assert_full_and_quick(network.run(5.0));
}

#[test]
fn a_flood_that_drowns_most_probes_is_reined_in() {
    let mut network = Network::new(10.0, 20.0).with(steady(300.0));
    network.run(3.0);
    assert_full_and_quick(network.run(5.0));
}

#[test]
fn a_buffer_of_seconds_is_drained() {
    let mut network = Network::new(5.0, 40.0).with(steady(50.0));
    network.buffer = 3.0;
    network.run(12.0);
    let seen = network.run(10.0);
    assert!(seen.share > 0.9 && seen.wait_ms(95) < 20.0, "{seen:?}");
}

#[test]
fn the_pace_follows_the_link_down_and_up() {
    for load in [tcp(4), steady(120.0)] {
        let mut network = settled(load);
        for (mbit, seconds) in [(15.0, 1.5), (100.0, 5.0), (90.0, 1.0), (8.0, 3.0), (10.0, 4.0)] {
            network.rate = mbit * 1e6;
            network.run(seconds);
            assert_full_and_quick(network.run(4.0));
        }
    }
}

#[test]
fn a_link_that_wavers_is_followed() {
    let mut network = settled(tcp(4));
    let (mut share, mut waits) = (0.0, Vec::new());
    for step in 0..120 {
        network.rate = 40e6 + 15e6 * (f64::from(step) / 6.0).sin();
        let seen = network.run(0.5);
        share += seen.share / 120.0;
        waits.push(seen.wait_ms(50));
    }
    waits.sort_by(f64::total_cmp);
    assert!(share > 0.85 && waits[90] < 20.0, "share {share}, waits {waits:.0?}");
}

#[test]
fn a_path_with_no_standing_queue_is_not_paced() {
    let mut network = Network::new(50.0, 20.0).with(steady(45.0));
    assert_eq!(network.run(30.0).paced, 0.0);

    // As when a transfer moves from one lane to ten, on a link that caps each flow.
    let mut network = settled(steady(400.0));
    network.rate = 500e6;
    network.run(3.5);
    assert_eq!(network.run(10.0).paced, 0.0);
}

#[test]
fn the_pace_outlasts_a_pause_but_not_a_long_one() {
    let mut network = settled(tcp(4));
    network.ours.clear();
    network.run(10.0);
    network.ours = tcp(4);
    assert!(network.run(1.0).wait_ms(100) < 15.0);
    network.ours.clear();
    network.run(35.0);
    assert_eq!(network.finder.rate(), None);
}

#[test]
fn a_fast_path_that_waits_for_the_cpu_is_not_paced() {
    let mut network = Network::new(5_000.0, 0.1).with(tcp(4));
    (network.buffer, network.jitter) = (0.012, 0.004);
    for stall_ms in (0..100).map(|step| step * 7 % 40) {
        network.stall(f64::from(stall_ms) / 1e3);
        assert_eq!(network.run(0.2).paced, 0.0);
    }
}

#[test]
fn stalls_and_jitter_cost_little() {
    let mut network = settled(tcp(4));
    for jitter in [0.005, 0.020] {
        network.jitter = jitter;
        let seen = network.run(20.0);
        assert!(seen.share > 0.9 && seen.wait_ms(95) < 20.0, "{seen:?}");
    }
    network.jitter = 0.001;
    let mut share = 0.0;
    for step in 0..40 {
        network.stall(f64::from(step % 6) / 100.0);
        share += network.run(0.5).share / 40.0;
    }
    // The stalls themselves take 5%.
    assert!(share > 0.87, "{share}");
}

#[test]
fn random_loss_takes_only_what_it_loses() {
    for loss in [0.01, 0.05, 0.2] {
        let mut network = Network::new(50.0, 20.0).with(steady(100.0));
        network.loss = loss;
        network.run(5.0);
        let seen = network.run(20.0);
        assert!(seen.share > 0.92 * (1.0 - loss) && seen.wait_ms(95) < 12.0, "{loss}: {seen:?}");
    }
}

#[test]
fn a_longer_route_is_not_taken_for_a_queue() {
    for added in [0.007, 0.040, 0.150] {
        for phase in 0..5 {
            let mut network = settled(steady(100.0));
            network.run(f64::from(phase) * 0.45);
            network.delay += added;
            let meanwhile = network.run(6.0);
            assert!(meanwhile.share > 0.88, "{added}: {meanwhile:?}");
            let seen = network.run(10.0);
            assert!(seen.share > 0.92 && seen.wait_ms(95) < 20.0, "{added}: {seen:?}");
        }
    }
}

#[test]
fn a_route_that_changes_on_an_idle_path_is_learnt_before_traffic_comes() {
    let mut network = Network::new(50.0, 20.0);
    network.delay += 0.030;
    assert_eq!(network.run(10.0).paced, 0.0);
    assert!(network.finder.queue_delay() < Duration::from_millis(1));
    network.delay -= 0.035;
    network.ours = tcp(4);
    network.run(2.0);
    assert_full_and_quick(network.run(5.0));
}

#[test]
fn another_hosts_tcp_does_not_starve_the_path() {
    for (flows, buffer) in [(1, 0.2), (4, 0.2), (1, 0.03), (4, 0.03)] {
        let contested = |finding: bool| {
            let mut network = Network::new(50.0, 20.0);
            (network.probing, network.buffer, network.theirs) = (finding, buffer, tcp(flows));
            network.run(5.0);
            network.ours = tcp(4);
            (network.run(60.0).share, network)
        };
        let ((share, mut network), (yardstick, _)) = (contested(true), contested(false));
        assert!(share > 0.65 * yardstick, "{flows} flows, {buffer} s: {share} against {yardstick}");
        network.theirs.clear();
        network.run(6.0);
        assert_full_and_quick(network.run(10.0));
    }
}

#[test]
fn another_hosts_tcp_does_not_wear_down_a_pace() {
    let mut network = settled(steady(30.0));
    network.ours = steady(100.0);
    network.run(5.0);
    network.theirs = tcp(4);
    for _ in 0..10 {
        let seen = network.run(3.0);
        assert!(seen.share > 0.5, "{seen:?}");
    }
}

#[test]
fn steady_traffic_of_another_host_leaves_us_the_rest() {
    for mbit in [10.0, 25.0] {
        let mut network = settled(tcp(4));
        network.theirs = steady(mbit);
        network.run(5.0);
        let seen = network.run(20.0);
        assert!(seen.share > 0.9 * (1.0 - mbit / 50.0) && seen.wait_ms(95) < 12.0, "{mbit}: {seen:?}");
    }
}

#[test]
fn another_hosts_queue_is_forgotten_as_soon_as_it_has_gone() {
    for seconds in [2.0, 3.0, 5.0, 7.0, 10.0] {
        let mut network = Network::new(50.0, 20.0).with(steady(0.02));
        network.theirs = tcp(4);
        network.run(seconds);
        network.theirs.clear();
        network.run(0.3);
        network.ours = tcp(4);
        network.run(1.0);
        assert_full_and_quick(network.run(3.0));
    }
}

#[test]
fn light_traffic_is_not_paced_for_another_hosts_queue() {
    let mut network = Network::new(50.0, 20.0).with(steady(0.1));
    network.theirs = tcp(4);
    assert_eq!(network.run(30.0).paced, 0.0);
}

#[test]
fn clocks_may_drift_and_counts_may_differ() {
    for (drift, counted) in [(100e-6, 0.9), (-100e-6, 1.1)] {
        let mut network = Network::new(50.0, 20.0).with(steady(20.0));
        (network.drift, network.counted) = (drift, counted);
        assert_eq!(network.run(150.0).paced, 0.0);
        network.ours = tcp(4);
        network.run(2.0);
        assert_full_and_quick(network.run(100.0));
    }
}

#[test]
fn a_peer_may_restart() {
    for clock in [0.0, 1e6] {
        let mut network = settled(tcp(4));
        network.restart_peer(clock);
        network.run(3.0);
        assert_full_and_quick(network.run(10.0));
    }
}

#[test]
fn probes_take_little_of_a_slow_path() {
    assert_eq!(settled(tcp(4)).finder.probe_interval(), Duration::from_millis(10));
    let mut slow = Network::new(1.0, 20.0).with(tcp(4));
    slow.run(5.0);
    assert_eq!(slow.finder.probe_interval(), Duration::from_millis(50));
}

#[test]
fn no_report_panics_or_stops_the_path() {
    let mut random = fastrand::Rng::with_seed(3);
    for wildness in 1..200 {
        let (mut finder, mut now) = (RateFinder::new(), Instant::now() + Duration::from_secs(1));
        let (mut clock, mut sent_bytes, mut received_bytes) = (0u64, 0u64, 0u64);
        for _ in 0..2000 {
            let mut next = |value: u64, step: u64| match random.u32(..wildness * 3) {
                0 => random.u64(..) >> random.u32(..64),
                1 => value,
                _ => value.saturating_add(random.u64(..step)),
            };
            (clock, sent_bytes) = (next(clock, 22_000_000), next(sent_bytes, 100_000));
            received_bytes = next(received_bytes, 100_000);
            now += Duration::from_millis(random.u64(..20));
            let sent = now - Duration::from_millis(random.u64(..30));
            let received = Duration::from_nanos(clock);
            finder.handle_report(Report { sent, received, sent_bytes, received_bytes, held_back: random.bool() }, now);
            assert!(finder.rate().is_none_or(|rate| rate >= 100_000));
            assert!(finder.probe_interval() >= Duration::from_millis(10));
            finder.queue_delay();
        }
    }
}
