//! Links that lose or are shared, with the kernel's TCP. The simulator has the figures.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plait_lab::{Bulk, CLOUD, CLOUD_WAN, Echo, Load, Probe, Shape, eventually, listen};

use crate::fixtures::*;

const SLOW: Shape = Shape::new().mbit(10).delay_ms(10);

#[test]
#[ignore = "needs root"]
fn a_transfers_lost_packets_are_sent_again() -> Result<()> {
    let (mut pair, link) = linked(SLOW)?;
    pair.up()?;
    link.set(|shape| shape.loss = 0.02);
    let bulk = upload(&pair, DATA, 1)?;
    until(&pair.cloud, "packets are repaired", |peer| Ok(peer.channel("data")?.rx_repaired > 20))?;
    bulk.finish().map(drop)
}

#[test]
#[ignore = "needs root"]
fn the_manuals_shaper_cures_a_shared_uplink() -> Result<()> {
    let (mut pair, _link) = linked(SLOW.buffer_ms(2000))?;
    pair.up()?;
    let manual = include_str!("../../../../docs/links.md");
    let recipe = manual.split("```sh\n").nth(1).and_then(|rest| rest.split("```").next()).context("no recipe")?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", recipe]);
    pair.office.host.run(shell)?;

    let _echo = Echo::start(&pair.cloud.host, DNS)?;
    let load = Load { connections: 4, ..Load::default() };
    let other = Bulk::start_with(&pair.office.host, &pair.cloud.host, (CLOUD_WAN, 5300), load)?;
    other.wait_for(3 * MEGABYTE)?;
    let backup = upload(&pair, DATA, 4)?;
    until(&pair.office, "the pace follows Plait's own class", |peer| Ok(peer.path("main")?.pacing == "queue"))?;
    backup.wait_for(2 * MEGABYTE)?;
    // With no shaper, it would wait for most of a second.
    let trips = Probe::start(&pair.office.host, (CLOUD, DNS))?.finish_after(4 * MOMENT)?;
    assert!(trips.percentile(90)? < Duration::from_millis(150), "{trips:?}");
    other.wait_for(MEGABYTE / 10)
}

#[test]
#[ignore = "needs root"]
fn a_copy_follows_its_channel_to_another_path() -> Result<()> {
    let (mut pair, main) = linked(SLOW)?;
    let (_lte, folder) = (pair.add_path("lte", SLOW)?, tempfile::tempdir()?);
    let (source, share) = (folder.path().join("dump"), folder.path().join("share"));
    fs::write(&source, (0..16 * MEGABYTE).map(|at| (at % 251) as u8).collect::<Vec<_>>())?;
    fs::create_dir(&share)?;
    pair.cloud.append(&format!("[[share]]\nname = 'backups'\ndir = '{}'\nwrite = ['office']", share.display()))?;
    pair.set_both("failback_after = '1s'")?;
    pair.up()?;
    main.cut();
    until(&pair.office, "data has failed over", |peer| Ok(peer.channel("data")?.active_paths == ["lte"]))?;

    let sent = |interface| pair.office.host.sent_bytes(interface);
    thread::scope(|scope| {
        let copy = scope.spawn(|| pair.office.run(&format!("cp {} cloud:backups/", source.display())));
        eventually("the copy begins on lte", || Ok(sent("wan1")? > MEGABYTE / 2))?;
        main.mend();
        copy.join().expect("it does not panic")
    })?;
    assert!(sent("wan0")? > 2 * MEGABYTE, "the copy stayed on lte");
    assert!(fs::read(share.join("dump"))? == fs::read(source)?);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_forwards_small_writes_are_capped_with_their_headers() -> Result<()> {
    let mut pair = cabled()?;
    pair.cloud.set("channel.data", "max_rate = '400kbit'")?;
    pair.cloud.append("[[service]]\nname = 'feed'\ntarget = '127.0.0.1:9000'\nallow = ['office']")?;
    pair.office.append("[[forward]]\nlisten = '127.0.0.1:9000'\nto = 'cloud/feed'")?;
    pair.up()?;
    let service = listen(&pair.cloud.host, ([127, 0, 0, 1], 9000))?;
    let mut client = pair.office.host.enter(|| Ok(TcpStream::connect("127.0.0.1:9000")?))?;
    client.set_nodelay(true)?;
    let (mut server, began) = (service.accept()?.0, Instant::now());
    for _ in 0..1000 {
        client.write_all(&[0; 10])?;
        server.read_exact(&mut [0; 10])?;
    }
    // 84 kB on the wire. Their payload alone would take a fifth of a second.
    assert!(began.elapsed() > Duration::from_millis(1400), "{:?}", began.elapsed());
    Ok(())
}
