//! The daemon outlives what goes wrong around it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Result;
use plait_lab::{CLOUD, CLOUD_WAN, OFFICE, PORT, Pair, Site, eventually};

use crate::fixtures::*;

fn up_in_shell(site: &mut Site, wrapper: &str, script: &str) -> Result<()> {
    let mut shell = command(&format!("{wrapper} sh -ec"));
    shell.args([script, PLAIT]).arg(site.folder());
    site.up_with(shell)
}

#[test]
#[ignore = "needs root"]
fn a_log_that_stalls_or_ends_stops_neither_traffic_nor_a_stop() -> Result<()> {
    for reader_stays in [true, false] {
        let mut pair = cabled()?;
        let fifo = pair.office.folder().join("log");
        pair.office.host.run(command(&format!("mkfifo {}", fifo.display())))?;
        let mut pipe = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo)?;
        while pipe.write(&[0; 4096]).is_ok() {}
        up_in_shell(&mut pair.office, "", r#"exec "$0" --dir "$1" up >"$1/log" 2>&1"#)?;
        let _reader = reader_stays.then_some(pipe);
        pair.cloud.up()?;
        tunnel_carries(&pair)?;
        if !reader_stays {
            let status = || anyhow::Ok(serde_json::from_str::<serde_json::Value>(&pair.office.run("status --json")?)?);
            eventually("the loss is counted", || Ok(status()?["log_dropped"].as_u64() > Some(0)))?;
        }
        pair.office.stop()?;
    }
    Ok(())
}

#[test]
#[ignore = "needs root and unshare"]
fn a_site_on_a_full_disk_obeys_a_new_table_and_says_that_it_is_not_stored() -> Result<()> {
    let mut pair = cabled()?;
    let store = pair.office.folder().join("pki");
    fs::rename(&store, store.with_extension("saved"))?;
    fs::create_dir(&store)?;
    let script = r#"mount -t tmpfs -o size=256k,mode=700 tmpfs "$1/pki"; cp -a "$1/pki.saved/." "$1/pki"
        cat /dev/zero >"$1/pki/filler" || exec "$0" --dir "$1" up"#;
    up_in_shell(&mut pair.office, "unshare --mount", script)?;
    pair.cloud.up()?;
    pair.cloud.run("set voice match=udp/5060")?;
    until(&pair.office, "the new channel is up", |peer| Ok(peer.channel("voice")?.up))?;
    eventually("status warns", || Ok(pair.office.run("status")?.contains("make room")))?;

    fs::remove_file(format!("/proc/{}/root{}/filler", pair.office.daemon()?.id(), store.display()))?;
    eventually("it is stored", || Ok(!pair.office.run("status")?.contains("make room")))
}

#[test]
#[ignore = "needs root"]
fn health_is_served_on_the_tunnels_address_and_fails_with_a_refused_channel() -> Result<()> {
    let mut pair = cabled()?;
    pair.office.set("site", &format!("metrics = '{OFFICE}:9743'"))?;
    pair.up()?;
    let get = |page: &str| {
        let (mut stream, mut answer) =
            (pair.cloud.host.enter(|| Ok(TcpStream::connect((OFFICE, 9743))?))?, String::new());
        stream.write_all(format!("GET {page} HTTP/1.0\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut answer)?;
        anyhow::Ok(answer)
    };
    eventually("it is healthy", || Ok(get("/healthz")?.contains(" 200 ")))?;

    pair.cloud.set("channel.sync", "paths = ['mian']")?;
    pair.cloud.run("reload")?;
    eventually("it is not", || Ok(get("/healthz")?.contains(" 503 ")))?;
    assert!(get("/metrics")?.lines().any(|line| line.starts_with("plait_channel_failing") && line.ends_with(" 1")));
    assert!(refused(&pair.office, "status --wait 1s", 1)?.contains("channel sync"));
    assert!(!pair.office.attempt("doctor")?.status.success());
    Ok(())
}

#[test]
#[ignore = "needs root and nft"]
fn a_join_passes_the_dead_addresses_of_a_name() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    let (office, etc) = (pair.office.host.clone(), tempfile::tempdir()?);
    let dead: String = (70..85).map(|last| format!("2001:db8::{last} cloud.test\n")).collect();
    fs::write(etc.path().join("hosts"), format!("{dead}{CLOUD_WAN} cloud.test\n"))?;
    fs::write(etc.path().join("host.conf"), "multi on\n")?;
    ["hosts", "host.conf"].iter().try_for_each(|name| office.cover(format!("/etc/{name}"), etc.path().join(name)))?;
    office.add_address("wan0", "2001:db8::2/64")?;
    add_rule(&office, "filter hook output", &format!("meta nfproto ipv6 tcp dport {PORT} drop"))?;
    // One after the other, the attempts would outlast the time that a command is given.
    pair.enrol_at(&format!("cloud.test:{PORT}"), "", "", "")?;
    pair.up()?;
    reaches(&office, &pair.cloud.host, CLOUD)
}

#[test]
#[ignore = "needs root and ip"]
fn an_mtu_that_icmp_has_lowered_is_not_believed() -> Result<()> {
    let (mut pair, router) = routed()?;
    pair.enrol("", "")?;
    let office = pair.office.host.clone();
    router.set_mtu("wan0", 600)?;
    eventually("the kernel has learnt it", || {
        office.enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(&[0; 1000], (CLOUD_WAN, 9))?))?;
        Ok(ip(&office, &format!("route get {CLOUD_WAN}"))?.contains("mtu 600"))
    })?;
    router.set_mtu("wan0", 1500)?;
    pair.up()?;
    until(&pair.office, "the probes decide", |peer| Ok(peer.path("main")?.mtu > 1400)).map(drop)
}
