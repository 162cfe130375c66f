//! A soak test: two hubs and three branches on bad links rekey, reload, hand over, lose links and die, under light traffic.
//!
//! As root, with nft: `cargo build --release && cargo run --release --example soak -- target/release/plait 1h`
//!
//! Each round has one event. The soak fails on a lost datagram that the [`ledger`] cannot account for or that the
//! event should not have cost, on a packet in the clear, on corruption, on a TCP connection that breaks or stalls, and on memory, descriptors or threads that grow.

mod datagrams;
mod event;
mod ledger;
mod network;
mod transfers;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use plait_lab::Usage;

use self::datagrams::Datagrams;
use self::event::Event;
use self::ledger::{Account, Ledger};
use self::network::{CLOUD, NORTH, Network, SOUTH, SPARE, WEST};
use self::transfers::Transfers;

/// How long datagrams flow before a round's event, and after it.
const LEAD: Duration = Duration::from_secs(1);
const TAIL: Duration = Duration::from_secs(4);
/// The sites that keep their process in each half of the run, so that a leak would show.
const STEADY: [&[usize]; 2] = [&[SPARE, NORTH], &[CLOUD, SOUTH, WEST]];
/// How much the least use in the last third of a site's run may exceed the greatest in the first third.
const MEMORY_SLACK: u64 = 1 << 20;

#[derive(Parser)]
struct Arguments {
    /// The `plait` program
    program: PathBuf,
    /// How long to run, such as 1h
    duration: humantime::Duration,
    /// Chooses the order of events
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { program, duration, seed } = Arguments::parse();
    plait_lab::isolate()?;
    let ledger = Ledger::default();
    let network = Network::start(&program, &ledger)?;
    let (datagrams, transfers) = (Datagrams::new(&network)?, Transfers::start(&network)?);
    let random = fastrand::Rng::with_seed(seed);
    let mut soak = Soak {
        network,
        datagrams,
        ledger,
        random,
        started: Instant::now(),
        accounts: BTreeMap::new(),
        has_leaked: false,
    };

    let disturbed = STEADY.iter().try_for_each(|steady| soak.run(steady, *duration / 2, &transfers));
    // A connection that has stopped for corruption says so only when it is finished.
    let finished = transfers.finish();
    if disturbed.is_err() || finished.is_err() {
        soak.network.sites.iter().for_each(|site| eprintln!("--- the log of {}\n{}", site.name(), site.log()));
    }
    let accounted = soak.report();
    finished.and(disturbed).and(accounted)
}

struct Soak {
    network: Network,
    datagrams: Datagrams,
    ledger: Ledger,
    random: fastrand::Rng,
    started: Instant,
    /// By whether the event is an outage, and its kind.
    accounts: BTreeMap<(bool, &'static str), Account>,
    has_leaked: bool,
}

impl Soak {
    fn run(&mut self, steady: &[usize], duration: Duration, transfers: &Transfers) -> Result<()> {
        let (start, mut samples) = (Instant::now(), vec![Vec::new(); steady.len()]);
        while start.elapsed() < duration {
            let event = Event::choose(&mut self.random, steady);
            let account = self.round(event).with_context(|| event.to_string())?;
            println!("{:>5}s {event}: {account}", self.started.elapsed().as_secs());
            self.accounts.entry((event.is_outage(), event.kind())).or_default().add(&account);
            transfers.wait_for_all().with_context(|| format!("after {event}"))?;
            for (&site, samples) in steady.iter().zip(&mut samples) {
                samples.push(self.network.sites[site].daemon()?.usage()?);
            }
        }
        for (&site, samples) in steady.iter().zip(&samples) {
            let site = &self.network.sites[site];
            let rekeys: u64 = site.status()?.peers.iter().flat_map(|peer| &peer.channels).map(|it| it.rekeys).sum();
            print!("{} ran throughout this half, and counts {rekeys} rekeys. ", site.name());
            self.has_leaked |= !is_flat(samples);
        }
        Ok(())
    }

    fn round(&mut self, event: Event) -> Result<Account> {
        let Self { network, datagrams, ledger, .. } = self;
        network.wait()?;
        datagrams.send_during(ledger, || {
            thread::sleep(LEAD);
            // A direct link that the event ends takes its counters along.
            network.read_counters(ledger)?;
            event.happen(network, ledger).map(|()| thread::sleep(TAIL))
        })?;
        network.read_counters(ledger)?;
        network.read_refusals(ledger)?;
        ledger.close()
    }

    fn report(&self) -> Result<()> {
        let mut total = Account::default();
        for ((_, kind), account) in &self.accounts {
            println!("{kind}, {} times: {account}", account.rounds);
            total.add(account);
        }
        println!("in all, {} events: {total}", total.rounds);
        ensure!(total.is_settled(), "not every lost datagram is accounted for");
        for (&(is_outage, kind), account) in &self.accounts {
            ensure!(is_outage || account.shows_no_outage(), "datagrams were lost to {kind}");
        }
        ensure!(!self.has_leaked, "a site's use is not flat");
        Ok(())
    }
}

/// Use goes up and down with the number of lanes and channels. A leak lifts even its lows past the early highs.
fn is_flat(samples: &[Usage]) -> bool {
    let third = samples.len().div_ceil(3);
    let growth = |measure: fn(&Usage) -> u64| {
        let early = samples[..third].iter().map(measure).max().unwrap_or(0);
        samples[samples.len() - third..].iter().map(measure).min().unwrap_or(0).saturating_sub(early)
    };
    let (memory, descriptors, threads) =
        (growth(|usage| usage.resident_bytes), growth(|usage| usage.descriptors as u64), growth(|usage| usage.threads));
    println!("It grew by {} KiB, {descriptors} descriptors and {threads} threads", memory / 1024);
    memory <= MEMORY_SLACK && descriptors == 0 && threads == 0
}
