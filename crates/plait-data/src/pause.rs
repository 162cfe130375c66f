//! Holds the receiving threads still between two rounds. While they run it costs them nothing.

use std::{
    os::fd::OwnedFd,
    sync::{Condvar, Mutex, PoisonError},
};

use plait_core::rx::shared::lock;

use crate::poller::{clear, signal};

pub struct Pause {
    /// Readable while it lasts.
    pub event: OwnedFd,
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    is_on: bool,
    waiting: usize,
}

impl Pause {
    pub fn new(event: OwnedFd) -> Self {
        Self { event, state: Mutex::default(), ended: Condvar::new() }
    }

    pub fn begin(&self) {
        lock(&self.state).is_on = true;
        signal(&self.event);
    }

    pub fn end(&self) {
        clear(&self.event);
        lock(&self.state).is_on = false;
        self.ended.notify_all();
    }

    /// The threads that are in [`Self::wait`].
    pub fn waiting(&self) -> usize {
        lock(&self.state).waiting
    }

    pub fn wait(&self) {
        let mut state = lock(&self.state);
        state.waiting += 1;
        self.ended.wait_while(state, |state| state.is_on).unwrap_or_else(PoisonError::into_inner).waiting -= 1;
    }
}
