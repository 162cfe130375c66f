//! The tables of plait.toml: their keys and defaults.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use plait_control::settings::Proxy;
use plait_core::api::{Bind, Transport};
use plait_core::policy::access::AccessRule;
use plait_core::policy::rule::Rule;
use plait_core::policy::table::{Channel, Multipath, Repair, Table};
use plait_core::policy::translate::Mapping;
use plait_core::units::{self, Rate, seconds};
use plait_crypto::Cipher;
use plait_pki::{Name, Policy};
use plait_stream::proxy;
use serde::{Deserialize, Serialize};

use super::route::ListedRoute;
use super::values::{self, Endpoint, Grantee, PathRate, Target};

const NINETY_DAYS: u64 = 90 * 24 * 60 * 60;

/// A site's file, checked. Relative paths in it have been taken to start from its folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub site: SiteSection,
    pub peers: Vec<Peer>,
    /// The `[[channel]]` tables, which only the authority has.
    pub table: Option<Table>,
    pub access: Vec<AccessRule>,
    pub engine: plait_crypto::Settings,
    pub services: Vec<Service>,
    pub forwards: Vec<Forward>,
    pub shares: Vec<Share>,
}

impl Config {
    pub fn peer(&self, name: &str) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.name == *name)
    }

    pub fn channels(&self) -> &[Channel] {
        self.table.as_ref().map_or(&[], Table::channels)
    }

    /// Whoever may use a service, a share or a speed test here.
    pub fn grantees(&self) -> impl Iterator<Item = &Grantee> {
        let shares = self.shares.iter().flat_map(|share| share.read.iter().chain(&share.write));
        self.services.iter().flat_map(|service| &service.allow).chain(shares).chain(&self.site.speedtest)
    }

    pub fn policy(&self) -> Policy {
        Policy {
            cert_lifetime: self.site.cert_lifetime,
            renew_grace: self.site.renew_grace,
            channels: self.channels().iter().filter_map(|channel| channel.name.parse().ok()).collect(),
        }
    }
}

/// All that a file can hold.
#[derive(Default)]
pub struct Contents {
    pub config: Option<Config>,
    pub proxies: Vec<proxy::Settings>,
    pub engine: plait_crypto::Settings,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub site: Option<SiteSection>,
    pub peer: Vec<Peer>,
    pub channel: Vec<ChannelSection>,
    pub access: Vec<AccessRule>,
    pub engine: EngineSection,
    pub service: Vec<Service>,
    pub forward: Vec<Forward>,
    pub share: Vec<Share>,
    pub proxy: Vec<proxy::Settings>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteSection {
    pub name: Name,
    /// Each an address with its network's length.
    #[serde(default, deserialize_with = "values::addresses")]
    pub address: Vec<IpNet>,
    #[serde(default, rename = "routes")]
    pub listed: Vec<ListedRoute>,
    /// The two parts of `listed`.
    #[serde(skip)]
    pub routes: Vec<IpNet>,
    #[serde(skip)]
    pub mappings: Vec<Mapping>,
    /// Networks that never go through the tunnel. `None` if the file does not say.
    #[serde(default, deserialize_with = "values::optional_networks")]
    pub outside: Option<Vec<IpNet>>,
    /// `None` for `interface = false`.
    #[serde(default = "values::default_interface", deserialize_with = "values::interface")]
    pub interface: Option<String>,
    #[serde(default, deserialize_with = "values::optional_socket")]
    pub listen: Option<SocketAddr>,
    #[serde(default, deserialize_with = "values::endpoints")]
    pub endpoint: Vec<Endpoint>,
    #[serde(default)]
    pub managed: bool,
    #[serde(default)]
    pub tags: BTreeSet<Name>,
    pub rate: Option<Rate>,
    /// `None` for "auto".
    #[serde(default, deserialize_with = "values::workers")]
    pub workers: Option<usize>,
    #[serde(default = "yes")]
    pub offload: bool,
    #[serde(default = "seconds::<600>", deserialize_with = "units::deserialize_span")]
    pub rekey_after: Duration,
    #[serde(default = "seconds::<10>", deserialize_with = "units::deserialize_span")]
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
    /// On the authority, for the network. A member can only say no.
    pub mesh: Option<bool>,
    /// The peers that may run a speed test on any channel.
    #[serde(default)]
    pub speedtest: Vec<Grantee>,
    #[serde(default = "seconds::<NINETY_DAYS>", deserialize_with = "units::deserialize_span")]
    pub cert_lifetime: Duration,
    #[serde(default = "seconds::<NINETY_DAYS>", deserialize_with = "units::deserialize_span")]
    pub renew_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[peer]]")]
pub struct Peer {
    pub name: Name,
    #[serde(default, rename = "routes")]
    pub listed: Vec<ListedRoute>,
    /// The two parts of `listed`.
    #[serde(skip)]
    pub routes: Vec<IpNet>,
    #[serde(skip)]
    pub mappings: Vec<Mapping>,
    #[serde(default, deserialize_with = "values::networks")]
    pub learn: Vec<IpNet>,
    #[serde(default, deserialize_with = "values::networks")]
    pub permit: Vec<IpNet>,
    /// On the authority: whether it is a further hub, and where members reach it.
    #[serde(default)]
    pub hub: bool,
    #[serde(default, deserialize_with = "values::endpoints")]
    pub endpoint: Vec<Endpoint>,
    #[serde(default)]
    pub preference: u32,
    #[serde(default)]
    pub tags: BTreeSet<Name>,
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
    pub proxy: Option<Proxy>,
}

/// A `[[channel]]` as the file writes it. Unlike a [`Channel`] on the wire, it may have no unknown key.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [[channel]]")]
pub struct ChannelSection {
    pub name: Option<Name>,
    cipher: Option<Cipher>,
    priority: Option<u8>,
    #[serde(rename = "match")]
    rules: Vec<Rule>,
    min_rate: Option<units::Share>,
    max_rate: Option<units::Share>,
    priority_rate: Option<units::Share>,
    weight: Option<u32>,
    paths: Vec<Name>,
    multipath: Option<Multipath>,
    lanes: Option<u8>,
    dscp: Option<u8>,
    repair: Option<Repair>,
    demote_after: Option<units::Size>,
}

impl From<ChannelSection> for Channel {
    fn from(section: ChannelSection) -> Self {
        let default = Self::default();
        Self {
            name: section.name.map_or(default.name, |name| name.to_string()),
            cipher: section.cipher.unwrap_or(default.cipher),
            priority: section.priority.unwrap_or(default.priority),
            rules: section.rules,
            min_rate: section.min_rate,
            max_rate: section.max_rate,
            priority_rate: section.priority_rate,
            weight: section.weight.unwrap_or(default.weight),
            paths: section.paths.iter().map(Name::to_string).collect(),
            multipath: section.multipath.unwrap_or(default.multipath),
            lanes: section.lanes.unwrap_or(default.lanes),
            dscp: section.dscp,
            repair: section.repair.unwrap_or(default.repair),
            demote_after: section.demote_after,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EngineSection {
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
    pub allow: Vec<Grantee>,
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
    pub read: Vec<Grantee>,
    #[serde(default)]
    pub write: Vec<Grantee>,
}

impl Peer {
    /// One that the file does not list.
    pub fn unlisted(name: Name, routes: Vec<IpNet>, preference: u32, tags: BTreeSet<Name>) -> Self {
        let (listed, mappings, learn, permit, endpoint, paths) = Default::default();
        Self { name, listed, routes, mappings, learn, permit, hub: false, endpoint, preference, tags, paths }
    }
}

impl File {
    pub fn split_routes(&mut self) {
        self.site.iter_mut().for_each(|site| (site.routes, site.mappings) = ListedRoute::split(&site.listed));
        self.peer.iter_mut().for_each(|peer| (peer.routes, peer.mappings) = ListedRoute::split(&peer.listed));
    }

    pub fn finish(mut self, table: Option<Table>, folder: &Path) -> Contents {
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
            access: self.access,
            engine: self.engine.settings(),
            services: self.service,
            forwards: self.forward,
            shares: self.share,
        });
        Contents { config, proxies: self.proxy, engine: self.engine.settings() }
    }
}

impl EngineSection {
    pub fn settings(&self) -> plait_crypto::Settings {
        let backend = self.backend.as_deref().map(str::trim).filter(|name| !name.eq_ignore_ascii_case("auto"));
        plait_crypto::Settings {
            backend: backend.map(str::to_owned),
            provider: self.provider.clone(),
            reserve_cores: self.reserve_cores.into(),
            cache: None,
        }
    }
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
