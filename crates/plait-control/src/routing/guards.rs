//! What a site remembers of its routes, so that they are guarded with no peer, no daemon and no file.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv6Net};
use plait_core::api::Bind;
use plait_sys::netlink::{Address, Host, Interface};
use serde::{Deserialize, Serialize};

use super::{
    Routing,
    networks::{Networks, is_default, subtract},
};
use crate::settings::Unconfirmed;

/// The most networks that stay guarded though no peer has them. Past it, the nearest are guarded as one.
pub(super) const MAX_RETIRED: usize = 16_384;
const MAX_UPLINKS: usize = 256;

/// It is stored, so fields may only be added. The default is that of a site that the first release set up.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guards {
    /// Every network that was given to the tunnel, and that the operator has not taken out.
    pub(super) networks: Networks,
    /// Those of them that only an unconfirmed change of the directory has added.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unconfirmed: Vec<IpNet>,
    /// The site's own addresses and `routes`.
    pub(super) local: Networks,
    /// The file's `outside`, or until the file has one, what was inherited.
    pub(super) outside: Networks,
    /// False until the uplink's networks have been left outside, as the first release left them unasked.
    settled: bool,
    /// Whether `outside` is inherited, and not the file's.
    inherited: bool,
    /// The interfaces that have had a default route. One that loses it with its lease does not become a LAN.
    uplinks: BTreeSet<String>,
    /// The connected LANs as last seen, for a boot, when no interface is up yet.
    pub(super) lans: Networks,
}

impl Guards {
    /// For a site that inherits nothing.
    pub fn new_site() -> Self {
        Self { settled: true, ..Self::default() }
    }

    /// Takes in the file, the peers' announcements and the host as they are now.
    pub fn update(&mut self, routing: &Routing, host: &Host) {
        let (live, local) = (routing.networks(), routing.local.iter().copied().collect::<Networks>());
        match &routing.outside {
            Some(outside) => {
                (self.outside, self.settled, self.inherited) = (outside.iter().copied().collect(), true, false)
            }
            None if self.inherited => {}
            None => self.outside.0.clear(),
        }
        // A wide network of the site's takes out only what was guarded before it was listed.
        let new_local: Networks = local.0.difference(&self.local.0).copied().collect();
        self.follow_trial(&routing.unconfirmed, &live);
        // A guard is not dropped for a wider one that may yet be taken back.
        let lasting: Networks = live.iter().filter(|network| !self.unconfirmed.contains(network)).collect();
        // A wide `permit` lifts nothing, or it would let out the traffic for every site that was ever removed.
        let is_released = |network: &IpNet| self.is_outside(*network) || routing.permitted.contains(network);
        let is_kept =
            |network: &IpNet| !lasting.covers(*network) && !new_local.covers(*network) && !is_released(network);
        let retired = self.networks.iter().filter(is_kept).collect::<Networks>().summarised(MAX_RETIRED);
        self.networks = retired.iter().chain(live.iter()).collect();
        self.local = local;

        let defaults = host.interfaces.iter().filter(|interface| interface.has_default_route);
        let room = MAX_UPLINKS.saturating_sub(self.uplinks.len());
        let new: Vec<_> = defaults.filter(|interface| !self.uplinks.contains(&interface.name)).take(room).collect();
        self.uplinks.extend(new.into_iter().map(|interface| interface.name.clone()));
        let has_network = |(_, address): (_, &Address)| !is_link_scoped(address.network);
        if !self.settled && self.upstream(routing, host).any(has_network) {
            self.outside = self.captured_uplinks(routing, host).into_iter().collect();
            (self.settled, self.inherited) = (true, true);
        }
    }

    /// A change that is taken back takes with it the guards that it added, and no others.
    fn follow_trial(&mut self, trial: &Unconfirmed, live: &Networks) {
        self.unconfirmed.retain(|network| trial.networks.contains(network));
        if trial.withdrawn {
            self.unconfirmed.drain(..).for_each(|network| _ = self.networks.0.remove(&network));
        }
        let is_new = |network: &&IpNet| live.0.contains(*network) && !self.networks.0.contains(*network);
        self.unconfirmed.extend(trial.networks.iter().filter(is_new));
    }

    /// Notes which networks are connected LANs: those that the operator put on an interface that is up and is no uplink.
    pub fn update_lans(&mut self, routing: &Routing, host: &Host) {
        self.lans.0.clear();
        self.add_lans(routing, host);
    }

    /// Like [`Guards::update_lans`], but those last seen stay.
    pub fn add_lans(&mut self, routing: &Routing, host: &Host) {
        let inner =
            |interface: &&Interface| interface.is_up && !interface.is_loopback && !self.is_uplink(interface, routing);
        let addresses = host.interfaces.iter().filter(inner).flat_map(|interface| &interface.addresses);
        let is_lan = |address: &&Address| {
            !address.is_leased
                && address.network != address.own.into()
                && !is_link_scoped(address.network)
                && !is_default(&address.network)
        };
        let lans: Vec<_> = addresses.filter(is_lan).map(|address| address.network).collect();
        self.lans.0.extend(lans);
    }

    /// Guards these too, as if a peer had had them.
    pub fn adopt(&mut self, networks: impl IntoIterator<Item = IpNet>) {
        let guarded = self.guarded();
        self.networks.0.extend(networks.into_iter().filter(|network| !guarded.0.contains(network)));
    }

    /// Forgets what lies in `network` and is no peer's now, and returns that.
    pub fn lift(&mut self, network: IpNet, routing: &Routing) -> Vec<IpNet> {
        let live = routing.networks();
        self.networks.0.extract_if(.., |known| network.contains(known) && !live.0.contains(known)).collect()
    }

    /// Forgets every network and interface, and keeps what was inherited.
    pub fn lift_all(&mut self) {
        (self.networks, self.uplinks, self.lans) = Default::default();
    }

    /// What an upgrade left outside, while the file has no `outside` of its own.
    pub fn inherited(&self) -> Vec<IpNet> {
        self.outside.iter().filter(|_| self.inherited).collect()
    }

    /// What `outside` needs more, for the host to keep its neighbours on the uplinks whose addresses the tunnel's
    /// networks cover. Narrower routes of the peers are left to the tunnel.
    pub fn captured_uplinks(&self, routing: &Routing, host: &Host) -> Vec<IpNet> {
        let guarded = self.guarded();
        let captured = self.upstream(routing, host).filter_map(|(_, address)| self.captured(address, &guarded));
        let without_narrower = |(network, own): (IpNet, IpNet)| {
            subtract(network, &guarded.within(network).filter(|route| !route.contains(&own)).collect())
        };
        captured.flat_map(without_narrower).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The networks that leave by the tunnel or not at all, before any is spared.
    ///
    /// With all of IPv4 that is all of IPv6 too, or a program would reach the same servers in the clear.
    pub fn guarded(&self) -> Networks {
        let (mut guarded, all_ipv6) = (self.networks.clone(), IpNet::V6(Ipv6Net::default()));
        let has_all_ipv4 =
            ["0.0.0.0/1", "128.0.0.0/1"].iter().flat_map(|half| half.parse::<IpNet>()).all(|half| guarded.covers(half));
        guarded.0.extend((has_all_ipv4 && !self.is_outside(all_ipv6)).then_some(all_ipv6));
        guarded
    }

    /// In `outside`, a default route stands for itself alone, and not for every network in it.
    pub(super) fn is_outside(&self, network: IpNet) -> bool {
        self.outside.narrowest_over(network).is_some_and(|outside| outside.prefix_len() > 0 || is_default(&network))
    }

    /// The part of the address's network that is lost to the tunnel along with it, and the address.
    pub(super) fn captured(&self, address: &Address, guarded: &Networks) -> Option<(IpNet, IpNet)> {
        let own = IpNet::from(address.own);
        let route = guarded.narrowest_over(own)?;
        let network = if route.contains(&address.network) { address.network } else { route };
        let is_spared = is_link_scoped(own)
            || self.is_outside(own)
            || self.local.narrowest_over(network).is_some_and(|local| route.contains(&local));
        (network != own && network.contains(&own) && !is_spared).then_some((network, own))
    }

    /// The addresses that someone other than the operator may have chosen: an uplink's, and any lease.
    pub(super) fn upstream<'a>(
        &self,
        routing: &Routing,
        host: &'a Host,
    ) -> impl Iterator<Item = (&'a Interface, &'a Address)> {
        host.interfaces.iter().filter(|interface| !interface.is_loopback).flat_map(move |interface| {
            let is_uplink = self.is_uplink(interface, routing);
            interface
                .addresses
                .iter()
                .filter(move |address| is_uplink || address.is_leased)
                .map(move |address| (interface, address))
        })
    }

    pub(super) fn is_uplink(&self, interface: &Interface, routing: &Routing) -> bool {
        let is_bound = |bind: &Bind| match bind {
            Bind::Interface(name) => *name == interface.name,
            Bind::Address(bound) => interface.addresses.iter().any(|address| address.own == *bound),
        };
        let holds_endpoint = |address: &Address| {
            let network = address.network;
            let mut endpoints = routing.endpoints.range(std::net::SocketAddr::new(network.network(), 0)..);
            !is_link_scoped(network) && endpoints.next().is_some_and(|endpoint| network.contains(&endpoint.ip()))
        };
        interface.has_default_route
            || self.uplinks.contains(&interface.name)
            || routing.binds.iter().any(is_bound)
            || interface.addresses.iter().any(holds_endpoint)
    }
}

fn is_link_scoped(network: IpNet) -> bool {
    plait_core::policy::route::LINK_SCOPED.iter().any(|scoped| scoped.contains(&network))
}
