//! The demo for a user with no privilege: two sites on loopback, with a port forward on each channel.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fs, process, thread};

use anyhow::Result;
use plait_lab::{Host, Pair, Site, listen};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::print::{self, Chart, say};
use super::workload::{CLASSES, Service, Workload};

const MBIT: u64 = 50;
const CHART_MS: u64 = 20;

pub fn run(program: &Path) -> Result<()> {
    say(format_args!(
        "Two sites on loopback, with a port forward on each channel and a stated rate of {MBIT} Mbit/s.\n"
    ))?;
    let (cloud, office) = (Host::local("cloud")?, Host::local("office")?);
    let mut pair = Pair { cloud: Site::new(program, &cloud)?, office: Site::new(program, &office)? };
    remove_when_interrupted([pair.cloud.folder().to_owned(), pair.office.folder().to_owned()])?;

    let [monitoring, database, backup] = CLASSES.map(|_| -> Result<Service> {
        Ok(Service { listener: listen(&cloud, (Ipv4Addr::LOCALHOST, 0))?, address: free_address(&office)? })
    });
    let workload = Workload { client: office, monitoring: monitoring?, database: database?, backup: backup? };
    let services = CLASSES.iter().zip([&workload.monitoring, &workload.database, &workload.backup]);
    let endpoint = free_address(&cloud)?;
    let offer = |cloud: &Site| {
        cloud.set("site", &format!("listen = '{endpoint}'"))?;
        services.clone().try_for_each(|(class, service)| {
            let (target, channel) = (service.listener.local_addr()?, class.channel);
            let keys = format!("target = '{target}'\nchannel = '{channel}'\nallow = ['office']");
            cloud.set(&format!("service.{}", class.name), &keys)
        })
    };
    let forward = |office: &Site| {
        office.set("peer.cloud.path.main", &format!("rate = '{MBIT}mbit'"))?;
        services.clone().try_for_each(|(class, service)| {
            office.append(&format!("[[forward]]\nlisten = '{}'\nto = 'cloud/{}'", service.address, class.name))
        })
    };
    super::setup::join(&mut pair, &endpoint.to_string(), "--no-interface", [&offer, &forward])?;

    let chart = Chart::begin(CHART_MS)?;
    chart.add("no backup", &workload.at_rest()?)?;
    chart.add("backup, three channels", &workload.during_backup()?)?;
    print::channels(&pair.office.peer()?)
}

fn free_address(host: &Host) -> Result<SocketAddr> {
    Ok(listen(host, (Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

/// The sites die with this process, but without a private file system their folders would stay.
fn remove_when_interrupted(folders: [PathBuf; 2]) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::spawn(move || {
        let Some(number) = signals.forever().next() else { return };
        for folder in folders {
            let _ = fs::remove_dir_all(folder);
        }
        process::exit(128 + number);
    });
    Ok(())
}
