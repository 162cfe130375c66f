//! Finds an outbound packet's peer, and notes what has none and what could go direct.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use rustc_hash::FxHashMap;

use super::Tunnel;
use crate::{
    api::Event,
    policy::route::{PeerId, is_for_routers},
    tx::segment::Packet,
    wire::headers::Headers,
};

/// So many packets between two trims are a conversation, and not a stray.
const WORTH_A_LINK: usize = 4;
const MAX_UNROUTED: usize = 8;
const UNROUTED_MEMORY: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy)]
pub struct Way {
    destination: IpAddr,
    network: IpNet,
    peer: PeerId,
    /// If `peer` is a direct link: who takes what that cannot.
    hub: Option<PeerId>,
    /// Whether it is not, but could be.
    is_meshed: bool,
}

/// The packets that have gone through a hub, for each network that a direct link could reach.
#[derive(Default)]
pub struct Demand(FxHashMap<IpNet, usize>);

/// Destinations that no peer may take, and when each was last seen.
#[derive(Default)]
pub struct Unrouted(Vec<(IpAddr, Instant)>);

impl Tunnel {
    pub(super) fn route(&mut self, packet: &Packet, headers: &Headers) -> Option<PeerId> {
        if self.last_route.is_none_or(|way| way.destination != headers.destination) {
            self.last_route = self.find_way(headers.destination);
        }
        let way = self.last_route?;
        let Some(hub) = way.hub else { return Some(way.peer) };
        // The other end takes only the sources that the directory gives this site, and its hub may take more.
        let direct = &mut self.peers.get_mut(&way.peer)?.peer;
        let goes_direct = self.routes.is_meshed(headers.source) && direct.can_carry(packet.bytes(), headers);
        Some(if goes_direct { way.peer } else { hub })
    }

    fn find_way(&self, destination: IpAddr) -> Option<Way> {
        let (network, peer) = self.routes.lookup(destination, |peer| self.is_up(peer))?;
        let way = Way { destination, network, peer, hub: None, is_meshed: false };
        if self.cx.site.routing.meshed.is_empty() {
            return Some(way);
        }
        if !self.peers.get(&peer)?.peer.is_direct() {
            return Some(Way { is_meshed: self.routes.is_meshed(destination), ..way });
        }
        let hub = self.routes.lookup(destination, |other| other != peer && self.is_up(other));
        Some(Way { hub: hub.map(|(_, hub)| hub), ..way })
    }

    /// Counts packets that were just routed, and that the access rules allow.
    pub(super) fn note_demand(&mut self, headers: &Headers, packets: usize) {
        let Some(Way { network, peer, is_meshed: true, .. }) = self.last_route else { return };
        let count = self.demand.0.entry(network).or_default();
        if *count < WORTH_A_LINK && self.routes.is_meshed(headers.source) {
            *count += packets;
            if *count >= WORTH_A_LINK {
                self.cx.emit(Event::InTransit { peer, network });
            }
        }
    }
}

impl Unrouted {
    /// Any interface gets some multicast from its own kernel, which means nothing.
    pub fn note(&mut self, headers: &Headers, now: Instant) {
        if !headers.destination.is_multicast() || is_for_routers(headers) {
            self.0.retain(|(destination, _)| *destination != headers.destination);
            self.0.truncate(MAX_UNROUTED - 1);
            self.0.insert(0, (headers.destination, now));
        }
    }

    /// Latest first.
    pub fn recent(&self, now: Instant) -> impl Iterator<Item = IpAddr> {
        self.0.iter().filter(move |(_, at)| now < *at + UNROUTED_MEMORY).map(|(destination, _)| *destination)
    }
}
