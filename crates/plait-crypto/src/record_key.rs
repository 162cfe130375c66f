//! The key of one direction of a connection, for a caller that must not block.

use std::sync::Arc;

use crate::job::Direction;
use crate::usage::Meters;
use crate::{Cipher, Engine, Error, Job, Key};

/// A key, wiped on drop, whose work shows in [`Engine::usage`].
///
/// Ask [`Self::suits_card`] first. The calls on the CPU neither allocate nor wait. The others join the messages of every
/// task that is ready into one submission to the card, and need a tokio runtime. Whatever the card does, they give the
/// CPU's result, or one that passed the checks.
pub struct RecordKey {
    key: Key,
    meters: Arc<Meters>,
}

impl Engine {
    /// As [`Self::key`].
    pub fn record_key(&self, cipher: Cipher, secret: &[u8]) -> Result<RecordKey, Error> {
        Ok(RecordKey { key: self.key(cipher, secret)?, meters: Arc::clone(&self.meters) })
    }
}

impl RecordKey {
    /// Whether a card now takes messages of `size` bytes.
    #[inline]
    pub fn suits_card(&self, size: usize) -> bool {
        self.key.card.as_ref().is_some_and(|(card, secret)| card.takes(secret.cipher, size))
    }

    /// As [`Key::seal`].
    pub fn seal_on_cpu(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.on_cpu(Direction::Seal, buffer, jobs);
    }

    /// As [`Key::open`].
    pub fn open_on_cpu(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.on_cpu(Direction::Open, buffer, jobs);
    }

    /// As [`Key::seal`]. If this is cancelled, any of the texts may still be in the clear.
    pub async fn seal(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.gather(Direction::Seal, buffer, jobs).await;
    }

    /// As [`Key::open`].
    pub async fn open(&self, buffer: &mut [u8], jobs: &mut [Job]) {
        self.gather(Direction::Open, buffer, jobs).await;
    }

    fn on_cpu(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
        self.key.cpu.run(direction, buffer, jobs);
        self.count(direction, jobs, &[]);
    }

    async fn gather(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
        let Some((card, secret)) = &self.key.card else { return self.on_cpu(direction, buffer, jobs) };
        let on_card = card.gather(secret, &self.key.cpu, direction, buffer, jobs).await;
        self.count(direction, jobs, &on_card);
    }

    /// `on_card` has places in `jobs`, in order.
    fn count(&self, direction: Direction, jobs: &[Job], on_card: &[usize]) {
        for (place, job) in jobs.iter().enumerate() {
            let library = &self.meters.libraries[self.key.cpu.place(job.size())];
            let meter = if on_card.binary_search(&place).is_ok() { &self.meters.card } else { library };
            meter.count(direction, job.text.len());
        }
    }
}
