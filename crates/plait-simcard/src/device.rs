//! The card itself: a thread that works through a queue, and reads and writes the host's memory.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{env, hint, slice, thread};

use crossbeam_channel::{Receiver, Sender};
use ring::aead::{Aad, LessSafeKey, Nonce, Tag};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::OwnedFd;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{Behaviour, Fault, VARIABLE};

/// How long a device with a core of its own watches an empty queue before it sleeps.
const WATCH: Duration = Duration::from_micros(500);

static BEHAVIOUR: LazyLock<Mutex<Behaviour>> = LazyLock::new(|| {
    let parse = |json: String| serde_json::from_str(&json).expect("PLAIT_SIMCARD holds a Behaviour");
    Mutex::new(env::var(VARIABLE).map(parse).unwrap_or_default())
});
static CHANGED: Condvar = Condvar::new();

static QUEUE: LazyLock<Sender<Queued>> = LazyLock::new(|| {
    let (queue, requests) = crossbeam_channel::unbounded();
    let device = thread::Builder::new().name("simcard".to_owned());
    device.spawn(move || serve(&requests)).expect("the device's thread starts");
    queue
});

/// One message. The host must keep its memory until the completion is signalled.
pub struct Request {
    pub key: Arc<LessSafeKey>,
    pub sealing: bool,
    pub nonce: [u8; 12],
    pub aad: *const [u8],
    pub input: *const u8,
    pub output: *mut u8,
    pub len: usize,
    pub tag: *mut [u8; 16],
}

// SAFETY: the host leaves the memory alone while the device has it.
unsafe impl Send for Request {}

struct Queued {
    request: Request,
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
    pub signal: OwnedFd,
    outcome: AtomicU8,
}

impl Completion {
    pub fn new() -> Option<Arc<Self>> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        Some(Arc::new(Self { signal, outcome: AtomicU8::new(0) }))
    }

    /// The outcome, once it is signalled.
    pub fn take(&self) -> Option<Outcome> {
        rustix::io::read(&self.signal, &mut [0; 8]).ok()?;
        let code = self.outcome.load(Ordering::Acquire);
        [Outcome::Done, Outcome::BadTag, Outcome::Error].into_iter().find(|&outcome| outcome as u8 == code)
    }
}

pub fn configure(new: Behaviour) {
    *behaviour() = new;
    CHANGED.notify_all();
}

/// Queues `request`, on the host's thread, and returns the behaviour that it will meet.
pub fn submit(request: Request, completion: &Arc<Completion>) -> Behaviour {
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
    let queued = Queued { request, completion: Arc::clone(completion), behaviour, due };
    QUEUE.send(queued).expect("the device never stops");
    behaviour
}

fn serve(requests: &Receiver<Queued>) {
    let mut core = None;
    while let Some(Queued { request, completion, behaviour, due }) = next(requests, core.is_some()) {
        if let Some(own) = behaviour.core.filter(|&own| core != Some(own)) {
            let mut only = CpuSet::new();
            only.set(own);
            sched_setaffinity(None, &only).expect("the card's core exists");
            core = Some(own);
        }
        let due = due.max(Instant::now()) + Duration::from_micros(behaviour.service_us);
        match core {
            Some(_) => spin_until(due),
            None => thread::sleep(due.saturating_duration_since(Instant::now())),
        }
        if behaviour.fault == Some(Fault::Hang) {
            wait_out(Fault::Hang);
        }
        // SAFETY: the completion is not yet signalled.
        let outcome = unsafe { execute(&request, behaviour.fault) };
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

/// # Safety
/// The request's memory is valid, and only the device is using it.
unsafe fn execute(request: &Request, fault: Option<Fault>) -> Outcome {
    // SAFETY: the caller's promise. The input is either the output or apart from it.
    let (aad, text, tag) = unsafe {
        if request.input != request.output {
            request.output.copy_from(request.input, request.len);
        }
        (&*request.aad, slice::from_raw_parts_mut(request.output, request.len), &mut *request.tag)
    };
    if fault == Some(Fault::Error) {
        text.fill(0xee);
        return Outcome::Error;
    }
    let (nonce, aad) = (Nonce::assume_unique_for_key(request.nonce), Aad::from(aad));
    let flip = u8::from(fault == Some(Fault::CorruptTag));
    let unchecked = fault == Some(Fault::SkipCheck) || fault == Some(Fault::SkipEmptyCheck) && text.is_empty();
    // These ciphers decrypt as they encrypt, so sealing again is opening without the check.
    let sound = if request.sealing || unchecked {
        let sealed =
            request.key.seal_in_place_separate_tag(nonce, aad, text).map(|made| tag.copy_from_slice(made.as_ref()));
        tag[0] ^= flip;
        sealed.is_ok()
    } else {
        tag[0] ^= flip;
        request.key.open_in_place_separate_tag(nonce, aad, Tag::from(*tag), text, 0..).is_ok()
    };
    if let (Some(Fault::CorruptText), Some(byte)) = (fault, text.last_mut()) {
        *byte ^= 1;
    }
    if sound { Outcome::Done } else { Outcome::BadTag }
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
