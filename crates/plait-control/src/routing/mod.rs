//! Which routes a site takes from its peers, and which of them the kernel should have.
//!
//! A network that was given to the tunnel leaves by no other way. [`Guards`] remembers those networks, and makes the
//! [`Plan`] for the kernel from them, from the [`Routing`] of the moment and from the host's interfaces.

mod guards;
mod networks;
mod plan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use ipnet::IpNet;
use plait_core::api::Bind;

pub use self::{guards::Guards, networks::Networks, plan::Plan};
use crate::settings::{PeerSettings, Settings, Unconfirmed};

/// The routes that the control plane wants, at one moment.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Routing {
    /// For its interface.
    pub addresses: Vec<IpNet>,
    pub unconfirmed: Unconfirmed,
    /// The site's own addresses and networks.
    pub local: Vec<IpNet>,
    /// `None` if the file does not say.
    pub outside: Option<Vec<IpNet>>,
    pub peers: BTreeMap<String, PeerRouting>,
    /// The learnt networks that a direct link serves, whatever becomes of the hubs.
    pub direct: BTreeSet<IpNet>,
    /// What the operator has left to a routing daemon.
    pub permitted: Vec<IpNet>,
    /// Where this site sends outer packets.
    pub endpoints: BTreeSet<SocketAddr>,
    /// What its paths are bound to.
    pub binds: Vec<Bind>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PeerRouting {
    pub up: bool,
    pub routes: Vec<IpNet>,
    pub learned: Vec<IpNet>,
    /// On a hub: the learnt networks that the peer cannot reach now.
    pub lost: BTreeSet<IpNet>,
}

impl Routing {
    /// With every peer down, and no name looked up.
    pub fn at_rest(settings: &Settings, learned: &BTreeMap<String, Vec<IpNet>>) -> Self {
        let describe = |peer: &PeerSettings| {
            let learned = learn(learned.get(&peer.name).map_or(&[], Vec::as_slice), peer, settings);
            (peer.name.clone(), PeerRouting { up: false, routes: peer.routes.clone(), learned, lost: BTreeSet::new() })
        };
        let paths = || settings.peers.iter().flat_map(|peer| &peer.paths);
        Self {
            addresses: settings.addresses.clone(),
            unconfirmed: settings.unconfirmed.clone(),
            local: settings.local_and_real(),
            direct: BTreeSet::new(),
            permitted: settings.permitted(),
            outside: settings.outside.clone(),
            peers: settings.peers.iter().map(describe).collect(),
            endpoints: paths().filter_map(|path| path.first_hop().parse().ok()).collect(),
            binds: settings.binds(),
        }
    }

    /// Every peer's routes, learnt ones included.
    pub fn networks(&self) -> Networks {
        self.peers.values().flat_map(|peer| peer.routes.iter().chain(&peer.learned)).copied().collect()
    }
}

/// The announced routes that `peer` may have: those inside its `learn` that take nothing from this site or another peer.
///
/// A route equal to another peer's is kept, and stands by for it. One hub takes those from another without a `learn`.
/// A network that the directory lists may also lie in a hub's wide route, for every hub is a way to it.
pub(crate) fn learn(announced: &[IpNet], peer: &PeerSettings, settings: &Settings) -> Vec<IpNet> {
    if announced.is_empty() {
        return Vec::new();
    }
    let routes_of = |with_hubs: bool| -> Networks {
        let others = settings.peers.iter().filter(|other| other.name != peer.name && (with_hubs || !other.is_hub));
        others.flat_map(|other| &other.routes).filter(|other| other.prefix_len() > 0).copied().collect()
    };
    let (others, members) = (routes_of(true), routes_of(false));
    let [allowed, stated, own] =
        [&peer.learn, &peer.routes, &settings.local_and_real()].map(|all| Networks::from_iter(all.clone()));
    let reals: Networks = settings.mappings.iter().map(|mapping| mapping.real).collect();
    let is_free = |route: IpNet| !own.covers(route) && !route.supernet().is_some_and(|wider| others.covers(wider));
    // With a mesh, a hub must not draw a member's traffic off its direct link by announcing parts of its network.
    let is_part = |route: IpNet| {
        settings.mesh == Some(true) && settings.listed.narrowest_over(route).is_some_and(|whole| whole.prefix_len() > 0)
    };
    let taken = announced.iter().map(IpNet::trunc).filter(|route| match settings.listed.0.contains(route) {
        _ if stated.0.contains(route) || peer.permit.contains(route) || reals.covers(*route) => false,
        true if peer.is_hub && settings.is_hub && others.0.contains(route) => true,
        true if peer.is_hub => {
            (allowed.covers(*route) || stated.covers(*route))
                && !own.covers(*route)
                && !route.supernet().is_some_and(|wider| members.covers(wider))
        }
        true => allowed.covers(*route) && is_free(*route),
        false => allowed.covers(*route) && is_free(*route) && !is_part(*route),
    });
    taken.collect::<BTreeSet<_>>().into_iter().collect()
}
