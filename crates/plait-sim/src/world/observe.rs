//! What a test sees of the sites and their traffic.

use std::time::Instant;

use plait_control::node::{Node, PeerReport};
use plait_core::{
    api::{ChannelSnapshot, PathSnapshot, PeerSnapshot, SiteSnapshot, Snapshot},
    policy::route::PeerId,
};

use super::World;
use crate::{
    host::{FlowId, Stats, Traffic},
    invariants::Ledger,
    site::Process,
};

impl World {
    pub fn node(&self, site: usize) -> &Node {
        &self.running_process(site).node
    }

    pub fn ledger(&self, site: usize) -> &Ledger {
        &self.running_process(site).ledger
    }

    pub fn id(&self, site: usize, other: usize) -> PeerId {
        self.node(site).id(&self.sites[other].name).expect("the site lists the other")
    }

    pub fn report(&self, site: usize, other: usize) -> PeerReport {
        self.node(site).report().peers.into_iter().find(|peer| peer.name == self.sites[other].name).unwrap()
    }

    pub fn snapshot(&self, site: usize) -> Snapshot {
        self.running_process(site).tunnel.snapshot(SiteSnapshot::default(), self.clock(site))
    }

    pub fn peer(&self, site: usize, other: usize) -> PeerSnapshot {
        self.snapshot(site).peers.remove(&self.id(site, other)).unwrap()
    }

    pub fn path(&self, site: usize, other: usize, name: &str) -> PathSnapshot {
        self.peer(site, other).paths.into_iter().find(|path| path.name == name).expect("the path exists")
    }

    pub fn channel(&self, site: usize, other: usize, name: &str) -> ChannelSnapshot {
        self.peer(site, other).channels.into_iter().find(|channel| channel.name == name).expect("the channel exists")
    }

    /// The channels that have keys in both directions.
    pub fn keyed(&self, site: usize, other: usize) -> Vec<String> {
        self.peer(site, other)
            .channels
            .into_iter()
            .filter(|channel| channel.keyed)
            .map(|channel| channel.name)
            .collect()
    }

    /// The source ports that a site has open, oldest first, and how many packets each has sent.
    pub fn ports(&self, site: usize) -> Vec<(u16, u64)> {
        self.running_process(site).sockets.values().map(|socket| (socket.port, socket.packets)).collect()
    }

    /// How many control messages of a type have been sent.
    pub fn count(&self, kind: &str) -> usize {
        self.transcript.iter().filter(|(_, json)| crate::tcp::is_of(kind, json)).count()
    }

    /// What has arrived since the flow began, or was last asked.
    pub fn stats(&mut self, flow: FlowId) -> Stats {
        self.flows[flow.0].take_stats(self.time)
    }

    /// Runs, and returns what arrived meanwhile.
    pub fn measure<const N: usize>(&mut self, flows: [FlowId; N], seconds: f64) -> [Stats; N] {
        flows.into_iter().for_each(|flow| drop(self.stats(flow)));
        self.run(seconds);
        flows.map(|flow| self.stats(flow))
    }

    /// When each packet of a UDP flow was sent that has not arrived, so far.
    pub fn missing(&self, flow: FlowId) -> Vec<Instant> {
        self.flows[flow.0].missing().collect()
    }

    /// Stops a UDP flow, waits for what is on its way, and returns how many packets were lost.
    pub fn lost(&mut self, flow: FlowId) -> usize {
        self.stop(flow);
        self.run(0.5);
        self.missing(flow).len()
    }

    /// Runs while two sites send each other packets to the usual ports of `ops`, `voice` and `data`, and returns the
    /// ports that lost any.
    pub fn losses(&mut self, a: usize, b: usize, seconds: f64) -> Vec<u16> {
        let ports = [53, 5060, 9];
        let flows = ports.map(|port| [(a, b), (b, a)].map(|(from, to)| self.send(from, to, Traffic::udp(port))));
        self.run(seconds);
        flows.as_flattened().iter().for_each(|flow| self.stop(*flow));
        let lost = |world: &Self, flows: &[FlowId]| flows.iter().any(|flow| !world.missing(*flow).is_empty());
        // A channel that is new waits for its keys, and a packet may wait in its queue for a second.
        for _ in 0..10 {
            if lost(self, flows.as_flattened()) {
                self.run(0.1);
            }
        }
        ports.into_iter().zip(flows).filter(|(_, flows)| lost(self, flows)).map(|(port, _)| port).collect()
    }

    pub fn carries(&mut self, a: usize, b: usize) -> bool {
        self.losses(a, b, 0.02).is_empty() && self.report(a, b).reachable && self.report(b, a).reachable
    }

    fn running_process(&self, site: usize) -> &Process {
        self.sites[site].process.as_ref().expect("the site is running")
    }
}
