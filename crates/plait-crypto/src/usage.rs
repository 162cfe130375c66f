//! What each back end has done for a TLS server.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Engine;
use crate::backend::LIBRARIES;
use crate::job::Direction;

/// The work of one back end, for record keys and signing keys. What a card did wrongly counts for the CPU that did it again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage<T = u64> {
    pub sealed_bytes: T,
    pub opened_bytes: T,
    pub signatures: T,
}

#[derive(Default)]
pub(crate) struct Meters {
    /// In the order of the engine's libraries.
    pub libraries: [Usage<AtomicU64>; LIBRARIES.len()],
    pub card: Usage<AtomicU64>,
}

impl Usage<AtomicU64> {
    pub(crate) fn count(&self, direction: Direction, bytes: usize) {
        let meter = if direction == Direction::Seal { &self.sealed_bytes } else { &self.opened_bytes };
        meter.fetch_add(bytes as u64, Relaxed);
    }

    fn snapshot(&self) -> Usage {
        let [sealed_bytes, opened_bytes, signatures] =
            [&self.sealed_bytes, &self.opened_bytes, &self.signatures].map(|meter| meter.load(Relaxed));
        Usage { sealed_bytes, opened_bytes, signatures }
    }
}

impl Engine {
    /// By the back end's name.
    pub fn usage(&self) -> Vec<(String, Usage)> {
        let meters = self.meters.libraries[..self.cpu.libraries().len()].iter().chain([&self.meters.card]);
        self.backends().into_iter().zip(meters).map(|(backend, meter)| (backend.name, meter.snapshot())).collect()
    }
}
