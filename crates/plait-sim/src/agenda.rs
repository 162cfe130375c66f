//! What is to happen, in order of time.

use std::{collections::BTreeMap, time::Instant};

pub struct Agenda<E> {
    /// Events of one moment keep the order in which they were added.
    events: BTreeMap<(Instant, u64), E>,
    added: u64,
}

/// The one pending wake-up of something that has a `poll_timeout`.
#[derive(Default)]
pub struct Timer(Option<(Instant, u64)>);

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), added: 0 }
    }

    pub fn add(&mut self, at: Instant, event: E) {
        self.added += 1;
        self.events.insert((at, self.added), event);
    }

    /// Makes sure of `event` by `due`. A timer that is set for earlier stays, and rings for nothing.
    pub fn arm(&mut self, timer: &mut Timer, due: Option<Instant>, event: E) {
        let pending = timer.0.filter(|key| self.events.contains_key(key));
        let Some(due) = due.filter(|due| pending.is_none_or(|(set, _)| *due < set)) else { return };
        if let Some(key) = pending {
            self.events.remove(&key);
        }
        self.add(due, event);
        timer.0 = Some((due, self.added));
    }

    pub fn pop(&mut self, until: Instant) -> Option<(Instant, E)> {
        let ((at, _), event) = self.events.first_entry().filter(|first| first.key().0 <= until)?.remove_entry();
        Some((at, event))
    }
}
