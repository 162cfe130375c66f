//! The routes that the data plane goes by.

use std::{collections::BTreeSet, mem, net::IpAddr};

use ipnet::IpNet;
use plait_core::{
    api::{Command, SiteConfig},
    policy::route::{Route, RouteConfig, RouteKind},
};

use super::{Node, Now, io::Output, peer::Peer};

/// Of the peers that have one network, the first in this order that is up serves it.
#[derive(Clone, Copy)]
enum Tier {
    Stated,
    Direct,
    Learned,
    /// From a hub that has been out of reach, and has not been heard since.
    Unconfirmed,
    Ending,
    /// The hub has said that it cannot reach the network.
    Lost,
    Permitted,
}

/// What the host has, beside Plait's own routes.
#[derive(Default, PartialEq)]
pub struct HostRoutes {
    /// The networks that it keeps out of the tunnel, though a peer's route covers them.
    pub spared: Vec<IpNet>,
    /// A routing daemon's routes into the tunnel, each with its gateway, best first.
    pub next_hops: Vec<(IpNet, IpAddr)>,
}

impl Node {
    pub fn handle_host_routes(&mut self, host: HostRoutes, now: Now) {
        self.site.now = now;
        self.site.preferences_changed |= host != self.host;
        self.host = host;
        self.advance_site();
    }

    pub(super) fn advance_routes(&mut self) {
        let routes_changed = mem::take(&mut self.site.routes_changed);
        if mem::take(&mut self.site.preferences_changed) || routes_changed {
            let (rate, failback_after) = (self.site.settings.rate, self.site.settings.failback_after);
            self.site.command(Command::SetSite(SiteConfig { routing: self.route_config(), rate, failback_after }));
        }
        if routes_changed {
            self.site.output(Output::Routing);
            let departs = self.follower.has_taken_back() || !self.unfollowed().is_empty();
            if mem::replace(&mut self.site.state.departs, departs) != departs {
                self.advance_all();
            }
        }
    }

    fn route_config(&self) -> RouteConfig {
        let (settings, authority) = (&self.site.settings, self.credentials().authority());
        // Every site puts the hubs in the same order, so both directions of a connection cross the same one.
        let mut peers: Vec<_> = self.peers.values().filter(|peer| peer.direct.is_none()).collect();
        peers.sort_by_key(|peer| (peer.settings.preference, peer.name() != authority.as_str(), peer.name()));
        let mut routes = Vec::new();
        let mut add = |peer: &Peer, network: &IpNet, tier: Tier, kind| {
            routes.push(Route { network: *network, peer: peer.id, preference: tier as u32, kind });
        };
        for peer in &peers {
            let stated = peer.settings.routes.iter().chain(&peer.settings.shared);
            stated.for_each(|network| add(peer, network, Tier::Stated, RouteKind::Stated));
            peer.settings.permit.iter().for_each(|network| add(peer, network, Tier::Permitted, RouteKind::Permitted));
            for network in &peer.learned {
                let tier = match peer.lost.contains(network) {
                    _ if peer.is_unconfirmed => Tier::Unconfirmed,
                    true => Tier::Lost,
                    false => Tier::Learned,
                };
                let is_useless = settings.is_hub && matches!(tier, Tier::Lost);
                add(peer, network, tier, if is_useless { RouteKind::Lost } else { RouteKind::Learned });
            }
        }
        let mut meshed = Vec::new();
        for (network, link) in self.meshed() {
            meshed.push(network);
            if let Some(peer) = link {
                let tier =
                    if peer.direct.as_ref().is_some_and(|it| it.is_ending()) { Tier::Ending } else { Tier::Direct };
                add(peer, &network, tier, RouteKind::Direct);
            }
        }
        let own = self.credentials().directory().get(self.site.name()).filter(|_| !meshed.is_empty());
        meshed.extend(own.into_iter().flat_map(|own| own.networks()));
        RouteConfig {
            local: settings.local.clone(),
            spared: self.host.spared.clone(),
            routes,
            transit: settings.transit,
            hubs: peers.iter().filter(|peer| settings.is_hub && peer.settings.is_hub).map(|peer| peer.id).collect(),
            meshed,
            next_hops: self.host.next_hops.clone(),
            mappings: settings.mappings.clone(),
        }
    }

    /// The networks that a direct link may carry, each with its link if there is one. A hub has them all
    /// too, so a direct link brings no route and no source that this site did not have.
    pub(super) fn meshed(&self) -> impl Iterator<Item = (IpNet, Option<&Peer>)> {
        let hubs = self.peers.values().filter(|peer| peer.settings.is_hub && !self.mesh.owners.is_empty());
        let learned: BTreeSet<_> = hubs.flat_map(|hub| hub.learned.iter().chain(&hub.settings.routes)).collect();
        let meshed = self.mesh.owners.iter().filter(move |(network, _)| learned.contains(network));
        meshed.map(|(network, name)| (*network, self.mesh.links.get(name).and_then(|id| self.peers.get(id))))
    }
}
