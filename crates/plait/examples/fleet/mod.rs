//! What the examples with many sites share.

use std::{
    env,
    net::Ipv4Addr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use plait_lab::{CLOUD_WAN, PORT, Site};
use plait_pki::{Invitation, Store};

pub const CHANNELS: [&str; 3] = ["ops", "sync", "data"];

pub fn program() -> Result<PathBuf> {
    Ok(env::current_exe()?.parent().context("the example has no folder")?.with_file_name("plait"))
}

pub fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 213, 1, 0).to_bits() + number as u32)
}

/// What `invite` and `join` do, without two processes for each peer. Returns its table for the hub's file.
pub fn enrol(hub: &Site, number: usize, store: &Store) -> Result<String> {
    let (authority, now, site) = (Store::new(hub.folder().join("pki")), SystemTime::now(), format!("branch{number}"));
    let (endpoints, valid_for) = (vec![format!("{CLOUD_WAN}:{PORT}")], Duration::from_secs(600));
    let invitation =
        Invitation { site: site.parse()?, endpoints, valid_for, replace: false, welcome: Default::default() };
    let token = authority.authority().invite(&invitation, now)?;
    let request =
        store.join_request(&token, &CHANNELS.iter().map(|name| name.parse()).collect::<Result<Vec<_>, _>>()?)?;
    store.finish_join(&token, &authority.authority().enrol(&request, now)?.1, now)?;
    Ok(format!("[[peer]]\nname = '{site}'\nroutes = ['{}/32']\n", address(number)))
}

pub fn cpu(site: &Site) -> Result<Duration> {
    Ok(site.daemon()?.usage()?.cpu)
}
