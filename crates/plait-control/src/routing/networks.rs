//! A set of networks.

use std::{cmp::Reverse, collections::BTreeSet, iter::successors, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Networks(pub BTreeSet<IpNet>);

impl Networks {
    /// The narrowest that holds `network`, which may be the same.
    pub fn narrowest_over(&self, network: impl Into<IpNet>) -> Option<IpNet> {
        let first = Some(network.into().trunc()).filter(|_| !self.0.is_empty());
        successors(first, IpNet::supernet).find(|wider| self.0.contains(wider))
    }

    pub fn covers(&self, network: impl Into<IpNet>) -> bool {
        self.narrowest_over(network).is_some()
    }

    /// Those that `network` holds, itself included.
    pub fn within(&self, network: IpNet) -> impl Iterator<Item = IpNet> {
        self.0.range(network.trunc()..=IpNet::from(network.broadcast())).copied()
    }

    pub fn overlaps(&self, network: IpNet) -> bool {
        self.covers(network) || self.within(network).next().is_some()
    }

    /// Whether `address` is covered just because everything is, and not as part of a network that a peer has.
    pub fn covers_only_by_default(&self, address: IpAddr) -> bool {
        self.narrowest_over(address).is_some_and(|network| is_default(&network))
    }

    /// At most `limit` networks that hold all of these. Those with the longest prefix in common are joined first.
    pub(super) fn summarised(mut self, limit: usize) -> Self {
        while self.0.len() > limit {
            let common = |(one, next): (IpNet, IpNet)| {
                successors(Some(one), IpNet::supernet).find(|wider| wider.contains(&next))
            };
            let mut joints: Vec<_> = self.iter().zip(self.iter().skip(1)).filter_map(common).collect();
            joints.sort_by_key(|joint| Reverse(joint.prefix_len()));
            for joint in joints.into_iter().take(self.0.len() - limit) {
                self.0.extract_if(joint..=IpNet::from(joint.broadcast()), |_| true).for_each(drop);
                self.0.insert(joint);
            }
        }
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = IpNet> + Clone {
        self.0.iter().copied()
    }
}

impl FromIterator<IpNet> for Networks {
    fn from_iter<T: IntoIterator<Item = IpNet>>(networks: T) -> Self {
        Self(networks.into_iter().map(|network| network.trunc()).collect())
    }
}

/// A half counts too, since a pair of them is the usual way to override a default route.
pub(super) fn is_default(network: &IpNet) -> bool {
    network.prefix_len() <= 1
}

/// What is left of `network` without the `holes`.
pub(super) fn subtract(network: IpNet, holes: &Networks) -> Vec<IpNet> {
    match network.subnets(network.prefix_len() + 1) {
        _ if holes.covers(network) => Vec::new(),
        Ok(halves) if holes.overlaps(network) => halves.flat_map(|half| subtract(half, holes)).collect(),
        _ => vec![network],
    }
}
