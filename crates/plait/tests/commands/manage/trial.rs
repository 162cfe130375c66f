use std::{fs, net::TcpStream};

use anyhow::Result;
use plait_lab::{CLOUD, Echo, Pair, Probe, Site, eventually};

use super::events;
use crate::{PLAIT, authority, exits_with, json, text};

fn running() -> Result<(Site, String)> {
    let mut cloud = authority("")?;
    cloud.run("invite office")?;
    cloud.up()?;
    let good = text(&cloud)?;
    Ok((cloud, good))
}

fn priority(site: &Site) -> Result<Option<u64>> {
    Ok(json(site, "status --json")?["peers"][0]["channels"][2]["priority"].as_u64())
}

fn comes_back(site: &Site, good: &str) -> Result<()> {
    eventually("the good file is back", || Ok(text(site)? == good && priority(site)? == Some(5)))
}

#[test]
fn a_confirmed_file_stays_over_a_restart() -> Result<()> {
    let (mut cloud, _) = running()?;
    cloud.set("channel.data", "priority = 99")?;
    exits_with(&cloud, "reload --revert-after 1h", 2, "priority")?;
    exits_with(&cloud, "confirm", 0, "No file is on trial")?;
    cloud.set("channel.data", "priority = 3")?;
    exits_with(&cloud, "reload --revert-after 1h", 0, "comes back in 60 minutes")?;
    eventually("the trial is on record", || Ok(events(&cloud, "trial")?.len() == 1))?;
    cloud.kill()?;
    cloud.up()?;
    assert_eq!(json(&cloud, "status --json")?["warnings"][0]["kind"], "trial");
    exits_with(&cloud, "confirm", 0, "confirmed")?;
    exits_with(&cloud, "confirm", 0, "No file is on trial")?;
    exits_with(&cloud, "reload --revert-after 1h", 0, "nothing to take back")?;
    cloud.stop()?;
    cloud.up()?;
    assert!(priority(&cloud)? == Some(3) && !cloud.run("status")?.contains("trial"));
    assert_eq!(events(&cloud, "trial,confirmed")?.len(), 2);
    Ok(())
}

#[test]
fn whatever_is_applied_during_a_trial_goes_with_it_and_is_kept_beside_the_file() -> Result<()> {
    let (cloud, good) = running()?;
    cloud.set("channel.data", "priority = 3")?;
    cloud.run("reload --revert-after 1h")?;
    assert!(String::from_utf8(cloud.attempt("set data priority=2")?.stderr)?.contains("on trial"));
    let rejected = text(&cloud)?;
    cloud.run("reload --revert-after 1s")?;
    comes_back(&cloud, &good)?;
    assert_eq!(fs::read_to_string(cloud.folder().join("plait.toml.rejected"))?, rejected);
    exits_with(&cloud, "confirm", 1, "too late")?;
    assert!(cloud.run("events")?.contains("priority: 2 -> 5") && events(&cloud, "reverted")?.len() == 1);

    cloud.set("channel.data", "priority = 1")?;
    cloud.run("reload --revert-after 1s")?;
    comes_back(&cloud, &good)?;
    assert_eq!(fs::read_to_string(cloud.folder().join("plait.toml.rejected.1"))?, rejected);
    fs::write(cloud.file(), rejected)?;
    cloud.run("reload")?;
    assert_eq!(priority(&cloud)?, Some(2));
    Ok(())
}

#[test]
fn a_reboot_takes_the_file_back_even_if_it_is_broken_by_then() -> Result<()> {
    let (mut cloud, good) = running()?;
    cloud.set("channel.data", "priority = 3")?;
    cloud.run("reload --revert-after 1h")?;
    cloud.kill()?;
    let (stored, boot) = (cloud.folder().join("trial.json"), fs::read_to_string("/proc/sys/kernel/random/boot_id")?);
    fs::write(&stored, fs::read_to_string(&stored)?.replace(boot.trim(), "an earlier boot"))?;
    fs::write(cloud.file(), "[")?;
    cloud.up()?;
    comes_back(&cloud, &good)
}

#[test]
fn a_key_that_took_a_restart_is_taken_back_by_one() -> Result<()> {
    let (mut cloud, good) = running()?;
    let listen = good.parse::<toml::Table>()?["site"]["listen"].as_str().unwrap_or_default().to_owned();
    cloud.set("site", &format!("listen = '{}'", listen.replace("17443", "17444")))?;
    cloud.run("reload --revert-after 1h")?;
    cloud.stop()?;
    cloud.up()?;
    assert!(TcpStream::connect(&listen).is_err());
    cloud.run("reload --revert-after 1s")?;
    eventually("it listens where it did", || Ok(TcpStream::connect(&listen).is_ok()))?;
    comes_back(&cloud, &good)?;
    cloud.stop()
}

#[test]
#[ignore = "needs root"]
fn a_site_that_restarts_itself_gets_its_tunnel_back() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    pair.up()?;
    pair.office.set("site", "offload = false")?;
    pair.office.run("reload --revert-after 1h")?;
    pair.office.stop()?;
    pair.office.up()?;
    pair.office.run("reload --revert-after 1s")?;
    eventually("it has started again", || Ok(events(&pair.office, "started")?.len() == 3))?;
    let _echo = Echo::start(&pair.cloud.host, 7)?;
    eventually("it reaches the cloud", || Probe::once(&pair.office.host, (CLOUD, 7), 100))
}

#[test]
#[ignore = "needs root"]
fn the_guards_that_a_trial_added_go_with_it_and_older_ones_stay() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("--route 10.20.0.0/16", "")?;
    pair.up()?;
    let office = &pair.office;
    office.remove("site.managed")?;
    office.set("peer.cloud", "routes = ['10.213.0.1/32']")?;
    office.run("reload")?;
    office.set("peer.cloud", "routes = ['10.213.0.1/32', '198.51.100.0/24']")?;
    office.run("reload --revert-after 1s")?;
    eventually("it is taken back", || Ok(!text(office)?.contains("198.51")))?;
    assert_eq!(json(office, "status --json")?["guarded"], serde_json::json!(["10.20.0.0/16"]));
    Ok(())
}
