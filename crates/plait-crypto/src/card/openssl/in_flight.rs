//! Requests as OpenSSL's async jobs: each runs on a stack of its own, which the provider pauses
//! while the card works. Nothing here leaves the thread that made it.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::{iter, mem, ptr};

use rustix::event::{PollFd, PollFlags};

use super::Provider;
use super::api::{ASYNC_FINISH, ASYNC_PAUSE, Api, EVP_CTRL_AEAD_GET_TAG, EVP_CTRL_AEAD_SET_TAG, Handle};
use crate::TAG_LEN;
use crate::card::request::{Fault, Secret};
use crate::job::{Batch, Direction};

/// What a job returns.
const FAILED: c_int = 0;
const DONE: c_int = 1;
const REFUSED: c_int = 2;

/// A batch while the card has it. Its buffer is neither touched nor freed until every job has ended.
pub struct InFlight {
    batch: Batch,
    /// The provider reads the key from here.
    secret: Option<Arc<Secret>>,
    paused: Vec<Slot>,
    fault: Option<Fault>,
}

impl InFlight {
    /// Starts every job of `batch`, which was filled by [`Batch::push`].
    pub fn start(slots: &mut Slots, secret: Arc<Secret>, direction: Direction, batch: Batch) -> Self {
        let provider = slots.provider;
        let cipher = provider.ciphers[secret.cipher.index()];
        let mut flight = Self { batch, secret: Some(Arc::clone(&secret)), paused: Vec::new(), fault: None };
        let (base, len) = (flight.batch.buffer.as_mut_ptr(), flight.batch.buffer.len());

        for index in 0..flight.batch.jobs.len() {
            let Some((cipher, mut slot)) = cipher.and_then(|cipher| Some((cipher, slots.take()?))) else {
                flight.fault = Some(Fault::Failed(provider.api.take_error()));
                break;
            };
            let job = &flight.batch.jobs[index];
            assert!(job.aad.end <= job.text.start && job.sealed().end <= len && len <= i32::MAX as usize);
            let keyed = slot.key.replace((secret.id, direction)) == Some((secret.id, direction));
            let mut request = Request {
                api: provider.api,
                context: slot.context,
                cipher: if keyed { ptr::null_mut() } else { cipher.as_ptr() },
                secret: if keyed { ptr::null() } else { secret.bytes.as_ptr() },
                direction,
                nonce: job.nonce,
                aad: base.wrapping_add(job.aad.start),
                aad_len: job.aad.len() as c_int,
                text: base.wrapping_add(job.text.start),
                text_len: job.text.len() as c_int,
            };
            slot.index = index;
            // SAFETY: the ranges lie in the buffer, which the flight keeps with the key until no
            // job is paused.
            let outcome = unsafe { slot.advance(Some(&mut request)) };
            flight.record_outcome(slots, slot, outcome);
        }
        flight
    }

    /// The jobs that have not ended, oldest first.
    pub fn paused(&self) -> &[Slot] {
        &self.paused
    }

    /// Takes an item of `ready` for each paused job, resumes those that are, and counts those that end.
    pub fn resume(&mut self, slots: &mut Slots, ready: &mut impl Iterator<Item = bool>) -> usize {
        let before = self.paused.len();
        for (mut slot, ready) in mem::take(&mut self.paused).into_iter().zip(ready.chain(iter::repeat(true))) {
            // SAFETY: the slot's job is paused, and the flight still has what it points to.
            let outcome = if ready { unsafe { slot.advance(None) } } else { None };
            self.record_outcome(slots, slot, outcome);
        }
        before - self.paused.len()
    }

    /// The batch, once no job is paused.
    pub fn finish(mut self) -> Result<Batch, Fault> {
        assert!(self.paused.is_empty(), "the card still has the buffer");
        self.fault.take().map_or_else(|| Ok(mem::take(&mut self.batch)), Err)
    }

    fn record_outcome(&mut self, slots: &mut Slots, mut slot: Slot, outcome: Option<c_int>) {
        let Some(outcome) = outcome else {
            return self.paused.push(slot);
        };
        self.batch.jobs[slot.index].ok = outcome == DONE;
        if outcome != DONE {
            let reason = slot.api.take_error();
            slot.wipe();
            if outcome != REFUSED {
                self.fault.get_or_insert(Fault::Failed(reason));
            }
        }
        slots.free.push(slot);
    }
}

impl Drop for InFlight {
    /// Only a panic drops a flight early. The card may yet write, so what it has is leaked.
    fn drop(&mut self) {
        if !self.paused.is_empty() {
            mem::forget((mem::take(&mut self.batch), self.secret.take(), mem::take(&mut self.paused)));
        }
    }
}

/// One thread's idle slots.
pub struct Slots {
    provider: &'static Provider,
    free: Vec<Slot>,
}

impl Slots {
    pub fn new(provider: &'static Provider) -> Self {
        Self { provider, free: Vec::new() }
    }

    /// Makes the provider forget their keys.
    pub fn wipe(&mut self) {
        self.free.iter_mut().for_each(Slot::wipe);
    }

    fn take(&mut self) -> Option<Slot> {
        self.free.pop().or_else(|| Slot::new(self.provider.api))
    }
}

/// What one request in flight needs.
pub struct Slot {
    api: &'static Api,
    context: Handle,
    wait: Handle,
    job: Handle,
    /// Whether OpenSSL has async jobs on this platform. Asking it costs a system call.
    can_pause: bool,
    /// The secret and the direction that the context is set up for.
    key: Option<(u64, Direction)>,
    descriptors: Vec<RawFd>,
    /// The request's place in its batch.
    index: usize,
}

impl Slot {
    fn new(api: &'static Api) -> Option<Self> {
        // SAFETY: these take nothing, and a null result is only ever freed.
        let (context, wait, can_pause) =
            unsafe { ((api.EVP_CIPHER_CTX_new)(), (api.ASYNC_WAIT_CTX_new)(), (api.ASYNC_is_capable)() != 0) };
        let slot =
            Self { api, context, wait, job: ptr::null_mut(), can_pause, key: None, descriptors: Vec::new(), index: 0 };
        (!context.is_null() && !wait.is_null()).then_some(slot)
    }

    /// What becomes ready when the paused job can go on. A provider need not give any.
    pub fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.descriptors.iter().filter(|&&raw| raw >= 0).map(|&raw| {
            // SAFETY: the provider keeps it open while the job is paused.
            PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(raw) }, PollFlags::IN)
        })
    }

    /// Starts `request`, or resumes the paused one. Returns its outcome, or `None` if it is paused.
    ///
    /// # Safety
    /// There is a request exactly when no job is paused, and its pointers stay valid until it ends.
    unsafe fn advance(&mut self, request: Option<&mut Request>) -> Option<c_int> {
        let (api, mut outcome) = (self.api, FAILED);
        let request = request.map_or(ptr::null_mut(), |request| ptr::from_mut(request).cast());
        // SAFETY: OpenSSL copies the request for a new job, and ignores it for a paused one. The
        // list of descriptors is given the length that OpenSSL has just asked for.
        unsafe {
            if !self.can_pause {
                return Some(perform(request));
            }
            match (api.ASYNC_start_job)(&mut self.job, self.wait, &mut outcome, perform, request, size_of::<Request>())
            {
                ASYNC_FINISH => Some(outcome),
                ASYNC_PAUSE => {
                    let mut count = 0;
                    (api.ASYNC_WAIT_CTX_get_all_fds)(self.wait, ptr::null_mut(), &mut count);
                    self.descriptors.resize(count, -1);
                    (api.ASYNC_WAIT_CTX_get_all_fds)(self.wait, self.descriptors.as_mut_ptr(), &mut count);
                    None
                }
                _ => Some(FAILED),
            }
        }
    }

    fn wipe(&mut self) {
        if self.key.take().is_some() {
            // SAFETY: the context is ours, and no job is using it.
            unsafe { (self.api.EVP_CIPHER_CTX_reset)(self.context) };
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // SAFETY: both are ours or null, and a slot with a paused job is never dropped.
        unsafe {
            (self.api.EVP_CIPHER_CTX_free)(self.context);
            (self.api.ASYNC_WAIT_CTX_free)(self.wait);
        }
    }
}

#[derive(Clone, Copy)]
struct Request {
    api: &'static Api,
    context: Handle,
    /// Null, as is `secret`, when the context has them already.
    cipher: Handle,
    secret: *const u8,
    direction: Direction,
    nonce: [u8; 12],
    aad: *const u8,
    aad_len: c_int,
    /// The tag follows it.
    text: *mut u8,
    text_len: c_int,
}

/// The body of a job. Any of its calls may pause.
unsafe extern "C" fn perform(request: *mut c_void) -> c_int {
    // SAFETY: `advance` passes a `Request`, whose pointers are valid for their lengths. These
    // ciphers write no more than they are given, and nothing in the last call.
    unsafe {
        let request = request.cast::<Request>().read();
        let Request { api, context, cipher, secret, nonce, aad, aad_len, text, text_len, .. } = request;
        let sealing = request.direction == Direction::Seal;
        let tag = text.add(text_len as usize);
        let control = |what| (api.EVP_CIPHER_CTX_ctrl)(context, what, TAG_LEN as c_int, tag.cast()) > 0;
        let update = |output, input, len| len == 0 || (api.EVP_CipherUpdate)(context, output, &mut 0, input, len) > 0;

        // A card wants the tag before the text, as it opens a message in one pass.
        let ready = (api.EVP_CipherInit_ex2)(context, cipher, secret, nonce.as_ptr(), sealing.into(), ptr::null()) > 0
            && (sealing || control(EVP_CTRL_AEAD_SET_TAG))
            && update(ptr::null_mut(), aad, aad_len);
        if !ready {
            return FAILED;
        }
        let ended = update(text, text, text_len) && (api.EVP_CipherFinal_ex)(context, tag, &mut 0) > 0;
        match (ended, sealing) {
            (true, false) => DONE,
            (true, true) if control(EVP_CTRL_AEAD_GET_TAG) => DONE,
            // OpenSSL reports a bad tag as it does an error. The CPU's recheck tells them apart.
            (false, false) => REFUSED,
            (_, true) => FAILED,
        }
    }
}
