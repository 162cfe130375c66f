use super::*;

const RAISE: Duration = Duration::from_secs(30);

/// A simulated path with a round trip of 20 ms.
struct Bench {
    prober: MtuProber,
    now: Instant,
    ceiling: usize,
    largest: usize,
    loss: f64,
    random: fastrand::Rng,
    trials: usize,
}

impl Bench {
    fn new(ceiling: usize, largest: usize) -> Self {
        let (now, random) = (Instant::now(), fastrand::Rng::with_seed(1));
        Self { prober: MtuProber::new(now), now, ceiling, largest, loss: 0.0, random, trials: 0 }
    }

    /// Returns the MTU afterwards.
    fn run(&mut self, seconds: u64) -> usize {
        for _ in 0..seconds * 50 {
            self.prober.handle_ceiling(self.ceiling);
            let step = self.prober.poll(Duration::from_millis(75), RAISE, self.now);
            self.now += Duration::from_millis(20);
            let Some(Step::Probe(round)) = step else { continue };
            for size in round.sizes.into_iter().flatten() {
                self.trials += 1;
                if size <= self.largest && self.random.f64() >= self.loss {
                    self.prober.handle_size_echo(size);
                }
            }
            if round.batch && self.random.f64() >= self.loss {
                self.prober.handle_batch_echo();
            }
            if self.random.f64() >= self.loss {
                self.prober.handle_marker_echo(round.marker, self.now);
            }
        }
        self.prober.mtu()
    }
}

#[test]
fn a_healthy_path_takes_one_trial() {
    for ceiling in [1438, 8938, 1138] {
        let mut bench = Bench::new(ceiling, ceiling);
        assert_eq!((bench.run(100), bench.trials, bench.prober.batches_work()), (ceiling, 1, true));
    }
}

#[test]
fn any_black_hole_is_found_exactly() {
    for (ceiling, largest) in (FLOOR..1438).step_by(7).flat_map(|largest| [(1438, largest), (8938, largest)]) {
        assert_eq!(Bench::new(ceiling, largest).run(2), align(largest), "{largest} under {ceiling}");
    }
}

#[test]
fn follows_the_mtu_down_under_load_and_up_again() {
    let mut bench = Bench::new(1438, 1438);
    for largest in [1338, 1218, 914] {
        bench.run(2);
        bench.largest = largest;
        bench.prober.handle_loss();
        assert_eq!(bench.run(2), largest);
    }
    bench.largest = 1438;
    assert_eq!(bench.run(32), 1438);
}

#[test]
fn neither_an_outage_nor_random_loss_shrinks_it() {
    let mut bench = Bench::new(1438, 1438);
    bench.run(1);
    for loss in [1.0, 0.05] {
        bench.loss = loss;
        for _ in 0..300 {
            bench.prober.handle_loss();
            assert_eq!((bench.run(1), bench.prober.batches_work()), (1438, true));
        }
    }
}
