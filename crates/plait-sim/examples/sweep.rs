//! TCP's throughput over a grid of links: `cargo run --release --example sweep > new.tsv`.
//!
//! To judge a change, run it before as well, and give that output to `--against`.

use std::{collections::BTreeMap, error::Error, path::PathBuf, time::Duration};

use clap::{Parser, ValueEnum};
use plait_sim::{CLOUD, OFFICE, Policer, Shape, Traffic, UP, World, path};

const PORT: u16 = 5201;

/// Prints the Mbit/s that CUBIC flows get through Plait, for each combination
#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "2,10,50,500")]
    mbit: Vec<u64>,
    #[arg(long, value_delimiter = ',', default_value = "2,20,100,600")]
    rtt_ms: Vec<u64>,
    /// All, if none is given
    #[arg(long, value_delimiter = ',')]
    trouble: Vec<Trouble>,
    #[arg(long, value_delimiter = ',', default_value = "1,4")]
    flows: Vec<usize>,
    /// The mean of so many seeds
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    /// An earlier output, to print each figure's ratio to
    #[arg(long)]
    against: Option<PathBuf>,
    /// Show the path every so many seconds
    #[arg(long)]
    trace: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum Trouble {
    Clean,
    /// 0.1% loss
    Trace,
    Loss1,
    Loss5,
    /// The same, four packets at a time
    Bursts1,
    Bursts5,
    /// A bucket of 10 ms
    Policer,
    /// A bucket of 300 ms
    Bucket,
    /// A buffer of 3 ms
    Shallow,
    /// Another host's TCP flow
    Neighbour,
    /// Another host's steady 30%
    Steady,
    /// Another host's TCP flow, through the same policer or the same shallow buffer
    SharedPolicer,
    SharedShallow,
}

#[derive(Clone, Copy)]
struct Cell {
    mbit: u64,
    rtt_ms: u64,
    trouble: Trouble,
    flows: usize,
}

impl Cell {
    fn name(&self) -> String {
        format!("{} Mbit/s, {} ms, {:?}, {} flows", self.mbit, self.rtt_ms, self.trouble, self.flows)
    }

    fn shape(&self) -> Shape {
        let delay = Duration::from_micros(self.rtt_ms * 500);
        let clean = Shape { delay, ..Shape::new().mbit(self.mbit).buffer_ms(self.rtt_ms.max(100)) };
        // No bucket or buffer holds less than two packets.
        let depth = |ms: u64| Duration::from_micros((ms * 1000).max(25_000 / self.mbit));
        let policed = |ms| Shape {
            rate: None,
            policer: Some(Policer { rate: self.mbit * 1_000_000, burst: depth(ms) }),
            ..clean
        };
        let lossy = |loss, loss_burst| Shape { loss, loss_burst, ..clean };
        match self.trouble {
            Trouble::Clean | Trouble::Neighbour | Trouble::Steady => clean,
            Trouble::Trace => lossy(0.001, 1.0),
            Trouble::Loss1 => lossy(0.01, 1.0),
            Trouble::Loss5 => lossy(0.05, 1.0),
            Trouble::Bursts1 => lossy(0.01, 4.0),
            Trouble::Bursts5 => lossy(0.05, 4.0),
            Trouble::Policer | Trouble::SharedPolicer => policed(10),
            Trouble::Bucket => policed(300),
            Trouble::Shallow | Trouble::SharedShallow => Shape { buffer: depth(3), ..clean },
        }
    }

    fn run(&self, seed: u64, trace: Option<f64>) -> f64 {
        let mut world = World::seeded(seed, &["office"], 90 * plait_sim::DAY, plait_sim::DAY);
        world.set_table(r#"[{"name": "data"}]"#);
        world.sites[OFFICE].settings.peers[0].paths = vec![path("main", CLOUD)];
        world.link(OFFICE, "main").shapes = [Shape { delay: self.shape().delay, ..Shape::new() }; 2];
        world.start(CLOUD);
        world.start(OFFICE);
        world.run(10.0);
        world.link(OFFICE, "main").shapes = [self.shape(); 2];
        match self.trouble {
            Trouble::Neighbour | Trouble::SharedPolicer | Trouble::SharedShallow => {
                _ = world.send_beside(OFFICE, "main", Traffic::tcp(PORT))
            }
            Trouble::Steady => _ = world.send_beside(OFFICE, "main", Traffic::flood(PORT, 0.3 * self.mbit as f64)),
            _ => {}
        }
        let flows: Vec<_> = (0..self.flows).map(|_| world.send(OFFICE, CLOUD, Traffic::tcp(PORT))).collect();
        let run = |world: &mut World, seconds: f64| {
            let steps = trace.map_or(1.0, |step| (seconds / step).ceil());
            let mut mbit = 0.0;
            for _ in 0..steps as usize {
                world.run(seconds / steps);
                let now: f64 = flows.iter().map(|flow| world.stats(*flow).mbit()).sum();
                trace.inspect(|_| show(world, now));
                mbit += now / steps;
            }
            mbit
        };
        let round_trip = self.rtt_ms as f64 / 1e3;
        run(&mut world, 5.0 + 15.0 * round_trip);
        run(&mut world, (1500.0 / self.mbit as f64).clamp(5.0, 90.0) + 30.0 * round_trip)
    }
}

fn show(world: &mut World, mbit: f64) {
    let (now, path) = (world.time(), world.path(OFFICE, CLOUD, "main"));
    let queue = world.link(OFFICE, "main").backlog(now);
    let (path, channel) = (serde_json::json!(path), serde_json::json!(world.channel(CLOUD, OFFICE, "data")));
    let (carried, at) = (world.link(OFFICE, "main").carried[UP], world.elapsed());
    println!(
        "{at:6.2?} {mbit:6.2} Mbit/s, pace {} {}, queue {queue:.1?}, carried {carried}, repaired {}, lost {}",
        path["rate_bps"], path["pacing"], channel["rx_repaired"], channel["rx_lost"]
    );
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    if options.trace.is_some() {
        let filter = "plait_core::path::congestion=debug";
        tracing_subscriber::fmt().with_env_filter(filter).without_time().with_target(false).with_ansi(false).init();
    }
    let earlier = options.against.as_ref().map(std::fs::read_to_string).transpose()?.unwrap_or_default();
    let figure = |line| Some((str::split(line, '\t').next()?, line.split('\t').nth(1)?.parse::<f64>().ok()?));
    let earlier: BTreeMap<_, _> = earlier.lines().filter_map(figure).collect();
    let troubles = if options.trouble.is_empty() { Trouble::value_variants() } else { &options.trouble };
    for &mbit in &options.mbit {
        for &trouble in troubles {
            for &rtt_ms in &options.rtt_ms {
                for &flows in &options.flows {
                    let cell = Cell { mbit, rtt_ms, trouble, flows };
                    let sum: f64 = (0..options.seeds).map(|seed| cell.run(seed, options.trace)).sum();
                    let (name, mean) = (cell.name(), sum / options.seeds as f64);
                    let ratio = earlier.get(name.as_str()).map(|before| format!("\t{:.2}", mean / before));
                    println!("{name}\t{mean:.3}{}", ratio.unwrap_or_default());
                }
            }
        }
    }
    Ok(())
}
