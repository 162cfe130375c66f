//! The network's sites and rules, the record of a site, changes on trial, backups, and the authority's questions.

mod backup;
mod company;
mod events;
mod inspection;
mod network;
mod packaged;
mod trial;

use anyhow::Result;
use plait_lab::Site;
use serde_json::Value;

use crate::{authority, site};

fn linked() -> Result<(Site, Site)> {
    let (mut cloud, mut office) = (authority("")?, site("office")?);
    cloud.up()?;
    cloud.admit(&office, "", "--no-interface")?;
    office.up()?;
    office.wait()?;
    cloud.wait()?;
    Ok((cloud, office))
}

fn events(site: &Site, kind: &str) -> Result<Vec<Value>> {
    site.run(&format!("events --json --kind {kind}"))?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}
