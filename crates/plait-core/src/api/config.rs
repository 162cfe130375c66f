//! What the data plane is told about the site and its peers.

use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::features::Features;
use crate::{
    policy::{route::Route, table::Channel},
    units::Rate,
};

pub const MAX_PATHS: usize = 8;

/// What may change about the site while it runs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SiteConfig {
    /// The site's own addresses, each as a host route, and the networks behind it.
    pub local: Vec<IpNet>,
    /// Networks that the host keeps out of the tunnel, though a peer's route covers them.
    pub spared: Vec<IpNet>,
    /// Every peer's routes, learnt ones included.
    pub routes: Vec<Route>,
    pub transit: bool,
    pub rate: Option<Rate>,
    pub failback_after: Duration,
}

/// A peer, and the ways to reach it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerConfig {
    /// For the log.
    pub name: String,
    /// Whether this site dials. The listener has the dialler's paths, with no endpoint or `bind`.
    pub dials: bool,
    /// In order of preference; at most [`MAX_PATHS`].
    pub paths: Vec<PathConfig>,
    /// Those that both sites have. They must be set before the keys of the link that they were learnt on.
    pub features: Features,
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
        channel.may_use(&self.name, self.channels.as_deref())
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
