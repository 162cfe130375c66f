//! What all VPNs share: their addresses, the LAN behind each gateway, and the check that traffic gets through.
//!
//! ```text
//! client's LAN host --veth-- client (gateway) ==VPN== server (gateway) --veth-- server's LAN host
//! ```

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use super::wireguard::KernelInterface;
use crate::axis::{Axis, ENDS, Kind, LAN_TO_LAN, Settings};
use crate::host::{COMMAND_TIMEOUT, Host, Process, command};
use crate::message::skip;
use crate::testbed::{self, HostPair, Side};
use crate::tools::interface::Context;
use crate::tools::need::Need;
use crate::workloads::Workload;
use crate::workloads::traffic::{Capture, WATCHED_BYTES};

pub const PACE: Axis = Axis::optional("pace", Kind::Rate, "Plait's `rate` for the path; by default auto");

/// A VPN that is up between two gateways.
pub struct Tunnel {
    pub pair: Rc<HostPair>,
    /// Where traffic starts and ends: on a host of each LAN, or on the gateways themselves.
    pub client: Host,
    pub server: Host,
    /// The address at which `client` reaches `server`.
    pub address: IpAddr,
    /// Empty on the bare link, and where the kernel does the work.
    pub daemons: Vec<Process>,
    pub _interfaces: Vec<KernelInterface>,
}

/// What a tunnel's daemons used during some work.
pub struct Cost {
    /// Of both together.
    pub cpu: Duration,
    /// Of the larger one, since it started.
    pub peak_bytes: u64,
    pub elapsed: Duration,
}

/// What sets one tunnel apart from the others that are up at the same time. Its addresses are in 198.18.0.0/15, which
/// RFC 2544 keeps for benchmarks.
pub struct Addressing {
    serial: u32,
    has_lans: bool,
    pub port: u16,
}

/// What a case needs on both gateways: `programs`, and those that make its LANs.
pub fn needs(settings: &Settings, programs: &[&str]) -> Vec<Need> {
    Need::on_both(&[programs, if has_lans(settings) { &["ip", "unshare"] } else { &[] }].concat())
}

fn has_lans(settings: &Settings) -> bool {
    settings.get(ENDS.name) == Some(LAN_TO_LAN)
}

pub fn require_root(pair: &HostPair) -> Result<()> {
    match pair.sides().into_iter().find(|(_, host)| !host.facts().root || !host.facts().tun) {
        Some((_, host)) => skip(format!("a tunnel needs root and /dev/net/tun on the {}", host.role())),
        None => Ok(()),
    }
}

impl Tunnel {
    /// Takes over a VPN that is up, and that routes each of the LANs in `addressing` to the other gateway.
    pub fn new(context: &Context, pair: Rc<HostPair>, addressing: &Addressing, daemons: Vec<Process>) -> Result<Self> {
        let tunnel = Self { address: addressing.address(Side::Server).into(), daemons, ..Self::between_gateways(pair) };
        let uplinks = [Side::Server, Side::Client].map(|side| addressing.at(side));
        if addressing.has_lans { tunnel.add_lans(context, addressing, uplinks) } else { Ok(tunnel) }
    }

    /// The link itself, with no VPN.
    pub fn bare(context: &Context, pair: Rc<HostPair>) -> Result<Self> {
        let (addressing, tunnel) = (Addressing::new(context, &pair)?, Self::between_gateways(pair));
        if !addressing.has_lans {
            return Ok(tunnel);
        } else if context.testbed.is_remote() {
            return skip(
                "without a VPN, real hosts have no route to each other's LAN; set ends = \"gateway-to-gateway\"",
            );
        }
        for (side, gateway) in tunnel.pair.sides() {
            let (lan, next_hop) = (addressing.lan(side.other()), testbed::ADDRESSES[side.other() as usize]);
            gateway.run(command!["ip", "route", "replace"].args(lan).arg("via").arg(next_hop))?;
        }
        tunnel.add_lans(context, &addressing, [testbed::INTERFACE; 2].map(str::to_owned))
    }

    pub fn between_gateways(pair: Rc<HostPair>) -> Self {
        Self {
            client: pair.client.clone(),
            server: pair.server.clone(),
            address: pair.address,
            pair,
            daemons: Vec::new(),
            _interfaces: Vec::new(),
        }
    }

    /// Moves each end to a new host behind its gateway. `uplinks` are the interfaces that lead to the other LAN.
    fn add_lans(self, context: &Context, addressing: &Addressing, uplinks: [String; 2]) -> Result<Self> {
        let mtu = context.settings.maybe_number("mtu").unwrap_or(1500);
        let lan = |side: Side, gateway: &Host| -> Result<Host> {
            let (host, interface) = (context.testbed.new_namespace(side)?, addressing.at(side).replacen("pb", "pl", 1));
            let [router, own] = [1, 9].map(|number| addressing.lan_address(side, number));
            // The veth pair goes when the LAN's namespace does, and takes the gateway's address and route with it.
            host.run(command![
                "ip",
                "link",
                "add",
                "lan0",
                "type",
                "veth",
                "peer",
                interface,
                "netns",
                gateway.pid()?
            ])?;
            for (host, interface, address) in [(gateway, &*interface, router), (&host, "lan0", own)] {
                host.run(command!["ip", "address", "add", format!("{address}/25"), "dev", interface])?;
                host.run(command!["ip", "link", "set", interface, "mtu", mtu, "up"])?;
            }
            host.run(command!["ip", "route", "add", "default", "via", router])?;
            // Linux forwards by the setting of the interface that a packet came in on, so ip_forward can stay as it is.
            for interface in [&interface, &uplinks[side as usize]] {
                gateway.run(command!["tee", format!("/proc/sys/net/ipv4/conf/{interface}/forwarding")].input("1"))?;
            }
            Ok(host)
        };
        let (server, client) = (lan(Side::Server, &self.server)?, lan(Side::Client, &self.client)?);
        Ok(Self { client, server, address: addressing.lan_address(Side::Server, 9).into(), ..self })
    }

    /// Starts a server that sends the test payload on `ports`, and echoes UDP.
    pub fn respond(&self, ports: Vec<u16>, echo: Option<SocketAddr>) -> Result<Process> {
        self.server.start_workload(&Workload::Respond { address: self.address, ports, echo })
    }

    /// Checks that a known payload arrives intact and, if the tunnel should hide it, that the wire never shows it.
    pub fn check(&self, secret: bool) -> Result<()> {
        let port = self.pair.server.free_port()?;
        let _server = self.respond(vec![port], None)?;
        let capture = if secret {
            Some(self.pair.client.start_workload(&Workload::Watch { wire: self.pair.address })?)
        } else {
            None
        };
        let fetch = Workload::Fetch { address: self.address, ports: vec![port], each: WATCHED_BYTES };
        let fetched = self.client.run(self.client.workload(&fetch));
        self.daemons.iter().try_for_each(Process::check_alive)?;
        fetched.context("the tunnel does not carry a known payload; a gateway's firewall may be dropping it")?;
        let Some(capture) = capture else { return Ok(()) };
        capture.interrupt_after(Duration::ZERO)?;
        let seen: Capture = capture.result(COMMAND_TIMEOUT)?;
        ensure!(seen != Capture::Plain, "invalid: the payload crossed the wire in the clear");
        ensure!(seen != Capture::Absent, "invalid: the payload did not cross the wire in UDP");
        Ok(())
    }

    pub fn metered<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Cost)> {
        let usage = || self.daemons.iter().map(Process::usage).collect::<Result<Vec<_>>>();
        let (before, started) = (usage()?, Instant::now());
        let outcome = work();
        let elapsed = started.elapsed();
        self.daemons.iter().try_for_each(Process::check_alive)?;
        let after = usage()?;
        let cpu = after.iter().zip(before).map(|(after, before)| after.cpu.saturating_sub(before.cpu)).sum();
        let peak_bytes = after.iter().map(|usage| usage.peak_resident_bytes).max().unwrap_or(0);
        Ok((outcome?, Cost { cpu, peak_bytes, elapsed }))
    }
}

impl Addressing {
    pub fn new(context: &Context, pair: &HostPair) -> Result<Self> {
        Ok(Self {
            serial: context.testbed.serial(),
            has_lans: has_lans(&context.settings),
            port: pair.server.free_port()?,
        })
    }

    /// The name of a gateway's interface and files. The two differ, because both may share a file system.
    pub fn at(&self, side: Side) -> String {
        format!("pb{:x}-{}{}", std::process::id(), self.serial % 10_000, ["s", "c"][side as usize])
    }

    /// A gateway's own address inside the tunnel.
    pub fn address(&self, side: Side) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, self.serial as u8, 1 + side as u8)
    }

    /// The network behind a gateway, if the case has LANs.
    pub fn lan(&self, side: Side) -> Option<String> {
        self.has_lans.then(|| format!("{}/25", self.lan_address(side, 0)))
    }

    fn lan_address(&self, side: Side, number: u8) -> Ipv4Addr {
        Ipv4Addr::new(198, 19, self.serial as u8, 128 * side as u8 + number)
    }

    /// Routes the other side's LAN into the tunnel, for a VPN that does not do so itself.
    pub fn add_route(&self, side: Side, gateway: &Host) -> Result<()> {
        let Some(lan) = self.lan(side.other()) else { return Ok(()) };
        gateway.run(command!["ip", "route", "add", lan, "dev", self.at(side)]).map(drop)
    }
}
