//! Splits a batch between the card and the CPU, on the caller's thread.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::caller::{Caller, spot_check};
use super::pool::DriverPool;
use super::request::{Fault, Request};
use super::share::Shares;
use crate::job::{Batch, Direction};
use crate::{Job, Plan, Tuning};

pub(super) struct Split<'a> {
    pub pool: &'a DriverPool,
    pub plan: Plan,
    /// `None` keeps the plan's share fixed.
    pub shares: Option<&'a Shares>,
    pub tuning: &'a Tuning,
    pub caller: Caller<'a>,
}

impl Split<'_> {
    /// Does every job, even when it returns the card's fault.
    pub fn run(&self, buffer: &mut [u8], jobs: &mut [Job]) -> Result<(), Fault> {
        let Caller { secret, direction, .. } = self.caller;
        let (mut selected, bytes) = self.caller.select(self.plan.min_size, buffer, jobs);
        if bytes < self.plan.min_batch_bytes {
            selected.clear();
        }
        let share =
            self.shares.zip(selected.first()).map(|(shares, &first)| shares.get(secret.cipher, jobs[first].size()));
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
            let pending = reservation.submit(Request::under(secret, direction, copy));

            own.extend(sample.map(|sample| group[sample]));
            self.caller.on_cpu(buffer, jobs, own.drain(..));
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
        self.caller.on_cpu(buffer, jobs, own.iter().chain(waiting).copied());
        result
    }

    /// The messages of `group`. The spot check's sample is the one that the CPU does too.
    fn copy(&self, buffer: &[u8], jobs: &[Job], group: &[usize], sample: Option<usize>) -> Batch {
        let forged = sample.filter(|_| self.caller.direction == Direction::Open);
        let mut copy = self.pool.spare_batch();
        for &place in group.iter().chain(forged.map(|sample| &group[sample])) {
            copy.push_copy(buffer, &jobs[place]);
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
        let checked = answer.and_then(|done| match sample {
            Some(sample) => {
                spot_check(self.caller.direction, &done, sample, buffer, &jobs[group[sample]]).map(|()| done)
            }
            None => Ok(done),
        });
        let results = group.iter().copied().enumerate().filter(|&(index, _)| Some(index) != sample).collect();
        let taken = self.caller.take(checked.as_ref().map_err(Fault::clone), results, buffer, jobs);
        if taken.is_err() {
            self.pool.counters.redone.fetch_add(group.len() as u64, Relaxed);
        }
        checked.into_iter().for_each(|done| self.pool.recycle(done));
        taken
    }
}
