//! The sites, their links and their hosts, on one agenda.
//!
//! This file keeps the time. `operator` is what a person does, and `observe` what one sees; `control`, `data` and
//! `network` are what the daemon, the dispatcher and the wires do.

mod control;
mod data;
mod network;
mod observe;
mod operator;
pub mod takeover;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant, SystemTime},
};

use plait_control::node::{Attempt, Now};
use plait_core::tx::encode::Encoder;
use plait_lab::Shape;

use crate::{
    agenda::Agenda,
    host::Flow,
    invariants,
    link::Link,
    site::{Process, Site},
    tcp::Connection,
};

/// The authority, and its first member.
pub const CLOUD: usize = 0;
pub const OFFICE: usize = 1;
pub const DAY: u64 = 24 * 60 * 60;
/// What a dialler's link is, until a test shapes it. A listener's is perfect.
const USUAL_LINK: Shape = Shape::new().delay_ms(20);
const EPOCH: Duration = Duration::from_secs(1_900_000_000);
/// Timers ring up to this late. If they were exact, probes could fall in step with a flood and never find room.
const TIMER_SLACK_NANOS: u64 = 50_000;
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct World {
    pub sites: Vec<Site>,
    /// What the resolver answers.
    pub names: BTreeMap<String, Vec<SocketAddr>>,
    /// Whether it leaves every lookup unanswered.
    pub resolver_hangs: bool,
    /// Addresses from which not even a reset comes.
    pub black_holes: BTreeSet<SocketAddr>,
    /// Every control message that was sent: by whom, and its JSON.
    pub transcript: Vec<(usize, String)>,
    pub dials: Vec<Attempt>,
    /// The connection breaks, once, in place of delivering a message of this type.
    pub break_at: Option<&'static str>,
    /// Rewrites each control message as it reaches a site.
    pub tamper: Option<Box<dyn Fn(usize, String) -> String>>,
    /// The most ESP packets in one batch so far.
    pub largest_batch: usize,
    /// A hash of when each UDP packet was sent, and its size. One seed always gives the same.
    pub digest: u64,
    pub random: fastrand::Rng,
    seed: u64,
    origin: Instant,
    time: Instant,
    agenda: Agenda<Event>,
    links: Vec<Link>,
    connections: Vec<Connection>,
    flows: Vec<Flow>,
    encoder: Encoder,
    /// Every sending key that any site has had.
    secrets: BTreeSet<Vec<u8>>,
}

enum Event {
    Node(usize),
    Tunnel(usize),
    /// A link and a direction.
    Wire(usize, usize),
    /// A connection, and the end that sends.
    Tcp(usize, usize),
    Flow(usize),
    Call(Box<dyn FnOnce(&mut World)>),
}

impl World {
    fn empty(seed: u64) -> Self {
        let origin = Instant::now();
        let mut world = Self {
            sites: Vec::new(),
            names: BTreeMap::new(),
            resolver_hangs: false,
            black_holes: BTreeSet::new(),
            transcript: Vec::new(),
            dials: Vec::new(),
            break_at: None,
            tamper: None,
            largest_batch: 0,
            digest: 0,
            random: fastrand::Rng::with_seed(seed),
            seed,
            origin,
            time: origin,
            agenda: Agenda::new(),
            links: Vec::new(),
            connections: Vec::new(),
            flows: Vec::new(),
            encoder: Encoder::default(),
            secrets: BTreeSet::new(),
        };
        world.check_memory();
        world
    }

    pub fn run(&mut self, seconds: f64) {
        let end = self.time + Duration::from_secs_f64(seconds);
        while let Some((at, event)) = self.agenda.pop(end) {
            self.time = self.time.max(at);
            let _span = tracing::error_span!("sim", at = ?self.elapsed()).entered();
            match event {
                Event::Node(site) => self.wake_node(site),
                Event::Tunnel(site) => self.wake_tunnel(site),
                Event::Wire(link, direction) => self.wake_wire(link, direction),
                Event::Tcp(connection, from) => self.wake_tcp(connection, from),
                Event::Flow(flow) => self.wake_flow(flow),
                Event::Call(call) => call(self),
            }
        }
        self.time = end;
    }

    /// Runs until `done`, asked every millisecond, and returns the seconds that it took.
    #[track_caller]
    pub fn until(&mut self, most_seconds: f64, mut done: impl FnMut(&mut Self) -> bool) -> f64 {
        let start = self.time;
        while !done(self) {
            assert!((self.time - start).as_secs_f64() < most_seconds, "not within {most_seconds} s");
            self.run(0.001);
        }
        (self.time - start).as_secs_f64()
    }

    pub fn time(&self) -> Instant {
        self.time
    }

    pub fn elapsed(&self) -> Duration {
        self.time - self.origin
    }

    /// What a site's clocks show.
    pub fn now(&self, site: usize) -> Now {
        let seconds = EPOCH.as_secs().saturating_add_signed(self.sites[site].skew);
        let wall = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) + self.elapsed();
        Now { mono: self.clock(site), wall }
    }

    /// The link that a site's paths of this name use. It listens on the one named `listen`.
    pub fn link(&mut self, site: usize, name: &str) -> &mut Link {
        let index = self.link_index(site, name);
        &mut self.links[index]
    }

    fn link_index(&mut self, site: usize, name: &str) -> usize {
        let own = &mut self.sites[site].links;
        own.iter().copied().find(|link| self.links[*link].name == name).unwrap_or_else(|| {
            let address = Ipv4Addr::new(100, 64, own.len() as u8, site as u8);
            own.push(self.links.len());
            self.links.push(Link::new(site, name, address, USUAL_LINK, &mut self.random));
            self.links.len() - 1
        })
    }

    fn clock(&self, site: usize) -> Instant {
        self.sites[site].clock(self.time, self.origin)
    }

    /// When a site's timer rings that is set for this reading of its clock.
    fn rings(&mut self, site: usize, reading: Instant) -> Instant {
        self.sites[site].time_of(reading, self.origin) + Duration::from_nanos(self.random.u64(..TIMER_SLACK_NANOS))
    }

    fn process(&mut self, site: usize) -> &mut Process {
        self.sites[site].process.as_mut().expect("the site is running")
    }

    pub fn after(&mut self, wait: Duration, call: impl FnOnce(&mut Self) + 'static) {
        self.agenda.add(self.time + wait, Event::Call(Box::new(call)));
    }

    /// Calls later, unless the site's process has ended by then.
    fn after_on(&mut self, site: usize, wait: Duration, call: impl FnOnce(&mut Self) + 'static) {
        let starts = self.sites[site].starts;
        self.after(wait, move |world| {
            if world.sites[site].is_running() && world.sites[site].starts == starts {
                call(world);
            }
        });
    }

    fn check_memory(&mut self) {
        let running = self.sites.iter().filter_map(|site| site.process.as_ref());
        running.for_each(|process| invariants::check_memory(process.tunnel.footprint()));
        self.after(MEMORY_CHECK_INTERVAL, Self::check_memory);
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulation failed with seed {}, at {:.3?}", self.seed, self.elapsed());
        }
    }
}
