//! A soak test: two sites rekey, reload, lose paths and restart, under light traffic in which every byte is checked.
//!
//! As root: `cargo build --release && cargo run --release --example soak -- target/release/plait 20m`
//!
//! The sites take turns as the one that restarts, half the time each, so that the other runs long enough to show a
//! leak. It fails on any corruption, on a connection that breaks or stalls, and on memory or descriptors that grow.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use plait_lab::{Bulk, Echo, Host, Link, Load, Pair, Probe, Shape, Signal, Site, Usage, lan};

const PAUSE: Duration = Duration::from_secs(3);
const REPORT_INTERVAL: Duration = Duration::from_secs(30);
const FLOW_RATE: u64 = 500_000;
/// How much the least use in the last third of a site's run may exceed the greatest in the first third.
const MEMORY_SLACK: u64 = 1 << 20;

#[derive(Parser)]
struct Arguments {
    /// The `plait` program
    program: PathBuf,
    /// How long to run, such as 20m
    duration: humantime::Duration,
    /// Chooses the order of events
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { program, duration, seed } = Arguments::parse();
    plait_lab::isolate()?;
    let mut soak = Soak::new(program, seed)?;
    let traffic = Traffic::start(&soak.desk, &soak.server)?;
    println!("{:>6} {:>7} {:>9}  {:>22}  {:>22}", "time", "events", "MB intact", "cloud: MiB, fds", "office: MiB, fds");
    let disturbed = (0..2).try_for_each(|steady| soak.run(steady, *duration / 2, &traffic));
    // A connection that has stopped for corruption says so only when it is finished.
    let outcome = match (disturbed, traffic.finish()) {
        (Err(error), Err(cause)) => Err(cause.context(format!("{error:#}"))),
        (disturbed, finished) => disturbed.and(finished),
    };
    if outcome.is_err() {
        soak.sites().iter().for_each(|site| eprintln!("--- the log of {}\n{}", site.name(), site.log()));
    }
    outcome
}

struct Soak {
    pair: Pair,
    links: [Link; 2],
    desk: Host,
    server: Host,
    random: fastrand::Rng,
    started: Instant,
    events: usize,
}

impl Soak {
    fn new(program: PathBuf, seed: u64) -> Result<Self> {
        let (mut pair, main) = Pair::linked(program, Shape::new().delay_ms(10).mbit(50))?;
        let (server, desk) = (lan(&pair.cloud.host, "10.20.0")?, lan(&pair.office.host, "192.168.1")?);
        pair.enrol("--route 10.20.0.0/16", "--route 192.168.1.0/24")?;
        let lte = pair.add_path("lte", Shape { duplicate: 0.01, ..Shape::new().delay_ms(30).mbit(20) })?;
        pair.set_both("rekey_after = '5s'\nfailback_after = '2s'")?;
        pair.up()?;
        let random = fastrand::Rng::with_seed(seed);
        Ok(Self { pair, links: [main, lte], desk, server, random, started: Instant::now(), events: 0 })
    }

    fn sites(&self) -> [&Site; 2] {
        [&self.pair.cloud, &self.pair.office]
    }

    /// Disturbs the network for `duration`, but never restarts the site with the index `steady`.
    fn run(&mut self, steady: usize, duration: Duration, traffic: &Traffic) -> Result<()> {
        let (start, mut reported, mut samples) = (Instant::now(), Instant::now(), Vec::new());
        while start.elapsed() < duration {
            let event = self.disturb(1 - steady)?;
            self.events += 1;
            thread::sleep(PAUSE);
            traffic.flows().with_context(|| format!("after event {}: {event}", self.events))?;
            samples.push(self.sites()[steady].daemon()?.usage()?);
            if reported.elapsed() >= REPORT_INTERVAL {
                reported = Instant::now();
                self.report(traffic)?;
            }
        }
        let site = self.sites()[steady];
        let rekeys: u64 = site.peer()?.channels.iter().map(|channel| channel.rekeys).sum();
        println!("{} ran throughout this half, and counts {rekeys} rekeys", site.name());
        ensure_flat(&samples).with_context(|| format!("{} leaks", site.name()))
    }

    fn disturb(&mut self, restarting: usize) -> Result<String> {
        let Self { pair, links, random, .. } = self;
        Ok(match random.usize(..6) {
            0 => {
                let cipher = ["aes-128-gcm", "aes-192-gcm", "aes-256-gcm", "chacha20-poly1305"][random.usize(..4)];
                let multipath = ["failover", "balance", "bond", "duplicate"][random.usize(..4)];
                let change = format!("set data cipher={cipher} multipath={multipath} lanes={}", random.usize(1..=3));
                pair.cloud.run(&change)?;
                change
            }
            1 => {
                if pair.cloud.remove("channel.voice").is_err() {
                    pair.cloud.set("channel.voice", "cipher = 'aes-128-gcm'\npriority = 0\nmatch = ['udp/7']")?;
                }
                pair.cloud.run("reload")?;
                "a channel came or went".to_owned()
            }
            2 => {
                let rate = ["auto", "40mbit"][random.usize(..2)];
                pair.office.set("peer.cloud.path.main", &format!("rate = '{rate}'"))?;
                pair.office.daemon()?.signal(Signal::HUP)?;
                format!("the rate became {rate}")
            }
            3 | 4 => {
                let cut = [0..1, 0..1, 1..2, 0..2][random.usize(..4)].clone();
                links[cut.clone()].iter().for_each(Link::cut);
                thread::sleep(PAUSE);
                links.iter().for_each(Link::mend);
                format!("links {cut:?} were cut")
            }
            _ => {
                let site = if restarting == 0 { &mut pair.cloud } else { &mut pair.office };
                let signal = if random.bool() { Signal::KILL } else { Signal::TERM };
                site.daemon()?.stop(signal)?;
                site.up()?;
                format!("{} restarted after {signal:?}", site.name())
            }
        })
    }

    fn report(&self, traffic: &Traffic) -> Result<()> {
        let [cloud, office] = self.sites().map(|site| -> Result<String> {
            let usage = site.daemon()?.usage()?;
            Ok(format!("{:.1}, {}", usage.resident_bytes as f64 / f64::from(1 << 20), usage.descriptors))
        });
        let (time, intact) =
            (self.started.elapsed().as_secs(), traffic.transfers.iter().map(Bulk::received).sum::<u64>());
        println!("{time:>5}s {:>7} {:>9.1}  {:>22}  {:>22}", self.events, intact as f64 / 1e6, cloud?, office?);
        Ok(())
    }
}

/// Use goes up and down with the number of lanes and channels. A leak lifts even its lows past the early highs.
fn ensure_flat(samples: &[Usage]) -> Result<()> {
    let third = samples.len().div_ceil(3);
    let growth = |measure: fn(&Usage) -> u64| {
        let early = samples[..third].iter().map(measure).max().unwrap_or(0);
        samples[samples.len() - third..].iter().map(measure).min().unwrap_or(0).saturating_sub(early)
    };
    let (memory, descriptors) = (growth(|usage| usage.resident_bytes), growth(|usage| usage.descriptors as u64));
    println!(
        "it grew by {} KiB, {descriptors} descriptors and {} threads",
        memory / 1024,
        growth(|usage| usage.threads)
    );
    ensure!(memory <= MEMORY_SLACK && descriptors == 0 && growth(|usage| usage.threads) == 0, "its use is not flat");
    Ok(())
}

/// A TCP connection each way on each channel, and UDP round trips, between the two LANs for the whole run.
struct Traffic {
    transfers: Vec<Bulk>,
    probe: Probe,
    _echo: Echo,
}

impl Traffic {
    fn start(desk: &Host, server: &Host) -> Result<Self> {
        let address = [10, 20, 0, 9];
        let mut transfers = Vec::new();
        for port in [9100, 5432, 5201] {
            for reverse in [false, true] {
                let load = Load { rate: Some(FLOW_RATE), reverse, ..Load::default() };
                transfers.push(Bulk::start_with(desk, server, (address, port), load)?);
            }
        }
        let _echo = Echo::start(server, 7)?;
        Ok(Self { transfers, probe: Probe::start_with(desk, (address, 7), Duration::from_millis(20), 1000)?, _echo })
    }

    /// Waits until every connection has moved.
    fn flows(&self) -> Result<()> {
        let before: Vec<_> = self.transfers.iter().map(Bulk::received).collect();
        plait_lab::eventually("every connection moves", || {
            Ok(self.transfers.iter().zip(&before).all(|(bulk, &before)| bulk.received() > before))
        })
    }

    fn finish(self) -> Result<()> {
        let mut bytes = 0;
        for bulk in self.transfers {
            bytes += bulk.finish()?.bytes;
        }
        let trips = self.probe.finish()?;
        println!("TCP: {:.1} MB arrived, all of it intact, and no connection broke", bytes as f64 / 1e6);
        println!(
            "UDP: {} round trips, {} corrupt, {} duplicated, {} lost; the longest silence was {:.1?}",
            trips.sent, trips.corrupt, trips.duplicates, trips.lost, trips.gap
        );
        ensure!(trips.corrupt + trips.duplicates == 0, "datagrams were corrupted or duplicated");
        Ok(())
    }
}
