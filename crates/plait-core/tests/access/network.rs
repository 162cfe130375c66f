//! Sites with a real `Tunnel` and `Pipeline` each, on virtual time, joined by links that take none.
//!
//! Site N has the LAN 10.N.0.0/16 and fd00:N::/32.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use etherparse::{PacketBuilder, TcpHeader};
use ipnet::IpNet;
use plait_core::{
    Options, Tunnel,
    api::{ChannelKeys, Command, Features, LaneKey, PathConfig, PeerConfig, SiteConfig},
    io::{Action, Io, SendErrors, Target},
    policy::{
        access::{AccessPolicy, AccessRule, SiteNetworks},
        route::{PeerId, Route, RouteConfig, RouteKind},
        table::Table,
    },
    rx::{Pipeline, coalesce::Coalescer},
    tx::encode::Encoder,
    wire::{
        headers::{ACK, FIN, RST, SYN},
        outer::Endpoints,
        virtio,
    },
};
use plait_crypto::Engine;

const LISTEN_PORT: u16 = 7443;
/// The payload of each segment of a joined frame.
pub const SEGMENT: usize = 1300;

pub struct Network {
    pub sites: Vec<Site>,
    pub now: Instant,
    pub table: Arc<Table>,
    /// Of every link.
    pub paths: Vec<PathConfig>,
    /// So many of the next datagrams with traffic are lost.
    pub lose: usize,
    /// Whether frames for the TUN device are joined and only counted, in place of being kept.
    is_bulk: bool,
    encoder: Encoder,
    buffer: Vec<u8>,
    last_spi: u32,
}

pub struct Site {
    pub tunnel: Tunnel,
    pipeline: Pipeline,
    frame: Box<[u8]>,
    pub config: SiteConfig,
    /// The dialled sockets' far ends, by serial.
    sockets: BTreeMap<u64, SocketAddr>,
    /// The packets that it has written to its TUN device, and their number.
    pub written: Vec<Vec<u8>>,
    pub packets: usize,
}

impl Network {
    pub fn new(sites: usize, is_bulk: bool) -> Self {
        let now = Instant::now();
        Self {
            sites: (0..sites).map(|site| Site::new(site, is_bulk, now)).collect(),
            now,
            table: serde_json::from_str(r#"[{"name": "data"}]"#).unwrap(),
            paths: vec![PathConfig { name: "wan".into(), ..PathConfig::default() }],
            lose: 0,
            is_bulk,
            encoder: Encoder::default(),
            buffer: Vec::new(),
            last_spi: 256,
        }
    }

    /// Site 0 is the hub, and the others reach each other through it.
    pub fn star(mut self) -> Self {
        self.sites[0].config.routing.transit = true;
        for member in 1..self.sites.len() {
            self.route(0, member, &lan(member), 0);
            self.route(member, 0, &["10.0.0.0/8", "fd00::/16"].map(|network| network.parse().unwrap()), 0);
            self.link(member, 0);
        }
        self
    }

    pub fn route(&mut self, site: usize, peer: usize, networks: &[IpNet], preference: u32) {
        let routes = networks.iter().map(|network| Route {
            network: *network,
            peer: PeerId(peer as u32),
            preference,
            kind: RouteKind::Stated,
        });
        self.sites[site].config.routing.routes.extend(routes);
    }

    /// Does what the control plane would, with new keys, and waits for the paths to come up.
    pub fn link(&mut self, dialler: usize, listener: usize) {
        let ends = [(dialler, listener), (listener, dialler)];
        for (site, peer) in ends {
            let endpoint = (site == dialler).then(|| SocketAddr::new(outer(peer), LISTEN_PORT));
            let paths = self.paths.iter().map(|path| PathConfig { endpoint, ..path.clone() }).collect();
            let (name, features) = (format!("site{peer}"), Features::supported());
            self.command(site, Command::SetSite(self.sites[site].config.clone()));
            let config = PeerConfig { name, dials: site == dialler, paths, features };
            self.command(site, Command::SetPeer(PeerId(peer as u32), config));
        }
        for (sender, receiver) in ends {
            let (table, to, from) = (self.table.clone(), PeerId(receiver as u32), PeerId(sender as u32));
            let mut keys = Vec::new();
            for channel in table.channels() {
                let lanes = self.paths.iter().map(|path| {
                    self.last_spi += 1;
                    let secret = vec![self.last_spi as u8; channel.cipher.key_len() + 4].into();
                    LaneKey { path: path.name.clone(), lane: 0, spi: self.last_spi, secret }
                });
                let key = ChannelKeys { channel: channel.name.clone(), lanes: lanes.collect() };
                let order = self.sites[sender].tunnel.shared().order(to, &channel.name);
                let (table, copy) = (table.clone(), key.clone());
                self.command(receiver, Command::ReceiveWith { peer: from, table, keys: copy, order });
                keys.push(key);
            }
            self.command(sender, Command::SendWith { peer: to, table, keys });
        }
        self.wait(Duration::from_secs(3));
    }

    /// Leaves it with its configuration, and with no rules, peers or flows.
    pub fn restart(&mut self, site: usize) {
        let config = self.sites[site].config.clone();
        self.sites[site] = Site { config, ..Site::new(site, self.is_bulk, self.now) };
    }

    pub fn command(&mut self, site: usize, command: Command) {
        self.sites[site].tunnel.handle_command(command, self.now);
    }

    pub fn enforce(&mut self, at: &[usize], rules: &[AccessRule], sites: &[SiteNetworks]) {
        let policy = Arc::new(AccessPolicy::new(rules, sites));
        at.iter().for_each(|site| self.command(*site, Command::SetAccess(Some(policy.clone()))));
    }

    /// Gives a site a packet from its LAN, and sends nothing yet. TCP with more than a [`SEGMENT`] counts as joined.
    pub fn queue(&mut self, site: usize, packet: &[u8]) {
        let Site { tunnel, frame, .. } = &mut self.sites[site];
        frame[..virtio::LEN].fill(0);
        if packet.len() > SEGMENT + 60 {
            frame[1] = if packet[0] >> 4 == 4 { 1 } else { 4 };
            frame[4..6].copy_from_slice(&(SEGMENT as u16).to_ne_bytes());
        }
        frame[virtio::LEN..][..packet.len()].copy_from_slice(packet);
        tunnel.handle_frame(frame, virtio::LEN + packet.len(), self.now);
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while (0..self.sites.len()).filter(|site| self.serve(*site)).count() > 0 {}
            let timeouts =
                self.sites.iter().flat_map(|site| [site.tunnel.poll_timeout(), site.pipeline.poll_timeout()]);
            if self.now == end {
                return;
            }
            self.now = timeouts.flatten().min().map_or(end, |due| due.clamp(self.now + Duration::from_nanos(1), end));
        }
    }

    /// Returns whether the site did anything.
    fn serve(&mut self, index: usize) -> bool {
        let (now, site) = (self.now, &mut self.sites[index]);
        let Site { pipeline, written, packets, tunnel, .. } = site;
        pipeline.flush(now, &mut writer(written, packets, self.is_bulk));
        pipeline.poll_notices().for_each(|notice| tunnel.handle_notice(notice, now));
        tunnel.handle_timeout(now);
        if let Some(action) = tunnel.poll_action() {
            match action {
                Action::Open { socket, remote, .. } => {
                    site.sockets.insert(socket.serial, remote);
                    tunnel.handle_io(Io::Opened { socket, port: socket.serial as u16 }, now);
                }
                Action::QueryMtu { lane, .. } => tunnel.handle_io(Io::RouteMtu { lane, mtu: Some(1500) }, now),
                _ => {}
            }
            return true;
        }
        let Some(mut transmit) = tunnel.poll_transmit(now) else { return false };
        let (port, to) = match transmit.target {
            Target::Dialled(socket) => (socket.serial as u16, site.sockets[&socket.serial]),
            Target::Listener { to, .. } => (LISTEN_PORT, to.remote),
            Target::Carrier(_) => unreachable!("no carrier is ever opened"),
        };
        let local = (to.port() == LISTEN_PORT).then_some(to.ip());
        let from = Some(Endpoints { remote: SocketAddr::new(outer(index), port), local });
        let far = (0..self.sites.len()).find(|site| outer(*site) == to.ip()).unwrap();
        let (Site { pipeline, written, packets, .. }, is_control) = (&mut self.sites[far], transmit.batch.is_control());
        for run in self.encoder.datagrams(&mut transmit.batch) {
            if self.lose > 0 && !is_control {
                self.lose -= 1;
                continue;
            }
            run.bytes.clone_into(&mut self.buffer);
            let len = run.bytes.len();
            let ranges = (0..len).step_by(run.segment).map(|start| start..len.min(start + run.segment));
            let write = &mut writer(written, packets, self.is_bulk);
            pipeline.handle_packets(&mut self.buffer, ranges, from, run.class, now, write);
        }
        self.sites[index].tunnel.handle_io(Io::Sent(transmit, SendErrors::default()), now);
        true
    }
}

impl Site {
    fn new(index: usize, joins: bool, now: Instant) -> Self {
        let options = Options { listen_port: Some(LISTEN_PORT), offload: true, interface_mtu: 1500 };
        let mut tunnel = Tunnel::new(Engine::software(), options, index as u64, now);
        Self {
            pipeline: Pipeline::new(tunnel.shared().clone(), Coalescer::new(joins, joins), false),
            frame: tunnel.frame_buffer(),
            tunnel,
            config: SiteConfig {
                routing: RouteConfig { local: lan(index), ..RouteConfig::default() },
                ..SiteConfig::default()
            },
            sockets: BTreeMap::new(),
            written: Vec::new(),
            packets: 0,
        }
    }
}

fn writer(written: &mut Vec<Vec<u8>>, count: &mut usize, is_bulk: bool) -> impl FnMut(&[u8], usize) {
    move |frame, packets| {
        *count += packets;
        if !is_bulk {
            written.push(frame[virtio::LEN..].to_vec());
        }
    }
}

fn outer(site: usize) -> IpAddr {
    [192, 0, 2, 1 + site as u8].into()
}

pub fn lan(site: usize) -> Vec<IpNet> {
    [format!("10.{site}.0.0/16"), format!("fd00:{site}::/32")].map(|network| network.parse().unwrap()).into()
}

/// From, to and allow, with spaces between them and commas inside them.
pub fn rule(text: &str) -> AccessRule {
    let lists: Vec<Vec<&str>> = text.split(' ').map(|list| list.split(',').collect()).collect();
    serde_json::from_value(serde_json::json!({ "from": lists[0], "to": lists[1], "allow": lists[2] })).unwrap()
}

pub fn ip(from: IpAddr, to: IpAddr) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of two families"),
    }
}

pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8, sequence: u32, payload: usize) -> Vec<u8> {
    let (mut header, mut packet) = (TcpHeader::new(from.port(), to.port(), sequence, 512), Vec::new());
    [header.syn, header.ack, header.fin, header.rst] = [SYN, ACK, FIN, RST].map(|flag| flags & flag != 0);
    ip(from.ip(), to.ip()).tcp_header(header).write(&mut packet, &vec![7; payload]).unwrap();
    packet
}
