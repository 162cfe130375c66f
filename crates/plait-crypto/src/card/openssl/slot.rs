//! OpenSSL's async jobs: each runs on a stack of its own, which the provider pauses while the card works. Nothing here
//! leaves the thread that made it.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;

use rustix::event::{PollFd, PollFlags};

use super::Provider;
use super::api::{ASYNC_FINISH, ASYNC_PAUSE, Api, Body, Handle};
use crate::job::Direction;

/// What a job returns. Any number above zero is success; a signature's is its length.
pub const FAILED: c_int = 0;
pub const DONE: c_int = 1;
pub const REFUSED: c_int = -1;

/// One thread's idle slots.
pub struct Slots {
    pub(super) provider: &'static Provider,
    pub(super) free: Vec<Slot>,
}

impl Slots {
    pub fn new(provider: &'static Provider) -> Self {
        Self { provider, free: Vec::new() }
    }

    /// Makes the provider forget their keys.
    pub fn wipe(&mut self) {
        self.free.iter_mut().for_each(Slot::wipe);
    }

    pub(super) fn take(&mut self) -> Option<Slot> {
        self.free.pop().or_else(|| Slot::new(self.provider.api))
    }
}

/// What one request in flight needs.
pub struct Slot {
    pub(super) api: &'static Api,
    /// An `EVP_CIPHER_CTX`.
    pub(super) context: Handle,
    wait: Handle,
    job: Handle,
    /// Whether OpenSSL has async jobs on this platform. Asking it costs a system call.
    can_pause: bool,
    /// The secret and the direction that the context is set up for.
    pub(super) key: Option<(u64, Direction)>,
    descriptors: Vec<RawFd>,
    /// The request's place in its batch.
    pub(super) index: usize,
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

    /// Starts a job that runs `body` on a copy of `arguments`. Returns its outcome, or `None` if it is paused.
    ///
    /// # Safety
    /// No job is paused, `body` takes a `T`, and what that points to stays valid until the job ends.
    pub(super) unsafe fn start<T: Copy>(&mut self, body: Body, mut arguments: T) -> Option<c_int> {
        let arguments = ptr::from_mut(&mut arguments).cast();
        // SAFETY: the caller's promise.
        unsafe { if self.can_pause { self.advance(body, arguments, size_of::<T>()) } else { Some(body(arguments)) } }
    }

    /// As [`Self::start`], for the job that is paused.
    ///
    /// # Safety
    /// One is, and what it points to is still valid.
    pub(super) unsafe fn resume(&mut self) -> Option<c_int> {
        extern "C" fn unused(_: *mut c_void) -> c_int {
            FAILED
        }
        // SAFETY: for a paused job, OpenSSL ignores the body and its arguments.
        unsafe { self.advance(unused, ptr::null_mut(), 0) }
    }

    unsafe fn advance(&mut self, body: Body, arguments: *mut c_void, size: usize) -> Option<c_int> {
        let (api, mut outcome) = (self.api, FAILED);
        // SAFETY: OpenSSL copies the arguments for a new job. The list of descriptors is given the length that OpenSSL
        // has just asked for.
        unsafe {
            match (api.ASYNC_start_job)(&mut self.job, self.wait, &mut outcome, body, arguments, size) {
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

    pub(super) fn wipe(&mut self) {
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
