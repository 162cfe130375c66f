//! Traffic between hosts, on threads of this process. All of it is checked on arrival, and stops when dropped.

pub mod bulk;
pub mod echo;

use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

/// A thread that is asked to stop when its handle is dropped.
struct Worker<T> {
    stop: Stop,
    thread: Option<JoinHandle<Result<T>>>,
}

#[derive(Clone, Default)]
struct Stop(Arc<AtomicBool>);

impl Stop {
    fn ask(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl<T: Send + 'static> Worker<T> {
    fn start(name: &str, work: impl FnOnce(Stop) -> Result<T> + Send + 'static) -> Result<Self> {
        let stop = Stop::default();
        let seen = stop.clone();
        Ok(Self { stop, thread: Some(thread::Builder::new().name(name.to_owned()).spawn(|| work(seen))?) })
    }

    fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn finish(&mut self) -> Result<T> {
        self.stop.ask();
        let thread = self.thread.take().context("already finished")?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.stop.ask();
    }
}
