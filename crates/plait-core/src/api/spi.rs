//! The numbers that name keys on the wire.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// An SPI's upper three bytes count from 1 to this, and start again.
const LAST_SERIAL: u32 = 0xff_ffff;

/// Hands out the SPIs under which this site receives, and none that is still in use.
///
/// The low byte lets the kernel give each priority and worker a socket of its own, so that a flood on one channel
/// delays no other: three bits of priority, and five that spread lanes over workers and stay the same across rekeys.
#[derive(Debug)]
pub struct Spis {
    last: u32,
    in_use: InUse,
}

/// One handshake's SPIs. They are free again when this is dropped.
#[derive(Debug)]
pub struct SpiLease {
    spis: Vec<u32>,
    in_use: InUse,
}

/// By serial.
#[derive(Debug, Clone, Default)]
struct InUse(Arc<Mutex<BTreeSet<u32>>>);

impl Spis {
    /// `seed` should be random, so that a restarted site does not reuse the SPIs of its last run.
    pub fn new(seed: u32) -> Self {
        Self { last: seed, in_use: InUse::default() }
    }

    /// An SPI for each of `spreads`: numbers that differ between lanes, and are the same for one lane each time.
    /// `None` if too few are free.
    pub fn lease(&mut self, priority: u8, spreads: impl ExactSizeIterator<Item = u32>) -> Option<SpiLease> {
        let (mut in_use, mut spis) = (self.in_use.lock(), Vec::new());
        if in_use.len() + spreads.len() > LAST_SERIAL as usize {
            return None;
        }
        for spread in spreads {
            self.last = self.last % LAST_SERIAL + 1;
            while !in_use.insert(self.last) {
                self.last = self.last % LAST_SERIAL + 1;
            }
            spis.push(self.last << 8 | (spread % 32) << 3 | u32::from(priority % 8));
        }
        Some(SpiLease { spis, in_use: self.in_use.clone() })
    }

    /// The `seed` with which a process that takes over goes on counting.
    pub fn last(&self) -> u32 {
        self.last
    }

    /// Leases the SPIs of keys that an earlier process made. `None` if one is in use.
    pub fn claim(&mut self, spis: &[u32]) -> Option<SpiLease> {
        let mut lease = SpiLease { spis: Vec::new(), in_use: self.in_use.clone() };
        for spi in spis {
            let is_free = self.in_use.lock().insert(spi >> 8);
            lease.spis.push(is_free.then_some(*spi)?);
        }
        Some(lease)
    }
}

impl SpiLease {
    pub fn spis(&self) -> &[u32] {
        &self.spis
    }
}

impl Drop for SpiLease {
    fn drop(&mut self) {
        let mut in_use = self.in_use.lock();
        self.spis.iter().for_each(|spi| _ = in_use.remove(&(spi >> 8)));
    }
}

impl InUse {
    fn lock(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_wraps_passes_over_the_spis_in_use_and_takes_the_freed_ones() {
        let mut spis = Spis::new(0);
        let [held, freed] = [(); 2].map(|()| spis.lease(5, 0..2).unwrap());
        assert_eq!([held.spis(), freed.spis()], [[0x105, 0x20d], [0x305, 0x40d]]);
        drop(freed);
        spis.last = LAST_SERIAL - 1;
        assert_eq!(spis.lease(5, 0..3).unwrap().spis(), [0xffff_ff05, 0x30d, 0x415]);
    }
}
