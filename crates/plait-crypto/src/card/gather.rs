//! Gathers the messages of many connections into one submission, for callers that must not block.
//!
//! A caller copies the card's share of its messages into the open *round*, and lets every other task that is ready do the
//! same. The first to run again submits the round. Each then does the rest of its own on the CPU, and sleeps.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};
use tokio::time::timeout;

use super::caller::{Caller, spot_check};
use super::device::Device;
use super::pool::DriverPool;
use super::request::{Fault, Operation, Request, Secret};
use super::share::Shares;
use crate::job::{Batch, Direction};
use crate::{Cipher, Job, Plan, lock};

pub(super) struct Gatherer {
    pub pool: DriverPool,
    device: Arc<Device>,
    /// A permit for each further request that the card may have.
    room: Arc<Semaphore>,
    /// For each cipher and direction.
    forming: [[Mutex<Option<Round>>; 2]; Cipher::ALL.len()],
    feedback: Arc<Feedback>,
}

/// A submission while callers are joining it.
struct Round {
    plan: Plan,
    /// The first caller's size of message, and the card's share of such.
    size: usize,
    percent: usize,
    /// The messages that the card could have had, and their bytes.
    offered: usize,
    offered_bytes: usize,
    batch: Batch,
    keys: Vec<(Arc<Secret>, usize)>,
    permits: Vec<OwnedSemaphorePermit>,
    outcome: Arc<Outcome>,
}

/// `None` if the round was too small to be worth submitting.
type Outcome = SetOnce<Option<Result<Batch, Fault>>>;

/// A caller's part of a round.
struct Part {
    outcome: Arc<Outcome>,
    /// Its messages' places in the round's batch.
    start: usize,
    len: usize,
}

/// Moves the card's share to where the host just does not wait for it, whichever callers keep the host busy.
struct Feedback {
    shares: Shares,
    /// How many callers are working on the CPU, and when one last was.
    host: Mutex<(usize, Instant)>,
}

impl Gatherer {
    pub fn new(pool: DriverPool, device: &Arc<Device>) -> Self {
        let concurrency = pool.concurrency();
        Self {
            pool,
            device: Arc::clone(device),
            room: Arc::new(Semaphore::new(concurrency.threads * concurrency.depth)),
            forming: Default::default(),
            feedback: Arc::new(Feedback { shares: Shares::default(), host: Mutex::new((0, Instant::now())) }),
        }
    }

    /// Does every job, even when it returns the card's fault. Otherwise returns the places of those that the card did.
    pub async fn run(
        &self,
        caller: Caller<'_>,
        plan: Plan,
        buffer: &mut [u8],
        jobs: &mut [Job],
    ) -> Result<Vec<usize>, Fault> {
        let tuning = &self.device.tuning;
        let (selected, _) = caller.select(plan.min_size, buffer, jobs);
        caller.on_cpu(buffer, jobs, (0..jobs.len()).filter(|place| selected.binary_search(place).is_err()));
        let most = if tuning.overflow { usize::MAX } else { self.pool.concurrency().depth };
        let (mut on_card, mut groups) = (Vec::new(), selected.chunks(most));
        while let Some(group) = groups.next() {
            match self.run_group(caller, plan, buffer, jobs, group).await {
                Ok(taken) => on_card.extend_from_slice(&group[..taken]),
                Err(fault) => {
                    caller.on_cpu(buffer, jobs, groups.flatten().copied());
                    return Err(fault);
                }
            }
        }
        Ok(on_card)
    }

    /// Returns how many of `group`, from its start, the card did.
    async fn run_group(
        &self,
        caller: Caller<'_>,
        plan: Plan,
        buffer: &mut [u8],
        jobs: &mut [Job],
        group: &[usize],
    ) -> Result<usize, Fault> {
        let tuning = &self.device.tuning;
        let reserved = match tuning.overflow {
            true => None,
            false => {
                let waited = timeout(tuning.timeout, Arc::clone(&self.room).acquire_many_owned(group.len() as u32));
                waited.await.ok().and_then(Result::ok)
            }
        };
        let Part { outcome, start, len } = self.join(caller, plan, reserved, buffer, jobs, group);
        tokio::task::yield_now().await;
        self.submit(caller, &outcome);

        let (given, own) = group.split_at(len);
        self.feedback.work(|| caller.on_cpu(buffer, jobs, own.iter().copied()));
        if given.is_empty() {
            return Ok(0);
        }
        let done = match timeout(tuning.timeout, outcome.wait()).await {
            Ok(Some(done)) => done.as_ref().map_err(Fault::clone),
            Ok(None) => {
                self.feedback.work(|| caller.on_cpu(buffer, jobs, given.iter().copied()));
                return Ok(0);
            }
            Err(_) => Err(Fault::Hung(tuning.timeout)),
        };
        let taken =
            self.feedback.work(|| caller.take(done, (start..).zip(given.iter().copied()).collect(), buffer, jobs));
        if taken.is_err() {
            self.pool.counters.redone.fetch_add(len as u64, Relaxed);
        }
        if let Some(Some(Ok(batch))) = Arc::into_inner(outcome).and_then(SetOnce::into_inner) {
            self.pool.recycle(batch);
        }
        taken.map(|()| len)
    }

    /// Adds the card's share of `group` to the open round, or all of it if room was `reserved`.
    fn join(
        &self,
        caller: Caller<'_>,
        plan: Plan,
        reserved: Option<OwnedSemaphorePermit>,
        buffer: &[u8],
        jobs: &[Job],
        group: &[usize],
    ) -> Part {
        let mut forming = lock(self.forming(caller));
        let round = forming.get_or_insert_with(|| {
            let size = jobs[group[0]].size();
            Round {
                plan,
                size,
                percent: self.feedback.shares.get(caller.secret.cipher, size).percent_or(plan.percent).min(100),
                offered: 0,
                offered_bytes: 0,
                batch: self.pool.spare_batch(),
                keys: Vec::new(),
                permits: Vec::new(),
                outcome: Arc::default(),
            }
        });
        round.offered += group.len();
        round.offered_bytes += group.iter().map(|&place| jobs[place].size()).sum::<usize>();
        let start = round.batch.jobs.len();
        let permit = reserved.or_else(|| {
            let wanted = (round.offered * round.percent).div_ceil(100).saturating_sub(start).min(group.len());
            let room = wanted.min(self.room.available_permits());
            self.pool.counters.overflowed.fetch_add((wanted - room) as u64, Relaxed);
            Arc::clone(&self.room).try_acquire_many_owned(room as u32).ok().filter(|_| room > 0)
        });
        let len = permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        if let Some(permit) = permit {
            group[..len].iter().for_each(|&place| round.batch.push_copy(buffer, &jobs[place]));
            round.keys.push((Arc::clone(caller.secret), len));
            round.permits.push(permit);
        }
        Part { outcome: Arc::clone(&round.outcome), start, len }
    }

    /// Closes the round that `outcome` belongs to, unless another of its callers has.
    fn submit(&self, caller: Caller<'_>, outcome: &Arc<Outcome>) {
        let round = lock(self.forming(caller)).take_if(|round| Arc::ptr_eq(&round.outcome, outcome));
        let Some(Round { plan, size, percent, offered_bytes, mut batch, mut keys, permits, .. }) = round else {
            return;
        };
        let Some((last_key, last_count)) = keys.last_mut().filter(|_| offered_bytes >= plan.min_batch_bytes) else {
            self.pool.recycle(batch);
            let _ = outcome.set(None);
            return;
        };
        self.pool.counters.count_submission(batch.jobs.len());
        let (direction, cipher) = (caller.direction, caller.secret.cipher);
        let check = self.device.tuning.spot_check.then(|| Check::of_last(&mut batch, last_key, direction));
        *last_count += usize::from(check.is_some() && direction == Direction::Open);

        let (device, feedback, submitted) = (Arc::clone(&self.device), Arc::clone(&self.feedback), Instant::now());
        let outcome = Arc::downgrade(outcome);
        self.pool.send(Request { operation: Operation::Cipher { direction, keys }, batch }, move |done| {
            drop(permits);
            if device.tuning.adapts() {
                feedback.adjust(cipher, size, percent, submitted);
            }
            let checked = done.and_then(|done| check.map_or(Ok(()), |check| check.run(&device, &done)).map(|()| done));
            if let Some(outcome) = Weak::upgrade(&outcome) {
                let _ = outcome.set(Some(checked));
            }
        });
    }

    fn forming(&self, caller: Caller<'_>) -> &Mutex<Option<Round>> {
        &self.forming[caller.secret.cipher.index()][caller.direction as usize]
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

impl Feedback {
    fn work<T>(&self, work: impl FnOnce() -> T) -> T {
        lock(&self.host).0 += 1;
        let result = work();
        let mut host = lock(&self.host);
        *host = (host.0 - 1, Instant::now());
        result
    }

    /// A round that was `submitted` with `percent` on the card is back.
    fn adjust(&self, cipher: Cipher, size: usize, percent: usize, submitted: Instant) {
        let ((working, worked_until), now) = (*lock(&self.host), Instant::now());
        let idle_since = if working > 0 { now } else { worked_until.max(submitted) };
        self.shares.get(cipher, size).adjust(percent, idle_since - submitted, now - idle_since);
    }
}
