//! `rate = "auto"`. Unless a test says otherwise: 50 Mbit/s, a round trip of 20 ms, and 200 ms of buffer.

use std::time::Duration;

use plait_core::units::Rate;
use plait_sim::{CLOUD, FlowId, OFFICE, Shape, Traffic, UP, World};

use crate::setup::*;

struct Network {
    world: World,
    ours: Vec<FlowId>,
    theirs: Vec<FlowId>,
}

/// What happened at the bottleneck during one [`Network::run`].
struct Seen {
    /// Plait's share of its rate.
    share: f64,
    /// The share of the time with a pace.
    paced: f64,
    /// The wait in its queue, sorted.
    waits_ms: Vec<f64>,
}

fn tcp(flows: usize) -> Vec<Traffic> {
    vec![Traffic::tcp(DATA); flows]
}

fn steady(mbit: f64) -> Vec<Traffic> {
    vec![Traffic::flood(DATA, mbit)]
}

impl Network {
    /// An idle path, which has been probed for a few seconds.
    fn new(mbit: u64, round_trip_ms: u64) -> Self {
        let delay = Duration::from_micros(round_trip_ms * 500);
        let mut world = linked(&[Shape { delay, ..Shape::new() }]);
        world.link(OFFICE, "main").shapes[UP] = Shape { delay, jitter: Duration::from_micros(500), ..FIBRE.mbit(mbit) };
        let mut world = started(world, "");
        world.run(2.0);
        Self { world, ours: Vec::new(), theirs: Vec::new() }
    }

    fn with(mut self, load: &[Traffic]) -> Self {
        self.load(load);
        self
    }

    /// The usual path, once `load` has settled on it.
    fn settled(load: &[Traffic]) -> Self {
        let mut network = Self::new(50, 20).with(load);
        network.run(5.0);
        network
    }

    fn load(&mut self, load: &[Traffic]) {
        self.ours.iter().for_each(|flow| self.world.stop(*flow));
        self.ours = load.iter().map(|traffic| self.world.send(OFFICE, CLOUD, *traffic)).collect();
    }

    /// Another host's traffic.
    fn beside(&mut self, load: &[Traffic]) {
        self.theirs.iter().for_each(|flow| self.world.stop(*flow));
        self.theirs = load.iter().map(|traffic| self.world.send_beside(OFFICE, "main", *traffic)).collect();
    }

    fn shape(&mut self) -> &mut Shape {
        &mut self.world.link(OFFICE, "main").shapes[UP]
    }

    fn set_mbit(&mut self, mbit: f64) {
        self.shape().rate = Some((mbit * 1e6) as u64);
    }

    fn stall(&mut self, milliseconds: u64) {
        let now = self.world.time();
        self.world.link(OFFICE, "main").stall(Duration::from_millis(milliseconds), now);
    }

    fn pace(&self) -> Option<u64> {
        self.world.path(OFFICE, CLOUD, "main").rate_bps
    }

    fn run(&mut self, seconds: f64) -> Seen {
        let (before, steps) = (self.world.link(OFFICE, "main").carried[UP], (seconds * 200.0).round());
        let (mut waits_ms, mut paced) = (Vec::new(), 0.0);
        for _ in 0..steps as usize {
            self.world.run(seconds / steps);
            let now = self.world.time();
            waits_ms.push(self.world.link(OFFICE, "main").backlog(now).as_secs_f64() * 1e3);
            paced += f64::from(self.pace().is_some()) / steps;
        }
        waits_ms.sort_by(f64::total_cmp);
        let bits = 8.0 * (self.world.link(OFFICE, "main").carried[UP] - before) as f64;
        Seen { share: bits / seconds / self.shape().rate.unwrap() as f64, paced, waits_ms }
    }
}

impl Seen {
    fn wait_ms(&self, percentile: usize) -> f64 {
        self.waits_ms[(self.waits_ms.len() - 1) * percentile / 100]
    }

    #[track_caller]
    fn assert(&self, least_share: f64, most_ms: f64, case: impl std::fmt::Debug) {
        let (share, paced, wait) = (self.share, self.paced, self.wait_ms(95));
        assert!(
            share > least_share && wait < most_ms,
            "{case:?}: share {share:.2}, paced {paced:.2}, p95 {wait:.1} ms"
        );
    }

    #[track_caller]
    fn assert_full_and_quick(&self) {
        self.assert(0.92, 12.0, ());
    }
}

#[test]
fn the_queue_stays_short_at_every_rate_and_distance() {
    for (mbit, round_trip) in
        [1, 10, 100].into_iter().flat_map(|mbit| [1, 20, 100, 300].map(|round_trip| (mbit, round_trip)))
    {
        for load in [tcp(4), steady(2.0 * mbit as f64)] {
            let mut network = Network::new(mbit, round_trip).with(&load);
            network.run(3.0 + round_trip as f64 / 30.0);
            // A single packet holds the slowest link for 12 ms.
            let most = if mbit < 10 { 60.0 } else { 20.0 + 5.0 * f64::from(round_trip > 100) };
            network.run(if mbit < 100 { 20.0 } else { 10.0 }).assert(0.85, most, (mbit, round_trip, load.len()));
        }
    }
}

/// A link with jumbo frames, so that gigabits cost fewer packets to simulate.
fn fast(mbit: u64, round_trip_ms: u64, load: Traffic) -> Network {
    let mut network = Network::new(mbit, round_trip_ms);
    network.world.link(OFFICE, "main").mtu = 9000;
    network.world.link(CLOUD, "listen").mtu = 9000;
    network.world.run(31.0);
    network.with(&[load; 4])
}

#[test]
fn the_queue_stays_short_at_gigabits() {
    for load in [Traffic { size: 9000, ..Traffic::tcp(DATA) }, Traffic::udp(DATA).at(500.0, 8900)] {
        let mut network = fast(1200, 20, load);
        network.run(3.0);
        network.run(3.0).assert(0.85, 20.0, load);
    }
}

#[test]
fn a_fast_path_that_waits_for_the_cpu_is_not_paced() {
    let mut network = fast(1500, 0, Traffic { size: 9000, ..Traffic::tcp(DATA) });
    (network.shape().buffer, network.shape().jitter) = (Duration::from_millis(12), Duration::from_millis(4));
    for step in 0..20 {
        network.stall(step * 7 % 40);
        assert_eq!(network.run(0.2).paced, 0.0);
    }
}

#[test]
fn slow_start_is_reined_in_within_a_second() {
    let mut network = Network::new(50, 20).with(&tcp(4));
    network.run(1.0);
    network.run(5.0).assert_full_and_quick();
}

#[test]
fn a_flood_that_drowns_most_probes_is_reined_in() {
    let mut network = Network::new(10, 20).with(&steady(300.0));
    // One probe in thirty comes through, and it takes two.
    network.world.until(8.0, |world| {
        let path = world.path(OFFICE, CLOUD, "main");
        assert!(path.up);
        path.rate_bps.is_some()
    });
    network.run(1.5);
    network.run(5.0).assert_full_and_quick();
}

#[test]
fn a_buffer_of_seconds_is_drained() {
    let mut network = Network::new(5, 40).with(&steady(50.0));
    network.shape().buffer = Duration::from_secs(3);
    network.run(12.0);
    network.run(10.0).assert(0.9, 20.0, ());
}

#[test]
fn the_pace_follows_the_link_down_and_up() {
    for load in [tcp(4), steady(120.0)] {
        let mut network = Network::settled(&load);
        for (mbit, seconds) in [(15.0, 1.5), (100.0, 5.0), (90.0, 1.0), (8.0, 3.0), (10.0, 4.0)] {
            network.set_mbit(mbit);
            network.run(seconds);
            network.run(4.0).assert(0.92, 15.0, (mbit, load.len()));
        }
    }
}

#[test]
fn each_direction_finds_its_own_rate() {
    let mut world = linked(&[FIBRE]);
    world.link(OFFICE, "main").shapes[UP].rate = Some(10_000_000);
    let mut world = started(world, "");
    [false, true]
        .into_iter()
        .for_each(|reverse| _ = world.send(OFFICE, CLOUD, Traffic { reverse, ..Traffic::tcp(DATA) }));
    world.run(10.0);
    for (end, rate) in [(OFFICE, 10e6), (CLOUD, 50e6)] {
        assert_within(world.path(end, 1 - end, "main").rate_bps.unwrap() as f64 / rate, 0.85, 1.05);
    }
}

#[test]
fn a_link_that_wavers_is_followed() {
    let mut network = Network::settled(&tcp(4));
    let (mut share, mut waits) = (0.0, Vec::new());
    for step in 0..120 {
        network.set_mbit(40.0 + 15.0 * (f64::from(step) / 6.0).sin());
        let seen = network.run(0.5);
        share += seen.share / 120.0;
        waits.push(seen.wait_ms(50));
    }
    waits.sort_by(f64::total_cmp);
    assert!(share > 0.85 && waits[90] < 20.0, "share {share}, waits {waits:.0?}");
}

#[test]
fn a_path_with_no_standing_queue_is_not_paced() {
    assert_eq!(Network::new(50, 20).with(&steady(43.0)).run(30.0).paced, 0.0);

    // As when a transfer moves from one lane to ten, on a link that caps each flow.
    let mut network = Network::new(20, 20).with(&steady(150.0));
    network.run(5.0);
    network.set_mbit(200.0);
    network.run(3.5);
    assert_eq!(network.run(5.0).paced, 0.0);
}

#[test]
fn the_pace_outlasts_a_pause_but_not_a_long_one() {
    let mut network = Network::settled(&tcp(4)).with(&[]);
    network.run(10.0);
    network.load(&tcp(4));
    assert!(network.run(1.0).wait_ms(100) < 15.0);
    network.load(&[]);
    network.run(35.0);
    assert_eq!(network.pace(), None);
}

#[test]
fn stalls_and_jitter_cost_little() {
    on_most_seeds(|seed| {
        let mut network = Network::settled(&tcp(4));
        network.world.random.seed(seed);
        for jitter in [5, 20] {
            network.shape().jitter = Duration::from_millis(jitter);
            // Now and then, heavy jitter passes for a queue for some seconds.
            let mut spells = [(); 3].map(|()| network.run(8.0));
            spells.sort_by(|a, b| a.share.total_cmp(&b.share));
            spells[1].assert(0.9, 25.0, jitter);
        }
        network.shape().jitter = Duration::from_millis(1);
        let mut share = 0.0;
        for step in 0..40 {
            network.stall(step % 6 * 10);
            share += network.run(0.5).share / 40.0;
        }
        // The stalls themselves take 5%.
        assert!(share > 0.87, "{share}");
    });
}

#[test]
fn random_loss_takes_only_what_it_loses() {
    for loss in [0.01, 0.05, 0.2] {
        let mut network = Network::new(50, 20).with(&steady(100.0));
        // Behind the bottleneck, so that what is lost has used it.
        network.world.link(CLOUD, "listen").shapes[1 - UP].loss = loss;
        network.run(5.0);
        network.run(20.0).assert(0.92, 12.0, loss);
    }
}

#[test]
fn a_longer_route_is_not_taken_for_a_queue() {
    for (added, phase) in [7, 40, 150].into_iter().flat_map(|added| (0..5).map(move |phase| (added, phase))) {
        let mut network = Network::settled(&steady(70.0));
        network.world.run(f64::from(phase) * 0.45);
        network.world.link(OFFICE, "main").set(|shape| shape.delay += Duration::from_millis(added));
        network.run(6.0).assert(0.8, f64::MAX, (added, phase));
        network.run(10.0).assert(0.92, 20.0, (added, phase));
    }
}

#[test]
fn a_route_that_changes_on_an_idle_path_is_learnt_before_traffic_comes() {
    let mut network = Network::new(50, 20);
    network.shape().delay += Duration::from_millis(30);
    assert_eq!(network.run(10.0).paced, 0.0);
    network.load(&steady(30.0));
    assert_eq!(network.run(3.0).paced, 0.0);
    network.shape().delay -= Duration::from_millis(35);
    network.load(&tcp(4));
    network.run(2.0);
    network.run(5.0).assert_full_and_quick();
}

#[test]
fn another_hosts_tcp_does_not_starve_the_path() {
    for (flows, buffer) in [(1, 200), (4, 200), (1, 30), (4, 30)] {
        let contested = |rate: Option<Rate>| {
            let mut network = Network::new(50, 20);
            network.world.reload(OFFICE, |office| office.settings.peers[0].paths[0].up = rate);
            network.world.reload(CLOUD, |cloud| {
                let data = if rate.is_some() { r#""repair": false"# } else { "" };
                cloud.network.as_mut().unwrap().table = plait_sim::table(&channels("", data));
            });
            network.shape().buffer = Duration::from_millis(buffer);
            network.beside(&tcp(flows));
            network.run(5.0);
            network.load(&tcp(4));
            (network.run(40.0).share, network)
        };
        // A rate that is never reached shows what TCP gets by itself.
        let ((share, mut network), (yardstick, _)) = (contested(None), contested(Some(Rate(u64::from(u32::MAX)))));
        assert!(share > 0.65 * yardstick, "{flows} flows, {buffer} ms: {share} against {yardstick}");
        network.beside(&[]);
        network.run(6.0);
        network.run(10.0).assert(0.92, 12.0, (flows, buffer));
    }
}

#[test]
fn another_hosts_tcp_does_not_wear_down_a_pace() {
    let mut network = Network::settled(&steady(30.0)).with(&steady(100.0));
    network.run(5.0);
    network.beside(&tcp(4));
    (0..10).for_each(|step| network.run(3.0).assert(0.5, f64::MAX, step));
}

#[test]
fn steady_traffic_of_another_host_leaves_us_the_rest() {
    for mbit in [10.0, 25.0] {
        let mut network = Network::settled(&tcp(4));
        network.beside(&steady(mbit));
        network.run(5.0);
        network.run(20.0).assert(0.9 * (1.0 - mbit / 50.0), 12.0, mbit);
    }
}

#[test]
fn another_hosts_queue_is_forgotten_as_soon_as_it_has_gone() {
    for seconds in [2.0, 3.0, 5.0, 7.0, 10.0] {
        let mut network = Network::new(50, 20).with(&[Traffic::udp(DATA).at(0.02, 128)]);
        network.beside(&tcp(4));
        network.run(seconds);
        network.beside(&[]);
        network.run(0.3);
        network.load(&tcp(4));
        network.run(1.0);
        network.run(3.0).assert(0.92, 12.0, seconds);
    }
}

#[test]
fn light_traffic_is_hardly_paced_for_another_hosts_queue() {
    let mut network = Network::new(50, 20).with(&steady(0.1));
    network.beside(&tcp(4));
    assert_within(network.run(30.0).paced, 0.0, 0.1);
}

#[test]
fn a_peer_may_restart_and_its_clock_may_drift() {
    for drift in [100e-6, -100e-6] {
        let mut network = Network::settled(&tcp(4)).with(&steady(5.0));
        network.world.kill(CLOUD);
        network.world.sites[CLOUD].drift = drift;
        network.world.start(CLOUD);
        network.run(35.0);
        assert_eq!(network.run(150.0).paced, 0.0);
        network.load(&tcp(4));
        network.run(2.0);
        network.run(60.0).assert_full_and_quick();
    }
}

#[test]
fn probes_take_little_of_a_slow_path() {
    let mut network = Network::new(1, 20).with(&tcp(4));
    network.run(5.0);
    let (before, sent) = (network.world.channel(OFFICE, CLOUD, "data").tx_bytes, network.run(10.0).share * 10e6 / 8.0);
    let inner = (network.world.channel(OFFICE, CLOUD, "data").tx_bytes - before) as f64;
    // Headers take 5%.
    assert_within(inner / sent, 0.9, 0.95);
}

#[test]
fn a_minute_of_transfers_both_ways_fills_both_directions() {
    let mut world = started(linked(&[FIBRE]), "");
    let flows = [false, true].map(|reverse| world.send(OFFICE, CLOUD, Traffic { reverse, ..Traffic::tcp(DATA) }));
    // Each direction also carries the other's ACKs, which take 4%.
    world.measure(flows, 60.0).iter().for_each(|stats| assert_within(stats.mbit(), 40.0, 45.0));
}
