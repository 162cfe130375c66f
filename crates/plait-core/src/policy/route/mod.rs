//! Which peer serves an address, and which addresses a peer may use.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, PoisonError, RwLock},
};

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;
use rustc_hash::FxHashSet;

use super::translate::{Mapping, Translator};
use crate::{drops::Dropped, wire::headers::Headers};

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
    pub kind: RouteKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RouteKind {
    /// The network is the peer's own.
    Stated,
    /// The peer has announced that it carries the network.
    Learned,
    /// On a hub: another has announced it, and lost it. Its packets may still come from there.
    Lost,
    /// A direct link, which a hub stands behind.
    Direct,
    /// The network may pass, if a routing daemon sends it this way.
    Permitted,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RouteConfig {
    /// The site's own addresses, each as a host route, and the networks behind it.
    pub local: Vec<IpNet>,
    /// Networks that the host keeps out of the tunnel, though a peer's route covers them.
    pub spared: Vec<IpNet>,
    /// Every peer's routes.
    pub routes: Vec<Route>,
    pub transit: bool,
    /// On a hub: the other hubs.
    pub hubs: Vec<PeerId>,
    /// The networks at both ends of which a direct link could stand: the site's own, and other members'.
    pub meshed: Vec<IpNet>,
    /// The kernel's routes into the tunnel that name a gateway, best first.
    pub next_hops: Vec<(IpNet, IpAddr)>,
    pub mappings: Vec<Mapping>,
}

#[derive(Default)]
pub struct Routes {
    networks: JointPrefixMap<IpNet, Owners>,
    next_hops: JointPrefixMap<IpNet, Vec<PeerId>>,
    transit: bool,
    hubs: Vec<PeerId>,
    /// The peers that have a `permit`, and so hear OSPF.
    routers: Vec<PeerId>,
    reached: Reached,
    /// `None` if no network is mapped.
    pub translator: Option<Arc<Translator>>,
}

#[derive(Default)]
struct Owners {
    local: bool,
    meshed: bool,
    /// In order of preference.
    peers: Vec<(PeerId, RouteKind)>,
}

/// The peers that are up, for the threads that receive.
#[derive(Clone, Default)]
pub struct Reached(Arc<RwLock<FxHashSet<PeerId>>>);

impl Routes {
    /// No peer serves a `spared` network, and it is this site's only if `local` says so.
    pub fn new(config: &RouteConfig, reached: Reached) -> Self {
        let mut networks = JointPrefixMap::<IpNet, Owners>::new();
        for network in &config.local {
            networks.entry(network.trunc()).or_default().local = true;
        }
        let mut routes = config.routes.clone();
        routes.sort_by_key(|route| route.preference);
        for route in &routes {
            networks.entry(route.network.trunc()).or_default().peers.push((route.peer, route.kind));
        }
        let permits = || routes.iter().filter(|route| route.kind == RouteKind::Permitted);
        let permitted: BTreeSet<_> = permits().map(|route| route.network.trunc()).collect();
        permitted.into_iter().for_each(|network| inherit_permits(network, &mut networks));
        for network in config.spared.iter().map(IpNet::trunc) {
            let local = networks.cover_values(&network).any(|owners| owners.local);
            // A peer that stands by for the network still sends from it.
            let is_shared = networks.get(&network).is_some_and(|owners| owners.local);
            let owners = networks.entry(network).or_default();
            owners.peers.retain(|(_, kind)| is_shared && *kind == RouteKind::Stated);
            owners.local = local;
        }
        // A mapped network is known to peers by its other name alone.
        for mapping in &config.mappings {
            let inside =
                networks.children(&mapping.real).filter(|(_, owners)| !owners.local).map(|(network, _)| network);
            inside.collect::<Vec<_>>().iter().for_each(|network| drop(networks.remove(network)));
            networks.insert(mapping.real, Owners::default());
        }
        for network in LINK_SCOPED {
            let local = config.local.contains(&network);
            *networks.entry(network).or_default() = Owners { local, ..Owners::default() };
        }
        for network in &config.meshed {
            networks.get_mut(&network.trunc()).into_iter().for_each(|owners| owners.meshed = true);
        }
        let mut next_hops = JointPrefixMap::<IpNet, Vec<PeerId>>::new();
        for (network, gateway) in &config.next_hops {
            let owners = networks.get_lpm(&(*gateway).into()).into_iter().flat_map(|(_, owners)| owners.stated());
            next_hops.entry(network.trunc()).or_default().extend(owners);
        }
        let mut routers: Vec<_> = permits().map(|route| route.peer).collect();
        routers.sort();
        routers.dedup();
        let translator = (!config.mappings.is_empty()).then(|| Arc::new(Translator::new(&config.mappings)));
        Self { networks, next_hops, transit: config.transit, hubs: config.hubs.clone(), routers, reached, translator }
    }

    /// The longest route to `destination` and the peer that serves it: the first that is up, or else the first.
    /// Among peers that merely may take it, the kernel's choice comes first.
    pub fn lookup(&self, destination: IpAddr, is_up: impl Fn(PeerId) -> bool) -> Option<(IpNet, PeerId)> {
        let (network, owners) = self.networks.get_lpm(&destination.into())?;
        let peer = match owners.peers[..] {
            [] => return None,
            [(_, RouteKind::Stated), ..] if owners.local => return None,
            [(only, _)] => only,
            [(first, kind), ..] => {
                let hops = self.next_hops.get_lpm(&destination.into()).filter(|_| kind == RouteKind::Permitted);
                let mut chosen = hops.into_iter().flat_map(|(_, hops)| hops).copied().filter(|hop| owners.has(*hop));
                match chosen.next() {
                    Some(best) if is_up(best) => best,
                    Some(best) => chosen.find(|hop| is_up(*hop)).unwrap_or(best),
                    None => {
                        let serves = |(peer, kind): &&(PeerId, RouteKind)| *kind != RouteKind::Lost && is_up(*peer);
                        owners.peers.iter().find(serves).map_or(first, |(peer, _)| *peer)
                    }
                }
            }
        };
        Some((network, peer))
    }

    /// Whether a direct link could carry what goes to this address or comes from it.
    pub fn is_meshed(&self, address: IpAddr) -> bool {
        self.networks.get_lpm(&address.into()).is_some_and(|(_, owners)| owners.meshed)
    }

    pub fn routers(&self) -> &[PeerId] {
        &self.routers
    }

    /// The peers that have a route which another has too.
    pub fn sharing_peers(&self) -> impl Iterator<Item = PeerId> {
        let shared = self.networks.values().filter(|owners| owners.peers.len() > 1);
        shared.flat_map(|owners| owners.peers.iter().map(|(peer, _)| *peer))
    }

    /// Those of them that are gateways of one network.
    pub fn standby_peers(&self) -> impl Iterator<Item = PeerId> {
        self.networks.values().filter(|owners| owners.stated().nth(1).is_some()).flat_map(Owners::stated)
    }

    /// Whether `peer` may send this packet.
    pub fn admit(&self, peer: PeerId, headers: &Headers) -> Result<(), Dropped> {
        let owners = |address: IpAddr| self.networks.get_lpm(&address.into()).map(|(_, owners)| owners);
        // Only a peer that an answer could go to: a wide route speaks for no narrower one.
        if !owners(headers.source).is_some_and(|owners| owners.has(peer)) {
            return Err(Dropped::Source);
        }
        let is_for_here = match owners(headers.destination) {
            _ if is_for_routers(headers) => self.routers.contains(&peer),
            Some(owners) if owners.local => true,
            // What one hub hands to another goes to its owner or nowhere, so nothing can circle between them.
            Some(owners) if self.hubs.contains(&peer) => {
                if !owners.stated().any(|owner| owner != peer && self.reached.has(owner)) {
                    return Err(Dropped::NoPath);
                }
                self.transit
            }
            Some(owners) => self.transit && owners.has_other_than(peer),
            None => false,
        };
        if is_for_here { Ok(()) } else { Err(Dropped::Destination) }
    }

    /// Whether, in traffic with `peer`, `address` is at this site's end.
    pub fn speaks_for(&self, address: IpAddr, peer: PeerId) -> bool {
        let owners = self.networks.get_lpm(&address.into());
        owners.is_some_and(|(_, owners)| owners.local || (self.transit && owners.has_other_than(peer)))
    }
}

/// Whether it is OSPF, to all of a link's routers or to its designated ones (RFC 2328 and RFC 5340, appendix A.1).
pub fn is_for_routers(headers: &Headers) -> bool {
    const OSPF: u8 = 89;
    headers.protocol == OSPF
        && match headers.destination {
            IpAddr::V4(group) => matches!(group.octets(), [224, 0, 0, 5 | 6]),
            IpAddr::V6(group) => matches!(group.segments(), [0xff02, 0, 0, 0, 0, 0, 0, 5 | 6]),
        }
}

/// A `permit` takes nothing from a wider one, unless a route lies between them. The wider one must have inherited first.
fn inherit_permits(network: IpNet, networks: &mut JointPrefixMap<IpNet, Owners>) {
    let is_unowned = |it: &&Owners| !it.local && it.peers.iter().all(|(_, kind)| *kind == RouteKind::Permitted);
    let own = networks.get(&network).filter(is_unowned);
    let wider = network.supernet().and_then(|wider| networks.get_lpm(&wider)).map(|(_, owners)| owners);
    let Some((own, wider)) = own.zip(wider.filter(is_unowned)) else { return };
    let known: FxHashSet<_> = own.peers.iter().map(|(peer, _)| *peer).collect();
    let inherited: Vec<_> = wider.peers.iter().filter(|(peer, _)| !known.contains(peer)).copied().collect();
    networks.entry(network).or_default().peers.extend(inherited);
}

impl Owners {
    fn has(&self, peer: PeerId) -> bool {
        self.peers.iter().any(|(owner, _)| *owner == peer)
    }

    fn has_other_than(&self, peer: PeerId) -> bool {
        self.peers.iter().any(|(owner, _)| *owner != peer)
    }

    fn stated(&self) -> impl Iterator<Item = PeerId> {
        self.peers.iter().filter(|(_, kind)| *kind == RouteKind::Stated).map(|(peer, _)| *peer)
    }
}

impl Reached {
    pub fn set(&self, peer: PeerId, is_up: bool) {
        let mut peers = self.0.write().unwrap_or_else(PoisonError::into_inner);
        _ = if is_up { peers.insert(peer) } else { peers.remove(&peer) };
    }

    fn has(&self, peer: PeerId) -> bool {
        self.0.read().unwrap_or_else(PoisonError::into_inner).contains(&peer)
    }
}

#[cfg(test)]
mod tests;
