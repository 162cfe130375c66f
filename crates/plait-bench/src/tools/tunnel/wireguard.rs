//! WireGuard between two gateways: wireguard-go, or the kernel's.

use std::rc::Rc;

use anyhow::Result;
use plait_crypto::Cipher;

use super::topology::{Addressing, Tunnel, require_root};
use crate::host::{Host, command};
use crate::message::skip;
use crate::testbed::{HostPair, Side};
use crate::tools::interface::Context;

/// What wg-quick takes off the link's MTU.
const OVERHEAD: u64 = 80;
/// The flags of a listening socket in /proc/net/unix.
const LISTENING: &str = " 00010000 ";

#[derive(Clone, Copy, PartialEq)]
pub enum Implementation {
    Go,
    Kernel,
}

pub fn start(context: &Context, pair: Rc<HostPair>, cipher: Option<Cipher>, which: Implementation) -> Result<Tunnel> {
    if cipher.is_some_and(|cipher| cipher != Cipher::ChaCha20Poly1305) {
        return skip("WireGuard has only chacha20-poly1305");
    }
    require_root(&pair)?;
    if which == Implementation::Go && pair.server.facts().confined {
        return skip("wireguard-go needs root, for /var/run/wireguard");
    }
    let addressing = Addressing::new(context, &pair)?;
    let mtu = context.settings.maybe_number("mtu").unwrap_or(1500) - OVERHEAD;
    let mut keys = Vec::new();
    for (side, host) in pair.sides() {
        let private = host.run(command!["wg", "genkey"])?;
        let public = host.run(command!["wg", "pubkey"].input(&private))?.trim().to_owned();
        keys.push((host.write(&format!("{}.key", addressing.at(side)), private)?, public));
    }
    let (mut daemons, mut interfaces) = (Vec::new(), Vec::new());
    for (side, host) in pair.sides() {
        let (name, own, other) = (addressing.at(side), side as usize, 1 - side as usize);
        if which == Implementation::Go {
            let daemon = host.spawn(command!["wireguard-go", "--foreground", name].env(&context.env))?;
            // Not by asking `wg`, which deletes a socket that is bound and does not listen yet.
            let listens = |line: &str| line.contains(LISTENING) && line.ends_with(&format!("/{name}.sock"));
            daemon.until("start", || Ok(host.run(command!["cat", "/proc/net/unix"])?.lines().any(listens)))?;
            daemons.push(daemon);
        } else {
            interfaces.push(KernelInterface::add(host, &name)?);
        }
        let set = command!["wg", "set", name, "private-key", keys[own].0];
        let allowed: Vec<_> =
            [addressing.address(side.other()).to_string()].into_iter().chain(addressing.lan(side.other())).collect();
        let peer = command!["peer", keys[other].1, "allowed-ips", allowed.join(",")].words;
        host.run(match side {
            Side::Server => set.arg("listen-port").arg(addressing.port).args(peer),
            Side::Client => set.args(peer).arg("endpoint").arg(pair.endpoint(addressing.port)),
        })?;
        host.run(command!["ip", "address", "add", format!("{}/24", addressing.address(side)), "dev", name])?;
        host.run(command!["ip", "link", "set", name, "mtu", mtu, "up"])?;
        addressing.add_route(side, host)?;
    }
    Ok(Tunnel { _interfaces: interfaces, ..Tunnel::new(context, pair, &addressing, daemons)? })
}

/// It belongs to no process, so it is removed when this is dropped.
pub struct KernelInterface {
    host: Host,
    name: String,
}

impl KernelInterface {
    fn add(host: &Host, name: &str) -> Result<Self> {
        match host.run(command!["ip", "link", "add", name, "type", "wireguard"]) {
            Ok(_) => Ok(Self { host: host.clone(), name: name.to_owned() }),
            Err(error)
                if ["Unknown device type", "not supported"].iter().any(|it| format!("{error:#}").contains(it)) =>
            {
                skip(format!("the {}'s kernel has no WireGuard", host.role()))
            }
            Err(error) => Err(error),
        }
    }
}

impl Drop for KernelInterface {
    fn drop(&mut self) {
        // A namespace that has gone has taken it along.
        let _ = self.host.run(command!["ip", "link", "delete", self.name]);
    }
}
