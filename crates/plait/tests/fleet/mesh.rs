//! Further hubs and direct links, with the kernel's own NAT and routes.

use std::{net::Ipv4Addr, process::Command, time::Duration};

use anyhow::Result;
use plait_lab::{Bulk, CLOUD_WAN, Echo, Host, PORT, Probe, Site, Switch, cable, eventually, lan};

use crate::{ECHO, PLAIT, admit, finding, inside, reaches, sees, star, start_authority, status};

/// A site behind a router that lets nothing in unasked. With "random", each destination sees another port.
fn behind(router: &Host, name: &str, ports: &str) -> Result<Site> {
    let host = Host::new(name)?;
    cable("in0", (router, "172.16.0.1/24"), (&host, "172.16.0.2/24"))?;
    host.add_route("0.0.0.0/0", "172.16.0.1")?;
    router.sysctl("net.ipv4.ip_forward", "1")?;
    let mut nft = Command::new("nft");
    nft.arg(format!(
        "add table ip t; add chain ip t out {{ type nat hook postrouting priority 0; oifname wan0 masquerade {ports}; }}; \
         add chain ip t in {{ type filter hook input priority 0; iifname wan0 drop; }}"
    ));
    router.run(nft)?;
    Site::new(PLAIT, &host)
}

/// The switch and the two routers.
type Underlay = (Switch, [Site; 2]);

/// The cloud, north and south, and what they stand on.
fn mesh(ports: &str, south_keys: &str) -> Result<([Site; 3], Underlay)> {
    let (switch, [mut cloud, first, second]) = star(["cloud", "first", "second"])?;
    let (mut north, mut south) = (behind(&first.host, "north", ports)?, behind(&second.host, "south", ports)?);
    cloud.host.sysctl("net.ipv4.ip_forward", "1")?;
    start_authority(&mut cloud, "transit = true\nmesh = true")?;
    admit(&cloud, &mut north, "")?;
    cloud.admit(&south, "--route 192.168.2.0/24", "")?;
    south.set("site", south_keys)?;
    south.up()?;
    south.wait()?;
    Ok(([cloud, north, south], (switch, [first, second])))
}

#[test]
#[ignore = "needs root and nft"]
fn two_sites_behind_nats_go_direct_with_no_loss_and_need_the_hub_no_more() -> Result<()> {
    let ([cloud, mut north, south], _routers) = mesh("", "workers = 2")?;
    let (server, address) = (lan(&south.host, "192.168.2")?, Ipv4Addr::new(192, 168, 2, 9));
    let _echo = Echo::start(&server, ECHO)?;
    reaches(&north.host, address)?;
    let probe = Probe::start(&north.host, (address, ECHO))?;
    sees(&north, "south", true)?;
    sees(&south, "north", true)?;
    assert_eq!(status(&north)?["peers"][1]["direct"], true);
    assert!(north.attempt("doctor")?.status.success());

    cloud.stop()?;
    sees(&north, "cloud", false)?;
    north.take_over()?;
    probe.finish_after(Duration::from_millis(300))?.ensure_whole()?;
    let bulk = Bulk::start(&north.host, &server, (address, 5201))?;
    bulk.wait_for(5 << 20)?;
    bulk.finish().map(drop)
}

#[test]
#[ignore = "needs root and nft"]
fn doctor_says_why_two_sites_stay_on_the_hub() -> Result<()> {
    let ([_cloud, north, south], _routers) = mesh("random", "")?;
    let _echo = Echo::start(&south.host, ECHO)?;
    reaches(&north.host, inside(3))?;
    let probe = Probe::start(&north.host, (inside(3), ECHO))?;
    eventually("the attempt is given up", || Ok(finding(&north, "mesh")?.contains("seen at 192.0.2.2:")))?;
    assert_eq!(north.status()?.peers.len(), 1);
    probe.finish()?.ensure_whole()
}

#[test]
#[ignore = "needs root"]
fn one_invitation_makes_a_hub_that_carries_transit_and_stands_by_for_the_cloud() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south, mut spare]) = star(["cloud", "north", "south", "spare"])?;
    let servers = [lan(&cloud.host, "10.20.0")?, lan(&spare.host, "10.20.0")?];
    let _echoes = [Echo::start(&servers[1], ECHO)?, Echo::start(&south.host, ECHO)?];
    cloud.init(&format!("{CLOUD_WAN}:{PORT}"), "--route 10.20.0.0/16")?;
    cloud.set("site", "transit = true")?;
    cloud.up()?;
    admit(&cloud, &mut north, "")?;
    admit(&cloud, &mut south, "")?;
    let (before, hub) =
        (std::fs::read(north.file())?, format!("--hub --endpoint 192.0.2.4:{PORT} --route 10.20.0.0/16"));
    let refused = cloud.attempt(&format!("invite spare {hub}"))?;
    assert!(refused.status.code() == Some(2) && String::from_utf8(refused.stderr)?.contains("--preference"));
    admit(&cloud, &mut spare, &format!("{hub} --preference 1"))?;
    for site in [&north, &south] {
        sees(site, "spare", true)?;
    }
    for site in [&cloud, &spare, &north] {
        assert!(
            site.attempt("doctor")?.status.success() && status(site)?["warnings"] == serde_json::json!([]),
            "{}",
            site.name()
        );
    }
    assert!(cloud.run("sites")?.contains(" hub "));

    cloud.kill()?;
    reaches(&north.host, inside(3))?;
    reaches(&north.host, Ipv4Addr::new(10, 20, 0, 9))?;
    assert_eq!(std::fs::read(north.file())?, before);

    cloud.up()?;
    cloud.run("remove spare")?;
    eventually("north lets go of it", || Ok(north.status()?.peers.len() == 1))?;
    reaches(&north.host, inside(3))
}
