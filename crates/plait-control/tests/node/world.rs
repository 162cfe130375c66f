//! Sites on a simulated network. Site N listens at 192.0.2.N; site 0 is the authority.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    slice,
    time::{Duration, Instant, SystemTime},
};

use plait_control::{
    failure::{
        LinkFailure,
        LinkFailureKind::{Certificate, Refused, Unreachable},
    },
    message::Message,
    node::{Attempt, Candidate, LinkId, Node, Now, Output, PeerReport, Start},
    settings::{PathSettings, PeerSettings, Settings},
    store::{NetworkConfig, StoreRequest, StoreWorker},
};
use plait_core::api::{Event, Features, OrderMark};
use plait_core::policy::{route::PeerId, table::Table};
use plait_crypto::Cipher;
use plait_pki::{Invitation, Policy, Store};
use tempfile::TempDir;

use crate::plane::{self, Plane};

pub const CLOUD: usize = 0;
pub const OFFICE: usize = 1;
pub const DAY: u64 = 24 * 60 * 60;
/// One way.
pub const DELAY: Duration = Duration::from_millis(20);
const DISK: Duration = Duration::from_millis(5);
const EPOCH: Duration = Duration::from_secs(1_900_000_000);

type Action = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub sites: Vec<Site>,
    pub elapsed: Duration,
    /// Paths that carry nothing, by name.
    pub cut: BTreeSet<String>,
    /// Whether TCP is blocked, while packets still pass.
    pub tcp_blocked: bool,
    pub names: BTreeMap<String, Vec<SocketAddr>>,
    /// Every message that was sent: by whom, and its JSON.
    pub transcript: Vec<(usize, String)>,
    /// The connection breaks, once, in place of delivering a message of this type.
    pub break_at: Option<&'static str>,
    pub dials: Vec<Attempt>,
    /// Packets that were not accepted, by channel.
    pub lost: BTreeMap<String, u32>,
    start: Instant,
    agenda: BTreeMap<(Duration, u64), Action>,
    serial: u64,
    connections: Vec<Connection>,
    dialling: Vec<(usize, Attempt)>,
}

pub struct Site {
    pub name: String,
    pub settings: Settings,
    pub network: Option<NetworkConfig>,
    pub store: Store,
    pub features: Features,
    pub plane: Plane,
    /// How many seconds its clock is ahead.
    pub skew: i64,
    pub node: Option<Node>,
    pub worker: StoreWorker,
    _folder: TempDir,
}

struct Connection {
    path: String,
    /// The dialler's end, then the listener's.
    ends: [(usize, Option<LinkId>); 2],
    /// The listener's candidate, until the dialler's hello arrives.
    waiting: Option<Candidate>,
    broken: bool,
}

pub fn table(json: &str) -> Table {
    serde_json::from_str(json).unwrap()
}

pub fn path(name: &str, to: usize) -> PathSettings {
    PathSettings { name: name.into(), endpoint: format!("192.0.2.{to}:7443"), ..PathSettings::default() }
}

impl World {
    /// The authority, with channels `ops` and `data`, and members that dial it. None is running yet.
    pub fn new(members: &[&str]) -> Self {
        Self::with_lifetime(members, 90 * DAY, 90 * DAY)
    }

    pub fn with_lifetime(members: &[&str], lifetime: u64, grace: u64) -> Self {
        let (sites, cut, names, transcript, dials, lost, agenda, connections, dialling) = Default::default();
        let (start, elapsed, tcp_blocked, break_at, serial) = (Instant::now(), Duration::ZERO, false, None, 0);
        let mut world = Self {
            sites,
            elapsed,
            cut,
            tcp_blocked,
            names,
            transcript,
            break_at,
            dials,
            lost,
            start,
            agenda,
            serial,
            connections,
            dialling,
        };
        let [cert_lifetime, renew_grace] = [lifetime, grace].map(Duration::from_secs);
        let channels = ["ops", "data"].map(|name| name.parse().unwrap()).into();
        let policy = Policy { cert_lifetime, renew_grace, channels };
        let mut cloud = Site::new("cloud", 0);
        cloud.store.init(&"cloud".parse().unwrap(), &policy, SystemTime::UNIX_EPOCH + EPOCH).unwrap();
        let table = table(r#"[{"name": "ops", "match": ["icmp"], "priority": 0}, {"name": "data"}]"#);
        cloud.network = Some(NetworkConfig { policy, table, requires: Features::default() });
        StoreWorker::new(cloud.store.clone(), cloud.network.clone()).maintain(SystemTime::UNIX_EPOCH + EPOCH).unwrap();
        world.sites.push(cloud);
        for name in members {
            world.enrol(name, false);
        }
        world
    }

    /// The cloud and the office, running and keyed.
    pub fn pair() -> Self {
        Self::new(&["office"]).running()
    }

    pub fn running(mut self) -> Self {
        (0..self.sites.len()).for_each(|site| self.start(site));
        self.run(1.0);
        self
    }

    pub fn enrol(&mut self, name: &str, replace: bool) -> usize {
        let (number, now) = (self.sites.len(), self.now(CLOUD).wall);
        let (site, authority) = (Site::new(name, number), self.sites[CLOUD].store.authority());
        let (endpoint, valid_for, welcome) = ("cloud:7443".into(), Duration::from_secs(60), Default::default());
        let invitation = Invitation { site: name.parse().unwrap(), endpoint, valid_for, replace, welcome };
        let token = authority.invite(&invitation, now).unwrap();
        let request = site.store.join_request(&token, &self.sites[CLOUD].network.as_ref().unwrap().policy.channels);
        site.store.finish_join(&token, &authority.enrol(&request.unwrap(), now).unwrap().1, now).unwrap();
        self.sites.push(site);
        self.list(number, CLOUD, true);
        if !replace {
            self.list(CLOUD, number, false);
        }
        number
    }

    /// Adds `other` to the settings of `site`.
    pub fn list(&mut self, site: usize, other: usize, dials: bool) {
        let (name, routes) = (self.sites[other].name.clone(), self.sites[other].settings.local.clone());
        let paths = dials.then(|| path("main", other)).into_iter().collect();
        let learn = if other == CLOUD { vec!["10.0.0.0/8".parse().unwrap()] } else { Vec::new() };
        self.sites[site].settings.peers.push(PeerSettings { name, routes, learn, preference: 0, paths });
    }

    pub fn start(&mut self, number: usize) {
        self.serial += 1;
        let (now, seed, site) = (self.now(number), self.serial, &mut self.sites[number]);
        site.worker = StoreWorker::new(site.store.clone(), site.network.clone());
        let (settings, snapshot) = (site.settings.clone(), site.worker.maintain(now.wall).unwrap());
        let orders = Box::new(|_, _: &str| OrderMark::default());
        site.node = Some(Node::new(
            Start { settings, snapshot, features: site.features.clone(), learned: BTreeMap::new(), seed, orders },
            now,
        ));
        self.input(number, |_, _| ());
    }

    /// The kernel closes a killed process's connections.
    pub fn kill(&mut self, site: usize) {
        (self.sites[site].node, self.sites[site].plane) = (None, Plane::default());
        self.dialling.retain(|(dialler, _)| *dialler != site);
        for number in 0..self.connections.len() {
            if let Some(end) = self.connections[number].ends.iter().position(|(owner, _)| *owner == site) {
                self.hang_up(number, end);
            }
        }
    }

    /// Edits a site's settings or the network's, and reloads it.
    pub fn reload(&mut self, number: usize, edit: impl FnOnce(&mut Site)) {
        let (now, site) = (self.now(number), &mut self.sites[number]);
        edit(site);
        if let Some(NetworkConfig { policy, table, .. }) = &mut site.network {
            policy.channels = table.channels().iter().map(|channel| channel.name.parse().unwrap()).collect();
        }
        let snapshot =
            site.worker.run(StoreRequest::Reconfigure(site.network.clone().map(Box::new)), now.wall).unwrap().snapshot;
        let settings = site.settings.clone();
        self.input(number, |node, now| {
            node.handle_snapshot(snapshot.unwrap(), now);
            node.handle_settings(settings, now);
        });
    }

    pub fn set_table(&mut self, json: &str) {
        self.reload(CLOUD, |cloud| cloud.network.as_mut().unwrap().table = table(json));
    }

    pub fn revoke(&mut self, site: &str, channel: Option<&str>) {
        self.sites[CLOUD].store.authority().revoke(site, channel, self.now(CLOUD).wall).unwrap();
        self.reload(CLOUD, |_| ());
    }

    pub fn run(&mut self, seconds: f64) {
        let end = self.elapsed + Duration::from_secs_f64(seconds);
        for turn in 0.. {
            let timer = |site: usize| Some((self.sites[site].node.as_ref()?.poll_timeout() - self.start, site));
            let timer = (0..self.sites.len()).filter_map(timer).min().filter(|(at, _)| *at <= end);
            let action = self.agenda.keys().next().map(|(at, _)| *at).filter(|at| *at <= end);
            match (timer, action) {
                (Some((at, site)), action) if action.is_none_or(|action| at < action) => {
                    self.elapsed = self.elapsed.max(at);
                    self.input(site, Node::handle_timeout);
                }
                (_, Some(at)) => {
                    self.elapsed = at;
                    self.agenda.pop_first().unwrap().1(self);
                }
                _ => break,
            }
            assert!(f64::from(turn) < 10_000.0 + seconds * 5000.0, "the sites are spinning");
        }
        self.elapsed = end;
    }

    /// Runs while two sites send each other packets on every channel, and returns the channels that lost any.
    pub fn losses(&mut self, a: usize, b: usize, seconds: f64) -> Vec<String> {
        for _ in 0..(seconds * 100.0) as u32 {
            for (from, to) in [(a, b), (b, a)] {
                let packets = self.peer(from, to).map(|peer| peer.packets(|path| !self.cut.contains(path)));
                for (channel, packet) in packets.expect("the sender is running") {
                    // Packets may wait in a queue that messages skip.
                    self.after(DELAY * if self.serial.is_multiple_of(2) { 1 } else { 10 }, move |world| {
                        if !world.peer(to, from).zip(packet).is_some_and(|(peer, packet)| peer.accepts(&packet)) {
                            *world.lost.entry(channel).or_default() += 1;
                        }
                    });
                }
                self.serial += 1;
            }
            self.run(0.01);
        }
        self.run(0.2);
        std::mem::take(&mut self.lost).into_keys().collect()
    }

    pub fn carries(&mut self, a: usize, b: usize) -> bool {
        self.losses(a, b, 0.02).is_empty() && self.report(a, b).reachable && self.report(b, a).reachable
    }

    pub fn id(&self, site: usize, other: usize) -> Option<PeerId> {
        self.sites[site].node.as_ref()?.id(&self.sites[other].name)
    }

    pub fn peer(&self, site: usize, other: usize) -> Option<&plane::Peer> {
        self.sites[site].plane.peers.get(&self.id(site, other)?)
    }

    pub fn node(&self, site: usize) -> &Node {
        self.sites[site].node.as_ref().expect("the site is running")
    }

    pub fn report(&self, site: usize, other: usize) -> PeerReport {
        self.node(site).report().peers.into_iter().find(|peer| peer.name == self.sites[other].name).unwrap()
    }

    /// How many messages of a type have been sent.
    pub fn count(&self, kind: &str) -> usize {
        self.transcript.iter().filter(|(_, json)| is_of(kind, json)).count()
    }

    pub fn event(&mut self, site: usize, other: usize, event: impl FnOnce(PeerId) -> Event) {
        let event = event(self.id(site, other).unwrap());
        self.input(site, |node, now| node.handle_event(event, now));
    }

    /// Gives a site, if it runs, one input, and acts on its outputs.
    pub fn input<T>(&mut self, site: usize, act: impl FnOnce(&mut Node, Now) -> T) -> Option<T> {
        let now = self.now(site);
        let outcome = act(self.sites[site].node.as_mut()?, now);
        self.drain(site);
        Some(outcome)
    }

    pub fn now(&self, site: usize) -> Now {
        let seconds = EPOCH.as_secs().saturating_add_signed(self.sites[site].skew);
        Now {
            mono: self.start + self.elapsed,
            wall: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) + self.elapsed,
        }
    }

    fn after(&mut self, wait: Duration, action: impl FnOnce(&mut World) + 'static) {
        self.serial += 1;
        self.agenda.insert((self.elapsed + wait, self.serial), Box::new(action));
    }

    fn drain(&mut self, site: usize) {
        while let Some(output) = self.sites[site].node.as_mut().and_then(Node::poll_output) {
            match output {
                Output::Plane(command) => self.sites[site].plane.apply(command),
                Output::Send(link, message) => self.send(site, link, &message),
                Output::Close(link) => self.end_of(site, link).into_iter().for_each(|(at, end)| self.hang_up(at, end)),
                Output::Dial(attempt) => {
                    self.dials.push(attempt.clone());
                    self.dialling.push((site, attempt.clone()));
                    let silent = self.tcp_blocked || self.cut.contains(&attempt.path.name);
                    let wait = if silent { Duration::from_secs(5) } else { 6 * DELAY };
                    self.after(wait, move |world| world.connect(site, attempt, silent));
                }
                Output::StopDialling(peer) => self.dialling.retain(|(by, attempt)| (*by, attempt.peer) != (site, peer)),
                Output::Resolve { peer, name } => self.after(DELAY, move |world| {
                    let found = world.names.get(&name).cloned().ok_or("no such name".to_owned());
                    world.input(site, |node, now| node.handle_addresses(peer, &name, found, now));
                }),
                Output::Store(requester, job) => self.after(DISK, move |world| {
                    let now = world.now(site).wall;
                    let report = world.sites[site].worker.run(job, now);
                    world.input(site, |node, now| node.handle_store_response(requester, report, now));
                }),
                Output::Routing => {}
            }
        }
        let peers =
            self.sites[site].plane.peers.iter_mut().filter(|(_, peer)| peer.reachable == peer.sending.is_empty());
        let flip = |(id, peer): (&PeerId, &mut plane::Peer)| {
            peer.reachable = !peer.reachable;
            Event::Reachable { peer: *id, up: peer.reachable }
        };
        for event in peers.map(flip).collect::<Vec<_>>() {
            self.input(site, |node, now| node.handle_event(event, now));
        }
    }

    fn connect(&mut self, dialler: usize, attempt: Attempt, silent: bool) {
        let Some(index) = self.dialling.iter().position(|dial| *dial == (dialler, attempt.clone())) else { return };
        self.dialling.remove(index);
        let IpAddr::V4(address) = attempt.address.ip() else { unreachable!() };
        let listener = usize::from(address.octets()[3]);
        let candidates = match self.sites.get(listener).is_some_and(|site| site.node.is_some()) && !silent {
            true => self
                .candidate(listener, dialler, None)
                .and_then(|theirs| Ok((self.candidate(dialler, listener, Some(attempt.clone()))?, theirs))),
            false => Err(LinkFailure::new(Unreachable, "no answer")),
        };
        let now = self.now(dialler);
        let node = self.sites[dialler].node.as_mut().unwrap();
        match candidates.and_then(|(ours, theirs)| {
            Ok((node.handle_link(ours, now).map_err(|why| LinkFailure::new(Refused, why))?, theirs))
        }) {
            Ok((link, theirs)) => {
                let ends = [(dialler, Some(link)), (listener, None)];
                self.connections.push(Connection {
                    path: attempt.path.name,
                    ends,
                    waiting: Some(theirs),
                    broken: false,
                });
            }
            Err(failure) => node.handle_dial_failure(&attempt, failure, now),
        }
        self.drain(dialler);
    }

    /// What `site` makes of `other` in a TLS handshake.
    fn candidate(&mut self, site: usize, other: usize, attempt: Option<Attempt>) -> Result<Candidate, LinkFailure> {
        let (ours, theirs) = (self.node(site).credentials().clone(), self.node(other).credentials().clone());
        let caller = ours.identify(Some(slice::from_ref(theirs.certificate().der())), self.now(site).wall);
        let caller = caller.map_err(|refusal| LinkFailure::new(Certificate, refusal))?;
        let Some(Message::Hello(hello)) = self.input(other, Node::hello) else { unreachable!() };
        let secret = [self.connections.len() as u8; 32].into();
        Ok(Candidate { caller, own: ours.certificate().clone(), hello, secret, attempt })
    }

    fn end_of(&self, site: usize, link: LinkId) -> Option<(usize, usize)> {
        let end = |connection: &Connection| connection.ends.iter().position(|end| *end == (site, Some(link)));
        self.connections.iter().enumerate().find_map(|(number, connection)| Some((number, end(connection)?)))
    }

    fn send(&mut self, site: usize, link: LinkId, message: &Message) {
        let json = String::from_utf8(message.encode().split_off(4)).unwrap();
        self.transcript.push((site, json.clone()));
        if let Some((number, end)) = self.end_of(site, link) {
            self.after(DELAY, move |world| world.deliver(number, 1 - end, &json));
        }
    }

    fn deliver(&mut self, number: usize, end: usize, json: &str) {
        if self.break_at.take_if(|kind| is_of(kind, json)).is_some() {
            self.connections[number].broken = true;
            return (0..2).for_each(|end| self.closed(number, end, "reset"));
        }
        let connection = &mut self.connections[number];
        connection.broken |= self.tcp_blocked || self.cut.contains(&connection.path);
        match (connection.ends[end], connection.waiting.take_if(|_| end == 1)) {
            _ if connection.broken => {}
            ((site, Some(link)), _) => {
                self.input(site, |node, now| node.handle_message(link, Message::decode(json.as_bytes()).unwrap(), now));
            }
            ((site, None), Some(candidate)) => {
                let now = self.now(site);
                match self.sites[site].node.as_mut().map(|node| node.handle_link(candidate, now)) {
                    Some(Ok(link)) => self.connections[number].ends[1].1 = Some(link),
                    Some(Err(why)) => self.after(DELAY, move |world| world.closed(number, 0, &why)),
                    None => {}
                }
                self.drain(site);
            }
            _ => {}
        }
    }

    fn hang_up(&mut self, number: usize, end: usize) {
        self.connections[number].ends[end].1 = None;
        self.after(DELAY, move |world| {
            if !world.tcp_blocked && !world.cut.contains(&world.connections[number].path) {
                world.closed(number, 1 - end, "closed");
            }
        });
    }

    fn closed(&mut self, number: usize, end: usize, why: &str) {
        let (site, link) = &mut self.connections[number].ends[end];
        if let (site, Some(link)) = (*site, link.take()) {
            self.input(site, |node, now| node.handle_closed(link, why, now));
        }
    }
}

impl Site {
    fn new(name: &str, number: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path().join("pki"));
        let settings = Settings {
            local: vec![format!("10.{number}.0.0/16").parse().unwrap()],
            transit: false,
            rate: None,
            failback_after: Duration::from_secs(10),
            rekey_after: Duration::from_secs(600),
            min_cipher: Cipher::Aes128Gcm,
            peers: Vec::new(),
        };
        let (worker, plane) = (StoreWorker::new(store.clone(), None), Plane::default());
        Self {
            name: name.into(),
            settings,
            network: None,
            store,
            features: Features::supported(),
            plane,
            skew: 0,
            node: None,
            worker,
            _folder: folder,
        }
    }
}

fn is_of(kind: &str, json: &str) -> bool {
    json.starts_with(&format!(r#"{{"type":"{kind}""#))
}
