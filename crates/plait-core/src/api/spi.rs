//! The numbers that name keys on the wire.

/// Hands out the SPIs under which this site receives.
///
/// The low byte lets the kernel give each priority and worker a socket of its own, so that a flood on one channel
/// delays no other: three bits of priority, and five that spread lanes over workers and stay the same across rekeys.
#[derive(Debug)]
pub struct Spis(u32);

impl Spis {
    /// `seed` should be random, so that a restarted site does not reuse the SPIs of its last run.
    pub fn new(seed: u32) -> Self {
        Self(seed)
    }

    /// `spread` is any number that differs between lanes and is the same for one lane each time.
    pub fn next(&mut self, priority: u8, spread: u32) -> u32 {
        self.0 = self.0 % 0xff_ffff + 1;
        self.0 << 8 | (spread % 32) << 3 | u32::from(priority % 8)
    }
}
