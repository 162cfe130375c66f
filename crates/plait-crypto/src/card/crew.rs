//! The threads that drive a card, and the room that they have.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde::{Deserialize, Serialize};

use super::driver::{Driver, Submission};
use super::openssl::Provider;
use super::{Fault, Secret, Tally};
use crate::job::{Batch, Direction};
use crate::{Tuning, lock};

/// How a card is kept busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staffing {
    /// The threads that drive it: 1 to 64.
    pub threads: usize,
    /// The requests that each keeps in flight: 1 to 256. With all taken, the card is full.
    pub depth: usize,
}

impl Staffing {
    pub(super) const MOST: Self = Self { threads: 64, depth: 256 };
}

/// Dropping a crew dismisses its drivers. Each stays until the card has returned all that it holds.
pub(super) struct Crew {
    drivers: Vec<Driver>,
    depth: usize,
    /// The free places of each driver.
    free: Mutex<Vec<usize>>,
    freed: Condvar,
    spare: Mutex<Vec<Batch>>,
    timeout: Duration,
    pub tally: Arc<Tally>,
}

impl Crew {
    pub fn start(
        provider: &'static Provider,
        staffing: Staffing,
        tuning: &Tuning,
        tally: &Arc<Tally>,
    ) -> Result<Self, Fault> {
        let threads = staffing.threads.clamp(1, Staffing::MOST.threads);
        let depth = staffing.depth.clamp(1, Staffing::MOST.depth);
        let deadline = tuning.coalesce.then_some(tuning.coalesce_deadline);
        let drivers = (0..threads)
            .map(|_| Driver::spawn(provider, deadline, Arc::clone(tally)))
            .collect::<Result<_, _>>()
            .map_err(|error| Fault::NoThread(error.to_string()))?;
        Ok(Self {
            drivers,
            depth,
            free: Mutex::new(vec![depth; threads]),
            freed: Condvar::new(),
            spare: Mutex::default(),
            timeout: tuning.timeout,
            tally: Arc::clone(tally),
        })
    }

    pub fn staffing(&self) -> Staffing {
        Staffing { threads: self.drivers.len(), depth: self.depth }
    }

    /// Room for up to `wanted` requests, with the least busy driver. `None` if the card is full,
    /// and with `wait`, if it stays so until the timeout.
    pub fn reserve(&self, wanted: usize, wait: bool) -> Option<Room<'_>> {
        let mut free = lock(&self.free);
        if wait {
            let full = |free: &mut Vec<usize>| free.iter().all(|&places| places == 0);
            let waited = self.freed.wait_timeout_while(free, self.timeout, full);
            free = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let (driver, places) = free.iter_mut().enumerate().max_by_key(|(_, places)| **places)?;
        let len = wanted.min(*places);
        *places -= len;
        (len > 0).then(|| Room { crew: self, driver, len })
    }

    /// Submits without asking for room: for a crew that has no other caller.
    pub fn submit_to_first(&self, secret: &Arc<Secret>, direction: Direction, batch: Batch) -> Pending<'_> {
        Room { crew: self, driver: 0, len: 0 }.submit(secret, direction, batch)
    }

    pub fn spare_batch(&self) -> Batch {
        lock(&self.spare).pop().unwrap_or_default()
    }

    pub fn recycle(&self, mut batch: Batch) {
        batch.buffer.clear();
        batch.jobs.clear();
        lock(&self.spare).push(batch);
    }
}

/// Places on the card, given back on drop.
pub(super) struct Room<'a> {
    crew: &'a Crew,
    driver: usize,
    len: usize,
}

impl<'a> Room<'a> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn submit(self, secret: &Arc<Secret>, direction: Direction, batch: Batch) -> Pending<'a> {
        let crew = self.crew;
        crew.tally.submissions.fetch_add(1, Relaxed);
        crew.tally.requests.fetch_add(self.len as u64, Relaxed);
        let (reply, answer) = crossbeam_channel::bounded(1);
        let secret = Arc::clone(secret);
        crew.drivers[self.driver].submit(Submission { secret, direction, batch, reply });
        Pending { room: self, answer, since: Instant::now() }
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        lock(&self.crew.free)[self.driver] += self.len;
        self.crew.freed.notify_all();
    }
}

/// A submission that the card has.
pub(super) struct Pending<'a> {
    room: Room<'a>,
    answer: Receiver<Result<Batch, Fault>>,
    since: Instant,
}

impl Pending<'_> {
    /// The batch, with each job's `ok` set. After a timeout the driver keeps it.
    pub fn wait(self) -> Result<Batch, Fault> {
        let timeout = self.room.crew.timeout;
        let answer = self.answer.recv_timeout(timeout.saturating_sub(self.since.elapsed()));
        answer.unwrap_or(Err(Fault::Hung(timeout)))
    }
}
