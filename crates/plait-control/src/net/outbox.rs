//! The messages that wait to be written to a link.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::message::{MAX_MESSAGE, Message};

/// The most bytes that may wait for a peer that does not read.
const MAX_BACKLOG: usize = 2 * MAX_MESSAGE;
/// Behind this many, what other members send through a hub is dropped.
const MAX_RENDEZVOUS_BACKLOG: usize = 512 << 10;

/// A link's queue of messages. Dropping it closes the link.
pub(super) struct Outbox {
    frames: mpsc::UnboundedSender<Frame>,
    capacity: Arc<Semaphore>,
    _open: DropGuard,
}

pub(super) struct Frame {
    pub bytes: Vec<u8>,
    pub promises_keys: bool,
    _capacity: OwnedSemaphorePermit,
}

impl Outbox {
    /// `closed` is cancelled when the outbox is dropped.
    pub fn new(frames: mpsc::UnboundedSender<Frame>, closed: CancellationToken) -> Self {
        Self { frames, capacity: Arc::new(Semaphore::new(MAX_BACKLOG)), _open: closed.drop_guard() }
    }

    /// False if the queue is full.
    pub fn push(&self, message: &Message) -> bool {
        if message.is_rendezvous() && MAX_BACKLOG - self.capacity.available_permits() > MAX_RENDEZVOUS_BACKLOG {
            return true;
        }
        let bytes = message.encode();
        let cost = u32::try_from(bytes.capacity() + size_of::<Frame>()).unwrap_or(u32::MAX);
        let Ok(_capacity) = self.capacity.clone().try_acquire_many_owned(cost) else { return false };
        _ = self.frames.send(Frame { bytes, promises_keys: message.promises_keys(), _capacity });
        true
    }
}
