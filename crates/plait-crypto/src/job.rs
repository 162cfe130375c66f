//! One message in a batch.

use std::ops::Range;

/// The length of the tag that follows each text.
pub const TAG_LEN: usize = 16;

/// One message, as ranges into the batch's buffer. The tag follows `text`.
///
/// `aad` must not overlap the text or the tag, and jobs must not overlap one another.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub nonce: [u8; 12],
    pub aad: Range<usize>,
    pub text: Range<usize>,
    /// Set by `open`: whether the tag was right. If not, the text is left unspecified.
    pub ok: bool,
}

impl Job {
    /// The size by which a back end is chosen.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.aad.len().saturating_add(self.text.len())
    }

    /// The range of the text and the tag.
    pub(crate) fn sealed(&self) -> Range<usize> {
        self.text.start..self.text.end + TAG_LEN
    }

    /// The associated data, and the text with its tag; `None` if the ranges do not fit.
    #[inline]
    pub(crate) fn split<'a>(&self, buffer: &'a mut [u8]) -> Option<(&'a [u8], &'a mut [u8])> {
        let len = self.text.end.checked_sub(self.text.start)?;
        let (before, rest) = buffer.split_at_mut_checked(self.text.start)?;
        let (sealed, after) = rest.split_at_mut_checked(len.checked_add(TAG_LEN)?)?;
        let aad: &[u8] = if self.aad.start == self.aad.end {
            &[]
        } else if self.aad.end <= before.len() {
            before.get(self.aad.clone())?
        } else {
            let base = self.text.end + TAG_LEN;
            after.get(self.aad.start.checked_sub(base)?..self.aad.end.checked_sub(base)?)?
        };
        Some((aad, sealed))
    }
}

/// What is done to a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Seal,
    Open,
}

/// Jobs that own their buffer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Batch {
    pub buffer: Vec<u8>,
    pub jobs: Vec<Job>,
}

impl Batch {
    /// Adds a copy of a message. `sealed` is its text, followed by its tag or by room for one.
    pub fn push(&mut self, nonce: [u8; 12], aad: &[u8], sealed: &[u8]) {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(aad);
        let middle = self.buffer.len();
        self.buffer.extend_from_slice(sealed);
        self.jobs.push(Job { nonce, aad: start..middle, text: middle..self.buffer.len() - TAG_LEN, ok: false });
    }

    /// Adds a copy of `job`, which fits `buffer`.
    pub fn push_copy(&mut self, buffer: &[u8], job: &Job) {
        // An empty range may lie anywhere.
        self.push(job.nonce, buffer.get(job.aad.clone()).unwrap_or_default(), &buffer[job.sealed()]);
    }

    /// Makes the tag of the last message wrong.
    pub fn forge_last(&mut self) {
        if let Some(byte) = self.buffer.last_mut() {
            *byte ^= 1;
        }
    }

    /// The text and the tag of one message.
    pub fn sealed(&self, index: usize) -> &[u8] {
        &self.buffer[self.jobs[index].sealed()]
    }
}
