//! Answers questions about the data plane.

use std::{
    net::{IpAddr, SocketAddr},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use plait_core::{
    policy::{classify::first_match, route::PeerId},
    top_flows::Flow,
    wire::headers::{Headers, SYN, TCP},
};

use super::Dispatcher;
use crate::shared::lock;
use plait_core::api::{Explanation, FlowSnapshot, SiteSnapshot, Snapshot};

const FLOWS_SHOWN: usize = 64;

impl Dispatcher {
    pub fn snapshot(&self) -> Snapshot {
        let (now, shared) = (Instant::now(), &self.cx.shared);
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
        Snapshot {
            peers: self.peers.iter().map(|(id, entry)| (*id, entry.peer.snapshot(site_paced, now))).collect(),
            site: SiteSnapshot {
                workers: self.cx.worker_count(),
                tun_offload: self.tun.as_ref().is_some_and(|tun| tun.tcp_offload())
                    && !shared.tun_joins_fail.load(Relaxed),
                socket_buffer: self.cx.socket_buffer,
                drops: shared.drops.counts(),
            },
            flows,
        }
    }

    pub fn explain(&self, protocol: u8, source: IpAddr, destination: SocketAddr) -> Option<Explanation> {
        let (route, id) = self.routes.lookup(destination.ip(), |peer| self.is_up(peer))?;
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
        let found = self.peers.get(&id)?.peer.table().map(|table| {
            let (index, rule) = first_match(table, &headers);
            (table.channels()[index].name.clone(), rule.map(ToString::to_string))
        });
        let (channel, rule) = found.unzip();
        let paths = channel.as_ref().map_or_else(Vec::new, |channel| self.active_paths(id, channel));
        Some(Explanation {
            peer: id,
            route,
            channel,
            rule: rule.flatten(),
            paths,
            source_is_ours: self.routes.speaks_for(source, id),
        })
    }

    pub fn active_paths(&self, peer: PeerId, channel: &str) -> Vec<String> {
        let peer = self.peers.get(&peer).map(|entry| &entry.peer);
        peer.and_then(|peer| Some(peer.active_paths(peer.table()?.position(channel)?))).unwrap_or_default()
    }
}
