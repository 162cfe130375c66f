//! Moves the contents of files: small ones in batches, large ones block by block.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::endpoint::Endpoint;
use super::message::{BLOCK, Claim, MAX_HASHED, Outcome, Part, Request, Response};
use super::{Cause, Entry, Event, Fault, Kind, Name, Progress, RelativePath};
use crate::frame::Buffer;

/// A file takes one permit for each MiB, up to a quarter of these. So many modest files overlap their round trips, while
/// few huge ones are unfinished at once.
const FILE_PERMITS: u32 = 128;
/// Stretches of a resumed file that are compared at once.
const COMPARED_AT_ONCE: usize = 8;
const ATTEMPTS: usize = 3;

/// A folder of the source, and its counterpart.
pub struct FolderPair {
    pub from: RelativePath,
    pub to: RelativePath,
    /// Set when the source is one file: the name of its copy.
    pub rename: Option<Name>,
    /// The source as the user would write it.
    pub shown: String,
}

impl FolderPair {
    /// The entry under the name that its copy has.
    pub fn target(&self, entry: &Entry) -> Entry {
        Entry { name: self.rename.as_ref().unwrap_or(&entry.name).clone(), ..entry.clone() }
    }

    pub fn show(&self, entry: &Entry) -> String {
        match self.rename {
            Some(_) => self.shown.clone(),
            None => format!("{}/{}", self.shown.trim_end_matches('/'), entry.name),
        }
    }
}

pub struct Transfer<'a> {
    pub from: Endpoint,
    pub to: Endpoint,
    pub progress: &'a Progress,
    window: &'a Window,
    file_permits: Semaphore,
}

impl<'a> Transfer<'a> {
    pub fn new(from: Endpoint, to: Endpoint, window: &'a Window, progress: &'a Progress) -> Self {
        Self { from, to, progress, window, file_permits: Semaphore::new(FILE_PERMITS as usize) }
    }

    pub async fn small(&self, pair: &FolderPair, files: Vec<Entry>) -> Result<(), Fault> {
        let about = |fault: Fault| fault.about(&pair.shown);
        let _permit = self.window.acquire(files.iter().map(|file| file.size).sum()).await;
        let parts = files.iter().map(|file| Part { file: file.clone(), offset: 0, length: file.size }).collect();
        let request = Request::Read { folder: pair.from.clone(), parts };
        let (outcomes, data) = self.from.outcomes(request, Buffer::default(), files.len()).await.map_err(about)?;
        let mut read = Vec::new();
        for (outcome, file) in outcomes.into_iter().zip(&files) {
            match outcome {
                Outcome::Read(hash) => read.push((pair.target(file), hash)),
                Outcome::Failed(fault) => self.progress.fail(fault.about(pair.show(file)))?,
                _ => return Err(Fault::unexpected()),
            }
        }
        let request = Request::Put { folder: pair.to.clone(), files: read.clone() };
        let (outcomes, _) = self.to.outcomes(request, data, read.len()).await.map_err(about)?;
        for (outcome, (file, _)) in outcomes.into_iter().zip(&read) {
            match outcome {
                Outcome::Made => {
                    self.progress.sent_bytes.add(file.size);
                    self.progress.notify(Event::Copied(&pair.show(file), Kind::File));
                }
                Outcome::Failed(fault) => self.progress.fail(fault.about(pair.show(file)))?,
                _ => return Err(Fault::unexpected()),
            }
        }
        Ok(())
    }

    pub async fn large(&self, pair: &FolderPair, file: &Entry) -> Result<(), Fault> {
        let _permits =
            self.file_permits.acquire_many((file.size >> 20).clamp(1, u64::from(FILE_PERMITS / 4)) as u32).await;
        let target = pair.target(file);
        let claim =
            Claim { folder: pair.to.clone(), name: target.name.clone(), token: fastrand::u128(..).to_be_bytes() };
        let large = LargeFile { transfer: self, pair, file, claim };
        let mut result = large.attempt(&target).await;
        for _ in 1..ATTEMPTS {
            if result.as_ref().is_err_and(|fault| fault.cause == Cause::Stale) {
                self.progress.found_bytes.add(file.size);
                result = large.attempt(&target).await;
            }
        }
        match &result {
            Ok(()) => self.progress.notify(Event::Copied(&pair.show(file), Kind::File)),
            // Only an outage leaves something worth resuming; a full disk should not stay full.
            Err(fault) if fault.cause == Cause::Lost => {}
            Err(_) => drop(self.to.perform(Request::Discard { claim: large.claim }, Buffer::default()).await),
        }
        result.map_err(|fault| fault.about(pair.show(file)))
    }
}

struct LargeFile<'a> {
    transfer: &'a Transfer<'a>,
    pair: &'a FolderPair,
    file: &'a Entry,
    claim: Claim,
}

impl LargeFile<'_> {
    async fn attempt(&self, target: &Entry) -> Result<(), Fault> {
        let (Transfer { to, window, .. }, size) = (self.transfer, self.file.size);
        let Response::Begun { resumed } = to.ask(Request::Begin { claim: self.claim.clone(), size }).await? else {
            return Err(Fault::unexpected());
        };
        stream::iter((0..size).step_by((MAX_HASHED * BLOCK) as usize))
            .map(|offset| self.missing(offset, resumed))
            .buffered(if resumed { COMPARED_AT_ONCE } else { 1 })
            .map_ok(|offsets| stream::iter(offsets).map(Ok))
            .try_flatten()
            .and_then(|offset| async move { Ok((offset, window.acquire(BLOCK).await)) })
            .try_for_each_concurrent(None, |(offset, permit)| self.send(offset, permit))
            .await?;
        to.perform(Request::Commit { claim: self.claim.clone(), file: target.clone() }, Buffer::default()).await
    }

    /// The blocks of one stretch that the destination does not have yet.
    async fn missing(&self, offset: u64, resumed: bool) -> Result<Vec<u64>, Fault> {
        let Transfer { from, to, progress, .. } = self.transfer;
        let part = self.part(offset, MAX_HASHED * BLOCK);
        let blocks: Vec<_> = (offset..offset + part.length).step_by(BLOCK as usize).collect();
        if !resumed {
            return Ok(blocks);
        }
        let request = Request::HashPartial { claim: self.claim.clone(), offset, length: part.length };
        let there = to.hashes(request, blocks.len()).await?;
        if there.iter().all(Option::is_none) {
            return Ok(blocks);
        }
        let here = from.hashes(Request::HashFile { folder: self.pair.from.clone(), part }, blocks.len()).await?;
        let mut missing = Vec::new();
        for ((block, here), there) in blocks.into_iter().zip(here).zip(there) {
            if there.is_some() && here == there {
                progress.resumed_bytes.add(BLOCK.min(self.file.size - block));
            } else {
                missing.push(block);
            }
        }
        Ok(missing)
    }

    async fn send(&self, offset: u64, _permit: Option<SemaphorePermit<'_>>) -> Result<(), Fault> {
        let Transfer { from, to, progress, .. } = self.transfer;
        let part = self.part(offset, BLOCK);
        let length = part.length;
        let request = Request::Read { folder: self.pair.from.clone(), parts: vec![part] };
        let (mut outcomes, data) = from.outcomes(request, Buffer::default(), 1).await?;
        let hash = match outcomes.pop() {
            Some(Outcome::Read(hash)) if data.len() as u64 == length => hash,
            Some(Outcome::Failed(fault)) => return Err(fault),
            _ => return Err(Fault::unexpected()),
        };
        to.perform(Request::Write { claim: self.claim.clone(), offset, hash }, data).await?;
        progress.sent_bytes.add(length);
        Ok(())
    }

    fn part(&self, offset: u64, most: u64) -> Part {
        Part { file: self.file.clone(), offset, length: most.min(self.file.size - offset) }
    }
}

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

    async fn acquire(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        let parts = bytes.div_ceil(BLOCK / Self::PARTS as u64).max(1) as u32;
        if self.permits.available_permits() < parts as usize {
            self.backlogged.store(true, Relaxed);
        }
        self.permits.acquire_many(parts).await.ok()
    }
}
