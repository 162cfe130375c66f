//! OpenVPN 2.6 between two gateways: point to point over UDP, with each end pinned to the other's certificate.

use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};
use plait_crypto::Cipher;

use super::topology::{Addressing, Tunnel, require_root};
use crate::host::{Host, command};
use crate::message::skip;
use crate::testbed::{HostPair, Side};
use crate::tools::interface::Context;
use crate::tools::keys;

pub fn start(context: &Context, pair: Rc<HostPair>, cipher: Option<Cipher>) -> Result<Tunnel> {
    if cipher == Some(Cipher::IntegrityOnly) {
        return skip("OpenVPN has no GMAC");
    }
    require_root(&pair)?;
    let cipher = cipher.unwrap_or(Cipher::Aes256Gcm).name().to_ascii_uppercase();
    let addressing = Addressing::new(context, &pair)?;
    let identities = [identity(&pair.server)?, identity(&pair.client)?];
    let mut daemons = Vec::new();
    for (side, host) in pair.sides() {
        let (own, other) = (side as usize, 1 - side as usize);
        let (file, address) = (&identities[own].0, pair.address);
        let role = match side {
            Side::Server => command!["--tls-server", "--dh", "none", "--local", address, "--lport", addressing.port],
            Side::Client => command!["--tls-client", "--nobind", "--remote", address, addressing.port],
        };
        let daemon = command!["openvpn", "--dev", addressing.at(side), "--dev-type", "tun", "--verb", 3]
            .args(["--cert", file, "--key", file, "--peer-fingerprint", &identities[other].1])
            .args(["--data-ciphers", &cipher, "--ifconfig"])
            .args([addressing.address(side), addressing.address(side.other())])
            .args(role.words);
        let daemon = host.spawn(daemon.env(&context.env))?;
        let ready = ["link local", "Initialization Sequence Completed"][own];
        daemon.until("connect", || Ok(daemon.output()?.stdout.contains(ready)))?;
        addressing.add_route(side, host)?;
        daemons.push(daemon);
    }
    for daemon in &daemons {
        const AGREED: &str = "Data Channel: cipher '";
        daemon.until("name its cipher", || Ok(daemon.output()?.stdout.contains(AGREED)))?;
        ensure!(
            daemon.output()?.stdout.contains(&format!("{AGREED}{cipher}'")),
            "invalid: OpenVPN did not negotiate {cipher}"
        );
    }
    Tunnel::new(context, pair, &addressing, daemons)
}

/// A host's key and certificate, and the certificate's fingerprint.
fn identity(host: &Host) -> Result<(String, String)> {
    let file = keys::certificate(host, "ecdsa-p256")?;
    let printed = host.run(command!["openssl", "x509", "-noout", "-fingerprint", "-sha256", "-in", file])?;
    Ok((file, printed.trim().split_once('=').context("openssl printed no fingerprint")?.1.to_owned()))
}
