//! Transit, direct peers and standby gateways.

use std::{fs, net::Ipv4Addr};

use anyhow::Result;
use plait_lab::{Echo, PORT, Probe, eventually, lan};

use crate::{ECHO, admit, cannot_reach, inside, ip, reaches, sees, star, start_authority, status};

#[test]
#[ignore = "needs root and ip"]
fn a_new_branch_is_reached_with_no_edit_and_its_route_outlives_a_restart() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let (desk, server) = (lan(&north.host, "192.168.1")?, lan(&south.host, "192.168.2")?);
    let _echo = Echo::start(&server, ECHO)?;
    cloud.host.sysctl("net.ipv4.ip_forward", "1")?;
    start_authority(&mut cloud, "transit = true")?;
    admit(&cloud, &mut north, "--route 192.168.1.0/24")?;
    admit(&cloud, &mut south, "--route 192.168.2.0/24")?;
    reaches(&desk, Ipv4Addr::new(192, 168, 2, 9))?;
    assert_eq!(status(&north)?["peers"][0]["learned"], serde_json::json!(["10.213.0.3/32", "192.168.2.0/24"]));
    // The hub's kernel sends these packets back out of the interface that they came in by.
    let _direct = Echo::start(&south.host, ECHO)?;
    (0..20).try_for_each(|_| reaches(&north.host, inside(3)))?;
    let counters = north.host.enter(|| Ok(fs::read_to_string("/proc/thread-self/net/snmp")?))?;
    let icmp: Vec<_> = counters.lines().filter(|line| line.starts_with("Icmp:")).map(|line| line.split(' ')).collect();
    assert!(icmp[0].clone().zip(icmp[1].clone()).any(|counter| counter == ("InRedirects", "0")), "{counters}");

    eventually("it is stored", || Ok(fs::read_to_string(north.folder().join("learned.json"))?.contains("192.168.2")))?;
    cloud.stop()?;
    north.stop()?;
    north.up()?;
    assert!(ip(&north.host, "route show table 7443")?.contains("unreachable 192.168.2.0/24 proto 112"));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn direct_peers_outlive_the_authority_and_pass_on_its_revocations() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south, mut west]) = star(["cloud", "north", "south", "west"])?;
    let _echo = Echo::start(&south.host, ECHO)?;
    start_authority(&mut cloud, "")?;
    for site in [&mut north, &mut south, &mut west] {
        admit(&cloud, site, "")?;
    }
    south.set("site", &format!("listen = '0.0.0.0:{PORT}'"))?;
    for (site, number) in [(&north, 2), (&west, 4)] {
        south.set(&format!("peer.{}", site.name()), &format!("routes = ['{}/32']", inside(number)))?;
        site.set("peer.south", &format!("routes = ['{}/32']", inside(3)))?;
        site.set("peer.south.path.main", &format!("endpoint = '192.0.2.3:{PORT}'"))?;
        site.run("reload")?;
    }
    // From here on, south never hears from the authority.
    south.set("peer.cloud.path.main", "endpoint = '192.0.2.1:9'")?;
    cloud.kill()?;
    south.stop()?;
    south.up()?;
    reaches(&north.host, inside(3))?;
    reaches(&west.host, inside(3))?;

    cloud.up()?;
    cloud.run("revoke west")?;
    sees(&south, "west", false)?;
    assert!(cannot_reach(&west.host, inside(3)));
    reaches(&north.host, inside(3))
}

#[test]
#[ignore = "needs root"]
fn a_standby_gateway_takes_over_and_hands_back_and_the_hook_hears_of_it() -> Result<()> {
    let (_switch, [mut cloud, mut first, mut second]) = star(["cloud", "first", "second"])?;
    let (log, shared) = (cloud.folder().join("changes"), Ipv4Addr::new(10, 30, 0, 1));
    let hook = format!(r#"['sh', '-c', 'echo "$PLAIT_PEER $PLAIT_STATE" >> "$0"', '{}']"#, log.display());
    start_authority(&mut cloud, &format!("on_change = {hook}\nfailback_after = '1s'"))?;
    let mut echoes = Vec::new();
    for (preference, site) in [&mut first, &mut second].into_iter().enumerate() {
        site.host.add_address("lo", &format!("{shared}/32"))?;
        echoes.push(Echo::start_at(&site.host, (shared, ECHO))?);
        admit(&cloud, site, &format!("--route 10.30.0.0/24 --preference {preference}"))?;
    }
    let sent = |peer| Ok::<_, anyhow::Error>(cloud.status()?.peer(peer)?.channel("data")?.tx_bytes);
    let serves = |peer| {
        eventually(&format!("{peer} serves"), || {
            let before = sent(peer)?;
            Ok(Probe::once(&cloud.host, (shared, ECHO), 100)? && sent(peer)? > before)
        })
    };
    serves("first")?;

    first.host.set_up("wan0", false)?;
    serves("second")?;
    eventually("the hook has run", || Ok(fs::read_to_string(&log)?.contains("first down")))?;
    first.host.set_up("wan0", true)?;
    serves("first")?;
    eventually("the hook has run", || Ok(fs::read_to_string(&log)?.matches("first up").count() >= 2))?;

    cloud.stop()?;
    let heard = fs::read_to_string(log)?;
    let of_first: Vec<_> = heard.lines().filter_map(|line| line.strip_prefix("first ")).collect();
    assert!(of_first.len() >= 4 && of_first.chunks(2).all(|pair| pair == ["up", "down"]), "{heard}");
    assert_eq!(heard.lines().rfind(|line| line.starts_with("second")), Some("second down"), "{heard}");
    Ok(())
}
