//! Which peer serves an address, and which addresses a peer may use.

use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::drops::Dropped;

/// A peer, for as long as the site runs. The control plane picks the numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub network: IpNet,
    pub peer: PeerId,
    /// Of the peers with one route, the lowest that is up serves it.
    pub preference: u32,
}

#[derive(Default)]
pub struct Routes {
    networks: JointPrefixMap<IpNet, Owners>,
    transit: bool,
}

#[derive(Default)]
struct Owners {
    local: bool,
    /// In order of preference.
    peers: Vec<PeerId>,
}

impl Routes {
    pub fn new(local: &[IpNet], routes: &[Route], transit: bool) -> Self {
        let mut networks = JointPrefixMap::<IpNet, Owners>::new();
        for network in local {
            networks.entry(network.trunc()).or_default().local = true;
        }
        let mut routes = routes.to_vec();
        routes.sort_by_key(|route| route.preference);
        for route in routes {
            networks.entry(route.network.trunc()).or_default().peers.push(route.peer);
        }
        Self { networks, transit }
    }

    /// The longest route to `destination` and the peer that serves it: the first that is up, or else the first.
    pub fn lookup(&self, destination: IpAddr, is_up: impl Fn(PeerId) -> bool) -> Option<(IpNet, PeerId)> {
        let (network, owners) = self.networks.get_lpm(&destination.into())?;
        let peer = match owners.peers[..] {
            [only] => only,
            _ => *owners.peers.iter().find(|peer| is_up(**peer)).or(owners.peers.first())?,
        };
        Some((network, peer))
    }

    /// Whether `peer` may send a packet with these addresses.
    pub fn admit(&self, peer: PeerId, source: IpAddr, destination: IpAddr) -> Result<(), Dropped> {
        // From the widest network to the narrowest: a peer's wide route does not let it speak for this site's own.
        let owned = self
            .networks
            .cover_values(&source.into())
            .fold(false, |owned, owners| owners.peers.contains(&peer) || (owned && !owners.local));
        if !owned {
            return Err(Dropped::Source);
        }
        if self.speaks_for(destination, peer) { Ok(()) } else { Err(Dropped::Destination) }
    }

    /// Whether, in traffic with `peer`, `address` is at this site's end.
    pub fn speaks_for(&self, address: IpAddr, peer: PeerId) -> bool {
        self.networks.get_lpm(&address.into()).is_some_and(|(_, owners)| {
            owners.local || (self.transit && owners.peers.iter().any(|other| *other != peer))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes(transit: bool) -> Routes {
        let route = |network: &str, peer, preference| Route {
            network: network.parse().unwrap(),
            peer: PeerId(peer),
            preference,
        };
        let peers = [route("10.0.0.0/8", 1, 0), route("10.3.0.0/16", 3, 1), route("10.3.0.0/16", 2, 0)];
        Routes::new(&["10.9.0.0/16".parse().unwrap()], &peers, transit)
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn the_longest_route_and_then_the_preferred_peer_that_is_up() {
        let serves =
            |address, up: &[u32]| routes(false).lookup(ip(address), |peer| up.contains(&peer.0)).map(|found| found.1.0);
        assert_eq!(serves("10.3.0.1", &[1, 2, 3]), Some(2));
        assert_eq!(serves("10.3.0.1", &[1, 3]), Some(3));
        assert_eq!(serves("10.3.0.1", &[1]), Some(2), "never the peer of a wider route");
        assert_eq!(serves("10.4.0.1", &[]), Some(1));
        assert_eq!((serves("10.9.0.1", &[1]), serves("fd00::1", &[1])), (None, None));
    }

    #[test]
    fn a_peer_speaks_only_for_its_own_routes() {
        let admit = |peer, source| routes(false).admit(PeerId(peer), ip(source), ip("10.9.0.1"));
        assert_eq!((admit(2, "10.3.0.1"), admit(3, "10.3.0.1"), admit(1, "10.4.0.1")), (Ok(()), Ok(()), Ok(())));
        assert_eq!(admit(2, "10.4.0.1"), Err(Dropped::Source));
        assert_eq!(admit(1, "10.9.0.2"), Err(Dropped::Source), "this site's own network, inside the peer's");
    }

    #[test]
    fn only_a_transit_site_carries_between_peers() {
        let admit = |transit, destination| routes(transit).admit(PeerId(1), ip("10.4.0.1"), ip(destination));
        assert_eq!((admit(true, "10.3.0.1"), admit(false, "10.3.0.1")), (Ok(()), Err(Dropped::Destination)));
        assert_eq!(admit(true, "10.5.0.1"), Err(Dropped::Destination), "back to the sender");
        assert_eq!(admit(true, "192.0.2.1"), Err(Dropped::Destination));
    }
}
