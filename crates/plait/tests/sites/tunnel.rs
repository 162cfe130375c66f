//! Two sites enrol and carry traffic on separately keyed channels.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Echo, Host, Load, OFFICE, PORT, Pair, Probe, Shape, Site, eventually, lan};

use crate::fixtures::*;

#[test]
#[ignore = "needs root and ip"]
fn five_commands_join_two_lans() -> Result<()> {
    let Pair { mut cloud, mut office } = Pair::cabled(PLAIT)?;
    let (server, desk) = (lan(&cloud.host, "10.20.0")?, lan(&office.host, "192.168.1")?);
    cloud.init(&format!("{CLOUD_WAN}:{PORT}"), "--route 10.20.0.0/16")?;
    cloud.up()?;
    cloud.admit(&office, "--route 192.168.1.0/24", "")?;
    office.up()?;

    let address = Ipv4Addr::new(10, 20, 0, 9);
    carries(&desk, &server, address)?;
    reaches(&server, &desk, [192, 168, 1, 9])?;
    // A frame that exceeds either limit of the device is cut into single packets before Plait reads it.
    let device = office.host.run(command("ip -details link show plait0"))?;
    assert!(device.contains("gso_max_size 65536 gso_max_segs 65535"), "{device}");
    let _echo = Echo::start(&server, DNS)?;
    eventually("fragments follow their first", || Probe::once(&desk, (address, DNS), 8000))?;
    assert_eq!(cloud.peer()?.drops("channel"), 0);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn requests_and_replies_take_their_channel() -> Result<()> {
    let mut pair = cabled()?;
    pair.up()?;
    for (port, name) in [(OPS, "ops"), (SYNC, "sync"), (DATA, "data")] {
        let before = pair.office.peer()?;
        for reverse in [false, true] {
            let load = Load { reverse, ..Load::default() };
            let bulk = Bulk::start_with(&pair.office.host, &pair.cloud.host, (CLOUD, port), load)?;
            bulk.wait_for(MEGABYTE)?;
            bulk.finish()?;
        }
        let grown = |peer: &plait_lab::status::Peer, name: &str| -> Result<[u64; 2]> {
            let (then, now) = (before.channel(name)?, peer.channel(name)?);
            Ok([now.tx_bytes - then.tx_bytes, now.rx_bytes - then.rx_bytes])
        };
        let after = until(&pair.office, "the bytes are counted", |peer| {
            Ok(grown(peer, name)?.iter().all(|&bytes| bytes > MEGABYTE))
        })?;
        for other in after.channels.iter().filter(|other| other.name != name) {
            assert!(grown(&after, &other.name)?.iter().all(|&bytes| bytes < MEGABYTE / 10), "{name} leaked: {other:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn every_cipher_carries_traffic_and_only_one_shows_it() -> Result<()> {
    const TEXT: &[u8] = b"plain text, sent through the tunnel";
    let mut pair = cabled()?;
    pair.set_both("min_cipher = 'integrity-only'")?;
    pair.up()?;
    let sender = pair.office.host.enter(|| Ok(UdpSocket::bind((OFFICE, 0))?))?;
    let receiver = pair.cloud.host.enter(|| Ok(UdpSocket::bind((CLOUD, 9))?))?;
    receiver.set_read_timeout(Some(MOMENT))?;
    for cipher in ["aes-128-gcm", "aes-192-gcm", "chacha20-poly1305", "aes-256-gcm", "integrity-only"] {
        pair.cloud.run(&format!("set data cipher={cipher}"))?;
        until(&pair.office, cipher, |peer| Ok(peer.channel("data")?.cipher == cipher))?;
        tunnel_carries(&pair)?;
        let mut capture = Capture::start(&pair.cloud.host)?;
        eventually("the text arrives, in the clear only if the cipher says so", || {
            sender.send_to(TEXT, (CLOUD, 9))?;
            receiver.recv(&mut [0; 64])?;
            let holds_text = |datagram: &Datagram| datagram.payload.windows(TEXT.len()).any(|bytes| bytes == TEXT);
            let shown = capture.take().iter().any(holds_text);
            assert!(!shown || cipher == "integrity-only", "{cipher} hid nothing");
            Ok(shown || cipher != "integrity-only")
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn rekeying_loses_nothing() -> Result<()> {
    let (mut pair, _link) = linked(Shape::new().delay_ms(20))?;
    pair.set_both("rekey_after = '1s'")?;
    pair.up()?;
    let rekeys = || until(&pair.office, "three rekeys", |peer| Ok(peer.channel("data")?.rekeys >= 3)).map(drop);
    trips_across(&pair.office.host, &pair.cloud.host, ECHO, rekeys)?.ensure_whole()
}

#[test]
#[ignore = "needs root"]
fn either_site_may_be_killed_and_come_back_first() -> Result<()> {
    let mut pair = cabled()?;
    pair.up()?;
    pair.cloud.kill()?;
    pair.cloud.up()?;
    tunnel_carries(&pair)?;
    pair.office.kill()?;
    pair.office.up()?;
    tunnel_carries(&pair)?;
    pair.cloud.kill()?;
    pair.office.kill()?;
    pair.office.up()?;
    pair.cloud.up()?;
    tunnel_carries(&pair)
}

#[test]
#[ignore = "needs root"]
fn every_thread_keeps_only_the_networking_capabilities() -> Result<()> {
    const NET_BIND_SERVICE_ADMIN_AND_RAW: u64 = 1 << 10 | 1 << 12 | 1 << 13;
    let mut pair = cabled()?;
    pair.up()?;
    let process = format!("/proc/{}", pair.cloud.daemon()?.id());
    // A thread may end between the listing and the reading.
    for status in fs::read_dir(format!("{process}/task"))?
        .flatten()
        .flat_map(|task| fs::read_to_string(task.path().join("status")))
    {
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim).context(name);
        assert_eq!(u64::from_str_radix(field("CapPrm:")?, 16)? & !NET_BIND_SERVICE_ADMIN_AND_RAW, 0);
        assert_eq!(field("NoNewPrivs:")?, "1");
    }
    let limits = fs::read_to_string(format!("{process}/limits"))?;
    let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size")?.split_whitespace().next());
    assert_eq!(core, Some("0"));
    Ok(())
}

#[test]
#[ignore = "needs root and unshare"]
fn a_site_runs_in_a_user_namespace() -> Result<()> {
    let mut site = Site::new(PLAIT, &Host::new("cloud")?)?;
    site.init(&format!("{CLOUD_WAN}:{PORT}"), "")?;
    let mut up = command("unshare --map-root-user --net");
    up.arg(PLAIT).args(site.command(["up"]).get_args());
    site.up_with(up)?;
    site.stop()
}

#[test]
#[ignore = "needs root"]
fn ipv6_works_inside_and_outside() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.cloud.host.add_address("wan0", "2001:db8::1/64")?;
    pair.office.host.add_address("wan0", "2001:db8::2/64")?;
    pair.enrol_at(&format!("[2001:db8::1]:{PORT}"), "", "", "")?;
    pair.cloud.set("site", &format!("address = ['{CLOUD}/16', 'fd00::1/64']"))?;
    pair.cloud.set("peer.office", &format!("routes = ['{OFFICE}/32', 'fd00::2/128']"))?;
    pair.office.set("site", &format!("address = ['{OFFICE}/16', 'fd00::2/64']"))?;
    pair.office.set("peer.cloud", &format!("routes = ['{CLOUD}/32', 'fd00::1/128']"))?;
    pair.up()?;
    tunnel_carries(&pair)?;
    let inner: Ipv6Addr = "fd00::1".parse()?;
    carries(&pair.office.host, &pair.cloud.host, inner)?;
    let _echo = Echo::start_at(&pair.cloud.host, (inner, DNS))?;
    eventually("fragments follow their first", || Probe::once(&pair.office.host, (inner, DNS), 8000))?;
    until(&pair.office, "the MTU allows for IPv6", |peer| Ok(peer.path("main")?.mtu == 1418)).map(drop)
}

#[test]
#[ignore = "needs root"]
fn hosts_without_ipv6_work_too() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    [&pair.cloud.host, &pair.office.host].into_iter().try_for_each(Host::remove_ipv6)?;
    pair.enrol("", "")?;
    pair.up()?;
    tunnel_carries(&pair)?;
    until(&pair.office, "UDP works", |peer| Ok(peer.path("main")?.transport == "udp")).map(drop)
}

#[test]
#[ignore = "needs root"]
fn a_site_without_offloads_works_with_one_that_has_them() -> Result<()> {
    let mut pair = cabled()?;
    pair.office.set("site", "offload = false")?;
    pair.up()?;
    // Over a veth pair a GSO batch arrives whole, and would be seen as one long datagram.
    let mut capture = Capture::start(&pair.cloud.host)?;
    tunnel_carries(&pair)?;
    let longest = capture.take().iter().map(|datagram| datagram.payload.len()).max();
    assert!(longest.is_some_and(|longest| longest <= 1472), "{longest:?}");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn several_workers_keep_each_flow_in_order() -> Result<()> {
    // The link has one thread, so unlike a veth pair it cannot reorder what different CPUs send.
    let (mut pair, _link) = linked(Shape::new())?;
    pair.set_both("workers = 16")?;
    pair.cloud.set("channel.data", "lanes = 4")?;
    // Slow enough that no buffer overflows, so what is lost is the workers' fault.
    pair.office.set("peer.cloud.path.main", "rate = '50mbit'")?;
    pair.up()?;
    let _echo = Echo::start(&pair.cloud.host, ECHO)?;
    let start = |size| Probe::start_with(&pair.office.host, (CLOUD, ECHO), Duration::from_millis(4), size);
    let probes = [64, 500, 1400].repeat(4).into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let bulk = upload(&pair, DATA, 4)?;
    bulk.wait_for(5 * MEGABYTE)?;
    bulk.finish()?;
    for probe in probes {
        let trips = probe.finish()?;
        assert!(trips.lost <= trips.sent / 50 && trips.reordered + trips.duplicates + trips.corrupt == 0, "{trips:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_second_site_with_workers_cannot_share_the_first_ones_interface() -> Result<()> {
    let mut pair = cabled()?;
    pair.set_both("workers = 2")?;
    pair.up()?;
    let second = Site::new(PLAIT, &pair.cloud.host)?;
    second.init(&format!("{CLOUD_WAN}:{}", PORT + 1), "")?;
    second.set("site", "workers = 2")?;
    let refusal = refused(&second, "up", 1)?;
    assert!(refusal.contains("plait0"), "{refusal}");
    tunnel_carries(&pair)
}
