//! Nebula between two gateways, with its offloads on and a full MTU.

use std::rc::Rc;

use anyhow::{Result, ensure};
use plait_crypto::Cipher;
use serde_json::{Value, json};

use super::topology::{Addressing, Tunnel, require_root};
use crate::host::{Host, command};
use crate::message::skip;
use crate::testbed::{HostPair, Side};
use crate::tools::interface::Context;

/// Its header and tag, after those of IP and UDP.
const OVERHEAD: [u64; 2] = [20 + 8 + 32, 40 + 8 + 32];
/// As large as Plait's.
const SOCKET_BUFFER: u64 = 4 << 20;

pub fn start(context: &Context, pair: Rc<HostPair>, cipher: Option<Cipher>) -> Result<Tunnel> {
    let cipher = match cipher {
        None | Some(Cipher::Aes256Gcm) => "aes",
        Some(Cipher::ChaCha20Poly1305) => "chachapoly",
        Some(_) => return skip("Nebula has only aes-256-gcm and chacha20-poly1305"),
    };
    require_root(&pair)?;
    let addressing = Addressing::new(context, &pair)?;
    let mtu = context.settings.maybe_number("mtu").unwrap_or(1500) - OVERHEAD[usize::from(pair.address.is_ipv6())];
    let ca = new_pair(&pair.server, &format!("{}-ca", addressing.at(Side::Server)));
    pair.server.run(command!["nebula-cert", "ca", "-name", "bench", "-out-crt", ca[0], "-out-key", ca[1]])?;
    let mut daemons = Vec::new();
    for (side, host) in pair.sides() {
        let (name, other) = (addressing.at(side), addressing.address(side.other()).to_string());
        let routes = addressing.lan(side.other()).map(|lan| json!({ "route": lan, "via": other }));
        let everything = [json!({ "port": "any", "proto": "any", "host": "any", "local_cidr": "any" })];
        let mut config = json!({
            "pki": sign(&pair.server, &ca, &addressing, side)?,
            "cipher": cipher,
            "listen": {
                "host": if pair.address.is_ipv6() { "[::]" } else { "0.0.0.0" },
                "port": if side == Side::Server { addressing.port } else { 0 },
                "udp_offloads": true,
                "read_buffer": SOCKET_BUFFER,
                "write_buffer": SOCKET_BUFFER,
            },
            "tun": { "dev": name, "mtu": mtu, "use_offloads": true, "unsafe_routes": Vec::from_iter(routes) },
            "firewall": { "inbound": everything, "outbound": everything },
        });
        if side == Side::Client {
            config["static_map"] = json!({ "network": "ip" });
            config["static_host_map"] = json!({ other: [pair.endpoint(addressing.port).to_string()] });
        }
        // JSON is YAML too.
        let file = host.write(&format!("{name}.yml"), config.to_string())?;
        let daemon = host.spawn(command!["nebula", "-config", file].env(&context.env))?;
        daemon.until("start", || Ok(daemon.output()?.stdout.contains("Nebula interface is active")))?;
        let flags = host.run(command!["ip", "-details", "link", "show", name])?;
        ensure!(flags.contains("vnet_hdr on"), "invalid: Nebula runs without its offloads");
        daemons.push(daemon);
    }
    Tunnel::new(context, pair, &addressing, daemons)
}

/// A gateway's `pki` section.
fn sign(issuer: &Host, ca: &[String; 2], addressing: &Addressing, side: Side) -> Result<Value> {
    let (name, address) = (addressing.at(side), format!("{}/24", addressing.address(side)));
    let own = new_pair(issuer, &name);
    let sign = command!["nebula-cert", "sign", "-name", name, "-networks", address, "-ca-crt", ca[0], "-ca-key", ca[1]]
        .args(["-out-crt", &own[0], "-out-key", &own[1]])
        .args(addressing.lan(side).map(|lan| format!("-unsafe-networks={lan}")));
    issuer.run(sign)?;
    Ok(json!({ "ca": issuer.read(&ca[0])?, "cert": issuer.read(&own[0])?, "key": issuer.read(&own[1])? }))
}

/// The paths for a certificate and its key.
fn new_pair(host: &Host, name: &str) -> [String; 2] {
    ["crt", "key"].map(|extension| host.path(&format!("{name}.{extension}")))
}
