//! Which peer serves an address, and which addresses a peer may use.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::drops::Dropped;

/// What means something only on one host or link, so that no wider route takes it into the tunnel or out of it.
pub const LINK_SCOPED: [IpNet; 9] = {
    const fn v4(a: u8, b: u8, c: u8, d: u8, length: u8) -> IpNet {
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, c, d)), length)
    }
    const fn v6(first: u16, second: u16, last: u16, length: u8) -> IpNet {
        IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, last)), length)
    }
    [
        v4(127, 0, 0, 0, 8),
        v4(224, 0, 0, 0, 24),
        v4(255, 255, 255, 255, 32),
        v6(0, 0, 1, 128),
        v6(0xfe80, 0, 0, 10),
        v6(0xff00, 0, 0, 8),
        // The clouds' metadata, DNS and time services. The second is AWS's, and the third Azure's.
        v4(169, 254, 0, 0, 16),
        v6(0xfd00, 0xec2, 0, 32),
        v4(168, 63, 129, 16, 32),
    ]
};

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
    /// No peer serves a `spared` network, and it is this site's only if `local` says so.
    pub fn new(local: &[IpNet], routes: &[Route], spared: &[IpNet], transit: bool) -> Self {
        let mut networks = JointPrefixMap::<IpNet, Owners>::new();
        for network in local {
            networks.entry(network.trunc()).or_default().local = true;
        }
        let mut routes = routes.to_vec();
        routes.sort_by_key(|route| route.preference);
        for route in routes {
            networks.entry(route.network.trunc()).or_default().peers.push(route.peer);
        }
        for network in spared.iter().map(IpNet::trunc) {
            let local = networks.cover_values(&network).any(|owners| owners.local);
            networks.insert(network, Owners { local, peers: Vec::new() });
        }
        for network in LINK_SCOPED {
            *networks.entry(network).or_default() = Owners { local: local.contains(&network), peers: Vec::new() };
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

    /// The peers that have a route which another has too.
    pub fn sharing_peers(&self) -> impl Iterator<Item = PeerId> {
        self.networks.values().filter(|owners| owners.peers.len() > 1).flat_map(|owners| owners.peers.iter().copied())
    }

    /// Whether `peer` may send a packet with these addresses.
    pub fn admit(&self, peer: PeerId, source: IpAddr, destination: IpAddr) -> Result<(), Dropped> {
        // Only a peer that an answer could go to: a wide route speaks for no narrower one.
        if !self.networks.get_lpm(&source.into()).is_some_and(|(_, owners)| owners.peers.contains(&peer)) {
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
        Routes::new(&["10.9.0.0/16".parse().unwrap()], &peers, &[], transit)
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
        assert_eq!(admit(1, "10.3.0.1"), Err(Dropped::Source), "another peer's network, inside the peer's");
    }

    #[test]
    fn a_default_route_reaches_nothing_that_is_spared() {
        let net = |text: &str| text.parse::<IpNet>().unwrap();
        let route = |network, peer| Route { network: net(network), peer: PeerId(peer), preference: 0 };
        let (lan, listed) = (net("192.168.1.0/24"), net("10.9.1.0/24"));
        let peers = [route("0.0.0.0/0", 1), route("10.2.0.0/16", 2)];
        let hub = Routes::new(&[net("10.9.0.0/16")], &peers, &[lan, listed], true);
        let exit = Routes::new(&[net("0.0.0.0/0")], &peers[1..], &[], false);
        let to = |site: &Routes, destination| site.admit(PeerId(2), ip("10.2.0.9"), ip(destination)).is_ok();
        assert!(to(&hub, "203.0.113.9") && to(&hub, "10.9.1.9") && to(&exit, "203.0.113.9"));
        assert!(!to(&hub, "192.168.1.9"));
        for service in ["169.254.169.254", "168.63.129.16", "127.0.0.1"] {
            assert!(!to(&hub, service) && !to(&exit, service), "{service}");
        }
        assert_eq!(hub.admit(PeerId(1), ip("192.168.1.9"), ip("10.9.0.1")), Err(Dropped::Source));
    }

    #[test]
    fn only_a_transit_site_carries_between_peers() {
        let admit = |transit, destination| routes(transit).admit(PeerId(1), ip("10.4.0.1"), ip(destination));
        assert_eq!((admit(true, "10.3.0.1"), admit(false, "10.3.0.1")), (Ok(()), Err(Dropped::Destination)));
        assert_eq!(admit(true, "10.5.0.1"), Err(Dropped::Destination), "back to the sender");
        assert_eq!(admit(true, "192.0.2.1"), Err(Dropped::Destination));
    }
}
