//! Fleets of whole sites in network namespaces, driven through the `plait` program.

mod access;
mod bgp;
mod daemon;
mod directory;
mod hub;
mod mapping;
mod membership;
mod mesh;
mod permit;

use std::{net::Ipv4Addr, process::Command};

use anyhow::Result;
use plait_lab::{CLOUD_WAN, Host, PORT, Probe, Site, Switch, eventually};
use serde_json::Value;

const PLAIT: &str = env!("CARGO_BIN_EXE_plait");
/// Where the tests' echoes listen; it belongs to the channel `data`.
const ECHO: u16 = 7;

/// Sites on one switch, at 192.0.2.1 and up.
fn star<const N: usize>(names: [&str; N]) -> Result<(Switch, [Site; N])> {
    let (mut switch, mut sites) = (Switch::new()?, Vec::new());
    for (name, number) in names.into_iter().zip(1..) {
        let host = Host::new(name)?;
        switch.plug("wan0", (&host, &format!("192.0.2.{number}/24")))?;
        sites.push(Site::new(PLAIT, &host)?);
    }
    Ok((switch, sites.try_into().ok().expect("there is a site for each name")))
}

/// Starts the authority, with `keys` in its `[site]` table.
fn start_authority(cloud: &mut Site, keys: &str) -> Result<()> {
    cloud.init(&format!("{CLOUD_WAN}:{PORT}"), "")?;
    cloud.set("site", keys)?;
    cloud.up()
}

fn admit(cloud: &Site, site: &mut Site, invite_options: &str) -> Result<()> {
    cloud.admit(site, invite_options, "")?;
    site.up()?;
    site.wait()?;
    sees(cloud, site.name(), true)
}

fn sees(site: &Site, peer: &str, up: bool) -> Result<()> {
    eventually(&format!("{} has {peer} with up = {up}", site.name()), || Ok(site.status()?.peer(peer)?.up == up))
}

/// The address inside the tunnel of the site that joined as number `number`, the authority being 1.
fn inside(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 213, 0, number)
}

fn reaches(host: &Host, address: Ipv4Addr) -> Result<()> {
    eventually(&format!("{host} reaches {address}"), || Probe::once(host, (address, ECHO), 100))
}

/// A missing route is as good as a missing answer.
fn cannot_reach(host: &Host, address: Ipv4Addr) -> bool {
    (0..3).all(|_| !Probe::once(host, (address, ECHO), 100).unwrap_or(false))
}

/// All of `status --json`, with the fields that the lab does not know.
fn status(site: &Site) -> Result<Value> {
    Ok(serde_json::from_str(&site.run("status --json")?)?)
}

/// The causes of what `doctor` finds under one check.
fn finding(site: &Site, check: &str) -> Result<String> {
    let found: Value = serde_json::from_slice(&site.attempt("doctor --json")?.stdout)?;
    let findings = found["findings"].as_array().into_iter().flatten();
    Ok(findings.filter(|finding| finding["check"] == check).filter_map(|finding| finding["cause"].as_str()).collect())
}

fn ip(host: &Host, arguments: &str) -> Result<String> {
    let mut command = Command::new("ip");
    command.args(arguments.split(' '));
    host.run(command)
}
