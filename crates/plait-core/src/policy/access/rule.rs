//! One `[[access]]` table: who may open a connection to whom, and for which services.

use std::{fmt, net::IpAddr, ops::RangeInclusive, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    policy::rule::Rule,
    units::{Invalid, serde_as_text},
};

/// Allows a connection from any of `from`, to any of `to`, for any of `allow`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[access]]")]
pub struct AccessRule {
    pub from: Vec<Selector>,
    pub to: Vec<Selector>,
    pub allow: Vec<Service>,
}

/// One end of a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Selector {
    Any,
    /// The site's addresses and networks, less any narrower network of another site's.
    Site(String),
    /// The same, of every site that has the tag.
    Tag(String),
    Network(IpNet),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Service {
    /// `None` for all. ICMP stands for ICMPv6 too.
    pub protocol: Option<u8>,
    /// The ports that may be connected to; `None` for all.
    pub ports: Option<RangeInclusive<u16>>,
}

impl fmt::Display for AccessRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn list(terms: &[impl ToString]) -> String {
            terms.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        }
        write!(f, "from {} to {} allow {}", list(&self.from), list(&self.to), list(&self.allow))
    }
}

fn is_any(text: &str) -> bool {
    text == "*" || text.eq_ignore_ascii_case("any")
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let named = text.split_once(':').map(|(kind, name)| (kind.trim().to_ascii_lowercase(), name.trim()));
        match named.as_ref().filter(|(_, name)| !name.is_empty()).map(|(kind, name)| (kind.as_str(), *name)) {
            Some(("site", name)) => return Ok(Self::Site(name.into())),
            Some(("tag", name)) => return Ok(Self::Tag(name.into())),
            _ if is_any(text) => return Ok(Self::Any),
            _ => {}
        }
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if network == network.trunc() => Ok(Self::Network(network)),
            Ok(_) => Err(Invalid::new(text, "a network: it has host bits set, so write the network or the host alone")),
            Err(_) => Err(Invalid::new(text, "\"site:NAME\", \"tag:NAME\", an address, a network or \"any\"")),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Site(name) => write!(f, "site:{name}"),
            Self::Tag(name) => write!(f, "tag:{name}"),
            Self::Network(network) => network.fmt(f),
        }
    }
}

impl FromStr for Service {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        const FORMS: &str = "a service such as \"tcp/5432\", \"udp/5000-5100\", \"tcp\", \"icmp\", \"proto/47\" or \"any\"; \
             ports go from 1 to 65535";
        match text.parse::<Rule>() {
            _ if is_any(text.trim()) => Ok(Self { protocol: None, ports: None }),
            Ok(Rule { protocol, ports, networks, dscp: None }) if networks.is_empty() => Ok(Self { protocol, ports }),
            _ => Err(Invalid::new(text, FORMS)),
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            None => f.write_str("any"),
            protocol => Rule { protocol, ports: self.ports.clone(), ..Rule::default() }.fmt(f),
        }
    }
}

serde_as_text!(Selector);
serde_as_text!(Service);
