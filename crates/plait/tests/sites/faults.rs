//! What users of other tunnels report most.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::Result;
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Host, OFFICE, OFFICE_WAN, PORT, Pair, Shape, eventually, lan, listen};

use crate::fixtures::*;

/// Like [`routed`], but the router gives each connection its own address and a random port.
fn behind_nat() -> Result<(Pair, Host)> {
    let (pair, router) = routed()?;
    add_rule(&router, "nat hook postrouting", "oifname wan0 masquerade random")?;
    Ok((pair, router))
}

/// Traffic passes on every channel, begun by the listener, and over UDP.
fn cloud_reaches_office(pair: &Pair) -> Result<()> {
    for port in [OPS, SYNC, DATA] {
        let bulk = Bulk::start(&pair.cloud.host, &pair.office.host, (OFFICE, port))?;
        bulk.wait_for(MEGABYTE / 10)?;
        bulk.finish()?;
    }
    until(&pair.office, "UDP works", |peer| peer.path("main").map(|main| main.up && main.transport == "udp")).map(drop)
}

#[test]
#[ignore = "needs root and nft"]
fn the_nat_changes_its_address() -> Result<()> {
    let (mut pair, router) = behind_nat()?;
    pair.enrol("", "")?;
    pair.up()?;
    // Masquerading forgets the mappings of an address that goes.
    router.remove_address("wan0", &format!("{OFFICE_WAN}/24"))?;
    router.add_address("wan0", "192.0.2.50/24")?;
    reaches(&pair.cloud.host, &pair.office.host, OFFICE)?;
    cloud_reaches_office(&pair)
}

#[test]
#[ignore = "needs root and nft"]
fn a_listener_with_several_addresses_answers_from_the_one_dialled() -> Result<()> {
    let (mut pair, _router) = behind_nat()?;
    pair.cloud.host.add_address("wan0", "192.0.2.99/24")?;
    pair.enrol_at(&format!("192.0.2.99:{PORT}"), "", "", "")?;
    pair.up()?;
    cloud_reaches_office(&pair)
}

/// Has the office dial cloud.test, and look names up only in a file. The result gives the name an address.
fn dial_by_name(pair: &Pair) -> Result<impl Fn(Ipv4Addr) -> Result<()> + use<>> {
    let [hosts, sources] = ["hosts", "nsswitch.conf"].map(|name| pair.office.folder().join(name));
    fs::write(&hosts, "")?;
    fs::write(&sources, "hosts: files\n")?;
    pair.office.host.cover("/etc/hosts", &hosts)?;
    pair.office.host.cover("/etc/nsswitch.conf", sources)?;
    pair.office.set("peer.cloud.path.main", &format!("endpoint = 'cloud.test:{PORT}'"))?;
    Ok(move |address| Ok(fs::write(&hosts, format!("{address} cloud.test\n"))?))
}

#[test]
#[ignore = "needs root"]
fn a_name_does_not_resolve_at_boot() -> Result<()> {
    let mut pair = cabled()?;
    let resolve_to = dial_by_name(&pair)?;
    pair.cloud.up()?;
    pair.office.up()?;
    until(&pair.office, "the name is blamed", |peer| {
        Ok(peer.path("main")?.last_error.as_ref().is_some_and(|error| error.contains("cloud.test")))
    })?;
    resolve_to(CLOUD_WAN)?;
    tunnel_carries(&pair)
}

#[test]
#[ignore = "needs root"]
fn a_name_moves() -> Result<()> {
    let mut pair = cabled()?;
    let resolve_to = dial_by_name(&pair)?;
    resolve_to(CLOUD_WAN)?;
    pair.up()?;
    pair.cloud.host.remove_address("wan0", &format!("{CLOUD_WAN}/24"))?;
    pair.cloud.host.add_address("wan0", "192.0.2.77/24")?;
    resolve_to(Ipv4Addr::new(192, 0, 2, 77))?;
    tunnel_carries(&pair)?;
    cloud_reaches_office(&pair)
}

#[test]
#[ignore = "needs root"]
fn both_sites_dial() -> Result<()> {
    let (mut pair, _link) = linked(Shape::new().delay_ms(10))?;
    pair.office.set("site", &format!("listen = '0.0.0.0:{PORT}'"))?;
    pair.cloud.set("peer.office.path.main", &format!("endpoint = '{OFFICE_WAN}:{PORT}'"))?;
    pair.up()?;
    // The loser's link may be the first to come up, and must give way at no cost and for good.
    let settle = || {
        std::thread::sleep(6 * MOMENT);
        Ok(())
    };
    trips_across(&pair.office.host, &pair.cloud.host, ECHO, settle)?.ensure_whole()?;
    assert!(pair.office.peer()?.channel("data")?.rekeys <= 1);
    pair.cloud.kill()?;
    pair.cloud.up()?;
    tunnel_carries(&pair)
}

/// The cloud's `route` covers its own endpoint. Traffic to that address takes the tunnel, and the tunnel's own does not.
fn makes_no_loop(route: &str) -> Result<(Pair, Host)> {
    let (mut pair, router) = routed()?;
    pair.enrol(&format!("--route {route}"), "")?;
    pair.up()?;
    let bulk = Bulk::start(&pair.office.host, &pair.cloud.host, (CLOUD_WAN, DATA))?;
    bulk.wait_for(MEGABYTE)?;
    let payload = bulk.finish()?.bytes;
    let peer = until(&pair.office, "the transfer is counted", |peer| Ok(peer.channel("data")?.tx_bytes >= payload))?;
    assert!(peer.channel("data")?.tx_bytes < 2 * payload, "{peer:?}");
    // A redial must find the way out, too, with the route in place.
    pair.cloud.kill()?;
    pair.cloud.up()?;
    tunnel_carries(&pair)?;
    Ok((pair, router))
}

#[test]
#[ignore = "needs root"]
fn a_peers_route_covers_its_endpoint() -> Result<()> {
    makes_no_loop("192.0.2.0/24").map(drop)
}

#[test]
#[ignore = "needs root"]
fn a_peers_route_covers_everything() -> Result<()> {
    let (pair, router) = makes_no_loop("0.0.0.0/0")?;
    let far_away = lan(&pair.cloud.host, "203.0.113")?;
    carries(&pair.office.host, &far_away, [203, 0, 113, 9])?;
    reaches(&pair.office.host, &router, [172, 16, 0, 1])
}

#[test]
#[ignore = "needs root"]
fn a_peers_route_would_capture_the_sites_own_lan() -> Result<()> {
    // Wider than the LAN, the same, and narrower.
    for route in ["192.168.0.0/16", "192.168.1.0/24", "192.168.1.0/25"] {
        let mut pair = Pair::cabled(PLAIT)?;
        let desk = lan(&pair.office.host, "192.168.1")?;
        pair.enrol(&format!("--route {route}"), "")?;
        pair.up()?;
        reaches(&pair.office.host, &pair.cloud.host, CLOUD)?;
        reaches(&pair.office.host, &desk, [192, 168, 1, 9])?;
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn rp_filter_is_strict() -> Result<()> {
    // The hard case: outer packets come from an address that is routed into the tunnel.
    let (mut pair, _router) = routed()?;
    pair.enrol("--route 192.0.2.0/24", "")?;
    for host in [&pair.cloud.host, &pair.office.host] {
        host.sysctl("net.ipv4.conf.all.rp_filter", "1")?;
    }
    pair.up()?;
    tunnel_carries(&pair)?;
    cloud_reaches_office(&pair)
}

#[test]
#[ignore = "needs root and ip"]
fn a_network_manager_deletes_routes_and_rules() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    let server = lan(&pair.cloud.host, "10.20.0")?;
    pair.enrol("--route 10.20.0.0/16", "")?;
    pair.up()?;
    let office = &pair.office.host;
    let restore_defaults = "rule flush\nrule add priority 32766 lookup main\n";
    for meddling in ["route flush table all to exact 10.20.0.0/16\n", restore_defaults, "link set plait0 down\n"] {
        office.run_with_input(command("ip -4 -batch -"), meddling)?;
        reaches(office, &server, [10, 20, 0, 9])?;
    }
    Ok(())
}

/// Over a veth pair a GSO batch stays one long packet, which is how a firewall can single it out.
fn survives_losing_batches(host: fn(&Pair) -> &Host, chain: &str) -> Result<()> {
    let mut pair = cabled()?;
    add_rule(host(&pair), chain, &format!("ip saddr {OFFICE_WAN} meta l4proto udp meta length > 1500 drop"))?;
    pair.up()?;
    tunnel_carries(&pair)?;
    until(&pair.office, "the office falls back", |peer| {
        peer.path("main").map(|main| main.offload_fallback && main.transport == "udp")
    })?;
    tunnel_carries(&pair)?;
    assert!(!pair.cloud.peer()?.path("main")?.offload_fallback);
    assert_eq!(pair.office.log().matches("GSO").count(), 1);
    Ok(())
}

#[test]
#[ignore = "needs root and nft"]
fn an_offload_fails_with_an_error() -> Result<()> {
    survives_losing_batches(|pair| &pair.office.host, "filter hook output")
}

#[test]
#[ignore = "needs root and nft"]
fn an_offload_fails_silently() -> Result<()> {
    survives_losing_batches(|pair| &pair.cloud.host, "filter hook prerouting")
}

#[test]
#[ignore = "needs root"]
fn a_repeated_failure_does_not_flood_the_log() -> Result<()> {
    let mut pair = cabled()?;
    // At the dialler: an endpoint that hangs up, time after time.
    let impostor = listen(&pair.cloud.host, (CLOUD_WAN, PORT))?;
    impostor.set_nonblocking(true)?;
    pair.office.up()?;
    let hang_up = |times| (0..times).try_for_each(|_| eventually("the office dials", || Ok(impostor.accept().is_ok())));
    hang_up(2)?;
    let lines = pair.office.log().lines().count();
    hang_up(4)?;
    assert!(pair.office.log().lines().count() <= lines + 1, "{}", pair.office.log());
    drop(impostor);

    // At the listener: callers that speak no TLS, and datagrams that are no ESP.
    pair.cloud.up()?;
    pair.cloud.wait()?;
    let lines = pair.cloud.log().lines().count();
    pair.office.host.enter(|| {
        use std::io::{Read, Write};
        let datagrams = std::net::UdpSocket::bind((OFFICE_WAN, 0))?;
        for _ in 0..100 {
            let mut caller = std::net::TcpStream::connect((CLOUD_WAN, PORT))?;
            let _ = (caller.write_all(b"GET / HTTP/1.0\r\n\r\n"), caller.read_to_end(&mut Vec::new()));
            datagrams.send_to(&[0x55; 100], (CLOUD_WAN, PORT))?;
        }
        Ok(())
    })?;
    tunnel_carries(&pair)?;
    assert!(pair.cloud.log().lines().count() <= lines + 10, "{}", pair.cloud.log());
    Ok(())
}
