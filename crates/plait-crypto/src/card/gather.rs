//! Gathers the messages of many connections into rounds, for callers that must not block.
//!
//! A caller copies the card's share of its messages into the round that is forming, and lets every other task that is ready
//! do the same. The round is submitted when it is full, or when one of them runs again. What the card has no room for, the
//! caller does on the CPU, and looks for room again after each message. So neither waits while the other has work.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::thread;
use std::time::Instant;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SetOnce};
use tokio::task::yield_now;
use tokio::time::timeout;

use super::caller::Caller;
use super::device::Device;
use super::pool::DriverPool;
use super::request::Fault;
use super::round::{Outcome, Round};
use super::share::Shares;
use crate::{Cipher, Concurrency, Job, Plan, lock};

/// A round has as many messages as keep the card busy. The host also has sockets to serve, and is late with the next round,
/// so this many may be in flight.
const ROUNDS_IN_FLIGHT: usize = 4;

/// Joining a round that then proves too small is wasted work. After each such round in a row, twice as many callers with too
/// little of their own do not try, up to this many.
const MAX_DETERRED: usize = 1024;

pub(super) struct Gatherer {
    pub pool: DriverPool,
    device: Arc<Device>,
    /// A permit for each further request that the card may have.
    room: Arc<Semaphore>,
    /// For each cipher and direction.
    forming: [[Mutex<Option<Round>>; 2]; Cipher::ALL.len()],
    /// Hundredths of a message that the card's share has come to, so that callers with one each take turns.
    owed: AtomicUsize,
    /// The callers still to be deterred, and how many the next round that is too small will deter.
    deterred: Mutex<(usize, usize)>,
    feedback: Arc<Feedback>,
}

/// One call's terms.
#[derive(Clone, Copy)]
struct Call<'a> {
    caller: Caller<'a>,
    plan: Plan,
    /// Of its first message.
    size: usize,
}

/// A caller's messages in a round: their places among its jobs, and that of the first in the round's batch.
struct Part<'a> {
    places: &'a [usize],
    start: usize,
    outcome: Arc<Outcome>,
}

impl Gatherer {
    pub fn new(pool: DriverPool, device: &Arc<Device>) -> Self {
        let Concurrency { threads, depth } = pool.concurrency();
        Self {
            pool,
            device: Arc::clone(device),
            room: Arc::new(Semaphore::new(threads * depth * ROUNDS_IN_FLIGHT)),
            forming: Default::default(),
            owed: AtomicUsize::new(0),
            deterred: Mutex::default(),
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
        let (mut selected, bytes) = caller.select(plan.min_size, buffer, jobs);
        if bytes < plan.min_batch_bytes && self.deter() {
            selected.clear();
        }
        let call = Call { caller, plan, size: selected.first().map_or(0, |&first| jobs[first].size()) };
        let (mut rest, mut quota, mut parts) = (&selected[..], self.quota(call, selected.len()), Vec::new());
        while !rest.is_empty() {
            let room = self.reserve(quota.min(rest.len())).await;
            let given = room.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
            parts.extend(room.map(|room| self.join(call, room, &rest[..given], buffer, jobs)));
            (rest, quota) = (&rest[given..], quota - given);
            if given > 0 && quota.min(rest.len()) > 0 {
                continue;
            }
            self.let_others_join(call).await;
            if let Some((&own, later)) = rest.split_first() {
                if quota >= rest.len() {
                    self.pool.counters.overflowed.fetch_add(1, Relaxed);
                    // The card may only seem full because its driver is waiting for this core.
                    thread::yield_now();
                }
                self.feedback.work(|| caller.on_cpu(buffer, jobs, [own].into_iter()));
                rest = later;
            }
        }
        caller.on_cpu(buffer, jobs, (0..jobs.len()).filter(|place| selected.binary_search(place).is_err()));
        self.collect(caller, parts, buffer, jobs).await
    }

    fn deter(&self) -> bool {
        let (left, _) = &mut *lock(&self.deterred);
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }

    /// The card's share of `count` messages.
    fn quota(&self, Call { caller, plan, size }: Call<'_>, count: usize) -> usize {
        let hundredths = count * self.feedback.shares.get(caller.secret.cipher, size).percent_or(plan.percent).min(100);
        (self.owed.fetch_add(hundredths, Relaxed) % 100 + hundredths) / 100
    }

    /// Room for up to `wanted` requests.
    async fn reserve(&self, wanted: usize) -> Option<OwnedSemaphorePermit> {
        let (tuning, wanted) = (&self.device.tuning, wanted.min(self.pool.concurrency().depth));
        let wanted = if tuning.overflow { wanted.min(self.room.available_permits()) } else { wanted };
        if wanted == 0 {
            None
        } else if tuning.overflow {
            Arc::clone(&self.room).try_acquire_many_owned(wanted as u32).ok()
        } else {
            timeout(tuning.timeout, Arc::clone(&self.room).acquire_many_owned(wanted as u32)).await.ok()?.ok()
        }
    }

    fn join<'a>(
        &self,
        call: Call<'_>,
        room: OwnedSemaphorePermit,
        places: &'a [usize],
        buffer: &[u8],
        jobs: &[Job],
    ) -> Part<'a> {
        let mut forming = lock(self.forming(call.caller));
        let round = forming.get_or_insert_with(|| Round::new(&self.pool));
        let part = Part { places, start: round.batch.jobs.len(), outcome: Arc::clone(&round.outcome) };
        round.push(call.caller.secret, room, buffer, places.iter().map(|&place| &jobs[place]));
        let full = forming.take_if(|round| round.batch.jobs.len() >= self.pool.concurrency().depth);
        drop(forming);
        full.into_iter().for_each(|round| self.submit(call, round));
        part
    }

    /// Submits the round that is forming, once every task that is ready has run. Any caller may, so a round never waits for
    /// one whose connection has ended.
    async fn let_others_join(&self, call: Call<'_>) {
        let forming = self.forming(call.caller);
        let Some(outcome) = lock(forming).as_ref().map(|round| Arc::clone(&round.outcome)) else { return };
        if self.room.available_permits() > 0 {
            after_ready_tasks().await;
        }
        let same = lock(forming).take_if(|round| Arc::ptr_eq(&round.outcome, &outcome));
        same.into_iter().for_each(|round| self.submit(call, round));
    }

    fn submit(&self, Call { caller, plan, size }: Call<'_>, round: Round) {
        let bytes: usize = round.batch.jobs.iter().map(Job::size).sum();
        // The plan's batch includes the CPU's share.
        if bytes * 100 < plan.min_batch_bytes * plan.percent {
            let (left, next) = &mut *lock(&self.deterred);
            (*left, *next) = (*next, (2 * *next).clamp(1, MAX_DETERRED));
            // A share that is too small for any round would otherwise never grow.
            if self.device.tuning.adapts() {
                self.feedback.shares.get(caller.secret.cipher, size).raise(plan.percent);
            }
            return round.cancel(&self.pool);
        }
        *lock(&self.deterred) = (0, 0);
        let (cipher, submitted) = (caller.secret.cipher, Instant::now());
        let feedback = self.device.tuning.adapts().then(|| Arc::clone(&self.feedback));
        round.submit(&self.pool, &self.device, caller.direction, move || {
            feedback.into_iter().for_each(|feedback| feedback.adjust(cipher, size, plan, submitted));
        });
    }

    /// After a fault, no further part is waited for.
    async fn collect(
        &self,
        caller: Caller<'_>,
        parts: Vec<Part<'_>>,
        buffer: &mut [u8],
        jobs: &mut [Job],
    ) -> Result<Vec<usize>, Fault> {
        let (mut on_card, limit) = (Ok(Vec::new()), self.device.tuning.timeout);
        for Part { places, start, outcome } in parts {
            let answer = match &on_card {
                Ok(_) => timeout(limit, outcome.wait()).await.map_err(|_| Fault::Hung(limit)),
                Err(fault) => Err(Fault::clone(fault)),
            };
            let done = match answer {
                Ok(Some(done)) => done.as_ref().map_err(Fault::clone),
                Ok(None) => {
                    self.feedback.work(|| caller.on_cpu(buffer, jobs, places.iter().copied()));
                    continue;
                }
                Err(fault) => Err(fault),
            };
            let results = (start..).zip(places.iter().copied()).collect();
            match self.feedback.work(|| caller.take(done, results, buffer, jobs)) {
                Ok(()) => on_card.iter_mut().for_each(|on_card| on_card.extend_from_slice(places)),
                Err(fault) => {
                    self.pool.counters.redone.fetch_add(places.len() as u64, Relaxed);
                    on_card = Err(fault);
                }
            }
            if let Some(Some(Ok(batch))) = Arc::into_inner(outcome).and_then(SetOnce::into_inner) {
                self.pool.recycle(batch);
            }
        }
        on_card
    }

    fn forming(&self, caller: Caller<'_>) -> &Mutex<Option<Round>> {
        &self.forming[caller.secret.cipher.index()][caller.direction as usize]
    }
}

/// `yield_now` ends at its next poll, and a connection polls its write again at once to flush it. This ends only when the
/// runtime wakes it.
async fn after_ready_tasks() {
    struct Signal(Notify);

    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.notify_one();
        }
    }

    let signal = Arc::new(Signal(Notify::new()));
    if pin!(yield_now()).poll(&mut Context::from_waker(&Arc::clone(&signal).into())).is_pending() {
        signal.0.notified().await;
    }
}

/// Moves the card's share to where the host just does not wait for it, whichever callers keep the host busy.
struct Feedback {
    shares: Shares,
    /// How many callers are working on the CPU, and when one last was.
    host: Mutex<(usize, Instant)>,
}

impl Feedback {
    fn work<T>(&self, work: impl FnOnce() -> T) -> T {
        lock(&self.host).0 += 1;
        let result = work();
        let mut host = lock(&self.host);
        *host = (host.0 - 1, Instant::now());
        result
    }

    /// A round that was `submitted` is back.
    fn adjust(&self, cipher: Cipher, size: usize, plan: Plan, submitted: Instant) {
        let ((working, worked_until), now) = (*lock(&self.host), Instant::now());
        let idle_since = if working > 0 { now } else { worked_until.max(submitted) };
        let share = self.shares.get(cipher, size);
        share.adjust(share.percent_or(plan.percent), idle_since - submitted, now - idle_since);
    }
}
