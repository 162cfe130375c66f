//! Splits a batch between the card and the CPU, on the caller's thread.
//!
//! The card works on a copy, and nothing of the caller's changes until the copy is back and checked.
//! So after any fault the CPU seals the very same message under the same nonce, and a late card can
//! write only to a buffer that nobody reads.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::pool::DriverPool;
use super::request::{Fault, Secret};
use super::share::Shares;
use crate::cpu::CpuKey;
use crate::job::{Batch, Direction};
use crate::{Cipher, Job, Plan, Tuning};

/// Larger messages stay on the CPU, which bounds what a hung card can keep.
const MAX_MESSAGE: usize = 128 << 10;

pub(super) struct Split<'a> {
    pub pool: &'a DriverPool,
    pub plan: Plan,
    /// `None` keeps the plan's share fixed.
    pub shares: Option<&'a Shares>,
    pub tuning: &'a Tuning,
    pub secret: &'a Arc<Secret>,
    pub cpu: &'a CpuKey,
    pub direction: Direction,
}

impl Split<'_> {
    /// Does every job, even when it returns the card's fault.
    pub fn run(&self, buffer: &mut [u8], jobs: &mut [Job]) -> Result<(), Fault> {
        let mut selected = self.select(buffer, jobs);
        let share = self
            .shares
            .zip(selected.first())
            .map(|(shares, &first)| shares.get(self.secret.cipher, jobs[first].size()));
        let percent = share.map_or(self.plan.percent, |share| share.percent_or(self.plan.percent)).min(100);
        selected.truncate((selected.len() * percent).div_ceil(100));
        let mut own: Vec<usize> = (0..jobs.len()).filter(|place| selected.binary_search(place).is_err()).collect();
        let (mut waiting, mut result) = (&selected[..], Ok(()));

        while result.is_ok() && !waiting.is_empty() {
            let wanted = if self.tuning.aggregate { waiting.len() } else { 1 };
            let Some(reservation) = self.pool.reserve(wanted, !self.tuning.overflow) else {
                break;
            };
            // One message at a time, a check of each would leave the card nothing of its own.
            let check = self.tuning.spot_check && (self.tuning.aggregate || waiting.len() == selected.len());
            let group;
            (group, waiting) = waiting.split_at(reservation.len());
            if self.tuning.overflow && group.len() < wanted {
                self.pool.counters.overflowed.fetch_add(waiting.len() as u64, Relaxed);
                own.extend_from_slice(waiting);
                waiting = &[];
            }
            let sample = check.then(|| fastrand::usize(..group.len()));
            let copy = self.copy(buffer, jobs, group, sample);
            let submitted = Instant::now();
            let pending = reservation.submit(self.secret, self.direction, copy);

            own.extend(sample.map(|sample| group[sample]));
            self.on_cpu(buffer, jobs, own.drain(..));
            let worked = submitted.elapsed();
            let answer = pending.wait();
            if let Some(share) = share {
                share.adjust(percent, worked, submitted.elapsed().saturating_sub(worked));
            }
            result = self.accept(answer, buffer, jobs, group, sample);
        }
        if result.is_ok() {
            self.pool.counters.overflowed.fetch_add(waiting.len() as u64, Relaxed);
        }
        self.on_cpu(buffer, jobs, own.iter().chain(waiting).copied());
        result
    }

    /// The places of the jobs that are worth giving to the card.
    fn select(&self, buffer: &mut [u8], jobs: &[Job]) -> Vec<usize> {
        let suits = |&place: &usize| {
            let job = &jobs[place];
            // QAT's provider checks no tag when there is no text. The known-answer tests and the forgery in each
            // submission show that for `integrity-only`, which never has any, but not for the odd empty message.
            let tested = !job.text.is_empty() || self.secret.cipher == Cipher::IntegrityOnly && !job.aad.is_empty();
            tested && (self.plan.min_size..=MAX_MESSAGE).contains(&job.size()) && job.split(buffer).is_some()
        };
        let places: Vec<usize> = (0..jobs.len()).filter(suits).collect();
        let bytes: usize = places.iter().map(|&place| jobs[place].size()).sum();
        if bytes < self.plan.min_batch_bytes { Vec::new() } else { places }
    }

    /// The messages of `group`. The spot check's sample is the one that the CPU does too; when opening, a
    /// forgery of it comes last, because sound traffic never shows whether a card checks tags.
    fn copy(&self, buffer: &[u8], jobs: &[Job], group: &[usize], sample: Option<usize>) -> Batch {
        let forged = sample.filter(|_| self.direction == Direction::Open);
        let mut copy = self.pool.spare_batch();
        for &place in group.iter().chain(forged.map(|sample| &group[sample])) {
            let job = &jobs[place];
            // An empty range may lie anywhere.
            let aad = buffer.get(job.aad.clone()).unwrap_or_default();
            copy.push(job.nonce, aad, &buffer[job.sealed()]);
        }
        if forged.is_some() {
            copy.forge_last();
        }
        copy
    }

    /// Takes the card's results for `group` if they pass, and has the CPU do it again if not.
    fn accept(
        &self,
        answer: Result<Batch, Fault>,
        buffer: &mut [u8],
        jobs: &mut [Job],
        group: &[usize],
        sample: Option<usize>,
    ) -> Result<(), Fault> {
        let mut open: Vec<(usize, usize)> =
            group.iter().copied().enumerate().filter(|&(index, _)| Some(index) != sample).collect();
        let checked = answer.and_then(|done| {
            if let Some(sample) = sample {
                self.compare(&done, sample, buffer, &jobs[group[sample]])?;
            }
            // A bad tag is more often the sender's doing than the card's, so the CPU decides.
            let refused: Vec<usize> =
                open.extract_if(.., |(index, _)| !done.jobs[*index].ok).map(|(_, place)| place).collect();
            self.on_cpu(buffer, jobs, refused.iter().copied());
            if refused.iter().any(|&place| jobs[place].ok) {
                return Err(Fault::RefusedSound);
            }
            Ok(done)
        });
        match checked {
            Ok(done) => {
                for (index, place) in open {
                    buffer[jobs[place].sealed()].copy_from_slice(done.sealed(index));
                    jobs[place].ok = true;
                }
                self.pool.recycle(done);
                Ok(())
            }
            Err(fault) => {
                self.pool.counters.redone.fetch_add(group.len() as u64, Relaxed);
                self.on_cpu(buffer, jobs, open.into_iter().map(|(_, place)| place));
                Err(fault)
            }
        }
    }

    /// Compares the card's work on the sample with the CPU's, which is `job`.
    fn compare(&self, done: &Batch, sample: usize, buffer: &[u8], job: &Job) -> Result<(), Fault> {
        // Spoiling a tag that was wrong already could make it right.
        let took_forgery = self.direction == Direction::Open && job.ok && done.jobs.last().is_some_and(|last| last.ok);
        match (done.jobs[sample].ok, job.ok) {
            _ if took_forgery => Err(Fault::AcceptedForgery),
            (true, false) => Err(Fault::AcceptedForgery),
            (false, true) => Err(Fault::RefusedSound),
            (true, true) if done.sealed(sample) != &buffer[job.sealed()] => Err(Fault::WrongResult),
            _ => Ok(()),
        }
    }

    fn on_cpu(&self, buffer: &mut [u8], jobs: &mut [Job], places: impl Iterator<Item = usize>) {
        for place in places {
            self.cpu.run(self.direction, buffer, slice::from_mut(&mut jobs[place]));
        }
    }
}
