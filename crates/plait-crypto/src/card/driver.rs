//! A thread that keeps many requests in flight on the card.
//!
//! Callers never enter the provider themselves, so one that blocks for ever costs only this thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fd::OwnedFd;

use super::counters::AtomicCounters;
use super::openssl::{InFlight, Provider, Slots};
use super::request::{Fault, Request};
use crate::job::Batch;

/// How often a job is resumed when its provider gives no descriptor to wait on.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The same, once nobody waits for the job. A hung card must not cost a core.
const STRANDED_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The provider's contexts keep a key between requests, but for no longer than this.
const KEY_WIPE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Submission {
    pub request: Request,
    pub reply: Reply,
}

type Reply = Box<dyn FnOnce(Result<Batch, Fault>) + Send>;

/// The callers' end of a driver. Its queue is bounded by the pool's depth.
pub(super) struct Driver {
    provider: &'static Provider,
    queue: Option<Sender<Submission>>,
    waker: Arc<OwnedFd>,
}

impl Driver {
    /// With a `deadline`, completions are collected in groups.
    pub fn spawn(
        provider: &'static Provider,
        deadline: Option<Duration>,
        counters: Arc<AtomicCounters>,
    ) -> io::Result<Self> {
        let waker = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (queue, incoming) = crossbeam_channel::unbounded();
        let own_waker = Arc::clone(&waker);
        thread::Builder::new().name("plait-card".to_owned()).spawn(move || {
            let slots = Slots::new(provider);
            let flights = Vec::new();
            DriverThread { flights, slots, incoming, waker: own_waker, deadline, counters, wipe_at: None }.run();
            provider.stranded.fetch_sub(1, Relaxed);
        })?;
        Ok(Self { provider, queue: Some(queue), waker })
    }

    pub fn submit(&self, submission: Submission) {
        // Were the thread gone, the dropped submission would tell its caller so.
        if self.queue.as_ref().is_some_and(|queue| queue.send(submission).is_ok()) {
            self.wake();
            // A driver on this core would otherwise start the card only once the caller's share is done.
            thread::yield_now();
        }
    }

    fn wake(&self) {
        // This fails only when the counter is full, and then the driver is being woken already.
        let _ = rustix::io::write(&*self.waker, &1_u64.to_ne_bytes());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.provider.stranded.fetch_add(1, Relaxed);
        self.queue = None;
        self.wake();
    }
}

struct DriverThread {
    /// Oldest first.
    flights: Vec<(InFlight, Reply)>,
    slots: Slots,
    incoming: Receiver<Submission>,
    waker: Arc<OwnedFd>,
    deadline: Option<Duration>,
    counters: Arc<AtomicCounters>,
    wipe_at: Option<Instant>,
}

impl DriverThread {
    fn run(&mut self) {
        let mut flowing = false;
        loop {
            let (started, stopping) = self.start_submissions();
            self.deliver();
            if stopping && self.flights.is_empty() {
                return;
            }
            self.wipe_keys();
            // Once a whole deadline has passed with nothing, the next completion is waited for alone.
            match self.deadline.filter(|_| (flowing || started) && !self.flights.is_empty()) {
                Some(deadline) => self.wait_for_group(deadline),
                None => self.wait_for_any(if stopping { STRANDED_POLL_INTERVAL } else { POLL_INTERVAL }),
            }
            flowing = self.collect();
        }
    }

    /// Whether any was started, and whether the pool is gone.
    fn start_submissions(&mut self) -> (bool, bool) {
        let _ = rustix::io::read(&*self.waker, &mut [0; 8]);
        let mut started = false;
        loop {
            match self.incoming.try_recv() {
                Ok(Submission { request, reply }) => {
                    self.flights.push((InFlight::start(&mut self.slots, request), reply));
                    self.deliver();
                    started = true;
                }
                Err(error) => return (started, error == TryRecvError::Disconnected),
            }
        }
    }

    fn deliver(&mut self) {
        for (flight, reply) in self.flights.extract_if(.., |(flight, _)| flight.paused().is_empty()) {
            reply(flight.finish());
            self.wipe_at.get_or_insert_with(|| Instant::now() + KEY_WIPE_TIMEOUT);
        }
    }

    fn wipe_keys(&mut self) {
        if self.wipe_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.slots.wipe();
        }
    }

    /// Sleeps through the older half of what is in flight, in whole submissions, since a part of one
    /// is of no use to its caller. A card finishes roughly in order, so one descriptor stands for
    /// the group, and the younger half keeps the card busy meanwhile.
    fn wait_for_group(&self, deadline: Duration) {
        let (last, _) = &self.flights[(self.flights.len() - 1) / 2];
        let descriptors = last.paused().last().into_iter().flat_map(|slot| slot.descriptors());
        self.sleep(descriptors, Some(deadline));
    }

    fn wait_for_any(&self, poll_interval: Duration) {
        let slots = || self.flights.iter().flat_map(|(flight, _)| flight.paused());
        let timeout = if slots().any(|slot| slot.descriptors().next().is_none()) {
            Some(poll_interval)
        } else {
            self.wipe_at.map(|at| at.saturating_duration_since(Instant::now()))
        };
        self.sleep(slots().flat_map(|slot| slot.descriptors()), timeout);
    }

    /// Until one of `descriptors` is ready, a caller wakes the driver, or `timeout` passes.
    fn sleep<'a>(&'a self, descriptors: impl Iterator<Item = PollFd<'a>>, timeout: Option<Duration>) {
        let mut watched: Vec<_> = descriptors.chain([PollFd::new(&*self.waker, PollFlags::IN)]).collect();
        // Waking early is harmless, whatever the reason.
        let _ = poll(&mut watched, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
    }

    /// Resumes every job that is ready, and says whether any ended.
    fn collect(&mut self) -> bool {
        let slots = || self.flights.iter().flat_map(|(flight, _)| flight.paused());
        let mut watched: Vec<_> = slots().flat_map(|slot| slot.descriptors()).collect();
        if !watched.is_empty() {
            let _ = poll(&mut watched, Some(&Timespec::default()));
        }
        let mut events = watched.iter().map(|descriptor| !descriptor.revents().is_empty());
        let mut ready = Vec::new();
        for slot in slots() {
            ready.push(events.by_ref().take(slot.descriptors().count()).reduce(|a, b| a | b).unwrap_or(true));
        }

        let (mut ready, mut ended) = (ready.into_iter(), 0);
        for (flight, _) in &mut self.flights {
            ended += flight.resume(&mut self.slots, &mut ready);
        }
        if ended > 0 {
            self.counters.collections.fetch_add(1, Relaxed);
            self.deliver();
        }
        ended > 0
    }
}
