//! Copies a large file block by block, leaving out its holes and whatever an earlier attempt delivered.

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::SemaphorePermit;

use super::message::{BLOCK, Claim, Extent, Outcome, Request, Response};
use super::transfer::{COMPARED_AT_ONCE, FILE_PERMITS, FolderPair, STRETCH, Transfer, hash, part};
use super::{Cause, Entry, Event, Fault, Hash, Kind};
use crate::frame::Buffer;

const ATTEMPTS: usize = 3;

/// False if the copy stopped before this file's turn. With `verify`, both ends read it again before it is committed.
pub async fn copy(transfer: &Transfer<'_>, pair: &FolderPair, file: &Entry, verify: bool) -> Result<bool, Fault> {
    let Transfer { to, progress, file_permits, .. } = transfer;
    let _permits = file_permits.acquire_many((file.size >> 20).clamp(1, u64::from(FILE_PERMITS / 4)) as u32).await;
    if transfer.is_stopped() {
        return Ok(false);
    }
    let (name, token) = (pair.name_of(file).clone(), fastrand::u128(..).to_be_bytes());
    let (claim, extents) = (Claim { folder: pair.to.clone(), name, token }, vec![Extent { start: 0, end: file.size }]);
    let mut large = LargeFile { transfer, pair, file, claim, extents };
    if file.metadata.sparse && to.knows_metadata() {
        large.extents = large.find_extents().await.map_err(|fault| large.at_source(fault))?;
    }
    let mut result = large.attempt(verify).await;
    for _ in 1..ATTEMPTS {
        if result.as_ref().is_err_and(|fault| fault.cause == Cause::Stale) {
            progress.found_bytes.add(file.size);
            result = large.attempt(verify).await;
        }
    }
    match &result {
        Ok(()) => progress.notify(Event::Copied(&pair.source(file), Kind::File)),
        // Only an outage leaves something worth resuming; a full disk should not stay full.
        Err(fault) if fault.cause == Cause::Lost => {}
        Err(_) => drop(to.perform(Request::Discard { claim: large.claim }, Buffer::default()).await),
    }
    result.map(|()| true)
}

struct LargeFile<'a> {
    transfer: &'a Transfer<'a>,
    pair: &'a FolderPair,
    file: &'a Entry,
    claim: Claim,
    extents: Vec<Extent>,
}

/// What the blocks of one stretch need.
#[derive(Default)]
struct Survey {
    missing: Vec<u64>,
    present_bytes: u64,
    hole_bytes: u64,
}

impl LargeFile<'_> {
    async fn find_extents(&self) -> Result<Vec<Extent>, Fault> {
        let request = Request::Extents { folder: self.pair.from.clone(), file: self.file.bare() };
        match self.transfer.from.ask(request).await? {
            Response::Extents(extents) => Ok(extents),
            _ => Err(Fault::unexpected()),
        }
    }

    async fn attempt(&self, verify: bool) -> Result<(), Fault> {
        let (Transfer { to, window, progress, .. }, size) = (self.transfer, self.file.size);
        let begin = Request::Begin { claim: self.claim.clone(), size, sparse: self.file.metadata.sparse };
        let Response::Begun { resumed } = to.ask(begin).await.map_err(|fault| self.at_destination(fault))? else {
            return Err(Fault::unexpected());
        };
        let stretches = || stream::iter((0..size).step_by(STRETCH as usize));
        stretches()
            .map(|offset| self.survey(offset, resumed))
            .buffered(if resumed { COMPARED_AT_ONCE } else { 1 })
            .map_ok(|Survey { missing, present_bytes, hole_bytes }| {
                progress.resumed_bytes.add(present_bytes);
                progress.hole_bytes.add(hole_bytes);
                stream::iter(missing).map(Ok)
            })
            .try_flatten()
            .and_then(|offset| async move { Ok((offset, window.acquire(BLOCK).await)) })
            .try_for_each_concurrent(None, |(offset, permit)| self.send(offset, permit))
            .await?;
        let checks = stretches().map(|offset| self.is_delivered(offset)).buffered(COMPARED_AT_ONCE);
        if verify && !checks.try_all(std::future::ready).await? {
            return Err(self.at_source(Fault::new(Cause::Changed, "the file changed while it was being read")));
        }
        let commit = Request::Commit { claim: self.claim.clone(), file: self.pair.target(self.file) };
        to.perform(commit, Buffer::default()).await.map_err(|fault| self.at_destination(fault))
    }

    async fn survey(&self, offset: u64, resumed: bool) -> Result<Survey, Fault> {
        let (length, mut survey) = (STRETCH.min(self.file.size - offset), Survey::default());
        let mut there = vec![None; length.div_ceil(BLOCK) as usize];
        if resumed {
            there = self.hash_partial(offset).await?;
        }
        let here = if there.iter().any(Option::is_some) { self.hash_source(offset).await? } else { there.clone() };
        for ((block, here), there) in (offset..offset + length).step_by(BLOCK as usize).zip(here).zip(there) {
            let bytes = BLOCK.min(self.file.size - block);
            match there {
                None if !self.has_data(block) => survey.hole_bytes += bytes,
                Some(_) if here == there => survey.present_bytes += bytes,
                _ => survey.missing.push(block),
            }
        }
        Ok(survey)
    }

    /// Whether the partial file's stretch is what the source holds now. A hole stands for zeros.
    async fn is_delivered(&self, offset: u64) -> Result<bool, Fault> {
        let (here, there) = tokio::try_join!(self.hash_source(offset), self.hash_partial(offset))?;
        let zeros = |block: u64| Hash::of(&vec![0; BLOCK.min(self.file.size - block) as usize]);
        let mut blocks = (offset..self.file.size).step_by(BLOCK as usize).zip(here).zip(there);
        Ok(blocks.all(|((block, here), there)| here == Some(there.unwrap_or_else(|| zeros(block)))))
    }

    async fn hash_source(&self, offset: u64) -> Result<Vec<Option<Hash>>, Fault> {
        hash(&self.transfer.from, &self.pair.from, self.file, offset).await.map_err(|fault| self.at_source(fault))
    }

    async fn hash_partial(&self, offset: u64) -> Result<Vec<Option<Hash>>, Fault> {
        let length = STRETCH.min(self.file.size - offset);
        let request = Request::HashPartial { claim: self.claim.clone(), offset, length };
        let hashes = self.transfer.to.hashes(request, length.div_ceil(BLOCK) as usize);
        hashes.await.map_err(|fault| self.at_destination(fault))
    }

    fn has_data(&self, block: u64) -> bool {
        let next = self.extents.partition_point(|extent| extent.end <= block);
        self.extents.get(next).is_some_and(|extent| extent.start <= block)
    }

    async fn send(&self, offset: u64, _permit: Option<SemaphorePermit<'_>>) -> Result<(), Fault> {
        let Transfer { from, to, progress, .. } = self.transfer;
        let part = part(self.file, offset, BLOCK);
        let length = part.length;
        let request = Request::Read { folder: self.pair.from.clone(), parts: vec![part] };
        let (mut outcomes, data) =
            from.outcomes(request, Buffer::default(), 1).await.map_err(|fault| self.at_source(fault))?;
        let hash = match outcomes.pop() {
            Some(Outcome::Read(hash)) if data.len() as u64 == length => hash,
            Some(Outcome::Failed(fault)) => return Err(self.at_source(fault)),
            _ => return Err(Fault::unexpected()),
        };
        let write = Request::Write { claim: self.claim.clone(), offset, hash, sparse: self.file.metadata.sparse };
        to.perform(write, data).await.map_err(|fault| self.at_destination(fault))?;
        progress.sent_bytes.add(length);
        Ok(())
    }

    fn at_source(&self, fault: Fault) -> Fault {
        fault.about(self.pair.source(self.file))
    }

    fn at_destination(&self, fault: Fault) -> Fault {
        fault.about(self.pair.destination(self.file))
    }
}
