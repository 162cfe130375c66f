//! The audit trail. Any `tracing` event with a field named `event` is recorded as an event of that kind.
//!
//! `layer` picks them out of the log, `actor` says who runs a command, and `journal` keeps them on disk: at once in a
//! command, and through `queue` in the daemon. `changes` records what `diff` finds between two versions of plait.toml.

mod actor;
pub mod changes;
mod diff;
mod journal;
mod layer;
mod queue;

use std::{
    io,
    sync::{Once, OnceLock},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::queue::Queue;
pub use self::{actor::Actor, journal::Journal, layer::Recorder};
use crate::folder::Folder;

static PROCESS: OnceLock<Process> = OnceLock::new();
static QUEUE: OnceLock<Queue> = OnceLock::new();

struct Process {
    journal: Journal,
    command: String,
}

/// It is stored, so fields may only be added.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// RFC 3339, in UTC and to the microsecond, so that it sorts as text.
    pub time: String,
    pub kind: String,
    #[serde(flatten)]
    pub actor: Option<Actor>,
    #[serde(default)]
    pub message: String,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Event {
    fn new(kind: &str, message: impl Into<String>, now: SystemTime) -> Self {
        Self { time: timestamp(now), kind: kind.into(), actor: None, message: message.into(), fields: Map::new() }
    }

    fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(name.into(), value.into());
        self
    }
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// From here on, events are written as they happen, in the name of whoever runs `command`.
pub fn start(folder: &Folder, command: &str) {
    _ = PROCESS.set(Process { journal: Journal::new(folder), command: command.into() });
}

/// Who runs this process.
pub fn actor() -> Actor {
    Actor::of_process(PROCESS.get().map_or("", |process| &process.command))
}

/// From here on, events are the site's own, and none waits for the disk. This starts a thread, so drop privileges first.
pub fn detach() -> io::Result<()> {
    if let Some(process) = PROCESS.get() {
        _ = QUEUE.set(Queue::start(process.journal.clone())?);
    }
    Ok(())
}

/// Gives the disk a moment to take what is waiting.
pub fn finish() {
    QUEUE.get().inspect(|queue| queue.finish());
}

/// How many of the daemon's events were not written.
pub fn lost() -> u64 {
    QUEUE.get().map_or(0, Queue::lost)
}

/// For what the daemon does at someone's request.
pub fn record_for(actor: &Actor, kind: &str, message: &str) {
    record(Event { actor: Some(actor.clone()), ..Event::new(kind, message, SystemTime::now()) });
}

fn record(mut event: Event) {
    match (QUEUE.get(), PROCESS.get()) {
        (Some(queue), _) => queue.push(event),
        (None, Some(process)) => {
            event.actor.get_or_insert_with(actor);
            process.journal.append(&[event]).unwrap_or_else(warn_unrecorded);
        }
        (None, None) => {}
    }
}

/// Not through `tracing`, from inside which this may be called.
fn warn_unrecorded(error: io::Error) {
    static WARNED: Once = Once::new();
    let warning = format!("warning: this is not recorded in the events: {error}\n");
    WARNED.call_once(|| drop(io::Write::write(&mut crate::log::Log, warning.as_bytes())));
}
