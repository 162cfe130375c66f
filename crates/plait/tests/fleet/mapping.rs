//! Two offices with the same LAN.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, UdpSocket},
    time::Duration,
};

use anyhow::Result;
use plait_lab::{Bulk, Echo, Load, Probe, eventually, lan, listen};

use crate::{ECHO, admit, cannot_reach, reaches, star, start_authority, status};

#[test]
#[ignore = "needs root"]
fn each_desk_reaches_the_other_under_its_mapped_address() -> Result<()> {
    let (_switch, [mut cloud, mut north, mut south]) = star(["cloud", "north", "south"])?;
    let (desk, server) = (lan(&north.host, "192.168.1")?, lan(&south.host, "192.168.1")?);
    let (_echo, far) = (Echo::start(&server, ECHO)?, Ipv4Addr::new(10, 77, 2, 9));
    cloud.host.sysctl("net.ipv4.ip_forward", "1")?;
    start_authority(&mut cloud, "transit = true")?;
    admit(&cloud, &mut north, "--route 10.77.1.0/24=192.168.1.0/24")?;
    cloud.admit(&south, "--route 10.77.2.0/24=192.168.1.0/24", "")?;
    south.set("site", "workers = 2")?;
    south.up()?;
    reaches(&desk, far)?;
    assert!(north.attempt("doctor")?.status.success() && status(&north)?["warnings"] == serde_json::json!([]));
    assert!(north.attempt("explain tcp 192.168.1.9 10.77.2.9:22")?.status.success());

    let listener = listen(&server, (Ipv4Addr::UNSPECIFIED, 5201))?;
    for reverse in [false, true] {
        let bulk = Bulk::start_through(&desk, (far, 5201).into(), &listener, Load { reverse, ..Load::default() })?;
        bulk.wait_for(5 << 20)?;
        bulk.finish()?;
    }
    eventually("fragments pass", || Probe::once(&desk, (far, ECHO), 8000))?;

    let socket = desk.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.connect((far, 9))?;
    socket.send(b"anyone?")?;
    assert_eq!(socket.recv(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionRefused));

    cloud.run("route remove south 10.77.2.0/24")?;
    cloud.run("route add south 10.77.3.0/24=192.168.1.0/24")?;
    reaches(&desk, Ipv4Addr::new(10, 77, 3, 9))?;
    assert!(cannot_reach(&desk, far) && cloud.run("sites")?.contains("10.77.3.0/24=192.168.1.0/24"));
    Ok(())
}
