//! Takes the daemon's events to the disk on a thread of their own. What does not fit or cannot be written is counted.

use std::{
    io, mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, SystemTime},
};

use strum::EnumCount;

use super::{Event, Journal, journal::Class};

/// Of each class. Enough for a hub whose every peer comes up at once.
const MAX_WAITING: usize = 8192;
/// How long the last events may delay an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Queue(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    waiting: [Vec<Event>; Class::COUNT],
    busy: bool,
    lost: u64,
    /// How many of those an event on disk tells of.
    reported: u64,
}

impl Queue {
    pub fn start(journal: Journal) -> io::Result<Self> {
        let queue = Self::default();
        let writer = queue.clone();
        thread::Builder::new().name("events".into()).spawn(move || {
            loop {
                writer.write_next(&journal);
            }
        })?;
        Ok(queue)
    }

    pub fn push(&self, event: Event) {
        let state = &mut *self.state();
        match &mut state.waiting[Class::of(&event) as usize] {
            waiting if waiting.len() < MAX_WAITING => waiting.push(event),
            _ => state.lost += 1,
        }
        state.busy = true;
        self.0.1.notify_all();
    }

    pub fn lost(&self) -> u64 {
        self.state().lost
    }

    pub fn finish(&self) {
        drop(self.0.1.wait_timeout_while(self.state(), FLUSH_TIMEOUT, |state| state.busy));
    }

    fn write_next(&self, journal: &Journal) {
        let mut state = self.0.1.wait_while(self.state(), |state| !state.busy).unwrap_or_else(PoisonError::into_inner);
        let (batches, unreported) = (mem::take(&mut state.waiting), state.lost - state.reported);
        drop(state);
        let failed = batches.iter().filter(|batch| !batch.is_empty() && journal.append(batch).is_err());
        let failed = failed.map(Vec::len).sum::<usize>() as u64;
        let message = "events were lost, because the disk was slow or full";
        let loss = || Event::new("events_lost", message, SystemTime::now()).with("count", unreported);
        let is_reported = unreported > 0 && failed == 0 && journal.append(&[loss()]).is_ok();

        let mut state = self.state();
        state.lost += failed;
        state.reported += if is_reported { unreported } else { 0 };
        state.busy = state.waiting.iter().any(|waiting| !waiting.is_empty());
        self.0.1.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::events::journal::tests::{event, journal};

    #[test]
    fn what_a_full_queue_or_a_bad_disk_loses_is_counted_and_recorded_later() {
        let ((dir, journal), queue) = (journal(1 << 20), Queue::default());
        let obstacle = dir.path().join("events");
        fs::write(&obstacle, "").unwrap();
        queue.push(event("started", 0));
        queue.write_next(&journal);
        assert_eq!(queue.lost(), 1);

        fs::remove_file(obstacle).unwrap();
        (0..MAX_WAITING + 2).for_each(|_| queue.push(event("path_down", 2)));
        queue.push(event("joined", 1));
        queue.write_next(&journal);
        let events = journal.read().unwrap();
        let last = events.last().unwrap();
        assert_eq!((&*events[0].kind, &*last.kind, &last.fields["count"]), ("joined", "events_lost", &3.into()));
    }
}
