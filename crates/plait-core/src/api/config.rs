//! What the data plane is told about the site and its peers.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::features::Features;
use crate::{
    policy::{route::RouteConfig, table::Channel},
    units::Rate,
};

pub const MAX_PATHS: usize = 8;

/// What may change about the site while it runs.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SiteConfig {
    pub routing: RouteConfig,
    pub rate: Option<Rate>,
    pub failback_after: Duration,
}

/// A peer, and the ways to reach it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerConfig {
    /// For the log.
    pub name: String,
    /// Whether this site dials. The listener has the dialler's paths, with no endpoint or `bind`. On a direct link,
    /// both ends are listeners.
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
    /// On a direct link: where the peer may be. Nothing is sent to any other host.
    pub punch: Option<Vec<std::net::SocketAddr>>,
}

impl PathConfig {
    /// Whether the channel has lanes on this path.
    pub fn carries(&self, channel: &Channel) -> bool {
        match self.punch {
            // It runs over one path of each site's, and lists what both of those allow.
            Some(_) => self.channels.as_ref().is_some_and(|names| names.contains(&channel.name)),
            None => channel.may_use(&self.name, self.channels.as_deref()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Bind {
    Interface(String),
    Address(std::net::IpAddr),
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl From<&str> for Bind {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Interface(text.into()), Self::Address)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Auto,
    Udp,
    Tcp,
}
