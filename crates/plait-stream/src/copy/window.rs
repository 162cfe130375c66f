//! A copy's flow control.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::message::BLOCK;

/// Bounds the data that has been read and not yet acknowledged, and with it a copy's memory.
pub struct Window {
    /// In eighths of a block.
    permits: Semaphore,
    size: AtomicUsize,
    backlogged: AtomicBool,
}

impl Window {
    const PARTS: usize = 8;

    pub fn new(blocks: usize) -> Self {
        Self {
            permits: Semaphore::new(blocks * Self::PARTS),
            size: (blocks * Self::PARTS).into(),
            backlogged: false.into(),
        }
    }

    /// Shrinks only by what is free now, so call it again and again.
    pub fn resize(&self, blocks: usize) {
        let (size, wanted) = (self.size.load(Relaxed), blocks * Self::PARTS);
        self.permits.add_permits(wanted.saturating_sub(size));
        self.size.store(size.max(wanted) - self.permits.forget_permits(size.saturating_sub(wanted)), Relaxed);
    }

    /// Whether anything has had to wait since the last call, or is waiting still.
    pub fn is_backlogged(&self) -> bool {
        self.backlogged.swap(false, Relaxed) || self.permits.available_permits() == 0
    }

    pub async fn acquire(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        let parts = bytes.div_ceil(BLOCK / Self::PARTS as u64).max(1) as u32;
        if self.permits.available_permits() < parts as usize {
            self.backlogged.store(true, Relaxed);
        }
        self.permits.acquire_many(parts).await.ok()
    }
}
