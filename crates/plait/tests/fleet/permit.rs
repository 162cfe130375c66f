//! BGP and OSPF inside the tunnel, with the BIRD examples of docs/bird.

use std::{fs, net::Ipv4Addr, process::Command};

use anyhow::Result;
use plait_lab::{Echo, Host, Process, Site, eventually, lan};
use tempfile::TempDir;

use crate::{ECHO, admit, cannot_reach, finding, inside, ip, reaches, star, start_authority};

const BGP: &str = include_str!("../../../../docs/bird/tunnel-bgp.conf");
const OSPF: &str = include_str!("../../../../docs/bird/tunnel-ospf.conf");

/// The examples are written for the hub.
fn bird(host: &Host, config: String) -> Result<(Process, TempDir)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("bird.conf"), config)?;
    let mut command = Command::new("bird");
    command.args(["-f", "-c", "bird.conf", "-s", "bird.ctl"]).current_dir(&folder);
    Ok((host.spawn(command)?, folder))
}

fn reload(site: &Site, table: &str, keys: &str) -> Result<()> {
    site.set(table, keys)?;
    site.run("reload").map(drop)
}

#[test]
#[ignore = "needs root, bird and ip"]
fn bgp_chooses_between_two_peers_that_permit_the_same_networks() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let servers = [lan(&north.host, "10.50.2")?, lan(&south.host, "10.50.3")?];
    let _echoes = [Echo::start(&servers[0], ECHO)?, Echo::start(&servers[1], ECHO)?];
    start_authority(&mut cloud, "")?;
    let mut birds = vec![bird(&cloud.host, BGP.into())?];
    for (site, number) in [(&mut north, 2), (&mut south, 3)] {
        admit(&cloud, site, "")?;
        reload(site, "site", "routes = ['10.50.0.0/16']")?;
        let config = BGP
            .replace("10.213.0.1", &inside(number).to_string())
            .replace("neighbor range 10.213.0.0/16", "neighbor 10.213.0.1")
            .replace("as 65001", &format!("as 6500{number}"));
        birds.push(bird(&site.host, config)?);
    }
    let [first, second] = [2, 3].map(|number| Ipv4Addr::new(10, 50, number, 9));
    eventually(
        "both routes come",
        || Ok(ip(&cloud.host, "route show proto bird")?.matches("via 10.213").count() == 2),
    )?;
    assert!(cannot_reach(&cloud.host, first) && finding(&cloud, "unrouted")?.contains("10.50.2.9"));

    for peer in ["peer.north", "peer.south"] {
        reload(&cloud, peer, "permit = ['10.50.0.0/16']")?;
    }
    reaches(&cloud.host, first)?;
    reaches(&cloud.host, second)?;
    assert!(!ip(&cloud.host, "route show table 7443")?.contains("10.50.") && finding(&cloud, "unrouted")?.is_empty());
    Ok(())
}

#[test]
#[ignore = "needs root, bird and ip"]
fn ospf_finds_its_neighbours_by_multicast() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let (desk, server) = (lan(&north.host, "10.50.2")?, lan(&south.host, "10.50.3")?);
    let _echo = Echo::start(&server, ECHO)?;
    cloud.host.sysctl("net.ipv4.ip_forward", "1")?;
    start_authority(&mut cloud, "transit = true")?;
    let quick = OSPF.replace("hello 5", "hello 1; wait 2; retransmit 2");
    let mut birds = vec![bird(&cloud.host, quick.clone())?];
    eventually("the hellos are named", || Ok(finding(&cloud, "unrouted")?.contains("224.0.0.5")))?;
    for (site, number) in [(&mut north, 2), (&mut south, 3)] {
        admit(&cloud, site, "")?;
        reload(&cloud, &format!("peer.{}", site.name()), "permit = ['10.50.0.0/16']")?;
        site.set("site", &format!("routes = ['10.50.{number}.0/24']"))?;
        reload(site, "peer.cloud", "permit = ['10.50.0.0/16']")?;
        let config = quick.replace("10.213.0.1", &inside(number).to_string()).replace("priority 1", "priority 0");
        birds.push(bird(&site.host, config)?);
    }
    reaches(&desk, Ipv4Addr::new(10, 50, 3, 9))
}
