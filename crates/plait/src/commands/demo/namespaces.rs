//! The full demo: a tunnel between two private hosts, over a link with a deep buffer.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use plait_lab::{CLOUD, CLOUD_WAN, Host, Link, PORT, Pair, Shape, listen};

use super::print::{self, Chart, say};
use super::workload::{CLASSES, Service, Workload};

const MBIT: u64 = 50;
const ROUND_TRIP_MS: u64 = 20;
const BUFFER_MS: u64 = 200;
const LOSS_PERCENT: f64 = 1.0;

/// Makes one of everything that needs a privilege.
pub fn check_privileges() -> Result<()> {
    plait_lab::isolate()?;
    File::options().read(true).write(true).open("/dev/net/tun").context("cannot open /dev/net/tun")?;
    Link::new("wan0", (&Host::new("cloud")?, "192.0.2.1/24"), (&Host::new("office")?, "192.0.2.2/24"), Shape::new())?;
    Ok(())
}

pub fn run(program: &Path) -> Result<()> {
    plait_lab::isolate()?;
    say(format_args!(
        "Two sites in private network namespaces.\n\
         Their link is simulated: {MBIT} Mbit/s, a round trip of {ROUND_TRIP_MS} ms, and {BUFFER_MS} ms of buffer.\n"
    ))?;
    let (mut pair, link) =
        Pair::linked(program, Shape::new().mbit(MBIT).delay_ms(ROUND_TRIP_MS / 2).buffer_ms(BUFFER_MS))?;
    super::setup::join(&mut pair, &format!("{CLOUD_WAN}:{PORT}"), "", [&|_| Ok(()); 2])?;

    let (plain, tunnel) = (workload(&pair, CLOUD_WAN)?, workload(&pair, CLOUD)?);
    let chart = Chart::begin(ROUND_TRIP_MS + BUFFER_MS)?;
    chart.add("no backup", &tunnel.at_rest()?)?;
    chart.add("backup, one plain queue", &plain.during_backup()?)?;
    chart.add("backup, three channels", &tunnel.during_backup()?)?;

    let peer = pair.office.peer()?;
    link.set(|shape| shape.loss = LOSS_PERCENT / 100.0);
    say(format_args!("\nNow the link also loses {LOSS_PERCENT}% of its packets. Plait sends them again.\n"))?;
    chart.add("lossy, no tunnel", &plain.during_backup()?)?;
    chart.add("lossy, three channels", &tunnel.during_backup()?)?;

    print::channels(&peer)?;
    if let Some(rate) = peer.paths.first().and_then(|path| path.rate_bps) {
        say(format_args!(
            "\nNothing was tuned. Plait found the link's rate by itself and now sends at {:.0} Mbit/s,\n\
             so the queue is in Plait, where the database goes first.",
            rate as f64 / 1e6
        ))?;
    }
    Ok(())
}

/// The cloud's three services, at one of its addresses.
fn workload(pair: &Pair, address: Ipv4Addr) -> Result<Workload> {
    let [monitoring, database, backup] = CLASSES.map(|class| -> Result<Service> {
        let listener = listen(&pair.cloud.host, (address, class.port))?;
        Ok(Service { address: listener.local_addr()?, listener })
    });
    Ok(Workload { client: pair.office.host.clone(), monitoring: monitoring?, database: database?, backup: backup? })
}
