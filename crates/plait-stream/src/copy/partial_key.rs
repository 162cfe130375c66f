//! The secret from which partial files get their names.

use aws_lc_rs::hmac;

use super::Name;
use super::path::{PARTIAL_END, PARTIAL_START};

/// A name that follows from the file's lets a copy resume. The secret keeps others from taking that name first.
#[derive(Clone, Default)]
pub struct PartialKey(pub [u8; 16]);

impl PartialKey {
    pub fn random() -> Self {
        let mut key = Self::default();
        aws_lc_rs::rand::fill(&mut key.0).expect("the system has random numbers");
        key
    }

    pub(super) fn derive(&self, purpose: &str) -> Self {
        // No file's name has a slash.
        Self(self.sign(format!("/{purpose}").as_bytes()))
    }

    /// The name under which a file grows until it is whole. It has one length, however long `name` is.
    pub(super) fn name_for(&self, name: &Name) -> String {
        format!("{PARTIAL_START}{}{PARTIAL_END}", hex::encode(self.sign(name.as_bytes())))
    }

    fn sign(&self, message: &[u8]) -> [u8; 16] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), message);
        *tag.as_ref().first_chunk().expect("SHA-256 gives 32 bytes")
    }
}
