//! The ways out of the guards, and what is spared without asking.

use std::fs;
use std::net::UdpSocket;

use anyhow::Result;
use plait_lab::{CLOUD, CLOUD_WAN, Host, PORT, eventually, lan};

use crate::fixtures::*;

/// The interface by which the host would send to `address`, or "nowhere".
fn way(host: &Host, address: &str) -> String {
    let route = ip(host, &format!("route get {address}")).unwrap_or_default();
    route.split(' ').skip_while(|word| *word != "dev").nth(1).unwrap_or("nowhere").to_owned()
}

fn rules_and_routes(host: &Host) -> Result<[String; 3]> {
    Ok([ip(host, "-4 rule")?, ip(host, "-6 rule")?, ip(host, "-4 route show table all")?])
}

#[test]
#[ignore = "needs root and ip"]
fn a_boot_brings_the_guards_back_and_only_down_leaves_the_host_as_it_was() -> Result<()> {
    let (mut pair, router) = routed()?;
    pair.enrol("--route 10.20.0.0/16 --route fd20::/48", "")?;
    let (office, before) = (pair.office.host.clone(), rules_and_routes(&pair.office.host)?);
    pair.up()?;
    assert_eq!(way(&office, "10.20.0.9"), "plait0");
    pair.office.stop()?;
    assert_eq!(way(&office, "10.20.0.9"), "nowhere");

    // A fresh kernel with no network yet, and a file that was saved half-way.
    let (booted, file) = (Host::new("booted")?, fs::read(pair.office.file())?);
    fs::write(pair.office.file(), "[site")?;
    booted.run(pair.office.command(["guard"]))?;
    plait_lab::cable("eth0", (&booted, "198.51.100.2/24"), (&router, "198.51.100.1/24"))?;
    booted.add_route("0.0.0.0/0", "198.51.100.1")?;
    assert_eq!(["10.20.0.9", "10.21.0.9"].map(|address| way(&booted, address)), ["nowhere", "eth0"]);
    assert!(ip(&booted, "-6 route show table 7443")?.contains("unreachable fd20::/48"));

    fs::write(pair.office.file(), file)?;
    pair.office.up()?;
    pair.office.run("down")?;
    pair.office.run("guard")?;
    assert_eq!(rules_and_routes(&office)?, before);
    refused(&pair.office, "status", 1).map(drop)
}

#[test]
#[ignore = "needs root and ip"]
fn a_network_that_no_peer_has_stays_guarded_until_the_operator_takes_it_out() -> Result<()> {
    let (mut pair, _router) = routed()?;
    pair.enrol("--route 10.20.0.0/16 --route 10.21.0.0/16 --route 10.22.0.0/16", "")?;
    pair.up()?;
    let office = &pair.office;
    let ways = || ["10.20.0.9", "10.21.0.9", "10.22.0.9", "10.22.1.9"].map(|address| way(&office.host, address));
    pair.cloud.set("site", "routes = ['10.22.0.0/16']")?;
    pair.cloud.run("reload")?;
    office.set("peer.cloud", &format!("routes = ['{CLOUD}/32', '10.22.0.0/16']"))?;
    office.run("reload")?;
    eventually("they are refused", || Ok(ways() == ["nowhere", "nowhere", "plait0", "plait0"]))?;
    assert!(office.run("status")?.contains("10.21.0.0/16"));

    office.run("unguard 10.20.0.0/16")?;
    assert!(refused(office, "unguard 10.22.0.0/16", 2)?.contains("outside"));
    assert_eq!(ways(), ["in0", "nowhere", "plait0", "plait0"]);
    office.set("site", "outside = ['10.21.0.0/16', '10.22.1.0/24']")?;
    office.run("reload")?;
    assert_eq!(ways(), ["in0", "in0", "plait0", "in0"]);
    Ok(())
}

#[test]
#[ignore = "needs root and ip"]
fn the_uplinks_network_is_left_outside_by_a_join_and_once_by_an_upgrade() -> Result<()> {
    let (mut pair, _router) = routed()?;
    pair.enrol("--route 172.16.0.0/12", "")?;
    assert!(fs::read_to_string(pair.office.file())?.contains(r#"outside = ["172.16.0.0/24"]"#));

    pair.office.remove("site.outside")?;
    fs::remove_file(pair.office.folder().join("guards.json"))?;
    pair.up()?;
    assert!(pair.office.log().contains("172.16.0.0/24"), "{}", pair.office.log());
    pair.office.stop()?;
    ip(&pair.office.host, "address add 172.17.0.2/24 dev in0 valid_lft 600 preferred_lft 600")?;
    pair.office.up()?;
    pair.office.wait()?;
    assert_eq!(["172.16.0.9", "172.17.0.9"].map(|address| way(&pair.office.host, address)), ["in0", "plait0"]);
    Ok(())
}

#[test]
#[ignore = "needs root and ip"]
fn a_lan_whose_interface_goes_does_not_lead_to_the_uplink() -> Result<()> {
    let (mut pair, _router) = routed()?;
    let _desk = lan(&pair.office.host, "10.20.5")?;
    pair.enrol("--route 10.20.0.0/16", "")?;
    pair.up()?;
    pair.office.stop()?;
    assert_eq!(way(&pair.office.host, "10.20.5.9"), "lan0");
    pair.office.host.set_up("lan0", false)?;
    assert_eq!(way(&pair.office.host, "10.20.5.9"), "nowhere");
    Ok(())
}

#[test]
#[ignore = "needs root and ip"]
fn an_earlier_rule_is_overtaken_or_named() -> Result<()> {
    let (mut pair, _router) = routed()?;
    pair.enrol("--route 10.20.0.0/16", "")?;
    pair.up()?;
    let office = &pair.office.host;
    ip(office, "route add default via 172.16.0.1 table 1")?;
    ip(office, "rule add lookup 1")?;
    eventually("Plait's rule is first again", || Ok(way(office, "10.20.0.9") == "plait0"))?;
    ip(office, "rule add priority 1 lookup 1")?;
    let found = pair.office.attempt("doctor")?;
    assert!(!found.status.success() && String::from_utf8(found.stdout)?.contains("priority 1 "));
    Ok(())
}

#[test]
#[ignore = "needs root and ip"]
fn with_a_default_route_only_plaits_own_lookups_pass_and_ipv6_is_closed() -> Result<()> {
    let (mut pair, router) = routed()?;
    let office = pair.office.host.clone();
    office.add_address("in0", "2001:db8::2/64")?;
    office.add_route("::/0", "2001:db8::1")?;
    pair.enrol("--route 0.0.0.0/0", "")?;
    for (name, text) in [("resolv.conf", "nameserver 203.0.113.53\n"), ("nsswitch.conf", "hosts: dns\n")] {
        fs::write(pair.office.folder().join(name), text)?;
        office.cover(format!("/etc/{name}"), pair.office.folder().join(name))?;
    }
    pair.office.set("peer.cloud.path.main", &format!("endpoint = 'cloud.test:{PORT}'"))?;
    router.add_address("lo", "203.0.113.53/32")?;
    let server = router.enter(|| Ok(UdpSocket::bind("203.0.113.53:53")?))?;
    server.set_read_timeout(Some(MOMENT))?;
    pair.cloud.up()?;
    pair.office.up()?;

    assert_eq!(["203.0.113.53", "2001:db8:1::1"].map(|address| way(&office, address)), ["nowhere"; 2]);
    eventually("the name is answered, and the link is up", || {
        let mut packet = [0; 512];
        if let Ok((length, client)) = server.recv_from(&mut packet) {
            // The question again, marked as an answer, with one address record.
            (packet[2], packet[7]) = (0x81, 1);
            let record = [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4][..], &CLOUD_WAN.octets()].concat();
            server.send_to(&[&packet[..length], &record].concat(), client)?;
        }
        Ok(pair.office.peer()?.up)
    })
}
