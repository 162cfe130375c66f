//! The BIRD example of docs/bird: two LANs, two gateway pairs, and ECMP over both.

use std::{fs, net::Ipv4Addr, process::Command};

use anyhow::Result;
use plait_lab::{Echo, Host, PORT, Probe, Process, Site, Switch, cable, eventually, lan};
use tempfile::TempDir;

use crate::{ECHO, PLAIT, ip};

const GATEWAY: &str = include_str!("../../../../docs/bird/gateway.conf");
const ROUTER: &str = include_str!("../../../../docs/bird/router.conf");

/// A LAN at 10.N.0.0/24, its router, and two gateways.
struct Side {
    desk: Host,
    router: Host,
    gateways: [Site; 2],
    _birds: Vec<(Process, TempDir)>,
    _switch: Switch,
}

impl Side {
    fn new(name: &str, number: u8) -> Result<Self> {
        let (router, mut switch) = (Host::new(&format!("{name}-router"))?, Switch::new()?);
        let desk = lan(&router, &format!("10.{number}.0"))?;
        router.sysctl("net.ipv4.fib_multipath_hash_policy", "1")?;
        switch.plug("gateways0", (&router, &format!("10.{number}.255.254/24")))?;
        let mut birds = vec![bird(&router, ROUTER, number)?];
        let mut gateway = |pair| {
            let host = Host::new(&format!("{name}{pair}"))?;
            switch.plug("lan0", (&host, &format!("10.{number}.255.{pair}/24")))?;
            host.add_route(&format!("10.{number}.0.0/16"), &format!("10.{number}.255.254"))?;
            host.sysctl("net.ipv4.ip_forward", "1")?;
            birds.push(bird(&host, GATEWAY, number)?);
            Site::new(PLAIT, &host)
        };
        Ok(Self { gateways: [gateway(1)?, gateway(2)?], desk, router, _birds: birds, _switch: switch })
    }

    fn next_hops(&self) -> Result<usize> {
        Ok(ip(&self.router, "route show proto bird")?.matches("via").count())
    }
}

/// The example is written for the side at 10.1.0.0/16; the other side's is its mirror image.
fn bird(host: &Host, example: &str, number: u8) -> Result<(Process, TempDir)> {
    let (folder, far) = (tempfile::tempdir()?, format!("10.{}.", 3 - number));
    let config = example.replace("10.2.", "FAR.").replace("10.1.", &format!("10.{number}.")).replace("FAR.", &far);
    fs::write(folder.path().join("bird.conf"), config)?;
    let mut command = Command::new("bird");
    command.args(["-f", "-c", "bird.conf", "-s", "bird.ctl"]).current_dir(&folder);
    Ok((host.spawn(command)?, folder))
}

#[test]
#[ignore = "needs root, bird and ip"]
fn flows_spread_over_two_gateway_pairs_and_survive_the_loss_of_one() -> Result<()> {
    let (mut cloud, mut office) = (Side::new("cloud", 1)?, Side::new("office", 2)?);
    for (listener, dialler) in cloud.gateways.iter_mut().zip(&mut office.gateways) {
        cable("wan0", (&listener.host, "192.0.2.1/24"), (&dialler.host, "192.0.2.2/24"))?;
        listener.init(&format!("192.0.2.1:{PORT}"), "--route 10.1.0.0/16")?;
        listener.up()?;
        listener.admit(dialler, "--route 10.2.0.0/16", "")?;
        dialler.up()?;
    }
    let _echo = Echo::start(&cloud.desk, ECHO)?;
    // Each has a source port of its own, and so is a flow of its own.
    let all_flows_pass = |hops| {
        eventually("the routers agree", || Ok([cloud.next_hops()?, office.next_hops()?] == [hops; 2]))?;
        let flow = || Probe::once(&office.desk, (Ipv4Addr::new(10, 1, 0, 9), ECHO), 100);
        eventually("forty flows pass", || Ok((0..40).all(|_| flow().unwrap_or(false))))
    };
    all_flows_pass(2)?;
    for gateway in cloud.gateways.iter().chain(&office.gateways) {
        assert!(gateway.peer()?.channel("data")?.tx_bytes > 0, "{} carries its share", gateway.name());
    }

    office.gateways[0].host.set_up("wan0", false)?;
    all_flows_pass(1)?;
    office.gateways[0].host.set_up("wan0", true)?;
    all_flows_pass(2)?;
    cloud.gateways[1].kill()?;
    all_flows_pass(1)
}
