//! What a large mesh costs a member, and what a mapping costs a gateway:
//! `cargo build --release && cargo run --release --example mesh -- 1000`, as root.
//!
//! Two hubs and six members are the real program, each in a network namespace. The other sites are enrolled, with an
//! address and a LAN each, and do not run: a member knows of them only through the directory and its hubs' routes.

mod fleet;

use std::{env, net::Ipv4Addr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use plait_lab::{Bulk, CLOUD_WAN, Echo, Host, PORT, Pair, Probe, Site, Switch, eventually, lan, listen};
use plait_pki::Store;

use self::fleet::{cpu, enrol, program};

const PARTNERS: usize = 5;
const IDLE_TIME: Duration = Duration::from_secs(30);
const WARM_UP: Duration = Duration::from_millis(300);
const SAMPLE_TIME: Duration = Duration::from_secs(1);
const PAIRS: usize = 30;
/// Student's t for 95%, at that many.
const T: f64 = 2.05;
const ECHO: u16 = 7;

fn main() -> Result<()> {
    let count = env::args().nth(1).context("give the number of sites")?.parse()?;
    ensure!((PARTNERS + 3..=4096).contains(&count), "give 8 to 4096 sites");
    member(count)?;
    mapping()
}

fn member(count: usize) -> Result<()> {
    let (mut switch, mut sites) = (Switch::new()?, Vec::new());
    for number in 1..=PARTNERS + 3 {
        let host = Host::new(&format!("site{number}"))?;
        switch.plug("wan0", (&host, &format!("192.0.2.{number}/24")))?;
        host.sysctl("net.ipv4.ip_forward", "1")?;
        sites.push(Site::new(program()?, &host)?);
    }
    let ([hub, others @ ..], folders) = (&mut sites[..], tempfile::tempdir()?) else { unreachable!() };
    hub.init(&format!("{CLOUD_WAN}:{PORT}"), "")?;
    hub.set("site", "transit = true\nmesh = true")?;
    hub.up()?;
    for (place, site) in others.iter().enumerate() {
        hub.admit(site, &if place == 0 { format!("--hub --endpoint 192.0.2.2:{PORT}") } else { String::new() }, "")?;
    }
    hub.stop()?;
    let with_lan = |number: usize| {
        let table = enrol(hub, number, &Store::new(folders.path().join(number.to_string())))?;
        Ok(table.replace("/32'", &format!("/32', '10.{}.{}.0/24'", 64 + number / 256, number % 256)))
    };
    hub.append(&(others.len() + 1..count).map(with_lan).collect::<Result<String>>()?)?;
    sites.iter_mut().try_for_each(Site::up)?;

    let (member, partners) = (&sites[2], &sites[3..]);
    let _echoes = partners.iter().map(|site| Echo::start(&site.host, ECHO)).collect::<Result<Vec<_>>>()?;
    member.wait()?;
    let talk = |number: usize| Probe::start(&member.host, (Ipv4Addr::new(10, 213, 0, 4 + number as u8), ECHO));
    let probes = (0..PARTNERS).map(talk).collect::<Result<Vec<_>>>()?;
    let has_links = || Ok(member.status()?.peers.iter().filter(|peer| peer.up).count() == 2 + PARTNERS);
    eventually("the member has its direct links", has_links)?;
    thread::sleep(Duration::from_secs(5));
    probes.into_iter().try_for_each(|probe| probe.finish().map(drop))?;
    thread::sleep(Duration::from_secs(1));

    let before = cpu(member)?;
    thread::sleep(IDLE_TIME);
    let idle = (cpu(member)? - before).div_duration_f64(IDLE_TIME) * 100.0;
    let usage = member.daemon()?.usage()?;
    let [now, peak] = [usage.resident_bytes, usage.peak_resident_bytes].map(|bytes| bytes as f64 / f64::from(1 << 20));
    ensure!(has_links()?, "a link has gone");
    println!(
        "a member of {count} sites, with {PARTNERS} direct links: {now:.1} MiB, at most {peak:.1}; idle, {idle:.2}% of a core"
    );
    Ok(())
}

/// One TCP flow from LAN to LAN, between networks that are mapped at both ends and between plain ones, in turn.
fn mapping() -> Result<()> {
    let mut ends = Vec::new();
    for (init, invite, far) in [
        ("10.20.0.0/24", "192.168.1.0/24", Ipv4Addr::new(10, 20, 0, 9)),
        ("10.77.2.0/24=10.20.0.0/24", "10.77.1.0/24=192.168.1.0/24", Ipv4Addr::new(10, 77, 2, 9)),
    ] {
        let mut pair = Pair::cabled(program()?)?;
        let (server, desk) = (lan(&pair.cloud.host, "10.20.0")?, lan(&pair.office.host, "192.168.1")?);
        pair.enrol(&format!("--route {init}"), &format!("--route {invite}"))?;
        pair.up()?;
        ends.push((listen(&server, (Ipv4Addr::UNSPECIFIED, 5201))?, desk, far, server, pair));
    }
    let measure = |which: usize| {
        let (listener, desk, far, ..) = &ends[which];
        let bulk = Bulk::start_through(desk, (*far, 5201).into(), listener, Default::default())?;
        thread::sleep(WARM_UP);
        let mbit = bulk.measure(SAMPLE_TIME).mbit();
        bulk.finish().map(|_| mbit)
    };
    let (mut losses, mut plain) = (Vec::new(), 0.0);
    for first in (0..2).cycle().take(PAIRS) {
        let mut mbit = [0.0; 2];
        for which in [first, 1 - first] {
            mbit[which] = measure(which)?;
        }
        losses.push(100.0 * (1.0 - mbit[1] / mbit[0]));
        plain += mbit[0] / PAIRS as f64;
    }
    let mean = losses.iter().sum::<f64>() / PAIRS as f64;
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (PAIRS - 1) as f64;
    println!("mapping both LANs costs {mean:.1} ± {:.1}% of {plain:.0} Mbit/s", T * (variance / PAIRS as f64).sqrt());
    Ok(())
}
