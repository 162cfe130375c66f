//! Access rules: which connections may be opened through the tunnel.
//!
//! ```text
//! packet -> Gate -------> Firewall ---------> flows ------> AccessPolicy
//!           one thread's  one for the site,   who opened    asked once for each flow,
//!           cache         behind a lock       what          and again after a change
//! ```
//!
//! Nothing here knows of channels, and a packet is judged alike whether it enters or leaves. So a hub, which sees
//! it twice, finds the flow that it has just made.

mod firewall;
mod flows;
mod gate;
mod handover;
mod lookup;
mod packet;
mod refusals;
mod rule;
mod shares;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::{
    firewall::{Direction, Firewall, Verdict},
    flows::{MAX_PEER_FLOWS, MAX_SITE_FLOWS},
    gate::Gate,
    lookup::AccessPolicy,
    rule::{AccessRule, Selector, Service},
};

/// The most rules in a network, and the most selectors and services in all of them.
pub const MAX_RULES: usize = 4096;
pub const MAX_TERMS: usize = 65_536;

/// What `site:` and `tag:` go by.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SiteNetworks {
    pub name: String,
    pub tags: Vec<String>,
    /// Its addresses, as host routes, and the networks behind it.
    pub networks: Vec<IpNet>,
}

/// What the rules say of a new connection.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Access {
    #[default]
    NoRules,
    /// By the first rule that does. They count from 1.
    Allowed {
        rule: usize,
        text: String,
    },
    Refused,
}

#[cfg(test)]
mod model;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
