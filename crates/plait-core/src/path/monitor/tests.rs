use super::*;

const WATCH: Timing = Timing {
    interval: BUSY_INTERVAL,
    retry: Duration::from_secs(1),
    timeout: Duration::from_millis(250),
    passive: false,
};

/// Two monitors on a simulated path, stepped a millisecond at a time. Side 0 also sends data.
struct Pair {
    monitors: [Monitor; 2],
    now: Instant,
    /// From each side: the delay, the share lost, the share of probes lost besides, and what is under way.
    delay: [Duration; 2],
    loss: [f64; 2],
    probe_loss: f64,
    wire: [VecDeque<(Instant, Option<Probe>)>; 2],
    received: [u64; 2],
    random: fastrand::Rng,
}

impl Pair {
    fn up(rtt_ms: u64) -> Self {
        let now = Instant::now() + Duration::from_secs(1000);
        // The clocks do not agree.
        let monitors = [Monitor::new(1, now), Monitor::new(2, now - Duration::from_secs(77))];
        let (delay, random) = ([Duration::from_micros(rtt_ms * 500); 2], fastrand::Rng::with_seed(rtt_ms));
        let mut pair = Self {
            monitors,
            now,
            delay,
            loss: [0.0; 2],
            probe_loss: 0.0,
            wire: Default::default(),
            received: [0; 2],
            random,
        };
        pair.run(3000);
        assert_eq!(pair.states(), [true; 2]);
        pair
    }

    fn states(&self) -> [bool; 2] {
        self.monitors.each_ref().map(Monitor::is_up)
    }

    fn send(&mut self, side: usize, frame: Option<Probe>) {
        self.monitors[side].count_sent(1, 100);
        let loss = self.loss[side] + if frame.is_some() && side == 0 { self.probe_loss } else { 0.0 };
        if self.random.f64() >= loss {
            self.wire[side].push_back((self.now + self.delay[side], frame));
        }
    }

    /// Returns whether both sides were up throughout.
    fn run(&mut self, ms: u64) -> bool {
        (0..ms).filter(|_| !self.step()).count() == 0
    }

    fn step(&mut self) -> bool {
        self.now += Duration::from_millis(1);
        self.send(0, None);
        for (side, now) in [(0, self.now), (1, self.now)] {
            let arrival = |packets| Arrival { at: now, packets, bytes: packets * 100 };
            while let Some((_, frame)) = self.wire[1 - side].pop_front_if(|(due, _)| *due <= now) {
                self.received[side] += 1;
                let (monitor, arrival) = (&mut self.monitors[side], arrival(self.received[side]));
                let Some(frame) = frame else {
                    monitor.handle_data(now);
                    continue;
                };
                monitor.handle_frame(&frame, arrival);
                if !frame.is_echo {
                    let echo = Probe { is_echo: true, ..monitor.frame(frame.purpose, frame.id, arrival) };
                    self.send(side, Some(echo));
                }
            }
            let monitor = &mut self.monitors[side];
            monitor.handle_timeout(&WATCH, now);
            if now >= monitor.next_probe(&WATCH) {
                let id = monitor.start_probe(false, now);
                let probe = monitor.frame(Purpose::PATH, id, arrival(self.received[side]));
                self.send(side, Some(probe));
            }
        }
        self.states() == [true; 2]
    }
}

#[test]
fn a_path_cut_either_way_dies_at_both_ends_and_comes_back() {
    for rtt in [2, 20, 100, 300] {
        for loss in [[1.0, 1.0], [1.0, 0.0], [0.0, 1.0]] {
            let mut pair = Pair::up(rtt);
            pair.loss = loss;
            pair.run(360 + rtt * 3 / 2);
            assert_eq!(pair.states(), [false; 2], "{rtt} ms, {loss:?}");
            pair.run(5000);
            assert_eq!(pair.states(), [false; 2]);
            pair.loss = [0.0; 2];
            pair.run(1100 + 2 * rtt);
            assert_eq!(pair.states(), [true; 2]);
        }
    }
}

#[test]
fn a_deep_queue_that_drops_most_probes_is_not_death() {
    let mut pair = Pair::up(40);
    for _ in 0..3000 {
        pair.delay[0] += Duration::from_millis(1);
        assert!(pair.step());
    }
    pair.probe_loss = 0.9;
    assert!(pair.run(30_000));
}

#[test]
fn loss_and_delay_are_told_apart_by_direction() {
    let mut pair = Pair::up(20);
    (pair.loss[0], pair.delay[1]) = (0.1, Duration::from_millis(40));
    assert!(pair.run(20_000));
    let [near, far] = &pair.monitors;
    for lossy in [&near.outward, &far.inward] {
        assert!((lossy.loss() - 0.1).abs() < 0.02 && lossy.queue().is_zero(), "{}", lossy.loss());
    }
    for slow in [&near.inward, &far.outward] {
        assert!(slow.loss() < 0.01 && slow.queue() == Duration::from_millis(30), "{}", slow.loss());
    }
    assert_eq!(
        (near.base_rtt(), near.rtt().map(|rtt| rtt.as_millis().div_ceil(2))),
        (Some(Duration::from_millis(20)), Some(25))
    );
    pair.run(60_000);
    assert_eq!(pair.monitors[0].base_rtt(), Some(Duration::from_millis(50)), "a longer route becomes the base");
}

#[test]
fn a_restarted_peer_is_not_taken_for_loss() {
    let mut pair = Pair::up(20);
    (pair.monitors[1], pair.received[1]) = (Monitor::new(3, pair.now), 0);
    pair.run(500);
    assert_eq!((pair.states(), pair.monitors[0].outward.loss()), ([true; 2], 0.0));
}
