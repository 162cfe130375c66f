//! A round: the messages of many callers, under as many keys, that go to the card as one submission.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, SetOnce};

use super::caller::spot_check;
use super::device::Device;
use super::pool::DriverPool;
use super::request::{Fault, Operation, Request, Secret};
use crate::Job;
use crate::job::{Batch, Direction};

/// `None` if the round was too small to be worth submitting.
pub(super) type Outcome = SetOnce<Option<Result<Batch, Fault>>>;

pub(super) struct Round {
    pub batch: Batch,
    pub outcome: Arc<Outcome>,
    keys: Vec<(Arc<Secret>, usize)>,
    permits: Vec<OwnedSemaphorePermit>,
}

impl Round {
    pub fn new(pool: &DriverPool) -> Self {
        Self { batch: pool.spare_batch(), outcome: Arc::default(), keys: Vec::new(), permits: Vec::new() }
    }

    /// Adds copies of `jobs`, for which `room` was taken on the card.
    pub fn push<'a>(
        &mut self,
        secret: &Arc<Secret>,
        room: OwnedSemaphorePermit,
        buffer: &[u8],
        jobs: impl ExactSizeIterator<Item = &'a Job>,
    ) {
        self.keys.push((Arc::clone(secret), jobs.len()));
        self.permits.push(room);
        jobs.for_each(|job| self.batch.push_copy(buffer, job));
    }

    /// Leaves the messages to their callers.
    pub fn cancel(self, pool: &DriverPool) {
        pool.recycle(self.batch);
        let _ = self.outcome.set(None);
    }

    /// `on_return` is called on the driver's thread, when the card has done it.
    pub fn submit(
        self,
        pool: &DriverPool,
        device: &Arc<Device>,
        direction: Direction,
        on_return: impl FnOnce() + Send + 'static,
    ) {
        let Self { mut batch, outcome, mut keys, permits } = self;
        pool.counters.count_submission(batch.jobs.len());
        let (last_key, last_count) = keys.last_mut().expect("a round starts with its first caller");
        let check = device.tuning.spot_check.then(|| Check::of_last(&mut batch, last_key, direction));
        *last_count += usize::from(check.is_some() && direction == Direction::Open);

        let (device, outcome) = (Arc::clone(device), Arc::downgrade(&outcome));
        pool.send(Request { operation: Operation::Cipher { direction, keys }, batch }, move |done| {
            drop(permits);
            on_return();
            let checked = done.and_then(|done| check.map_or(Ok(()), |check| check.run(&device, &done)).map(|()| done));
            if let Some(outcome) = outcome.upgrade() {
                let _ = outcome.set(Some(checked));
            }
        });
    }
}

/// The spot check of a round. One wrong record ends its connection, so the sample is the last message: a card works in
/// order, and a fault that sets in anywhere in the round shows there.
struct Check {
    secret: Arc<Secret>,
    direction: Direction,
    sample: usize,
    copy: Batch,
}

impl Check {
    /// When opening, adds the forgery to `batch`.
    fn of_last(batch: &mut Batch, secret: &Arc<Secret>, direction: Direction) -> Self {
        let (sample, mut copy) = (batch.jobs.len() - 1, Batch::default());
        copy.push_copy(&batch.buffer, &batch.jobs[sample]);
        if direction == Direction::Open {
            batch.push_copy(&copy.buffer, &copy.jobs[0]);
            batch.forge_last();
        }
        Self { secret: Arc::clone(secret), direction, sample, copy }
    }

    fn run(self, device: &Device, done: &Batch) -> Result<(), Fault> {
        let Batch { mut buffer, mut jobs } = self.copy;
        device.cpu.key(self.secret.cipher, &self.secret.bytes).run(self.direction, &mut buffer, &mut jobs);
        spot_check(self.direction, done, self.sample, &buffer, &jobs[0])
    }
}
