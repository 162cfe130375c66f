//! Checks every result of the card, for work that is stored.
//!
//! The spot check finds a card that is always wrong. A packet that it misses is dropped by the peer and sent again, but a
//! file's chunk is lost for good. So each is turned back, and must give the bytes that it came from.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use zeroize::Zeroizing;

use super::{Card, Fault, Secret};
use crate::Job;
use crate::cpu::CpuKey;
use crate::job::Direction;

impl Card {
    /// As [`Self::run`], with twice the work. Every job must fit `buffer`.
    pub fn run_verified(
        self: &Arc<Self>,
        secret: &Arc<Secret>,
        cpu: &CpuKey,
        direction: Direction,
        buffer: &mut [u8],
        jobs: &mut [Job],
    ) {
        if self.plan(secret.cipher).is_none() {
            return cpu.run(direction, buffer, jobs);
        }
        let original = Zeroizing::new(buffer.to_vec());
        self.run(secret, cpu, direction, buffer, jobs);

        // The CPU has already confirmed each refusal.
        let mut undone: Vec<Job> = jobs.iter().filter(|job| job.ok).cloned().collect();
        let mut copy = Zeroizing::new(buffer.to_vec());
        let reverse = if direction == Direction::Seal { Direction::Open } else { Direction::Seal };
        self.run(secret, cpu, reverse, &mut copy, &mut undone);
        let came_back = |job: &Job| {
            let input = if direction == Direction::Seal { job.text.clone() } else { job.sealed() };
            job.ok && verify_slices_are_equal(&copy[input.clone()], &original[input]).is_ok()
        };
        if undone.iter().all(came_back) {
            return;
        }
        buffer.copy_from_slice(&original);
        cpu.run(direction, buffer, jobs);
        let mut state = self.state();
        if state.service.is_some() {
            self.disable(Fault::WrongResult, &mut state);
        }
    }
}
