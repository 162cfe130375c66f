//! ESP (RFC 4303) with AES-GCM (RFC 4106), ChaCha20-Poly1305 (RFC 7634) or AES-GMAC (RFC 4543).
//!
//! ```text
//! SPI(4) | sequence(4) | IV: order(4), sequence(4) | payload | padding | padding length(1) | next header(1) | tag(16)
//! ```

mod handover;

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use plait_crypto::{Cipher, Engine, Job, Key, TAG_LEN};
use zeroize::Zeroizing;

use crate::{drops::Dropped, wire::replay::Window};

pub const HEADER_LEN: usize = 16;
pub const SALT_LEN: usize = 4;
pub const NEXT_IPV4: u8 = 4;
pub const NEXT_IPV6: u8 = 41;
pub const NEXT_PLAIT: u8 = 253;

/// A lane asks for a new key at any of these counts, and refuses to go on at twice as many.
pub const REKEY_PACKETS: u64 = 1 << 27;
pub const REKEY_BYTES: u64 = 1 << 37;
pub const REKEY_FAILURES: u64 = 1 << 30;

/// Order numbers skip zero, so they repeat after this many.
pub const ORDER_CYCLE: u64 = u32::MAX as u64;

/// The order number that comes `steps` after `order`.
pub fn order_after(order: u32, steps: usize) -> u32 {
    ((u64::from(order) + ORDER_CYCLE - 1 + steps as u64) % ORDER_CYCLE + 1) as u32
}

/// The length of the ESP packet that holds a payload of `len` bytes.
pub const fn sealed_len(len: usize) -> usize {
    HEADER_LEN + (len + 2).next_multiple_of(4) + TAG_LEN
}

/// The longest payload whose ESP packet, in UDP behind an IP header, fits `path_mtu`.
pub const fn inner_mtu(path_mtu: usize, ip_header: usize) -> usize {
    (path_mtu.saturating_sub(ip_header + 40) / 4 * 4).saturating_sub(2)
}

pub fn spi(datagram: &[u8]) -> Option<u32> {
    number(datagram, 0)
}

fn number(datagram: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*datagram.get(at..)?.first_chunk()?))
}

struct Association {
    key: Key,
    salt: Zeroizing<[u8; SALT_LEN]>,
    spi: u32,
    encrypts: bool,
    /// What `key` and `salt` were made of, for a process that takes over.
    material: (Cipher, Zeroizing<Vec<u8>>),
}

impl Association {
    /// `secret` is a key followed by the salt.
    fn new(engine: &Engine, cipher: Cipher, spi: u32, secret: &[u8]) -> Result<Self, plait_crypto::Error> {
        let (key, salt) = secret.split_last_chunk().unwrap_or((&[], &[0; SALT_LEN]));
        let encrypts = cipher != Cipher::IntegrityOnly;
        let material = (cipher, Zeroizing::new(secret.to_vec()));
        Ok(Self { key: engine.key(cipher, key)?, salt: Zeroizing::new(*salt), spi, encrypts, material })
    }

    fn job(&self, buffer: &[u8], packet: Range<usize>) -> Job {
        let (start, tag) = (packet.start, packet.end - TAG_LEN);
        let mut nonce = [0; 12];
        nonce[..SALT_LEN].copy_from_slice(&*self.salt);
        nonce[SALT_LEN..].copy_from_slice(&buffer[start + 8..start + HEADER_LEN]);
        let (aad, text) =
            if self.encrypts { (start..start + 8, start + HEADER_LEN..tag) } else { (start..tag, tag..tag) };
        Job { nonce, aad, text, ok: false }
    }
}

/// The sending half of a lane. It owns its sequence number and is not `Clone`, so no nonce can repeat.
pub struct Sealer {
    association: Arc<Association>,
    packets: u64,
    bytes: u64,
}

impl Sealer {
    pub fn new(engine: &Engine, cipher: Cipher, spi: u32, secret: &[u8]) -> Result<Self, plait_crypto::Error> {
        Ok(Self { association: Arc::new(Association::new(engine, cipher, spi, secret)?), packets: 0, bytes: 0 })
    }

    pub fn spi(&self) -> u32 {
        self.association.spi
    }

    /// Sets sequence numbers aside, so that another thread can seal with them.
    pub fn reserve(&mut self, packets: usize, bytes: usize) -> Result<Permit, Dropped> {
        let (first, packets, bytes) = (self.packets + 1, self.packets + packets as u64, self.bytes + bytes as u64);
        if packets > 2 * REKEY_PACKETS || bytes > 2 * REKEY_BYTES {
            return Err(Dropped::KeySpent);
        }
        (self.packets, self.bytes) = (packets, bytes);
        Ok(Permit { association: self.association.clone(), numbers: first as u32..packets as u32 + 1 })
    }

    pub fn needs_rekey(&self) -> bool {
        self.packets >= REKEY_PACKETS || self.bytes >= REKEY_BYTES
    }
}

/// The right to seal some packets, each under a sequence number that nothing else will get.
pub struct Permit {
    association: Arc<Association>,
    numbers: Range<u32>,
}

/// Packets that have their ESP header and trailer, and wait to be sealed together.
#[derive(Default)]
pub struct Unsealed(Vec<Job>);

impl Permit {
    /// Wraps the payload of `len` bytes that lies [`HEADER_LEN`] after `at`.
    ///
    /// # Panics
    /// If more packets are wrapped than were reserved.
    pub fn wrap(
        &mut self,
        buffer: &mut [u8],
        at: usize,
        len: usize,
        next_header: u8,
        order: u32,
        batch: &mut Unsealed,
    ) {
        let sequence = self.numbers.next().expect("a sequence number was reserved for each packet");
        let range = at..at + sealed_len(len);
        let (header, rest) = buffer[range.clone()].split_at_mut(HEADER_LEN);
        for (field, value) in header.chunks_exact_mut(4).zip([self.association.spi, sequence, order, sequence]) {
            field.copy_from_slice(&value.to_be_bytes());
        }
        let padding = rest.len() - TAG_LEN - 2 - len;
        // The padding counts up from one (RFC 4303 section 2.4); the tag will cover any excess.
        rest[len..len + 3].copy_from_slice(&[1, 2, 3]);
        rest[len + padding..][..2].copy_from_slice(&[padding as u8, next_header]);
        batch.0.push(self.association.job(buffer, range));
    }

    /// Seals what this permit has wrapped, and empties `batch`.
    pub fn seal(&self, buffer: &mut [u8], batch: &mut Unsealed) {
        batch.0.chunks_mut(64).for_each(|jobs| self.association.key.seal(buffer, jobs));
        batch.0.clear();
    }
}

/// The receiving half of a lane. Threads may share it; they take its lock twice for each batch.
pub struct Opener {
    association: Association,
    window: Mutex<Window<128>>,
    failures: AtomicU64,
}

/// A packet that is authentic and new.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Opened {
    pub payload: Range<usize>,
    pub next_header: u8,
    /// Zero if the packet is not numbered.
    pub order: u32,
}

/// The result of [`Opener::open`], kept so that its memory serves again.
#[derive(Default)]
pub struct Opening {
    jobs: Vec<Job>,
    pub opened: Vec<Opened>,
}

impl Opener {
    pub fn new(engine: &Engine, cipher: Cipher, spi: u32, secret: &[u8]) -> Result<Self, plait_crypto::Error> {
        let association = Association::new(engine, cipher, spi, secret)?;
        Ok(Self { association, window: Mutex::default(), failures: AtomicU64::new(0) })
    }

    /// Opens `packets`, which are ranges of `buffer`, in place.
    pub fn open(
        &self,
        buffer: &mut [u8],
        packets: impl Iterator<Item = Range<usize>>,
        Opening { jobs, opened }: &mut Opening,
        mut drop: impl FnMut(Dropped),
    ) {
        let lock = || self.window.lock().unwrap_or_else(PoisonError::into_inner);
        let sequence = |buffer: &[u8], start: usize| number(buffer, start + 4).map_or(0, u64::from);
        let spent = self.failures.load(Relaxed) >= 2 * REKEY_FAILURES;
        jobs.clear();
        opened.clear();
        let window = lock();
        for packet in packets {
            if packet.len() < sealed_len(0) {
                drop(Dropped::Malformed);
            } else if spent {
                drop(Dropped::KeySpent);
            } else if window.is_fresh(sequence(buffer, packet.start)) {
                jobs.push(self.association.job(buffer, packet));
            } else {
                drop(Dropped::Replay);
            }
        }
        std::mem::drop(window);
        jobs.chunks_mut(64).for_each(|jobs| self.association.key.open(buffer, jobs));
        let mut window = lock();
        for job in jobs {
            let (start, trailer) = (job.aad.start, job.text.end - 2);
            if !job.ok {
                self.failures.fetch_add(1, Relaxed);
                drop(Dropped::Auth);
            } else if !window.insert(sequence(buffer, start)) {
                drop(Dropped::Replay);
            } else if let Some(len) = (trailer - start - HEADER_LEN).checked_sub(buffer[trailer].into()) {
                let payload = start + HEADER_LEN..start + HEADER_LEN + len;
                let order = number(buffer, start + 8).unwrap_or(0);
                opened.push(Opened { payload, next_header: buffer[trailer + 1], order });
            } else {
                drop(Dropped::Malformed);
            }
        }
    }

    pub fn needs_rekey(&self) -> bool {
        self.failures.load(Relaxed) >= REKEY_FAILURES
    }
}

#[cfg(test)]
mod tests;
