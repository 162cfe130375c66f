//! `plait top`.

mod view;

use std::collections::{HashMap, VecDeque};
use std::io::{IsTerminal, stdout};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use plait_core::{api::FlowSnapshot, units::Span};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

use crate::daemon::api::{self, Client, Status};
use crate::failure::usage;

/// Samples kept for the graphs: more than a terminal has columns.
const HISTORY: usize = 500;

#[derive(clap::Args)]
pub struct Top {
    /// How often to refresh
    #[arg(long, value_name = "DURATION", default_value = "1s")]
    interval: Span,
}

impl Top {
    pub fn run(self, client: &Client) -> anyhow::Result<()> {
        let mut model = Model::default();
        model.handle_sample(client.status()?, client.flows()?, Instant::now());
        if !stdout().is_terminal() {
            return Err(usage("`plait top` needs a terminal; for a script, use `plait status --json`"));
        }
        let outcome = watch(&mut ratatui::try_init()?, client, model, self.interval.0);
        ratatui::restore();
        outcome
    }
}

fn watch(terminal: &mut DefaultTerminal, client: &Client, mut model: Model, interval: Duration) -> anyhow::Result<()> {
    let mut due = Instant::now() + interval;
    loop {
        terminal.draw(|frame| view::draw(frame, &model))?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            match client.status().and_then(|status| Ok((status, client.flows()?))) {
                Ok((status, flows)) => model.handle_sample(status, flows, Instant::now()),
                Err(error) => model.trouble = Some(error),
            }
            due = Instant::now() + interval;
        } else if let Some(key) = event::read()?.as_key_press_event() {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                KeyCode::Up | KeyCode::Char('k') => model.select(-1),
                KeyCode::Down | KeyCode::Char('j') => model.select(1),
                KeyCode::PageUp => model.select(-10),
                KeyCode::PageDown => model.select(10),
                _ => {}
            }
        }
    }
}

#[derive(Default)]
struct Model {
    status: Status,
    /// Fastest first.
    flows: Vec<FlowSnapshot>,
    /// The latest reading of each byte counter, and the bits per second that led to it.
    meters: HashMap<Meter, (u64, f64)>,
    sampled: Option<Instant>,
    /// The site's bits per second out and in, newest first.
    history: VecDeque<[f64; 2]>,
    selected: usize,
    /// Why the figures have stopped.
    trouble: Option<api::Error>,
}

#[derive(PartialEq, Eq, Hash)]
enum Meter {
    Sent { peer: String, channel: String },
    Received { peer: String, channel: String },
    Flow(u8, SocketAddr, SocketAddr),
}

impl Model {
    fn handle_sample(&mut self, status: Status, mut flows: Vec<FlowSnapshot>, now: Instant) {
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
        let meters = readings.into_iter().map(|(meter, bytes)| (rate(&meter, bytes).unwrap_or(0.0), meter, bytes));
        self.meters = meters.map(|(rate, meter, bytes)| (meter, (bytes, rate))).collect();

        flows.sort_by(|a, b| self.flow_rate(b).total_cmp(&self.flow_rate(a)));
        let total = add(status.peers.iter().map(|peer| self.peer_rates(peer)));
        self.history.push_front(total);
        self.history.truncate(HISTORY);
        (self.status, self.flows, self.trouble) = (status, flows, None);
        self.select(0);
    }

    fn select(&mut self, step: isize) {
        self.selected = self.selected.saturating_add_signed(step).min(self.status.peers.len().saturating_sub(1));
    }

    fn peer_rates(&self, peer: &api::PeerStatus) -> [f64; 2] {
        add(peer.channels.iter().map(|channel| self.channel_rates(&peer.name, &channel.state.name)))
    }

    fn channel_rates(&self, peer: &str, channel: &str) -> [f64; 2] {
        channel_meters(peer, channel).map(|meter| self.rate(&meter))
    }

    fn flow_rate(&self, flow: &FlowSnapshot) -> f64 {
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

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use serde_json::json;

    use super::*;

    fn sample(model: &mut Model, sent: u64, now: Instant) {
        let status = json!({"site": "office", "peers": [{"name": "cloud", "up": true,
            "paths": [{"name": "main", "up": true, "rtt_ms": 20.4}], "channels": [{"name": "data", "tx_bytes": sent}]}]});
        let flow = |port: u16, bytes: u64| {
            json!({"protocol": 6, "source": "10.0.0.2:4000", "destination": format!("10.0.0.1:{port}"),
                   "channel": "data", "outbound": true, "bytes": bytes})
        };
        let flows = json!([flow(1, 9_000_000_000), flow(2, sent)]);
        model.handle_sample(serde_json::from_value(status).unwrap(), serde_json::from_value(flows).unwrap(), now);
    }

    fn screen(model: &Model, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| view::draw(frame, model)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn rates_come_from_differences_and_survive_a_restart() {
        let (mut model, start) = (Model::default(), Instant::now());
        sample(&mut model, 1_000_000, start);
        sample(&mut model, 6_000_000, start + Duration::from_secs(2));
        let shown = screen(&model, 80, 24);
        assert!(shown.contains("20.0 Mbit/s") && shown.contains("20.4 ms"), "{shown}");
        assert!(shown.find("10.0.0.1:2").unwrap() < shown.find("10.0.0.1:1").unwrap(), "the busy flow comes first");

        sample(&mut model, 10, start + Duration::from_secs(3));
        assert_eq!(model.channel_rates("cloud", "data"), [0.0, 0.0]);
        assert!(screen(&model, 12, 2).contains("office"));
    }
}
