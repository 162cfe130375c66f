//! Picks events out of the log.

use std::{fmt, time::SystemTime};

use serde_json::Value;
use tracing::{
    Metadata, Subscriber,
    field::{Field, Visit},
    level_filters::LevelFilter,
    subscriber::Interest,
};
use tracing_subscriber::{EnvFilter, Layer, layer::Context};

use super::Event;
use crate::secrets;

/// In characters.
const MAX_TEXT: usize = 1024;
/// A field of the same name gets an underscore after it.
const RESERVED: [&str; 5] = ["time", "kind", "user", "from", "command"];

/// The log's filter, which first records every event. A callsite that is neither logged nor an event stays disabled.
pub struct Recorder(pub EnvFilter);

impl<S: Subscriber> Layer<S> for Recorder {
    fn register_callsite(&self, callsite: &'static Metadata<'static>) -> Interest {
        if is_event(callsite) { Interest::always() } else { Layer::<S>::register_callsite(&self.0, callsite) }
    }

    fn enabled(&self, callsite: &Metadata<'_>, context: Context<'_, S>) -> bool {
        is_event(callsite) || self.0.enabled(callsite, context)
    }

    fn event_enabled(&self, line: &tracing::Event<'_>, context: Context<'_, S>) -> bool {
        if !is_event(line.metadata()) {
            return true;
        }
        let mut event = Event::new("", "", SystemTime::now());
        line.record(&mut event);
        super::record(event);
        self.0.enabled(line.metadata(), context)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::TRACE)
    }
}

fn is_event(callsite: &Metadata<'_>) -> bool {
    callsite.is_event() && callsite.fields().field("event").is_some()
}

impl Event {
    fn set(&mut self, field: &Field, value: Value) {
        match (field.name(), value) {
            ("event", Value::String(kind)) => self.kind = kind,
            ("message", Value::String(message)) => self.message = message,
            (name, value) if RESERVED.contains(&name) => drop(self.fields.insert(format!("{name}_"), value)),
            (name, value) => drop(self.fields.insert(name.into(), value)),
        }
    }
}

impl Visit for Event {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, secrets::hide(value).chars().take(MAX_TEXT).collect::<String>().into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value.into());
    }
}
