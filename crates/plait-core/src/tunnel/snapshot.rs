//! Answers questions about the data plane.

use std::{
    net::{IpAddr, SocketAddr},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::Tunnel;
use crate::{
    api::{Access, Explanation, FlowSnapshot, SiteSnapshot, Snapshot},
    policy::route::PeerId,
    rx::shared::lock,
    top_flows::Flow,
    wire::headers::{Headers, SYN, TCP},
};

const FLOWS_SHOWN: usize = 64;

impl Tunnel {
    /// `site` has what only the driver knows.
    pub fn snapshot(&self, site: SiteSnapshot, now: Instant) -> Snapshot {
        let shared = &self.cx.shared;
        let site_paced = self.site_paced_at.is_some_and(|at| now < at + Duration::from_millis(500));
        let describe = |flow: &Flow, outbound| {
            let channel = self.peers.get(&flow.peer)?.peer.table()?.channels().get(flow.channel)?.name.clone();
            let Flow { protocol, source, destination, bytes, .. } = *flow;
            Some(FlowSnapshot { protocol, source, destination, channel, outbound, bytes })
        };
        let mut flows: Vec<_> = self.flows.flows().filter_map(|flow| describe(flow, true)).collect();
        flows.extend(lock(&shared.inbound_flows).flows().filter_map(|flow| describe(flow, false)));
        flows.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
        flows.truncate(FLOWS_SHOWN);
        // A route may have come since.
        let has_no_peer = |address: &IpAddr| match address.is_multicast() {
            true => self.routes.routers().is_empty(),
            false => self.routes.lookup(*address, |_| true).is_none(),
        };
        let unrouted = self.unrouted.recent(now).filter(has_no_peer).collect();
        Snapshot {
            peers: self.peers.iter().map(|(id, entry)| (*id, entry.peer.snapshot(site_paced, now))).collect(),
            site: SiteSnapshot { buffer_bytes: self.footprint(), drops: shared.drops.counts(), unrouted, ..site },
            flows,
        }
    }

    /// The memory of queued and kept packets, reorder buffers and flow tables.
    pub fn footprint(&self) -> usize {
        let tables: usize = self.peers.values().map(|entry| entry.peer.footprint()).sum();
        let shared = &self.cx.shared;
        let tables = tables + shared.firewall.footprint();
        tables + self.cx.pool.footprint() + shared.reorder_bytes.load(Relaxed) + shared.kept_bytes.load(Relaxed)
    }

    /// `None` if no peer has a route to the destination.
    pub fn explain(&self, protocol: u8, source: IpAddr, destination: SocketAddr) -> Option<Explanation> {
        let source = self.routes.translator.as_ref().map_or(source, |translator| translator.known_as(source));
        let lookup = |address| self.routes.lookup(address, |peer| self.is_up(peer));
        let outbound = lookup(destination.ip());
        let is_for_here = |(_, peer): &(_, PeerId)| self.routes.speaks_for(destination.ip(), *peer);
        let (route, id) = outbound.or_else(|| lookup(source).filter(is_for_here))?;
        let headers = Headers {
            source,
            destination: destination.ip(),
            protocol,
            traffic_class: 0,
            transport: 0,
            payload: 0,
            ports: (0, destination.port()),
            tcp_flags: if protocol == TCP { SYN } else { 0 },
            fragment: None,
        };
        let found = self.peers.get(&id)?.peer.classifier.as_ref().map(|classifier| {
            let (index, rule) = classifier.explain(&headers);
            (classifier.table.channels()[index].name.clone(), rule.map(ToString::to_string))
        });
        let (channel, rule) = found.unzip();
        let paths = channel.as_ref().map_or_else(Vec::new, |channel| self.active_paths(id, channel));
        Some(Explanation {
            peer: id,
            route,
            channel,
            rule: rule.flatten(),
            paths,
            source_is_ours: outbound.is_none() || self.routes.speaks_for(source, id),
            inbound: outbound.is_none(),
            access: self.cx.shared.firewall.policy().map_or(Access::NoRules, |policy| {
                policy.explain(protocol, source, destination.ip(), destination.port())
            }),
        })
    }

    /// The paths that a channel now uses, best first.
    pub fn active_paths(&self, peer: PeerId, channel: &str) -> Vec<String> {
        let peer = self.peers.get(&peer).map(|entry| &entry.peer);
        peer.and_then(|peer| Some(peer.active_paths(peer.table()?.position(channel)?))).unwrap_or_default()
    }
}
