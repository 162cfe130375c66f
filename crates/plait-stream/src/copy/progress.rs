//! What a copy tells its user.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::{Fault, Kind, NotKept};

pub enum Event<'a> {
    /// It has been copied, or would be in a dry run.
    Copied(&'a str, Kind),
    /// A device, a socket or a pipe was passed over.
    Skipped(&'a str),
    /// One file failed, and the copy goes on. The fault names the file.
    Failed(&'a Fault),
    /// This source's site runs a release that does not list owners, hard links, holes or extended attributes.
    NoMetadata(&'a str),
    /// The last stream has broken, and the copy is trying again.
    Interrupted(&'a io::Error),
}

pub struct Progress {
    /// The size of the files that were found to need copying so far.
    pub found_bytes: Count,
    pub sent_bytes: Count,
    /// Bytes that an earlier attempt had already delivered.
    pub resumed_bytes: Count,
    /// Holes, which need no sending.
    pub hole_bytes: Count,
    pub copied_files: Count,
    pub unchanged_files: Count,
    pub failures: Count,
    not_kept: Mutex<NotKept>,
    listener: Box<dyn Fn(Event<'_>) + Send + Sync>,
}

impl Progress {
    pub fn new(listener: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self {
            found_bytes: Count::default(),
            sent_bytes: Count::default(),
            resumed_bytes: Count::default(),
            hole_bytes: Count::default(),
            copied_files: Count::default(),
            unchanged_files: Count::default(),
            failures: Count::default(),
            not_kept: Mutex::default(),
            listener: Box::new(listener),
        }
    }

    pub fn not_kept(&self) -> NotKept {
        *self.not_kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add_not_kept(&self, more: NotKept) {
        self.not_kept.lock().unwrap_or_else(PoisonError::into_inner).add(more);
    }

    pub(super) fn notify(&self, event: Event<'_>) {
        match event {
            Event::Copied(_, Kind::File | Kind::Link) => self.copied_files.add(1),
            Event::Failed(_) => self.failures.add(1),
            _ => {}
        }
        (self.listener)(event);
    }

    /// Records a failure, and passes it on if it ends the copy.
    pub(super) fn fail(&self, fault: Fault) -> Result<(), Fault> {
        if fault.ends_the_copy() {
            return Err(fault);
        }
        self.notify(Event::Failed(&fault));
        Ok(())
    }
}

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}
