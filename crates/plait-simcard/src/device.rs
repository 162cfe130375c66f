//! The card itself: threads that work through queues, and read and write the host's memory.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{env, hint, ptr, thread};

use crossbeam_channel::{Receiver, Sender};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fd::OwnedFd;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::interface::HOST;
use crate::{Behaviour, Fault, VARIABLE, cipher, signature};

/// How long a device with a core of its own watches an empty queue before it sleeps.
const WATCH: Duration = Duration::from_micros(500);

static BEHAVIOUR: LazyLock<Mutex<Behaviour>> = LazyLock::new(|| {
    let parse = |json: String| serde_json::from_str(&json).expect("PLAIT_SIMCARD holds a Behaviour");
    Mutex::new(env::var(VARIABLE).map(parse).unwrap_or_default())
});
static CHANGED: Condvar = Condvar::new();

/// Ciphers and signatures each have an engine of their own.
static CIPHERS: LazyLock<Sender<Queued>> = LazyLock::new(start);
static SIGNATURES: LazyLock<Sender<Queued>> = LazyLock::new(start);

pub enum Work {
    Cipher(cipher::Request),
    Sign(signature::Request),
}

// SAFETY: the host leaves the memory alone while the device has it.
unsafe impl Send for Work {}

struct Queued {
    work: Work,
    completion: Arc<Completion>,
    behaviour: Behaviour,
    due: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done = 1,
    BadTag,
    Error,
}

/// Where the device reports. It serves one request at a time.
pub struct Completion {
    signal: OwnedFd,
    outcome: AtomicU8,
}

impl Completion {
    pub fn new() -> Option<Arc<Self>> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        Some(Arc::new(Self { signal, outcome: AtomicU8::new(0) }))
    }

    /// Gives `work` to the device, and pauses the job until it is back. Outside a job, it blocks.
    pub fn perform(self: &Arc<Self>, work: Work) -> Outcome {
        let (behaviour, label) = (submit(work, self), Arc::as_ptr(self).cast());
        // SAFETY: the wait context is the running job's, and forgets the descriptor before we return.
        unsafe {
            let job = (HOST.ASYNC_get_current_job)();
            let wait = (!job.is_null() && !behaviour.silent).then(|| (HOST.ASYNC_get_wait_ctx)(job));
            wait.map(|wait| {
                (HOST.ASYNC_WAIT_CTX_set_wait_fd)(wait, label, self.signal.as_raw_fd(), ptr::null(), ptr::null())
            });
            let outcome = loop {
                if job.is_null() {
                    let _ = poll(&mut [PollFd::new(&self.signal, PollFlags::IN)], None);
                } else {
                    (HOST.ASYNC_pause_job)();
                }
                if let Some(outcome) = self.take() {
                    break outcome;
                }
            };
            wait.map(|wait| (HOST.ASYNC_WAIT_CTX_clear_fd)(wait, label));
            outcome
        }
    }

    /// The outcome, once it is signalled.
    fn take(&self) -> Option<Outcome> {
        rustix::io::read(&self.signal, &mut [0; 8]).ok()?;
        let code = self.outcome.load(Ordering::Acquire);
        [Outcome::Done, Outcome::BadTag, Outcome::Error].into_iter().find(|&outcome| outcome as u8 == code)
    }
}

pub fn configure(new: Behaviour) {
    *behaviour() = new;
    CHANGED.notify_all();
}

/// Queues `work`, on the host's thread, and returns the behaviour that it will meet.
fn submit(work: Work, completion: &Arc<Completion>) -> Behaviour {
    let behaviour = {
        let mut current = behaviour();
        let fault = current.fault.filter(|_| current.after == 0);
        current.after = current.after.saturating_sub(1);
        current.fault = current.fault.filter(|_| !current.once || fault.is_none());
        Behaviour { fault, ..*current }
    };
    if behaviour.fault == Some(Fault::Block) {
        wait_out(Fault::Block);
    }
    let start = Instant::now();
    spin_until(start + Duration::from_nanos(behaviour.submit_ns));
    let due = start + Duration::from_micros(behaviour.latency_us);
    let queue = if matches!(work, Work::Cipher(_)) { &CIPHERS } else { &SIGNATURES };
    queue.send(Queued { work, completion: Arc::clone(completion), behaviour, due }).expect("the device never stops");
    behaviour
}

fn start() -> Sender<Queued> {
    let (queue, requests) = crossbeam_channel::unbounded();
    let device = thread::Builder::new().name("simcard".to_owned());
    device.spawn(move || serve(&requests)).expect("the device's thread starts");
    queue
}

fn serve(requests: &Receiver<Queued>) {
    let (mut core, mut spins, mut free) = (None, false, Instant::now());
    while let Some(Queued { work, completion, behaviour, due }) = next(requests, spins) {
        if let Some(own) = behaviour.core.filter(|&own| core != Some(own)) {
            let mut only = CpuSet::new();
            only.set(own);
            sched_setaffinity(None, &only).expect("the card's core exists");
            core = Some(own);
        }
        spins = core.is_some() && !behaviour.sleeps;
        let service = Duration::from_micros(match &work {
            Work::Cipher(_) => behaviour.service_us,
            Work::Sign(request) if request.rsa => behaviour.rsa_us,
            Work::Sign(_) => behaviour.ecdsa_us,
        });
        if spins {
            spin_until(due.max(Instant::now()) + service);
        } else {
            // It keeps its own time, so that waking late does not lower its rate.
            free = due.max(free) + service;
            thread::sleep(free.saturating_duration_since(Instant::now()));
        }
        if behaviour.fault == Some(Fault::Hang) {
            wait_out(Fault::Hang);
        }
        // SAFETY: the completion is not yet signalled.
        let outcome = unsafe {
            match &work {
                Work::Cipher(request) => cipher::execute(request, behaviour.fault),
                Work::Sign(request) => signature::execute(request, behaviour.fault),
            }
        };
        completion.outcome.store(outcome as u8, Ordering::Release);
        rustix::io::write(&completion.signal, &1_u64.to_ne_bytes()).expect("the counter has room");
    }
}

fn next(requests: &Receiver<Queued>, watch: bool) -> Option<Queued> {
    let start = Instant::now();
    while watch && requests.is_empty() && start.elapsed() < WATCH {
        hint::spin_loop();
    }
    requests.recv().ok()
}

fn behaviour() -> MutexGuard<'static, Behaviour> {
    BEHAVIOUR.lock().expect("no holder panics")
}

fn wait_out(fault: Fault) {
    drop(CHANGED.wait_while(behaviour(), |behaviour| behaviour.fault == Some(fault)));
}

fn spin_until(time: Instant) {
    while Instant::now() < time {
        hint::spin_loop();
    }
}
