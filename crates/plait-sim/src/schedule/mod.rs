//! A random network, and a random series of what befalls it: cuts, restarts, reloads, rekeys and clock steps.
//!
//! Beside the invariants, every packet of a steady stream on each channel must arrive, unless it has an excuse.

mod excuses;

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use fastrand::Rng;
use plait_control::settings::PathSettings;
use plait_core::{
    api::{Event, Features, SiteSnapshot, Snapshot},
    units::Rate,
};
use plait_lab::{Policer, Shape};

use self::excuses::{Excuses, PathExcuses};
use crate::{
    host::{FlowId, Traffic},
    nat::{Nat, NatKind},
    site::path,
    world::{CLOUD, DAY, World},
};

const STEPS: usize = 16;
const PATHS: [&str; 2] = ["main", "lte"];
const HEARTBEAT: Duration = Duration::from_millis(50);
/// Where there may be loss but no outage, fewer heartbeats than this are lost in a row.
const MAX_LOST_IN_A_ROW: usize = 30;
const FOREVER: Duration = Duration::from_secs(DAY);

/// Runs the schedule of a seed, and returns the [`World::digest`].
///
/// # Panics
/// If anything fails to hold. The steps are then printed.
pub fn run(seed: u64) -> u64 {
    let mut schedule = Schedule::new(seed);
    let heartbeats = schedule.start_traffic();
    for _ in 0..STEPS {
        schedule.step();
        let pause = schedule.seconds(0.02, 6.0);
        schedule.world.run(pause.as_secs_f64());
    }
    // Long enough for every fault to end, and for every excuse but a metered path's to run out.
    let left = schedule.quiet_from.saturating_duration_since(schedule.world.time());
    schedule.world.run(left.as_secs_f64() + 10.0);
    heartbeats.iter().for_each(|(flow, _)| schedule.world.stop(*flow));
    schedule.world.run(1.0);
    heartbeats.iter().for_each(|(flow, ends)| schedule.check(*flow, *ends));
    schedule.world.digest
}

struct Schedule {
    world: World,
    random: Rng,
    /// Whether certificates last only seconds, so that they are renewed and expire.
    brief_certificates: bool,
    /// By site; the hub's is empty.
    excuses: Vec<Excuses>,
    /// When the last fault ends.
    quiet_from: Instant,
    steps: Vec<String>,
}

impl Schedule {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (members, brief_certificates) = (&["north", "south"][..random.usize(1..=2)], random.u8(..5) == 0);
        let world = World::seeded(seed, members, if brief_certificates { 45 } else { 90 * DAY }, 90 * DAY);
        let (quiet_from, excuses) = (world.time(), world.sites.iter().map(|_| Excuses::default()).collect());
        let mut schedule = Self { world, random, brief_certificates, excuses, quiet_from, steps: Vec::new() };
        schedule.world.sites[CLOUD].settings.transit = true;
        schedule.set_table();
        for site in 0..schedule.world.sites.len() {
            schedule.set_up(site);
        }
        (0..schedule.world.sites.len()).for_each(|site| schedule.world.start(site));
        schedule.disturb_site(CLOUD, Duration::ZERO);
        schedule
    }

    fn set_up(&mut self, number: usize) {
        let (random, site) = (&mut self.random, &mut self.world.sites[number]);
        site.settings.rekey_after = Duration::from_secs(random.choice([3, 20, 600]).unwrap());
        site.settings.failback_after = Duration::from_secs(random.u64(1..=10));
        if random.u8(..6) == 0 {
            site.features = Features::default();
        }
        if number != CLOUD {
            site.settings.peers[0].paths.clear();
            PATHS[..1 + usize::from(random.u8(..4) > 0)].iter().for_each(|name| self.add_path(number, name));
        }
    }

    fn add_path(&mut self, site: usize, name: &str) {
        let (now, random) = (self.world.time(), &mut self.random);
        let mbit = random.u64(2..=6);
        let mut shape = Shape::new().delay_ms(random.u64(1..=50)).mbit(mbit).buffer_ms(random.u64(30..=200));
        shape.jitter = Duration::from_millis(random.choice([0, 0, 3]).unwrap());
        shape.duplicate = random.choice([0.0, 0.03]).unwrap();
        shape.mark_above = random.bool().then_some(Duration::from_millis(10));
        shape.policer =
            (random.u8(..6) == 0).then_some(Policer { rate: mbit * 800_000, burst: Duration::from_millis(100) });
        if random.u8(..5) == 0 {
            (shape.loss, shape.loss_burst) = (0.01, random.choice([1.0, 2.0]).unwrap());
            self.excuses[site].lossy.push(now..now + FOREVER);
        }
        let (metered, nat) =
            (name != PATHS[0] && random.u8(..4) == 0, random.choice(NatKind::ALL).filter(|_| random.bool()));
        let rate = random.bool().then_some(Rate(mbit * 750_000));
        let link = self.world.link(site, name);
        (link.shapes, link.nat) = ([shape; 2], nat.map(Nat::new));
        let settings = PathSettings { metered, up: rate, down: rate, ..path(name, CLOUD) };
        self.world.sites[site].settings.peers[0].paths.push(settings);
        self.excuses[site].paths.push(PathExcuses { metered, faults: Vec::new() });
        self.note(format!("site {site} has {name}: metered {metered}, {nat:?}, {rate:?}, {shape:?}"));
    }

    /// Returns each heartbeat, and the sites at its ends.
    fn start_traffic(&mut self) -> Vec<(FlowId, [usize; 2])> {
        let (mut heartbeats, sites) = (Vec::new(), self.world.sites.len());
        for (from, to) in
            (0..sites).flat_map(|from| (0..sites).map(move |to| (from, to))).filter(|(from, to)| from != to)
        {
            let ports: &[u16] = if from == CLOUD || to == CLOUD { &[53, 5060, 9] } else { &[9] };
            for port in ports {
                let traffic = Traffic { interval: Some(HEARTBEAT), ..Traffic::udp(*port) };
                heartbeats.push((self.world.send(from, to, traffic), [from, to]));
            }
        }
        let forged = Traffic { interval: Some(10 * HEARTBEAT), forged: Some([10, 99, 0, 0].into()), ..Traffic::udp(9) };
        self.world.send(1, CLOUD, forged);
        heartbeats
    }

    fn step(&mut self) {
        let (site, member) =
            (self.random.usize(..self.world.sites.len()), self.random.usize(1..self.world.sites.len()));
        let path = self.random.usize(..self.excuses[member].paths.len());
        match self.random.u8(..20) {
            0..5 => self.break_link(member, path),
            5..7 => self.upset_nat(member, path),
            7..9 => self.restart(site),
            9..12 => self.set_table(),
            12..15 => self.rekey(member),
            15..17 => self.step_clock(site),
            17 => {
                let rekey_after = Duration::from_secs(self.random.u64(1..30));
                self.note(format!("site {site} reloads, to rekey after {rekey_after:?}"));
                self.world.reload(site, |site| site.settings.rekey_after = rekey_after);
            }
            _ => self.transfer(member),
        }
    }

    fn break_link(&mut self, member: usize, path: usize) {
        let (length, name) = (self.seconds(0.05, 12.0), PATHS[path]);
        let cut = self.random.choice([[true; 2], [true; 2], [true, false], [false, true], [false; 2]]).unwrap();
        let link = self.world.link(member, name);
        if link.blocks_udp || link.cut != [false; 2] {
            return;
        }
        (link.cut, link.blocks_udp) = (cut, cut == [false; 2]);
        self.note(format!("site {member}'s {name} is cut {cut:?}, or else blocks UDP, for {length:.2?}"));
        self.disturb_path(member, path, length);
        self.world.after(length, move |world| {
            let link = world.link(member, name);
            (link.cut, link.blocks_udp) = Default::default();
        });
    }

    fn upset_nat(&mut self, member: usize, path: usize) {
        let (renumbers, link) = (self.random.bool(), self.world.link(member, PATHS[path]));
        if link.nat.is_some() {
            if renumbers {
                link.renumber()
            } else {
                link.forget_mappings()
            }
            self.note(format!("the NAT on site {member}'s {} forgets; new address: {renumbers}", PATHS[path]));
            self.disturb_path(member, path, Duration::ZERO);
        }
    }

    fn restart(&mut self, site: usize) {
        if !self.world.sites[site].is_running() {
            return;
        }
        let (length, gently) = (self.seconds(0.01, 5.0), self.random.bool());
        self.note(format!("site {site} is away for {length:.2?}; it says so: {gently}"));
        if gently {
            self.world.input(site, |node, now| node.handle_stop(now));
        }
        self.world.kill(site);
        self.disturb_site(site, length);
        self.world.after(length, move |world| world.start(site));
    }

    fn set_table(&mut self) {
        let random = &mut self.random;
        let mut channel = |name: &str, rules: &str| {
            let cipher = random.choice(["aes-128-gcm", "aes-256-gcm", "chacha20-poly1305"]).unwrap();
            let multipath = random.choice(["failover", "failover", "balance", "bond", "duplicate"]).unwrap();
            let (priority, lanes) = (random.u8(..3), random.choice([1, 1, 2]).unwrap());
            let keys = format!(
                r#""cipher": "{cipher}", "multipath": "{multipath}", "priority": {priority}, "lanes": {lanes}"#
            );
            format!(r#"{{"name": "{name}", "match": [{rules}], {keys}}}"#)
        };
        let mut channels =
            vec![channel("data", ""), channel("ops", r#""udp/53""#), channel("voice", r#""udp/5000-5100""#)];
        channels.truncate(random.usize(1..=3));
        let table = format!("[{}]", channels.join(", "));
        self.world.set_table(&table);
        self.note(format!("the table is {table}"));
    }

    fn rekey(&mut self, member: usize) {
        let (site, other) = self.random.choice([(member, CLOUD), (CLOUD, member)]).unwrap();
        let step = self.random.choice(["offer", "answer", "finish", "done", "switched"]).filter(|_| self.random.bool());
        if self.world.sites[site].is_running() {
            self.note(format!("site {site} wants new keys with {other}, and a link breaks at {step:?}"));
            self.world.break_at = step;
            self.world.event(site, Event::RekeyDue { peer: self.world.id(site, other), channel: "data".into() });
        }
    }

    fn step_clock(&mut self, site: usize) {
        if self.world.sites[site].skew != 0 {
            return;
        }
        let (size, length) = (self.random.choice([5, 100, 3600, 400 * DAY as i64]).unwrap(), self.seconds(0.5, 6.0));
        let skew = if self.random.bool() { size } else { -size };
        self.note(format!("site {site}'s clock is {skew} s ahead for {length:.2?}"));
        self.world.sites[site].skew = skew;
        self.world.after(length, move |world| world.sites[site].skew = 0);
        // Certificates are backdated by five minutes. A dialler that was refused waits for up to ten seconds.
        if size > 100 || self.brief_certificates {
            self.disturb_site(site, length + Duration::from_secs(10));
        }
    }

    fn transfer(&mut self, member: usize) {
        let (length, [reverse, joined, ecn]) = (self.seconds(0.2, 3.0), [(); 3].map(|()| self.random.bool()));
        let large = Traffic::echo(9).at(0.5, self.random.usize(1400..9000));
        let traffic = if self.random.bool() { Traffic { reverse, joined, ecn, ..Traffic::tcp(5201) } } else { large };
        self.note(format!("site {member} sends for {length:.2?}: {traffic:?}"));
        let (flow, span) = (self.world.send(member, CLOUD, traffic), self.span(length));
        self.world.after(length, move |world| world.stop(flow));
        self.excuses[member].lossy.push(span);
    }

    fn disturb_site(&mut self, site: usize, length: Duration) {
        for member in (1..self.excuses.len()).filter(|member| site == CLOUD || site == *member) {
            (0..self.excuses[member].paths.len()).for_each(|path| self.disturb_path(member, path, length));
        }
    }

    fn disturb_path(&mut self, member: usize, path: usize, length: Duration) {
        let span = self.span(length);
        self.excuses[member].paths[path].faults.push(span);
    }

    fn span(&mut self, length: Duration) -> Range<Instant> {
        self.quiet_from = self.quiet_from.max(self.world.time() + length);
        self.world.time()..self.world.time() + length
    }

    /// Short times are as likely as long ones.
    fn seconds(&mut self, least: f64, most: f64) -> Duration {
        let evenly = least + (most - least) * self.random.f64();
        Duration::from_secs_f64(if self.random.bool() {
            evenly
        } else {
            least * (most / least).powf(self.random.f64())
        })
    }

    fn note(&mut self, step: String) {
        tracing::info!("{step}");
        self.steps.push(format!("{:8.3}  {step}", self.world.elapsed().as_secs_f64()));
    }

    fn check(&self, flow: FlowId, ends: [usize; 2]) {
        let excuses = || ends.iter().filter(|end| **end != CLOUD).map(|end| &self.excuses[*end]);
        let mut lost = self.world.missing(flow);
        lost.retain(|sent| !excuses().any(|excuses| excuses.allow_outage(*sent)));
        for run in lost.chunk_by(|earlier, later| *later - *earlier <= HEARTBEAT) {
            let excused = run.len() < MAX_LOST_IN_A_ROW && excuses().any(|excuses| excuses.allow_loss(run[0]));
            let at = self.world.elapsed() - (self.world.time() - run[0]);
            assert!(
                excused,
                "{} packets of {flow:?} between sites {ends:?} were lost with no excuse, from {at:.2?}",
                run.len()
            );
        }
    }
}

impl Drop for Schedule {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.steps.join("\n"));
            for site in (0..self.world.sites.len()).filter(|site| self.world.sites[*site].is_running()) {
                let Snapshot { site: SiteSnapshot { drops, .. }, peers, .. } = self.world.snapshot(site);
                let channels =
                    peers.values().flat_map(|peer| &peer.channels).map(|channel| (&channel.name, &channel.drops));
                eprintln!("site {site} dropped {drops:?} and {:?}", channels.collect::<Vec<_>>());
            }
        }
    }
}
