//! Networks and checks that the tests share.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use plait_lab::status::Peer;
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Echo, Host, Link, Load, OFFICE_WAN, Pair, Probe, Shape, Site, Trips};
use plait_lab::{cable, eventually};
use socket2::{Domain, Protocol, Socket, Type};

pub const PLAIT: &str = env!("CARGO_BIN_EXE_plait");

/// A TCP port of each default channel.
pub const OPS: u16 = 9100;
pub const SYNC: u16 = 5432;
pub const DATA: u16 = 5201;
/// UDP ports of `ops` and of `data`.
pub const DNS: u16 = 53;
pub const ECHO: u16 = 7;

pub const MEGABYTE: u64 = 1_000_000;
pub const MOMENT: Duration = Duration::from_millis(500);

/// Two enrolled sites on a veth pair, not yet started.
pub fn cabled() -> Result<Pair> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    Ok(pair)
}

/// Two enrolled sites on an emulated link, not yet started.
pub fn linked(shape: Shape) -> Result<(Pair, Link)> {
    let (mut pair, link) = Pair::linked(PLAIT, Shape::new())?;
    pair.enrol("", "")?;
    link.set(|old| *old = shape);
    Ok((pair, link))
}

/// Two hosts, not yet enrolled, with the office at 172.16.0.2 behind a router: its in0 leads there, its wan0 to the cloud.
pub fn routed() -> Result<(Pair, Host)> {
    let (pair, router) = (Pair::apart(PLAIT)?, Host::new("router")?);
    cable("wan0", (&pair.cloud.host, &format!("{CLOUD_WAN}/24")), (&router, &format!("{OFFICE_WAN}/24")))?;
    cable("in0", (&router, "172.16.0.1/24"), (&pair.office.host, "172.16.0.2/24"))?;
    router.sysctl("net.ipv4.ip_forward", "1")?;
    pair.office.host.add_route("0.0.0.0/0", "172.16.0.1")?;
    pair.cloud.host.add_route("172.16.0.0/24", &OFFICE_WAN.to_string())?;
    Ok((pair, router))
}

/// A command line, split at spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub fn ip(host: &Host, arguments: &str) -> Result<String> {
    host.run(command(&format!("ip {arguments}")))
}

/// Adds an nftables chain, such as "filter hook forward", with one rule.
pub fn add_rule(host: &Host, chain: &str, rule: &str) -> Result<()> {
    let name = chain.replace(' ', "_");
    let table = format!("table inet test {{\nchain {name} {{ type {chain} priority 0; {rule}; }}\n}}\n");
    host.run_with_input(command("nft -f -"), &table).map(drop)
}

pub fn remove_rules(host: &Host) -> Result<()> {
    host.run(command("nft delete table inet test")).map(drop)
}

/// Waits until `site`'s status of its first peer passes `check`, and returns that status.
pub fn until(site: &Site, what: &str, check: impl Fn(&Peer) -> Result<bool>) -> Result<Peer> {
    let mut last = None;
    let outcome = eventually(what, || check(last.insert(site.peer()?)));
    outcome.with_context(|| format!("the status at {}: {last:?}", site.name()))?;
    last.context("no status")
}

/// Waits until `client` gets an answer from `address`, which is `server`'s.
pub fn reaches(client: &Host, server: &Host, address: impl Into<IpAddr>) -> Result<()> {
    let address = SocketAddr::new(address.into(), ECHO);
    let _echo = Echo::start_at(server, address)?;
    eventually(&format!("{client} reaches {address}"), || Probe::once(client, address, 100))
}

/// Waits for that, and then sends a checked megabyte of TCP each way.
pub fn carries(client: &Host, server: &Host, address: impl Into<IpAddr> + Copy) -> Result<()> {
    reaches(client, server, address)?;
    for reverse in [false, true] {
        let bulk = Bulk::start_with(client, server, (address.into(), DATA), Load { reverse, ..Load::default() })?;
        bulk.wait_for(MEGABYTE)?;
        bulk.finish()?;
    }
    Ok(())
}

pub fn tunnel_carries(pair: &Pair) -> Result<()> {
    carries(&pair.office.host, &pair.cloud.host, CLOUD)
}

/// Bulk TCP from the office to a port of the cloud.
pub fn upload(pair: &Pair, port: u16, connections: usize) -> Result<Bulk> {
    Bulk::start_with(&pair.office.host, &pair.cloud.host, (CLOUD, port), Load { connections, ..Load::default() })
}

/// Round trips from the office to a UDP port of the cloud, from a moment before `event` until a moment after.
pub fn trips_across(office: &Host, cloud: &Host, port: u16, event: impl FnOnce() -> Result<()>) -> Result<Trips> {
    let _echo = Echo::start(cloud, port)?;
    let probe = Probe::start(office, (CLOUD, port))?;
    std::thread::sleep(MOMENT / 5);
    event()?;
    probe.finish_after(MOMENT)
}

/// Runs a command that must exit with `status`, and returns its standard error.
pub fn refused(site: &Site, arguments: &str, status: i32) -> Result<String> {
    let output = site.attempt(arguments)?;
    let stderr = String::from_utf8(output.stderr)?;
    ensure!(output.status.code() == Some(status), "`{arguments}` ended with {}: {stderr}", output.status);
    Ok(stderr)
}

/// Sees the UDP over IPv4 that one host receives on wan0.
pub struct Capture(Socket);

pub struct Datagram {
    pub source_port: u16,
    pub dscp: u8,
    pub payload: Vec<u8>,
}

impl Capture {
    pub fn start(host: &Host) -> Result<Self> {
        let socket = host.enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))?))?;
        socket.bind_device(Some(b"wan0"))?;
        socket.set_recv_buffer_size(4 << 20)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// What has come since the last call, as far as it fitted the socket's buffer.
    pub fn take(&mut self) -> Vec<Datagram> {
        let mut packet = vec![0; 1 << 16];
        std::iter::from_fn(|| {
            let size = self.0.read(&mut packet).ok()?;
            let source_port = u16::from_be_bytes([packet[20], packet[21]]);
            Some(Datagram { source_port, dscp: packet[1] >> 2, payload: packet[28..size].to_vec() })
        })
        .take(10_000)
        .collect()
    }
}
