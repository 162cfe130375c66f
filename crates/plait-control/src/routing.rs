//! Which routes a site takes from its peers, and which of them the kernel should have.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
};

use ipnet::{IpNet, Ipv4Net};

use crate::settings::{PeerSettings, Settings};

/// Clouds keep their metadata and time services here.
const LINK_LOCAL: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16));

/// The routes that the control plane wants, at one moment.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Routing {
    /// The site's own addresses and networks.
    pub local: Vec<IpNet>,
    pub peers: BTreeMap<String, PeerRouting>,
    /// Where this site sends outer packets.
    pub endpoints: BTreeSet<SocketAddr>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerRouting {
    pub up: bool,
    pub routes: Vec<IpNet>,
    pub learned: Vec<IpNet>,
}

/// What belongs in Plait's routing table, which the kernel consults before the main one.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The peers' networks, and whether some peer that is up serves each.
    pub tunnelled: BTreeMap<IpNet, bool>,
    /// Networks inside those that are the site's own, and stay with the main table.
    pub excluded: BTreeSet<IpNet>,
    /// The endpoints that a peer's route covers.
    pub endpoints: BTreeSet<SocketAddr>,
    /// A peer that takes all traffic is down, and could never be found again if DNS were unreachable too.
    pub bypass_dns: bool,
    pub warnings: Vec<String>,
}

impl Routing {
    /// `attached` are the addresses of the host's other interfaces, each with its network's length.
    pub fn plan(&self, attached: &[IpNet]) -> Plan {
        let mut plan = Plan::default();
        for (name, peer) in &self.peers {
            let stated = peer.routes.iter().map(|route| (route.trunc(), true));
            for (route, stated) in stated.chain(peer.learned.iter().map(|route| (*route, false))) {
                let lan = attached.iter().find(|lan| lan.contains(&route));
                // The file may mean a part of a wide, flat network, but never the part that this host is in.
                let refused = lan.is_some_and(|lan| !stated || route.contains(&lan.addr()));
                if !refused {
                    *plan.tunnelled.entry(route).or_default() |= peer.up;
                }
                if let Some(lan) = lan.filter(|_| refused || route.prefix_len() < route.max_prefix_len()) {
                    let fate = if refused { "is not installed, because it would capture" } else { "captures part of" };
                    let lan = lan.trunc();
                    plan.warnings.push(format!(
                        "the route {route} of peer {name} {fate} this host's own network {lan}; renumber one of the two"
                    ));
                }
                plan.bypass_dns |= route.prefix_len() <= 1 && !peer.up;
            }
        }
        let covered = |network: IpNet| {
            std::iter::successors(Some(network), IpNet::supernet).any(|wider| plan.tunnelled.contains_key(&wider))
        };
        let own = self.local.iter().chain(attached).chain([&LINK_LOCAL]).map(IpNet::trunc);
        plan.excluded = own.filter(|network| covered(*network)).collect();
        plan.endpoints = self.endpoints.iter().copied().filter(|endpoint| covered(endpoint.ip().into())).collect();
        plan.tunnelled.retain(|network, _| !plan.excluded.contains(network));
        plan
    }
}

/// The announced routes that `peer` may have: those inside its `learn` that take nothing from this site or another peer.
///
/// A route equal to another peer's is kept, and stands by for it.
pub(crate) fn learn(announced: &[IpNet], peer: &PeerSettings, settings: &Settings) -> Vec<IpNet> {
    let others = || settings.peers.iter().filter(|other| other.name != peer.name).flat_map(|other| &other.routes);
    let taken = announced.iter().map(IpNet::trunc).filter(|route| {
        peer.learn.iter().any(|range| range.contains(route))
            && !peer.routes.contains(route)
            && !settings.local.iter().any(|own| own.contains(route))
            && !others().any(|other| other.contains(route) && other != route && other.prefix_len() > 0)
    });
    taken.collect::<BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use plait_crypto::Cipher;

    use super::*;

    fn nets<T: FromIterator<IpNet>>(text: &str) -> T {
        text.split_whitespace().map(|network| network.parse().unwrap()).collect()
    }

    fn routing(routes: &str, learned: &str, up: bool) -> Routing {
        let peer = PeerRouting { up, routes: nets(routes), learned: nets(learned) };
        let endpoints = ["192.0.2.1:7443".parse().unwrap()].into();
        Routing { local: nets("10.9.0.0/16"), peers: [("hub".to_owned(), peer)].into(), endpoints }
    }

    #[test]
    fn a_route_to_everything_spares_the_sites_own_networks_and_the_endpoint() {
        let plan = routing("0.0.0.0/0", "", true).plan(&nets::<Vec<_>>("192.168.1.0/24 fd00::/64"));
        assert_eq!(plan.excluded, nets("10.9.0.0/16 169.254.0.0/16 192.168.1.0/24"));
        assert_eq!((plan.endpoints.len(), plan.bypass_dns), (1, false));
        assert!(routing("0.0.0.0/0", "", false).plan(&[]).bypass_dns);
        let narrow = routing("10.20.0.0/16", "", false).plan(&[]);
        assert_eq!((narrow.excluded.len(), narrow.endpoints.len(), narrow.bypass_dns), (0, 0, false));
    }

    #[test]
    fn no_route_captures_the_part_of_a_lan_that_this_host_is_in() {
        let stated = "192.168.1.0/24 192.168.1.0/25 192.168.1.128/26 192.168.1.7/32";
        let plan = routing(stated, "192.168.1.192/26", true).plan(&nets::<Vec<_>>("192.168.1.1/24"));
        assert_eq!(plan.tunnelled.into_keys().collect::<Vec<_>>(), nets::<Vec<_>>("192.168.1.7/32 192.168.1.128/26"));
        let refusals: Vec<_> = plan.warnings.iter().map(|warning| warning.contains("not installed")).collect();
        assert_eq!(refusals, [true, true, false, true]);
    }

    #[test]
    fn an_announcement_takes_nothing_that_is_anothers() {
        let hub = PeerSettings { name: "hub".into(), learn: nets("10.0.0.0/8"), ..PeerSettings::default() };
        let direct = PeerSettings { name: "south".into(), routes: nets("10.2.0.0/16"), ..PeerSettings::default() };
        let settings = Settings {
            local: nets("10.1.0.0/16"),
            outside: Vec::new(),
            transit: false,
            rate: None,
            failback_after: Default::default(),
            rekey_after: Default::default(),
            min_cipher: Cipher::Aes128Gcm,
            peers: vec![hub.clone(), direct],
        };
        let announced: Vec<_> = nets("10.1.0.0/16 10.1.2.0/24 10.2.0.0/16 10.2.3.0/24 10.3.0.1/16 8.0.0.0/6 0.0.0.0/0");
        assert_eq!(learn(&announced, &hub, &settings), nets::<Vec<_>>("10.2.0.0/16 10.3.0.0/16"));
    }
}
