//! The daemon as a service manager and a crash treat it.

use std::{net::Ipv4Addr, os::unix::net::UnixDatagram, process::Command};

use anyhow::Result;
use plait_lab::{Echo, Host, Pair, Signal, Site, WAIT_TIMEOUT, eventually};

use crate::{ECHO, PLAIT, ip, reaches};

#[test]
fn systemd_hears_of_the_start_the_watchdog_a_reload_and_the_stop() -> Result<()> {
    let site = Site::new(PLAIT, &Host::local("cloud")?)?;
    site.init("127.0.0.1:7443", "--no-interface")?;
    site.remove("site.listen")?;
    let path = site.folder().join("notify");
    let systemd = UnixDatagram::bind(&path)?;
    systemd.set_read_timeout(Some(WAIT_TIMEOUT))?;
    let hears = |wanted: &str| {
        let mut message = [0; 256];
        eventually(wanted, || {
            systemd.recv(&mut message).map(|n| message[..n].starts_with(wanted.as_bytes())).map_err(Into::into)
        })
    };
    // The shell learns the process id, which systemd passes along with the interval.
    let (up, mut shell) = (site.command(["up"]), Command::new("sh"));
    shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"]).arg(up.get_program()).args(up.get_args());
    shell.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "1500000");
    let daemon = site.host.spawn(shell)?;
    hears("READY=1")?;
    hears("WATCHDOG=1")?;
    hears("WATCHDOG=1")?;
    daemon.signal(Signal::HUP)?;
    hears("RELOADING=1\nMONOTONIC_USEC=")?;
    hears("READY=1")?;

    let second = site.attempt("up")?;
    assert!(second.status.code() == Some(1) && String::from_utf8(second.stderr)?.contains("running already"));
    daemon.signal(Signal::TERM)?;
    hears("STOPPING=1")?;
    assert!(daemon.wait(WAIT_TIMEOUT)?.success());
    Ok(())
}

#[test]
#[ignore = "needs root and ip"]
fn a_reload_moves_the_sites_address() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    pair.up()?;
    let _echo = Echo::start(&pair.office.host, ECHO)?;
    pair.office.set("site", "address = ['10.213.0.77/16']")?;
    pair.cloud.set("peer.office", "routes = ['10.213.0.77/32']")?;
    pair.office.run("reload")?;
    pair.cloud.run("reload")?;
    let addresses = || ip(&pair.office.host, "-o address show plait0");
    eventually("the old one goes", || Ok(addresses()?.lines().map(|line| line.contains("10.213.0.77/")).eq([true])))?;
    reaches(&pair.cloud.host, Ipv4Addr::new(10, 213, 0, 77))
}

#[test]
#[ignore = "needs root"]
fn two_sites_share_a_host_and_one_stops_without_harming_the_other() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    pair.up()?;
    let mut other = Site::new(PLAIT, &pair.office.host)?;
    other.init("192.0.2.2:7444", "--address 10.214.0.1/16")?;
    other.run("invite branch")?;
    assert!(other.up().is_err() && other.log().contains("an `interface` of its own"), "{}", other.log());
    other.set("site", "interface = 'plait1'")?;
    other.up()?;
    other.stop()?;
    let _echo = Echo::start(&pair.cloud.host, ECHO)?;
    reaches(&pair.office.host, plait_lab::CLOUD)
}
