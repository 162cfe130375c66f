//! Tries a dropped card again, at intervals that double.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::device::Device;
use crate::lock;

/// The wait before a retry stops doubling here, and starts afresh once the card has served this long.
const MAX_INTERVAL: Duration = Duration::from_secs(300);

/// A hung card keeps its drivers and their buffers. With this many kept, no retry adds to them.
const MAX_STRANDED: isize = 8;

pub(super) struct Retry {
    device: Arc<Device>,
    /// The next wait, and when the card was last tried.
    state: Mutex<(Duration, Instant)>,
}

impl Retry {
    pub fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self { device: Arc::clone(device), state: Mutex::new((device.tuning.retry_after, Instant::now())) })
    }

    /// Calls `attempt` on a thread of its own until it succeeds, or until `owner` is gone.
    pub fn start<T: Send + Sync + 'static>(self: &Arc<Self>, owner: &Arc<T>, attempt: fn(&T) -> bool) {
        let mut state = lock(&self.state);
        if state.1.elapsed() >= MAX_INTERVAL {
            state.0 = self.device.tuning.retry_after;
        }
        let (retry, owner) = (Arc::clone(self), Arc::downgrade(owner));
        let retrier = thread::Builder::new().name("plait-card-retry".to_owned()).spawn(move || {
            loop {
                retry.wait();
                let Some(owner) = owner.upgrade() else { return };
                if retry.device.provider.stranded.load(Relaxed) < MAX_STRANDED && attempt(&owner) {
                    return;
                }
            }
        });
        if let Err(error) = retrier {
            tracing::warn!("{} will not be tried again: {error}", self.device.name());
        }
    }

    fn wait(&self) {
        let wait = lock(&self.state).0;
        thread::sleep(wait);
        *lock(&self.state) = (wait.saturating_mul(2).min(MAX_INTERVAL), Instant::now());
    }
}
