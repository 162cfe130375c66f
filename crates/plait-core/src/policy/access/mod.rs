//! Access rules: which connections may be opened through the tunnel.

mod rule;

use ipnet::IpNet;

pub use self::rule::{AccessRule, Selector, Service};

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

/// The rules, ready to be looked up. Whatever they do not allow is refused, even if there are none.
#[derive(Debug)]
pub struct AccessPolicy {
    pub rules: Vec<AccessRule>,
    pub sites: Vec<SiteNetworks>,
}

impl AccessPolicy {
    pub fn new(rules: &[AccessRule], sites: &[SiteNetworks]) -> Self {
        Self { rules: rules.to_vec(), sites: sites.to_vec() }
    }
}
