//! What the data plane is told about the site and its peers.

use std::{sync::Arc, time::Duration};

use ipnet::IpNet;
use plait_core::{table::Channel, units::Rate};
use plait_crypto::Engine;
use plait_sys::tun::Tun;
use serde::{Deserialize, Serialize};

pub const MAX_PATHS: usize = 8;
pub const MAX_WORKERS: usize = 32;

/// What is fixed until the next start.
pub struct Setup {
    /// `None` on a site with no interface, which still probes its paths and schedules its streams.
    pub tun: Option<Arc<Tun>>,
    /// The UDP address to listen on. `[::]` takes both families, or IPv4 alone on a host without IPv6.
    pub listen: Option<std::net::SocketAddr>,
    /// From 1 to [`MAX_WORKERS`]; see [`auto_workers`].
    pub workers: usize,
    /// Whether to use UDP offloads.
    pub offload: bool,
    /// The firewall mark of outer packets, by which routing rules keep them out of the tunnel. Needs `NET_ADMIN`.
    pub mark: Option<u32>,
    pub engine: Engine,
}

/// The number of workers for `workers = "auto"`, when Plait may use this many cores.
///
/// One worker is one thread. Several are a dispatcher and two threads each, which pays only with cores to spare.
pub fn auto_workers(cores: usize) -> usize {
    if cores < 6 { 1 } else { (cores / 3).min(8) }
}

/// What may change about the site while it runs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SiteConfig {
    /// The site's own addresses, each as a host route, and the networks behind it.
    pub local: Vec<IpNet>,
    /// Every peer's routes, learnt ones included.
    pub routes: Vec<Route>,
    pub transit: bool,
    pub rate: Option<Rate>,
    pub failback_after: Duration,
}

pub use plait_core::route::{PeerId, Route};

/// A peer, and the ways to reach it.
#[derive(Debug, Clone, PartialEq)]
pub struct PeerConfig {
    /// For the log.
    pub name: String,
    /// Whether this site dials. The listener has the dialler's paths, with no endpoint or `bind`.
    pub dials: bool,
    /// In order of preference; at most [`MAX_PATHS`].
    pub paths: Vec<PathConfig>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PathConfig {
    pub name: String,
    /// On the dialler, the endpoint's present address; `None` while it does not resolve.
    pub endpoint: Option<std::net::SocketAddr>,
    pub bind: Option<Bind>,
    /// [`Transport::Tcp`] on a path through a proxy.
    pub transport: Transport,
    /// The rate at which *this* site may send; `None` is "auto".
    pub rate: Option<Rate>,
    /// The only channels that may use the path; `None` for all.
    pub channels: Option<Vec<String>>,
    pub metered: bool,
}

impl PathConfig {
    /// Whether the channel has lanes on this path.
    pub fn carries(&self, channel: &Channel) -> bool {
        self.channels.as_ref().is_none_or(|names| names.contains(&channel.name))
            && (channel.paths.is_empty() || channel.paths.contains(&self.name))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Bind {
    Interface(String),
    Address(std::net::IpAddr),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Auto,
    Udp,
    Tcp,
}
