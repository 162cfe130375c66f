use super::*;

const RATES: [u64; 5] = [1_000_000, 20_000_000, 100_000_000, 1_000_000_000, 10_000_000_000];

/// A simulated path, on which the channels in `waiting` always have packets.
struct Bench {
    scheduler: Scheduler,
    now: Instant,
    /// What the CPU can send, in bits per second; it is the bottleneck where there is no pace.
    cpu: f64,
    rate: f64,
}

impl Bench {
    fn new(channels: &str, rate: u64, paced: bool) -> Self {
        let (channels, now): (Vec<Channel>, _) = (serde_json::from_str(channels).unwrap(), Instant::now());
        let mut scheduler = Scheduler::new(&channels, 1, now);
        scheduler.set_rate(
            0,
            PathRate { pace: paced.then_some(rate), capacity: paced.then_some(rate), ..PathRate::default() },
            None,
            now,
        );
        Self { scheduler, now, cpu: rate as f64 * if paced { 4.0 } else { 1.0 }, rate: rate as f64 }
    }

    fn turn(&mut self, waiting: u32) -> (usize, usize) {
        loop {
            match self.scheduler.poll(0, waiting, self.now) {
                Next::Turn(Turn { channel, bytes, .. }) => {
                    let bytes = (bytes / 1500).max(1) * 1500;
                    self.scheduler.charge(0, channel, bytes, waiting, self.now);
                    self.now += Duration::from_secs_f64(bytes as f64 * 8.0 / self.cpu);
                    return (channel, bytes);
                }
                // Timers ring late.
                Next::Wait(until) => self.now = until + Duration::from_micros(200),
                Next::Idle => unreachable!(),
            }
        }
    }

    /// Each channel's percentage of the path's rate, once allowances have been spent.
    fn shares(&mut self, waiting: u32) -> [f64; 3] {
        (0..10_000).for_each(|_| _ = self.turn(waiting));
        let (start, mut sent) = (self.now, [0.0; 3]);
        for _ in 0..20_000 {
            let (channel, bytes) = self.turn(waiting);
            sent[channel] += bytes as f64;
        }
        sent.map(|bytes| 100.0 * bytes * 8.0 / (self.now - start).as_secs_f64() / self.rate)
    }
}

/// At every rate: with a pace and, if `unpaced_too`, with the CPU as the bottleneck.
fn assert_shares(channels: &str, waiting: u32, expected: [f64; 3], unpaced_too: bool) {
    for (rate, paced) in
        RATES.into_iter().flat_map(|rate| [(rate, true), (rate, false)]).filter(|(_, paced)| *paced || unpaced_too)
    {
        let shares = Bench::new(channels, rate, paced).shares(waiting);
        let near =
            shares.iter().zip(expected).all(|(share, expected)| (share - expected).abs() <= 0.25 + expected * 0.02);
        assert!(near, "{shares:?} at {rate} bit/s, paced: {paced}");
    }
}

#[test]
fn the_first_priority_takes_all_but_the_floors() {
    let channels = r#"[{"priority": 5}, {"priority": 1}, {"priority": 7}]"#;
    assert_shares(channels, 0b111, [2.0, 96.0, 2.0], true);
    assert_shares(channels, 0b100, [0.0, 0.0, 100.0], true);
}

#[test]
fn equals_share_by_weight() {
    assert_shares(r#"[{"weight": 3}, {}, {"weight": 6}]"#, 0b111, [30.0, 10.0, 60.0], true);
}

#[test]
fn a_guarantee_comes_before_priority() {
    assert_shares(r#"[{"priority": 0}, {"min_rate": "25%"}]"#, 0b11, [75.0, 25.0, 0.0], true);
}

#[test]
fn guarantees_that_exceed_the_path_shrink_in_proportion() {
    assert_shares(r#"[{"priority": 0}, {"min_rate": "90%"}, {"min_rate": "60%"}]"#, 0b111, [2.0, 58.8, 39.2], true);
}

#[test]
fn traffic_above_the_priority_rate_goes_last_but_may_fill_an_idle_path() {
    let channels = r#"[{"priority": 0, "priority_rate": "10%"}, {"priority": 7}]"#;
    assert_shares(channels, 0b11, [10.0, 90.0, 0.0], true);
    assert_shares(channels, 0b01, [100.0, 0.0, 0.0], true);
}

#[test]
fn a_ceiling_beats_priority_and_the_floor() {
    assert_shares(
        r#"[{"priority": 0, "max_rate": "30%"}, {}, {"priority": 7, "max_rate": "1%"}]"#,
        0b111,
        [30.0, 69.0, 1.0],
        false,
    );
    let shares = Bench::new(r#"[{"max_rate": "20mbit"}]"#, 1_000_000_000, false).shares(1);
    assert!((shares[0] - 2.0).abs() < 0.01, "{shares:?}");
}

#[test]
fn an_urgent_packet_waits_about_a_millisecond_or_two_packets() {
    for rate in RATES {
        let mut bench = Bench::new(r#"[{"priority": 0, "priority_rate": "10%"}, {}]"#, rate, true);
        for _ in 0..200 {
            (0..37).for_each(|_| _ = bench.turn(0b10));
            let came = bench.now;
            while bench.turn(0b11).0 != 0 {}
            let most = Duration::from_millis(3).max(Duration::from_secs_f64(3.0 * 12_000.0 / rate as f64));
            assert!(bench.now - came <= most, "{:?} at {rate}", bench.now - came);
        }
    }
}

#[test]
fn each_channel_knows_what_limits_it() {
    let mut bench = Bench::new(r#"[{"priority": 0, "max_rate": "1mbit"}, {"priority": 1}, {}]"#, 50_000_000, true);
    bench.shares(0b111);
    assert!(matches!(bench.scheduler.poll(0, 0b111, bench.now), Next::Wait(_)));
    let limits = |now| [0, 1, 2].map(|channel| bench.scheduler.limited_by(channel, now));
    assert_eq!(limits(bench.now), [Limit::MaxRate, Limit::Path, Limit::Priority].map(Some));
    assert_eq!(limits(bench.now + Duration::from_secs(1)), [None; 3]);
    assert!(bench.scheduler.take_held_back(0) && !bench.scheduler.take_held_back(0));
}
