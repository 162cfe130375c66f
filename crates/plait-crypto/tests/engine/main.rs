//! The engine as its callers see it.

mod backends;
mod card;
mod gather;
mod sealed;
mod signatures;

use std::time::Duration;

use plait_crypto::{Cipher, Engine, Job, Key, TAG_LEN};

/// A timeout that a sound card meets even on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Messages in one buffer, with bytes between them that nothing may touch.
#[derive(Clone, Default)]
struct Messages {
    buffer: Vec<u8>,
    jobs: Vec<Job>,
}

impl Messages {
    /// Random messages, each of the given lengths of associated data and of text.
    fn random(seed: u64, lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut messages = Self::default();
        for (aad_len, text_len) in lengths {
            let mut bytes = vec![0; 12 + aad_len + text_len];
            random.fill(&mut bytes);
            let (nonce, rest) = bytes.split_first_chunk().unwrap();
            messages.push(*nonce, &rest[..aad_len], &rest[aad_len..], &[0; TAG_LEN]);
        }
        messages
    }

    fn push(&mut self, nonce: [u8; 12], aad: &[u8], text: &[u8], tag: &[u8]) {
        let mut append = |bytes: &[u8]| {
            self.buffer.extend_from_slice(bytes);
            self.buffer.len() - bytes.len()..self.buffer.len()
        };
        let [aad, _, text, _, _] = [aad, b"gap", text, tag, b"gap"].map(&mut append);
        self.jobs.push(Job { nonce, aad, text, ok: false });
    }

    fn sealed(mut self, key: &Key) -> Self {
        key.seal(&mut self.buffer, &mut self.jobs);
        self
    }

    /// The text of each message that opens.
    fn opened(mut self, key: &Key) -> Vec<Option<Vec<u8>>> {
        key.open(&mut self.buffer, &mut self.jobs);
        self.jobs.iter().map(|job| job.ok.then(|| self.buffer[job.text.clone()].to_vec())).collect()
    }

    fn texts(&self) -> Vec<Option<Vec<u8>>> {
        self.jobs.iter().map(|job| Some(self.buffer[job.text.clone()].to_vec())).collect()
    }

    fn forge(&mut self, index: usize) {
        self.buffer[self.jobs[index].text.end + 3] ^= 0x10;
    }
}

fn key(engine: &Engine, cipher: Cipher, seed: u64) -> Key {
    let mut secret = vec![0; cipher.key_len()];
    fastrand::Rng::with_seed(seed).fill(&mut secret);
    engine.key(cipher, &secret).unwrap()
}
