//! What the kernel should have.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use plait_core::policy::route::LINK_SCOPED;
use plait_sys::netlink::{Host, Interface};

use super::{
    Guards, Routing,
    guards::MAX_RETIRED,
    networks::{Networks, is_default},
};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The networks that leave by the tunnel or not at all, and whether some peer that is up serves each.
    pub tunnelled: BTreeMap<IpNet, bool>,
    /// Those of them that no peer has.
    pub retired: Vec<IpNet>,
    /// Networks inside those that are left to the host's other tables.
    pub excluded: BTreeSet<IpNet>,
    /// Those of them that may leave only by the interface that they are connected to.
    pub lans: BTreeSet<IpNet>,
    /// The networks of the host's own addresses that are covered.
    pub own: BTreeSet<IpNet>,
    /// Covered gateways that a lease named, and so could be any server's address, each with the host's address beside it.
    pub leased_gateways: BTreeSet<(IpAddr, IpAddr)>,
    /// The covered endpoints, each with an address that the host may reach it from.
    pub endpoints: BTreeSet<(IpAddr, SocketAddr)>,
    /// All that the tunnel must neither serve nor take as a peer's.
    pub spared: Vec<IpNet>,
    /// Other programs' routes into the tunnel, each with its gateway, best first.
    pub next_hops: Vec<(IpNet, IpAddr)>,
    pub warnings: Vec<String>,
}

impl Guards {
    /// Call [`Guards::update`] first, if there is a file to take `routing` from.
    pub fn plan(&self, routing: &Routing, host: &Host) -> Plan {
        let (mut plan, guarded, live) = (Plan::default(), self.guarded(), routing.networks());
        self.plan_routes(routing, host, &mut plan);
        let is_retired =
            |network: &IpNet| !(live.0.contains(network) || self.lans.covers(*network) || self.is_outside(*network));
        plan.retired = guarded.iter().filter(is_retired).collect();
        plan.tunnelled.extend(plan.retired.iter().map(|network| (*network, false)));

        let outside = self.outside.iter().filter(|network| network.prefix_len() > 0);
        let listed: Networks = self.local.iter().chain(outside).chain(LINK_SCOPED).collect();
        // A LAN that the file lists is the operator's to route, unless a peer's route is nearer to it.
        let is_listed =
            |lan: &IpNet| listed.narrowest_over(*lan) >= guarded.narrowest_over(*lan) && listed.covers(*lan);
        plan.lans = self.lans.iter().filter(|lan| guarded.overlaps(*lan) && !is_listed(lan)).collect();
        plan.excluded =
            listed.iter().filter(|network| guarded.covers(*network)).chain(plan.lans.iter().copied()).collect();
        plan.spared = live.iter().filter(|network| !plan.tunnelled.contains_key(network)).collect();
        for interface in &host.interfaces {
            self.plan_interface(interface, routing, &guarded, &mut plan);
        }
        let in_tunnel = host.tunnel.iter().flatten().map(|address| IpNet::from(address.addr()));
        plan.own.extend(in_tunnel.filter(|own| guarded.covers(*own)));
        plan.tunnelled.retain(|network, _| !plan.excluded.contains(network));
        plan.retired.retain(|network| !plan.excluded.contains(network));
        plan.spared.extend(plan.excluded.iter().filter(|network| !LINK_SCOPED.contains(network)));
        plan.next_hops.extend(host.next_hops.iter().filter(|_| !routing.permitted.is_empty()));
        self.warn(routing, host, &guarded, &mut plan);
        plan
    }

    fn plan_routes(&self, routing: &Routing, host: &Host, plan: &mut Plan) {
        let own: Networks = host
            .interfaces
            .iter()
            .flat_map(|interface| &interface.addresses)
            .map(|address| address.own.into())
            .collect();
        for (name, peer) in &routing.peers {
            let stated = peer.routes.iter().map(|route| (route.trunc(), true));
            for (route, stated) in stated.chain(peer.learned.iter().map(|route| (*route, false))) {
                if !is_default(&route) && self.is_outside(route) {
                    plan.warnings.push(format!(
                        "the route {route} of peer {name} is not installed, because it lies in `outside`"
                    ));
                    continue;
                }
                let lan = self.lans.narrowest_over(route);
                // The file may mean a part of a wide, flat network, but never the part that this host is in.
                let refused = lan.is_some_and(|lan| !stated || lan == route || own.overlaps(route));
                if !refused {
                    *plan.tunnelled.entry(route).or_default() |=
                        peer.up && !peer.lost.contains(&route) || routing.direct.contains(&route);
                }
                if let Some(lan) = lan.filter(|_| refused || route.prefix_len() < route.max_prefix_len()) {
                    let fate = if refused { "is not installed, because it would capture" } else { "captures part of" };
                    plan.warnings.push(format!(
                        "the route {route} of peer {name} {fate} this host's own network {lan}; renumber one of the two"
                    ));
                }
            }
        }
    }

    fn plan_interface(&self, interface: &Interface, routing: &Routing, guarded: &Networks, plan: &mut Plan) {
        let leads_out = interface.has_router || self.is_uplink(interface, routing);
        for address in &interface.addresses {
            let (own, network) = (address.own, address.network);
            if guarded.covers(own) && !LINK_SCOPED.iter().any(|scoped| scoped.contains(&own)) {
                plan.own.insert(if network.contains(&own) && !is_default(&network) { network } else { own.into() });
                plan.spared.push(if interface.is_loopback { network } else { own.into() });
            }
            let gateways =
                interface.gateways.iter().filter(|gateway| network.contains(*gateway) && guarded.covers(**gateway));
            for gateway in gateways.filter(|gateway| !LINK_SCOPED.iter().any(|scoped| scoped.contains(*gateway))) {
                match address.is_leased {
                    true => plan.leased_gateways.insert((own, *gateway)),
                    false => plan.excluded.insert((*gateway).into()),
                };
            }
            let endpoints =
                routing.endpoints.iter().filter(|endpoint| leads_out && endpoint.is_ipv4() == own.is_ipv4());
            plan.endpoints
                .extend(endpoints.filter(|endpoint| guarded.covers(endpoint.ip())).map(|endpoint| (own, *endpoint)));
        }
    }

    fn warn(&self, routing: &Routing, host: &Host, guarded: &Networks, plan: &mut Plan) {
        let mut captured = BTreeSet::new();
        for (interface, address) in self.upstream(routing, host) {
            captured.extend(self.captured(address, guarded).map(|(network, _)| (network, &interface.name)));
        }
        plan.warnings.extend(captured.into_iter().map(|(network, interface)| {
            format!(
                "{network}, on the uplink {interface}, lies in the tunnel's networks, so its hosts cannot be reached \
                 there; if they should be, add it to `outside` in [site]"
            )
        }));
        let has_all = |family: &str| family.parse::<IpNet>().is_ok_and(|all| guarded.covers(all));
        if has_all("::/0") && !has_all("0.0.0.0/1") && !self.outside.covers(IpNet::default()) {
            plan.warnings.push(
                "all IPv6 goes through the tunnel, but IPv4 does not; give that peer the route 0.0.0.0/0 too, or if this \
                 is meant, add 0.0.0.0/0 to `outside` in [site]"
                    .into(),
            );
        }
        if plan.retired.len() >= MAX_RETIRED {
            plan.warnings.push(format!(
                "{MAX_RETIRED} networks that no peer has are guarded, so that near ones are now guarded as one; lift some with `plait unguard`"
            ));
        }
    }
}
