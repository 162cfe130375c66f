use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Bulk, Load, Pair, Shape, Site, eventually, listen};

use crate::{PLAIT, assert_fails};

const FORWARD: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 14_000));

fn pair() -> Result<Pair> {
    let mut pair = Pair::cabled(PLAIT)?;
    offer_each_other(&mut pair).map(|()| pair)
}

/// Two sites with no interface. Each offers `db` to the other, and forwards to the other's.
fn offer_each_other(pair: &mut Pair) -> Result<()> {
    pair.enrol_at(&format!("{}:{}", plait_lab::CLOUD_WAN, plait_lab::PORT), "--no-interface", "", "--no-interface")?;
    for (site, peer) in [(&pair.cloud, "office"), (&pair.office, "cloud")] {
        site.append(&format!(
            "[[service]]\nname = 'db'\ntarget = '127.0.0.1:4000'\nchannel = 'sync'\nallow = ['{peer}']\n\
             [[forward]]\nlisten = '{FORWARD}'\nto = '{peer}/db'\n"
        ))?;
    }
    Ok(())
}

fn target(site: &Site) -> Result<TcpListener> {
    listen(&site.host, ([127, 0, 0, 1], 4000))
}

fn enter(site: &Site) -> Result<TcpStream> {
    let client = site.host.enter(|| Ok(TcpStream::connect(FORWARD)?))?;
    client.set_read_timeout(Some(Duration::from_secs(60)))?;
    Ok(client)
}

/// Both ends of a connection through the office's forward.
fn connect(pair: &Pair, target: &TcpListener) -> Result<[TcpStream; 2]> {
    let (mut client, mut server) = (enter(&pair.office)?, None);
    target.set_nonblocking(true)?;
    eventually("the target is reached", || Ok(server.replace(target.accept()?.0).is_none()))?;
    let mut server = server.expect("it was just accepted");
    server.set_read_timeout(Some(Duration::from_secs(60)))?;
    pass(&mut server, &mut client)?;
    Ok([client, server])
}

fn pass(from: &mut TcpStream, to: &mut TcpStream) -> io::Result<()> {
    from.write_all(b"x")?;
    to.read_exact(&mut [0])
}

#[track_caller]
fn assert_reset(mut end: TcpStream) {
    assert_eq!(end.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

/// The reset may arrive before `connect` has returned.
#[track_caller]
fn assert_refused(site: &Site) {
    match enter(site) {
        Ok(client) => assert_reset(client),
        Err(error) => assert_eq!(error.downcast_ref().map(io::Error::kind), Some(ErrorKind::ConnectionReset)),
    }
}

#[test]
#[ignore = "needs root"]
fn either_side_forwards_through_rekeys_and_the_bytes_are_counted() -> Result<()> {
    let mut pair = pair()?;
    pair.set_both("rekey_after = '1s'")?;
    pair.cloud.set("channel.sync", "max_rate = '20mbit'")?;
    pair.up()?;
    for (client, server) in [(&pair.office, &pair.cloud), (&pair.cloud, &pair.office)] {
        let bulk = Bulk::start_through(&client.host, FORWARD, &target(server)?, Load::default())?;
        let rekeys = || anyhow::Ok(client.peer()?.channel("sync")?.rekeys);
        let before = rekeys()?;
        eventually("two rekeys pass", || Ok(rekeys()? >= before + 2))?;
        bulk.wait_for(100_000)?;
        let sent = bulk.finish()?.bytes;
        eventually("both sides count it", || {
            Ok(client.peer()?.channel("sync")?.tx_bytes >= sent && server.peer()?.channel("sync")?.rx_bytes >= sent)
        })?;
        assert!(client.peer()?.channel("data")?.tx_bytes < 1000);
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_reload_cuts_only_the_connections_that_it_forbids() -> Result<()> {
    let mut pair = pair()?;
    pair.up()?;
    let target = target(&pair.cloud)?;
    let [mut client, mut server] = connect(&pair, &target)?;

    pair.cloud.set("service.db", "channel = 'ops'")?;
    pair.cloud.run("reload")?;
    pair.office.run("reload")?;
    connect(&pair, &target)?;
    pass(&mut client, &mut server)?;

    pair.cloud.set("service.db", "allow = []")?;
    pair.cloud.run("reload")?;
    assert_reset(client);
    assert_reset(server);
    assert_refused(&pair.office);
    eventually("the log gives the cause", || Ok(pair.office.log().contains("whose `allow` names office")))
}

#[test]
#[ignore = "needs root"]
fn a_forward_whose_port_is_taken_fails_the_reload() -> Result<()> {
    let mut pair = pair()?;
    pair.up()?;
    let _taken = target(&pair.office)?;
    pair.office.append("[[forward]]\nlisten = '127.0.0.1:4000'\nto = 'cloud/db'\n")?;
    assert_fails(pair.office.attempt("reload")?, 2, "cannot listen on 127.0.0.1:4000");
    connect(&pair, &target(&pair.cloud)?).map(drop)
}

#[test]
#[ignore = "needs root"]
fn revoking_the_channel_cuts_its_streams() -> Result<()> {
    let mut pair = pair()?;
    pair.up()?;
    let ends = connect(&pair, &target(&pair.cloud)?)?;
    pair.cloud.run("revoke office --channel sync")?;
    ends.into_iter().for_each(assert_reset);
    assert_refused(&pair.office);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn the_speed_test_sees_a_channels_cap() -> Result<()> {
    let mut pair = pair()?;
    pair.cloud.set("channel.sync", "max_rate = '5mbit'")?;
    pair.office.set("site", "speedtest = ['cloud']")?;
    pair.up()?;
    assert_fails(pair.office.attempt("speedtest cloud --channel sync")?, 1, "test with --channel data");
    let found: serde_json::Value = serde_json::from_str(&pair.cloud.run("speedtest office --channel sync --json")?)?;
    for direction in ["up_bps", "down_bps"] {
        // The margin is for a loaded machine, and for bytes that are counted in bursts.
        assert!((3_500_000..6_000_000).contains(&found[direction].as_u64().unwrap()), "{found}");
    }
    assert_fails(pair.cloud.attempt("speedtest office --channel none")?, 1, "none");
    assert_fails(pair.cloud.attempt("speedtest nobody")?, 1, "nobody");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn every_connection_of_a_burst_is_served_whichever_side_dials() -> Result<()> {
    const BURST: usize = 400;
    plait_sys::privileges::raise_descriptor_limit();
    let (mut pair, _link) = Pair::linked(PLAIT, Shape::new().delay_ms(20))?;
    offer_each_other(&mut pair)?;
    pair.up()?;
    for (near, far) in [(&pair.office, &pair.cloud), (&pair.cloud, &pair.office)] {
        let (target, mut servers) = (target(far)?, Vec::new());
        let clients: Vec<_> = near.host.enter(|| (0..BURST).map(|_| Ok(TcpStream::connect(FORWARD)?)).collect())?;
        target.set_nonblocking(true)?;
        eventually("all reach the target", || {
            servers.extend(target.incoming().map_while(Result::ok));
            Ok(servers.len() >= BURST)
        })?;
        servers.iter_mut().try_for_each(|server| server.write_all(b"x"))?;
        clients.into_iter().try_for_each(|mut client| client.read_exact(&mut [0]))?;
    }
    Ok(())
}
