//! The batch interface that each library implements.

use crate::job::Direction;
use crate::{Cipher, Job, TAG_LEN};

/// The libraries' names. The first has every cipher, and stands in where another lacks one.
pub(crate) const LIBRARIES: [&str; 3] = ["aws-lc", "ring", "ipsec-mb"];

pub(crate) trait Library: Sync {
    fn name(&self) -> &'static str;

    /// The version, unless the library is built in.
    fn version(&self) -> Option<String> {
        None
    }

    /// `None` if the library lacks the cipher, or `secret` has the wrong length for it.
    fn key(&self, cipher: Cipher, secret: &[u8]) -> Option<Box<dyn BatchKey>>;
}

/// A key in one library's form.
pub(crate) trait BatchKey: Send + Sync {
    fn run(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]);
}

/// What a library supplies: one message at a time, in place. The loop over a batch is compiled
/// for each library, so a batch costs one dynamic call.
pub(super) trait Aead: Send + Sync {
    fn seal(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &mut [u8; TAG_LEN]);

    /// Leaves no plaintext behind if the tag is wrong.
    fn open(&self, nonce: &[u8; 12], aad: &[u8], text: &mut [u8], tag: &[u8; TAG_LEN]) -> bool;
}

impl<A: Aead> BatchKey for A {
    fn run(&self, direction: Direction, buffer: &mut [u8], jobs: &mut [Job]) {
        for job in jobs {
            let parts = job.split(buffer).and_then(|(aad, sealed)| Some((aad, sealed.split_last_chunk_mut()?)));
            job.ok = match (direction, parts) {
                (Direction::Seal, Some((aad, (text, tag)))) => {
                    self.seal(&job.nonce, aad, text, tag);
                    true
                }
                (Direction::Open, Some((aad, (text, tag)))) => self.open(&job.nonce, aad, text, tag),
                (Direction::Seal, None) => panic!("a job to be sealed does not fit its buffer"),
                (Direction::Open, None) => false,
            };
        }
    }
}
