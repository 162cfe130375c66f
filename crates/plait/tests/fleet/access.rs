//! Access rules, with the kernel's own TCP and fragments.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Echo, Load, PORT, Probe, eventually};

use crate::{ECHO, admit, cannot_reach, inside, reaches, star, start_authority, status};

const RULE: &str =
    "[[access]]\nfrom = ['tag:branch']\nto = ['site:cloud', 'site:south']\nallow = ['udp/7', 'tcp/5201']";

#[test]
#[ignore = "needs root"]
fn rules_hold_through_the_hub_for_both_families_and_for_fragments() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let cloud6: Ipv6Addr = "fd00::1".parse()?;
    cloud.host.sysctl("net.ipv4.ip_forward", "1")?;
    cloud.init(&format!("{CLOUD_WAN}:{PORT}"), "--address 10.213.0.1/16 --address fd00::1/64")?;
    cloud.set("site", "transit = true")?;
    cloud.up()?;
    admit(&cloud, &mut north, "--tag branch")?;
    admit(&cloud, &mut south, "")?;
    let hosts = [&cloud.host, &north.host, &south.host];
    let _echoes = hosts.map(|host| [ECHO, 8].map(|port| Echo::start_at(host, (Ipv6Addr::UNSPECIFIED, port)).unwrap()));
    reaches(&south.host, inside(2))?;
    cloud.append(RULE)?;
    cloud.run("reload")?;
    eventually("south has them", || Ok(status(&south)?["access_rules"] == 1))?;
    for size in [100, 20_000] {
        for to in [CLOUD.into(), cloud6.into(), std::net::IpAddr::from(inside(3))] {
            eventually("it is allowed", || Probe::once(&north.host, (to, ECHO), size))?;
            assert!(!Probe::once(&north.host, (to, 8), size)?, "{to}, {size} bytes");
        }
    }
    assert!(cannot_reach(&south.host, inside(2)) && cannot_reach(&south.host, CLOUD));

    assert!(cloud.run("explain udp 10.213.0.2 10.213.0.1:7")?.contains("allowed by rule 1"));
    let refused = south.attempt("explain udp 10.213.0.2 10.213.0.3:8")?;
    assert!(refused.status.code() == Some(1) && String::from_utf8(refused.stdout)?.contains("access   refused"));
    eventually("a refusal is on record", || Ok(north.run("events --kind access_refused")?.contains("10.213.0.2")))?;
    cloud.run("tag remove north branch")?;
    assert!(cannot_reach(&north.host, CLOUD));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_download_outlives_the_first_rule_and_a_restart_but_not_its_own_rule() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    start_authority(&mut cloud, "")?;
    admit(&cloud, &mut north, "--tag branch")?;
    admit(&cloud, &mut south, "")?;
    let server: (Ipv4Addr, u16) = (CLOUD, 5201);
    let download = Bulk::start_with(&north.host, &cloud.host, server, Load { reverse: true, ..Load::default() })?;
    let goes_on = || download.wait_for(download.received() + (8 << 20));
    goes_on()?;
    cloud.append(RULE)?;
    cloud.run("reload")?;
    goes_on()?;
    for site in [&mut north, &mut cloud] {
        site.stop()?;
        site.up()?;
        goes_on()?;
    }
    cloud.run("tag remove north branch")?;
    download.measure(std::time::Duration::from_secs(1));
    assert_eq!(download.measure(std::time::Duration::from_secs(1)).mbit(), 0.0);
    Ok(())
}
