//! plait.toml: its keys and their defaults.
//!
//! `values` reads single values, `check` compares them with each other, and `source` points at the line at fault.

mod check;
pub mod edit;
mod source;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use plait_core::api::{Bind, Transport};
use plait_core::{
    policy::table::{Channel, Table},
    units::Rate,
};
use plait_crypto::Cipher;
use plait_pki::{Credentials, Name, Policy};
use plait_stream::proxy;
use serde::Deserialize;

pub use self::check::no_such;
pub use self::source::{Error, Source};
pub use self::values::{Endpoint, PathRate, Target, parse_address, parse_network, parse_proxy};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A site's file, checked. Relative paths in it have been taken to start from its folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub site: Site,
    pub peers: Vec<Peer>,
    /// The `[[channel]]` tables, which only the authority has.
    pub table: Option<Table>,
    pub engine: plait_crypto::Settings,
    pub services: Vec<Service>,
    pub forwards: Vec<Forward>,
    pub shares: Vec<Share>,
}

impl Config {
    pub fn load(file: &Path) -> Result<Self, Error> {
        Source::read(file)?.config()
    }

    /// Also checks that the file is the one that goes with these keys.
    pub fn load_for(file: &Path, credentials: &Credentials) -> Result<Self, Error> {
        Source::read(file)?.config_for(credentials)
    }

    pub fn peer(&self, name: &str) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.name == *name)
    }

    pub fn channels(&self) -> &[Channel] {
        self.table.as_ref().map_or(&[], Table::channels)
    }

    pub fn policy(&self) -> Policy {
        Policy {
            cert_lifetime: self.site.cert_lifetime,
            renew_grace: self.site.renew_grace,
            channels: self.channels().iter().filter_map(|channel| channel.name.parse().ok()).collect(),
        }
    }
}

/// The `[[proxy]]` tables of a file, which needs no `[site]`.
pub fn load_proxies(file: &Path) -> Result<Vec<proxy::Settings>, Error> {
    Ok(Source::read(file)?.contents()?.proxies)
}

/// All that a file can hold.
pub struct Contents {
    pub config: Option<Config>,
    pub proxies: Vec<proxy::Settings>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    site: Option<Site>,
    peer: Vec<Peer>,
    channel: Vec<Channel>,
    engine: Engine,
    service: Vec<Service>,
    forward: Vec<Forward>,
    share: Vec<Share>,
    proxy: Vec<proxy::Settings>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Site {
    pub name: Name,
    /// Each an address with its network's length.
    #[serde(default, deserialize_with = "values::addresses")]
    pub address: Vec<IpNet>,
    #[serde(default, deserialize_with = "values::networks")]
    pub routes: Vec<IpNet>,
    /// `None` for `interface = false`.
    #[serde(default = "default_interface", deserialize_with = "values::interface")]
    pub interface: Option<String>,
    #[serde(default, deserialize_with = "values::optional_socket")]
    pub listen: Option<SocketAddr>,
    pub endpoint: Option<Endpoint>,
    pub rate: Option<Rate>,
    /// `None` for "auto".
    #[serde(default, deserialize_with = "values::workers")]
    pub workers: Option<usize>,
    #[serde(default = "yes")]
    pub offload: bool,
    #[serde(default = "seconds::<600>", deserialize_with = "values::duration")]
    pub rekey_after: Duration,
    #[serde(default = "seconds::<10>", deserialize_with = "values::duration")]
    pub failback_after: Duration,
    #[serde(default = "default_min_cipher")]
    pub min_cipher: Cipher,
    #[serde(default, deserialize_with = "values::optional_socket")]
    pub metrics: Option<SocketAddr>,
    /// A program and its arguments; empty for none.
    #[serde(default)]
    pub on_change: Vec<String>,
    #[serde(default)]
    pub transit: bool,
    #[serde(default = "days::<90>", deserialize_with = "values::duration")]
    pub cert_lifetime: Duration,
    #[serde(default = "days::<90>", deserialize_with = "values::duration")]
    pub renew_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[peer]]")]
pub struct Peer {
    pub name: Name,
    #[serde(default, deserialize_with = "values::networks")]
    pub routes: Vec<IpNet>,
    #[serde(default, deserialize_with = "values::networks")]
    pub learn: Vec<IpNet>,
    #[serde(default)]
    pub preference: u32,
    /// Empty if the peer dials.
    #[serde(default, rename = "path")]
    pub paths: Vec<PeerPath>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[peer.path]]")]
pub struct PeerPath {
    #[serde(default = "default_path_name")]
    pub name: Name,
    pub endpoint: Endpoint,
    #[serde(default, deserialize_with = "values::bind")]
    pub bind: Option<Bind>,
    /// Always [`Transport::Tcp`] with a `proxy`.
    #[serde(default, deserialize_with = "values::transport")]
    pub transport: Transport,
    #[serde(default)]
    pub rate: PathRate,
    /// `None` for all.
    pub channels: Option<Vec<Name>>,
    #[serde(default)]
    pub metered: bool,
    /// An `http://` URL. It may hold a password, so keep it out of the log.
    #[serde(default, deserialize_with = "values::proxy")]
    pub proxy: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Engine {
    backend: Option<String>,
    provider: Option<String>,
    reserve_cores: u16,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[service]]")]
pub struct Service {
    pub name: Name,
    pub target: proxy::Backend,
    /// `None` for the channel that takes the rest.
    pub channel: Option<Name>,
    #[serde(default)]
    pub allow: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[forward]]")]
pub struct Forward {
    #[serde(deserialize_with = "values::socket")]
    pub listen: SocketAddr,
    pub to: Target,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[share]]")]
pub struct Share {
    pub name: Name,
    pub dir: PathBuf,
    /// `None` for the channel that takes the rest.
    pub channel: Option<Name>,
    #[serde(default)]
    pub read: Vec<Name>,
    #[serde(default)]
    pub write: Vec<Name>,
}

impl File {
    fn finish(mut self, table: Option<Table>, folder: &Path) -> Contents {
        self.proxy.iter_mut().for_each(|proxy| proxy.resolve_paths(folder));
        self.share.iter_mut().for_each(|share| share.dir = folder.join(&share.dir));
        for service in &mut self.service {
            if let proxy::Backend::Unix(path) = &mut service.target {
                *path = folder.join(&*path);
            }
        }
        for path in self.peer.iter_mut().flat_map(|peer| &mut peer.paths).filter(|path| path.proxy.is_some()) {
            path.transport = Transport::Tcp;
        }
        // A bare name is looked up in PATH, as a shell would.
        if let Some(program) = self.site.as_mut().and_then(|site| site.on_change.first_mut())
            && program.contains('/')
        {
            *program = folder.join(&*program).to_string_lossy().into_owned();
        }
        let config = self.site.map(|site| Config {
            site,
            peers: self.peer,
            table,
            engine: self.engine.settings(),
            services: self.service,
            forwards: self.forward,
            shares: self.share,
        });
        Contents { config, proxies: self.proxy }
    }
}

impl Engine {
    fn settings(&self) -> plait_crypto::Settings {
        let backend = self.backend.as_deref().map(str::trim).filter(|name| !name.eq_ignore_ascii_case("auto"));
        plait_crypto::Settings {
            backend: backend.map(str::to_owned),
            provider: self.provider.clone(),
            reserve_cores: self.reserve_cores.into(),
            cache: None,
        }
    }
}

fn default_interface() -> Option<String> {
    Some("plait0".into())
}

fn default_path_name() -> Name {
    "main".parse().expect("it is a name")
}

fn default_min_cipher() -> Cipher {
    Cipher::Aes128Gcm
}

fn yes() -> bool {
    true
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

fn days<const N: u32>() -> Duration {
    DAY * N
}

#[cfg(test)]
mod tests;
