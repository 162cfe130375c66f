//! One of a site's routes as the file and the command line write it: `NET`, or `NET=REAL`.

use std::{fmt, str::FromStr};

use ipnet::IpNet;
use plait_core::policy::translate::Mapping;

use super::values::parse_network;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedRoute {
    /// As other sites know it.
    pub network: IpNet,
    pub mapping: Option<Mapping>,
}

impl ListedRoute {
    /// Each network, with its mapping if it has one.
    pub fn join(networks: impl IntoIterator<Item = IpNet>, mappings: &[Mapping]) -> Vec<Self> {
        let listed = |network| Self { network, mapping: mappings.iter().find(|it| it.network == network).copied() };
        networks.into_iter().map(listed).collect()
    }

    pub fn split(listed: &[Self]) -> (Vec<IpNet>, Vec<Mapping>) {
        (listed.iter().map(|route| route.network).collect(), listed.iter().filter_map(|route| route.mapping).collect())
    }

    /// The addresses that its hosts have.
    pub fn real(&self) -> IpNet {
        self.mapping.map_or(self.network, |mapping| mapping.real)
    }
}

impl FromStr for ListedRoute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (network, real) = text.split_once('=').map_or((text, None), |(network, real)| (network, Some(real)));
        let network = parse_network(network)?;
        let mapping = real.map(|real| Mapping::new(network, parse_network(real)?)).transpose()?;
        Ok(Self { network, mapping })
    }
}

plait_core::deserialize_from_str!(ListedRoute);

impl fmt::Display for ListedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mapping {
            Some(mapping) => mapping.fmt(f),
            None => self.network.fmt(f),
        }
    }
}

/// A default route holds only what no other claims, so it is in the way of none.
pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.prefix_len() > 0 && other.prefix_len() > 0 && (one.contains(&other) || other.contains(&one))
}
