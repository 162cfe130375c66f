//! Networks that block UDP, demand a proxy, or take only small packets.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use anyhow::{Context, Result};
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Host, PORT, Pair, Shape, Site, lan, listen};

use crate::fixtures::*;

fn uses(site: &Site, transport: &str) -> Result<()> {
    until(site, transport, |peer| peer.path("main").map(|main| main.up && main.transport == transport)).map(drop)
}

#[test]
#[ignore = "needs root and nft"]
fn tcp_carries_traffic_while_udp_is_blocked() -> Result<()> {
    let (mut pair, router) = routed()?;
    let block = || add_rule(&router, "filter hook forward", "meta l4proto udp drop");
    block()?;
    pair.enrol("", "")?;
    pair.up()?;
    uses(&pair.office, "tcp")?;
    tunnel_carries(&pair)?;

    let load = plait_lab::Load { rate: Some(10_000_000), ..Default::default() };
    let bulk = Bulk::start_with(&pair.office.host, &pair.cloud.host, (CLOUD, DATA), load)?;
    remove_rules(&router)?;
    uses(&pair.office, "udp")?;
    block()?;
    uses(&pair.office, "tcp")?;
    bulk.wait_for(MEGABYTE / 2)?;
    bulk.finish().map(drop)
}

#[test]
#[ignore = "needs root"]
fn an_http_proxy_with_credentials_is_the_only_way_out() -> Result<()> {
    let (mut pair, router) = routed()?;
    pair.enrol("", "")?;
    router.sysctl("net.ipv4.ip_forward", "0")?;
    let _proxy = Proxy::start(&router)?;

    pair.office.set("peer.cloud.path.main", "proxy = 'http://plait:wrong@172.16.0.1:3128'")?;
    pair.cloud.up()?;
    pair.office.up()?;
    until(&pair.office, "the refusal is shown", |peer| {
        Ok(peer.path("main")?.last_error.as_ref().is_some_and(|error| error.contains("407")))
    })?;
    pair.office.set("peer.cloud.path.main", "proxy = 'http://plait:s%40cret@172.16.0.1:3128'")?;
    pair.office.run("reload")?;
    tunnel_carries(&pair)?;
    uses(&pair.office, "tcp")?;
    let shown = pair.office.log() + &pair.office.run("status --json")?;
    assert!(!shown.contains("wrong@") && !shown.contains("cret@"), "{shown}");
    Ok(())
}

/// An HTTP proxy that leads only to the cloud, and only for plait:s@cret.
struct Proxy(TcpListener);

impl Proxy {
    fn start(host: &Host) -> Result<Self> {
        let listener = listen(host, (Ipv4Addr::UNSPECIFIED, 3128))?;
        let accepting = listener.try_clone()?;
        let serve = move || {
            accepting.incoming().map_while(Result::ok).for_each(|client| drop(thread::spawn(|| Self::serve(client))))
        };
        host.enter(|| Ok(thread::spawn(serve)))?;
        Ok(Self(listener))
    }

    fn serve(client: TcpStream) -> Result<()> {
        let mut request = BufReader::new(&client);
        let head: Vec<_> = (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let asks_for_cloud =
            head.first().context("no request")?.starts_with(&format!("CONNECT {CLOUD_WAN}:{PORT} HTTP/1."));
        if !asks_for_cloud || !head.iter().any(|line| line == "Proxy-Authorization: Basic cGxhaXQ6c0BjcmV0") {
            return Ok((&client).write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")?);
        }
        let server = TcpStream::connect((CLOUD_WAN, PORT))?;
        (&client).write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
        thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut &server, &mut &client), client.shutdown(Shutdown::Both)));
            let _ = (io::copy(&mut request, &mut &server), server.shutdown(Shutdown::Both));
        });
        Ok(())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = socket2::SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// Waits until both ends know, within a little, the inner MTU of a path that takes IPv4 packets of `largest` bytes.
fn mtu_is_found(pair: &Pair, largest: usize) -> Result<()> {
    for site in [&pair.office, &pair.cloud] {
        until(site, "the MTU is found", |peer| Ok((largest - 100..=largest - 62).contains(&peer.path("main")?.mtu)))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs root and nft"]
fn a_small_mtu_with_no_icmp_is_no_black_hole_from_the_first_handshake_on() -> Result<()> {
    let (mut pair, _link) = Pair::linked(PLAIT, Shape { largest_packet: Some(1280), ..Shape::new() })?;
    let (server, desk) = (lan(&pair.cloud.host, "10.20.0")?, lan(&pair.office.host, "192.168.1")?);
    for host in [&server, &desk] {
        add_rule(host, "filter hook input", "icmp type destination-unreachable drop")?;
    }
    pair.enrol("--route 10.20.0.0/16", "--route 192.168.1.0/24")?;
    pair.up()?;
    carries(&desk, &server, [10, 20, 0, 9])?;
    mtu_is_found(&pair, 1280)
}

#[test]
#[ignore = "needs root"]
fn jumbo_frames_are_used_where_the_path_has_them() -> Result<()> {
    let mut pair = cabled()?;
    pair.cloud.host.set_mtu("wan0", 9000)?;
    pair.office.host.set_mtu("wan0", 9000)?;
    pair.up()?;
    mtu_is_found(&pair, 9000)?;
    tunnel_carries(&pair)
}
