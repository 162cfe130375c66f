//! `plait top`.

mod model;
mod view;

use std::io::{IsTerminal, stdout};
use std::time::{Duration, Instant};

use plait_core::units::Span;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

use self::model::Model;
use crate::api::Client;
use crate::failure::usage;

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
                Err(error) => model.error = Some(error),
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
