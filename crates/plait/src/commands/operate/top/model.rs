//! The figures on the screen: the latest status, and the rates that follow from successive ones.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use plait_core::api::FlowSnapshot;

use crate::api::{self, Status};

/// Samples kept for the graphs: more than a terminal has columns.
const HISTORY: usize = 500;

#[derive(Default)]
pub struct Model {
    pub status: Status,
    /// Fastest first.
    pub flows: Vec<FlowSnapshot>,
    /// The latest reading of each byte counter, and the bits per second that led to it.
    meters: HashMap<Meter, (u64, f64)>,
    sampled: Option<Instant>,
    /// The site's bits per second out and in, newest first.
    pub history: VecDeque<[f64; 2]>,
    pub selected: usize,
    /// Why the figures have stopped.
    pub error: Option<api::Error>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Meter {
    Sent { peer: String, channel: String },
    Received { peer: String, channel: String },
    Flow(u8, SocketAddr, SocketAddr),
}

impl Model {
    pub fn handle_sample(&mut self, status: Status, mut flows: Vec<FlowSnapshot>, now: Instant) {
        let elapsed = self.sampled.replace(now).map(|before| (now - before).as_secs_f64());
        let mut readings: Vec<_> = flows.iter().map(|flow| (flow_meter(flow), flow.bytes)).collect();
        for peer in &status.peers {
            for channel in peer.channels.iter().map(|channel| &channel.state) {
                readings.extend(
                    channel_meters(&peer.name, &channel.name).into_iter().zip([channel.tx_bytes, channel.rx_bytes]),
                );
            }
        }
        // A counter that is new, or that a restart has set back, has no rate yet.
        let rate =
            |meter: &Meter, bytes: u64| Some(bytes.checked_sub(self.meters.get(meter)?.0)? as f64 * 8.0 / elapsed?);
        let meters =
            readings.iter().map(|(meter, bytes)| (meter.clone(), (*bytes, rate(meter, *bytes).unwrap_or(0.0))));
        self.meters = meters.collect();

        flows.sort_by(|a, b| self.flow_rate(b).total_cmp(&self.flow_rate(a)));
        let total = add(status.peers.iter().map(|peer| self.peer_rates(peer)));
        self.history.push_front(total);
        self.history.truncate(HISTORY);
        (self.status, self.flows, self.error) = (status, flows, None);
        self.select(0);
    }

    pub fn select(&mut self, step: isize) {
        self.selected = self.selected.saturating_add_signed(step).min(self.status.peers.len().saturating_sub(1));
    }

    pub fn peer_rates(&self, peer: &api::PeerStatus) -> [f64; 2] {
        add(peer.channels.iter().map(|channel| self.channel_rates(&peer.name, &channel.state.name)))
    }

    pub fn channel_rates(&self, peer: &str, channel: &str) -> [f64; 2] {
        channel_meters(peer, channel).map(|meter| self.rate(&meter))
    }

    pub fn flow_rate(&self, flow: &FlowSnapshot) -> f64 {
        self.rate(&flow_meter(flow))
    }

    fn rate(&self, meter: &Meter) -> f64 {
        self.meters.get(meter).map_or(0.0, |(_, rate)| *rate)
    }
}

fn channel_meters(peer: &str, channel: &str) -> [Meter; 2] {
    [
        Meter::Sent { peer: peer.into(), channel: channel.into() },
        Meter::Received { peer: peer.into(), channel: channel.into() },
    ]
}

fn flow_meter(flow: &FlowSnapshot) -> Meter {
    Meter::Flow(flow.protocol, flow.source, flow.destination)
}

fn add(rates: impl Iterator<Item = [f64; 2]>) -> [f64; 2] {
    rates.fold([0.0; 2], |[out, back], [more_out, more_back]| [out + more_out, back + more_back])
}
