//! A batch while the card has it: one async job for each of its messages.

use std::ffi::c_int;
use std::{iter, mem};

use super::slot::{REFUSED, Slot, Slots};
use super::{cipher, signature};
use crate::card::request::{Fault, Operation, Request};
use crate::job::Batch;

/// Its buffer is neither touched nor freed until every job has ended.
pub struct InFlight {
    batch: Batch,
    /// The provider reads the keys from here.
    operation: Option<Operation>,
    paused: Vec<Slot>,
    fault: Option<Fault>,
}

impl InFlight {
    /// Starts every job of `request`.
    pub fn start(slots: &mut Slots, Request { operation, batch }: Request) -> Self {
        let provider = slots.provider;
        let mut flight = Self { batch, operation: Some(operation), paused: Vec::new(), fault: None };
        let (base, len) = (flight.batch.buffer.as_mut_ptr(), flight.batch.buffer.len());
        // The next key, and the first job that is under it.
        let (mut next_key, mut key_end) = (0, 0);

        for index in 0..flight.batch.jobs.len() {
            let Some(mut slot) = slots.take() else {
                flight.fault = Some(Fault::Failed(provider.api.take_error()));
                break;
            };
            let job = &flight.batch.jobs[index];
            assert!(job.aad.end <= job.text.start && job.sealed().end <= len && len <= i32::MAX as usize);
            slot.index = index;
            let outcome = match flight.operation.as_ref().expect("only a drop takes it") {
                Operation::Cipher { direction, keys } => {
                    while index == key_end {
                        (next_key, key_end) = (next_key + 1, key_end + keys[next_key].1);
                    }
                    // SAFETY: the ranges lie in the buffer, which the flight keeps with the keys until no job is paused.
                    unsafe { cipher::start(provider, &mut slot, &keys[next_key - 1].0, *direction, base, job) }
                }
                // SAFETY: as above.
                Operation::Sign { key, scheme } => unsafe { signature::start(&mut slot, key, scheme, base, job) },
            };
            flight.record_outcome(slots, slot, outcome);
        }
        flight
    }

    /// The jobs that have not ended, oldest first.
    pub fn paused(&self) -> &[Slot] {
        &self.paused
    }

    /// Takes an item of `ready` for each paused job, resumes those that are, and counts those that end.
    pub fn resume(&mut self, slots: &mut Slots, ready: &mut impl Iterator<Item = bool>) -> usize {
        let before = self.paused.len();
        for (mut slot, ready) in mem::take(&mut self.paused).into_iter().zip(ready.chain(iter::repeat(true))) {
            // SAFETY: the slot's job is paused, and the flight still has what it points to.
            let outcome = if ready { unsafe { slot.resume() } } else { None };
            self.record_outcome(slots, slot, outcome);
        }
        before - self.paused.len()
    }

    /// The batch, once no job is paused.
    pub fn finish(mut self) -> Result<Batch, Fault> {
        assert!(self.paused.is_empty(), "the card still has the buffer");
        self.fault.take().map_or_else(|| Ok(mem::take(&mut self.batch)), Err)
    }

    fn record_outcome(&mut self, slots: &mut Slots, mut slot: Slot, outcome: Option<c_int>) {
        let Some(outcome) = outcome else {
            return self.paused.push(slot);
        };
        let job = &mut self.batch.jobs[slot.index];
        job.ok = outcome > 0;
        if job.ok && matches!(self.operation, Some(Operation::Sign { .. })) {
            job.text.end = job.text.start + outcome as usize;
        }
        if !job.ok {
            let reason = slot.api.take_error();
            slot.wipe();
            if outcome != REFUSED {
                self.fault.get_or_insert(Fault::Failed(reason));
            }
        }
        slots.free.push(slot);
    }
}

impl Drop for InFlight {
    /// Only a panic drops a flight early. The card may yet write, so what it has is leaked.
    fn drop(&mut self) {
        if !self.paused.is_empty() {
            mem::forget((mem::take(&mut self.batch), self.operation.take(), mem::take(&mut self.paused)));
        }
    }
}
