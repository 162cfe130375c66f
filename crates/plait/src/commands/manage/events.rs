//! `plait events`.

use std::{
    io::{BufWriter, Write, stdout},
    time::SystemTime,
};

use anyhow::Context;
use plait_core::{text::printable, units::Span};
use serde_json::Value;

use crate::{
    events::{Event, Journal, timestamp},
    failure::usage,
    folder::Folder,
    show,
};

#[derive(clap::Args)]
pub struct Events {
    /// Only those of this last while, such as 1h or 30d
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Only this kind, such as changed; repeat for more
    #[arg(long, value_delimiter = ',')]
    kind: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Events {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let unreadable =
            || format!("cannot read {}; run this as the site's user, or as root", folder.events().display());
        let events = Journal::new(folder).read().with_context(unreadable)?;
        if events.is_empty() && !folder.has_site() {
            return Err(usage(format!("there is no site in {}", folder.state().display())));
        }
        let mut out = BufWriter::new(stdout().lock());
        for event in self.choose(events, SystemTime::now()) {
            writeln!(out, "{}", if self.json { json(&event)? } else { describe(&event) })?;
        }
        Ok(out.flush()?)
    }

    fn choose(&self, mut events: Vec<Event>, now: SystemTime) -> Vec<Event> {
        let start = self.since.and_then(|since| now.checked_sub(since.0)).map(timestamp).unwrap_or_default();
        events.retain(|event| event.time >= start && (self.kind.is_empty() || self.kind.contains(&event.kind)));
        events
    }
}

/// JSON itself escapes only the first 32 control characters.
fn json(event: &Event) -> serde_json::Result<String> {
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    Ok(serde_json::to_string(event)?.chars().map(escape).collect())
}

fn describe(event: &Event) -> String {
    let plain = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => show::NONE.into(),
        other => other.to_string(),
    };
    let time = event.time.split_once('.').map_or(event.time.clone(), |(seconds, _)| format!("{seconds}Z"));
    let mut line = format!("{time}  {:<10}  {}", event.kind, event.message);
    for (name, value) in event.fields.iter().filter(|(name, _)| *name != "changes") {
        line += &format!(" {name}={}", plain(value));
    }
    if let Some(actor) = &event.actor {
        let from = actor.from.map(|address| format!(" from {address}")).unwrap_or_default();
        line += &format!(" ({}, by {}{from})", actor.command, actor.user);
    }
    let changes = event.fields.get("changes").and_then(Value::as_array).into_iter().flatten();
    let changes =
        changes.map(|one| format!("    {}: {} -> {}", plain(&one["key"]), plain(&one["old"]), plain(&one["new"])));
    [line].into_iter().chain(changes).map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    fn event(time: &str, message: &str) -> Event {
        serde_json::from_value(json!({"time": time, "kind": "path_down", "message": message, "path": message})).unwrap()
    }

    #[test]
    fn a_peers_text_is_printed_safely_in_both_forms() {
        let event = event("1970-01-01T00:00:00.000000Z", "a\u{1b}[2J\u{9b}\nb");
        let line = json(&event).unwrap();
        assert!(!(describe(&event) + &line).contains(char::is_control));
        assert_eq!(serde_json::from_str::<Event>(&line).unwrap(), event);
    }

    #[test]
    fn since_counts_back_from_now_and_may_reach_before_the_epoch() {
        let all = vec![event("1970-01-01T00:59:59.999999Z", ""), event("1970-01-01T01:00:00.000000Z", "")];
        let chosen = |since: &str| {
            let events = Events { since: since.parse().ok(), kind: Vec::new(), json: false };
            events.choose(all.clone(), SystemTime::UNIX_EPOCH + Duration::from_secs(7200))
        };
        assert_eq!((&chosen("1h")[..], &chosen("100y")), (&all[1..], &all));
    }
}
