//! Turns the file into what the control plane takes.

use anyhow::Result;
use ipnet::IpNet;
use plait_control::{
    settings::{PathSettings, PeerSettings, Settings},
    store::NetworkConfig,
};
use plait_core::api::Features;

use crate::{
    config::{Config, Peer, PeerPath},
    failure,
    folder::Folder,
};

pub fn load(folder: &Folder) -> Result<Config> {
    let credentials = folder.store().load().map_err(|error| failure::classify(error.into()))?;
    Ok(Config::load_for(&folder.file(), &credentials)?)
}

pub fn settings(config: &Config) -> Settings {
    let site = &config.site;
    let addresses = site.address.iter().map(|address| IpNet::from(address.addr()));
    Settings {
        local: addresses.chain(site.routes.iter().copied()).collect(),
        outside: site.outside.clone(),
        transit: site.transit,
        rate: site.rate,
        failback_after: site.failback_after,
        rekey_after: site.rekey_after,
        min_cipher: site.min_cipher,
        peers: config.peers.iter().map(peer).collect(),
    }
}

fn peer(peer: &Peer) -> PeerSettings {
    PeerSettings {
        name: peer.name.to_string(),
        routes: peer.routes.clone(),
        learn: peer.learn.clone(),
        preference: peer.preference,
        paths: peer.paths.iter().map(path).collect(),
    }
}

fn path(path: &PeerPath) -> PathSettings {
    PathSettings {
        name: path.name.to_string(),
        endpoint: path.endpoint.to_string(),
        bind: path.bind.clone(),
        proxy: path.proxy.clone(),
        transport: path.transport,
        up: path.rate.up,
        down: path.rate.down,
        channels: path.channels.as_ref().map(|names| names.iter().map(ToString::to_string).collect()),
        metered: path.metered,
    }
}

/// `None` on every site but the authority.
pub fn network(config: &Config) -> Option<NetworkConfig> {
    // Every release can obey every table that a file can describe.
    let requires = Features::default();
    config.table.clone().map(|table| NetworkConfig { policy: config.policy(), table, requires })
}

/// The keys that differ from what the site started with, and that only a start can apply.
pub fn needs_restart(first: &Config, new: &Config) -> Vec<String> {
    let keys = [
        ("site.interface", first.site.interface != new.site.interface),
        ("site.listen", first.site.listen != new.site.listen),
        ("site.workers", first.site.workers != new.site.workers),
        ("site.offload", first.site.offload != new.site.offload),
        ("site.metrics", first.site.metrics != new.site.metrics),
        ("engine.backend", first.engine.backend != new.engine.backend),
        ("engine.provider", first.engine.provider != new.engine.provider),
        ("engine.reserve_cores", first.engine.reserve_cores != new.engine.reserve_cores),
    ];
    keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key.to_owned()).collect()
}

pub fn restart_warning(keys: &[String]) -> String {
    format!("the file is applied, except for what needs a restart: {}", keys.join(", "))
}
