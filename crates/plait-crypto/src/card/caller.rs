//! A caller's side of a submission: what it gives the card, and what it takes back.
//!
//! The card works on a copy, and nothing of the caller's changes until the copy is back and checked.
//! So after any fault the CPU seals the very same message under the same nonce, and a late card can
//! write only to a buffer that nobody reads.

use std::slice;
use std::sync::Arc;

use super::request::{Fault, Secret};
use crate::cpu::CpuKey;
use crate::job::{Batch, Direction};
use crate::{Cipher, Job};

/// Larger messages stay on the CPU, which bounds what a hung card can keep.
const MAX_MESSAGE: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub secret: &'a Arc<Secret>,
    pub cpu: &'a CpuKey,
    pub direction: Direction,
}

impl Caller<'_> {
    /// The places of the jobs that the card can take, and their bytes.
    pub fn select(&self, min_size: usize, buffer: &mut [u8], jobs: &[Job]) -> (Vec<usize>, usize) {
        let suits = |&place: &usize| {
            let job = &jobs[place];
            // QAT's provider checks no tag when there is no text. The known-answer tests and the forgery in each
            // submission show that for `integrity-only`, which never has any, but not for the odd empty message.
            let tested = !job.text.is_empty() || self.secret.cipher == Cipher::IntegrityOnly && !job.aad.is_empty();
            tested && (min_size..=MAX_MESSAGE).contains(&job.size()) && job.split(buffer).is_some()
        };
        let places: Vec<usize> = (0..jobs.len()).filter(suits).collect();
        let bytes = places.iter().map(|&place| jobs[place].size()).sum();
        (places, bytes)
    }

    /// Takes the card's results from `done`. Each of `results` is a place in it, and one in `jobs`. After a fault,
    /// the CPU has done them all.
    pub fn take(
        &self,
        done: Result<&Batch, Fault>,
        mut results: Vec<(usize, usize)>,
        buffer: &mut [u8],
        jobs: &mut [Job],
    ) -> Result<(), Fault> {
        let checked = done.and_then(|done| {
            // A bad tag is more often the sender's doing than the card's, so the CPU decides.
            let refused: Vec<usize> =
                results.extract_if(.., |(index, _)| !done.jobs[*index].ok).map(|(_, place)| place).collect();
            self.on_cpu(buffer, jobs, refused.iter().copied());
            if refused.iter().any(|&place| jobs[place].ok) {
                return Err(Fault::RefusedSound);
            }
            let untouched = |&(index, place): &(usize, usize)| {
                shares_an_end(&done.buffer[done.jobs[index].text.clone()], &buffer[jobs[place].text.clone()])
            };
            if results.iter().any(untouched) { Err(Fault::WrongResult) } else { Ok(done) }
        });
        let done = checked.inspect_err(|_| self.on_cpu(buffer, jobs, results.iter().map(|&(_, place)| place)))?;
        for (index, place) in results {
            buffer[jobs[place].sealed()].copy_from_slice(done.sealed(index));
            jobs[place].ok = true;
        }
        Ok(())
    }

    pub fn on_cpu(&self, buffer: &mut [u8], jobs: &mut [Job], places: impl Iterator<Item = usize>) {
        for place in places {
            self.cpu.run(self.direction, buffer, slice::from_mut(&mut jobs[place]));
        }
    }
}

/// A card that reports success for a text which it left as it was, or stopped short in, would put that on the wire in the
/// clear. By chance, these bytes are equal once in 2^63 times.
fn shares_an_end(after: &[u8], before: &[u8]) -> bool {
    let is_same = |after: Option<&[u8; 8]>, before| after.is_some() && after == before;
    is_same(after.first_chunk(), before.first_chunk()) || is_same(after.last_chunk(), before.last_chunk())
}

/// Compares the card's work on message `sample` with the CPU's, which is `job` in `buffer`. When opening, a forgery of
/// it must come last, because sound traffic never shows whether a card checks tags.
pub(super) fn spot_check(
    direction: Direction,
    done: &Batch,
    sample: usize,
    buffer: &[u8],
    job: &Job,
) -> Result<(), Fault> {
    // Spoiling a tag that was wrong already could make it right.
    let took_forgery = direction == Direction::Open && job.ok && done.jobs.last().is_some_and(|last| last.ok);
    match (done.jobs[sample].ok, job.ok) {
        _ if took_forgery => Err(Fault::AcceptedForgery),
        (true, false) => Err(Fault::AcceptedForgery),
        (false, true) => Err(Fault::RefusedSound),
        (true, true) if done.sealed(sample) != &buffer[job.sealed()] => Err(Fault::WrongResult),
        _ => Ok(()),
    }
}
