//! The threads that drive a card, and the requests that each may have in flight.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;

use super::counters::AtomicCounters;
use super::driver::{Driver, Submission};
use super::openssl::Provider;
use super::request::{Fault, Request};
use crate::job::Batch;
use crate::{Concurrency, Tuning, lock};

/// Dropping a pool stops its drivers. Each stays until the card has returned all that it holds.
pub(super) struct DriverPool {
    drivers: Vec<Driver>,
    depth: usize,
    /// The free slots of each driver.
    free: Mutex<Vec<usize>>,
    freed: Condvar,
    /// Counts the requests sent without a reservation, which go to the drivers in turn.
    sent: AtomicUsize,
    spare: Mutex<Vec<Batch>>,
    timeout: Duration,
    pub counters: Arc<AtomicCounters>,
}

impl DriverPool {
    pub fn start(
        provider: &'static Provider,
        concurrency: Concurrency,
        tuning: &Tuning,
        counters: &Arc<AtomicCounters>,
    ) -> Result<Self, Fault> {
        let threads = concurrency.threads.clamp(1, Concurrency::MAX.threads);
        let depth = concurrency.depth.clamp(1, Concurrency::MAX.depth);
        let deadline = tuning.coalesce.then_some(tuning.coalesce_deadline);
        let mut drivers = Vec::new();
        for _ in 0..threads {
            let driver = Driver::spawn(provider, deadline, Arc::clone(counters));
            drivers.push(driver.map_err(|error| Fault::NoThread(error.to_string()))?);
        }
        Ok(Self {
            drivers,
            depth,
            free: Mutex::new(vec![depth; threads]),
            freed: Condvar::new(),
            sent: AtomicUsize::new(0),
            spare: Mutex::default(),
            timeout: tuning.timeout,
            counters: Arc::clone(counters),
        })
    }

    pub fn concurrency(&self) -> Concurrency {
        Concurrency { threads: self.drivers.len(), depth: self.depth }
    }

    /// Slots for up to `wanted` requests, with the least busy driver. `None` if the card is full,
    /// and with `wait`, if it stays so until the timeout.
    pub fn reserve(&self, wanted: usize, wait: bool) -> Option<Reservation<'_>> {
        let mut free = lock(&self.free);
        if wait {
            let full = |free: &mut Vec<usize>| free.iter().all(|&slots| slots == 0);
            let waited = self.freed.wait_timeout_while(free, self.timeout, full);
            free = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let (driver, slots) = free.iter_mut().enumerate().max_by_key(|(_, slots)| **slots)?;
        let len = wanted.min(*slots);
        *slots -= len;
        (len > 0).then(|| Reservation { pool: self, driver, len })
    }

    /// Submits without a reservation: for a pool that has no other caller.
    pub fn submit_to_first(&self, request: Request) -> Pending<'_> {
        Reservation { pool: self, driver: 0, len: 0 }.submit(request)
    }

    /// For a caller that keeps to the depth by itself, and counts its own submissions. `reply` is called on the driver's
    /// thread, if the card ever answers.
    pub fn send(&self, request: Request, reply: impl FnOnce(Result<Batch, Fault>) + Send + 'static) {
        let driver = &self.drivers[self.sent.fetch_add(1, Relaxed) % self.drivers.len()];
        driver.submit(Submission { request, reply: Box::new(reply) });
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

/// Slots on the card, given back on drop.
pub(super) struct Reservation<'a> {
    pool: &'a DriverPool,
    driver: usize,
    len: usize,
}

impl<'a> Reservation<'a> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn submit(self, request: Request) -> Pending<'a> {
        self.pool.counters.count_submission(self.len);
        let (reply, answer) = crossbeam_channel::bounded(1);
        // A caller that has given up is gone, and only now may its buffer go too.
        let reply = Box::new(move |done| drop(reply.send(done)));
        self.pool.drivers[self.driver].submit(Submission { request, reply });
        Pending { reservation: self, answer, since: Instant::now() }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        lock(&self.pool.free)[self.driver] += self.len;
        self.pool.freed.notify_all();
    }
}

/// A submission that the card has.
pub(super) struct Pending<'a> {
    reservation: Reservation<'a>,
    answer: Receiver<Result<Batch, Fault>>,
    since: Instant,
}

impl Pending<'_> {
    /// The batch, with each job's `ok` set. After a timeout the driver keeps it.
    pub fn wait(self) -> Result<Batch, Fault> {
        let timeout = self.reservation.pool.timeout;
        let answer = self.answer.recv_timeout(timeout.saturating_sub(self.since.elapsed()));
        answer.unwrap_or(Err(Fault::Hung(timeout)))
    }
}
