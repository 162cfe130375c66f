//! Numbered documents that the authority signs and any peer may pass on.

use std::time::SystemTime;

use rcgen::SigningKey;
use serde::{Deserialize, Serialize};

use crate::encoding::Bytes;
use crate::error::{Error, Refusal, at_most};
use crate::key::Key;
use crate::trust::Trust;

const MAX_PAYLOAD: usize = 2 << 20;

/// A document as it travels and rests. Its payload can be read only once its signature has been checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    number: u64,
    payload: Bytes,
    signature: Bytes,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Table,
    Revocations,
}

impl Document {
    /// The number is the time in milliseconds, or one past the highest seen, so that an authority restored from a
    /// backup is obeyed, and so is one whose clock went back.
    pub(crate) fn sign(kind: Kind, payload: Vec<u8>, highest: u64, key: &Key, now: SystemTime) -> Result<Self, Error> {
        at_most(MAX_PAYLOAD, "bytes in a signed document", payload.len())?;
        let milliseconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        let number = u64::try_from(milliseconds).unwrap_or(u64::MAX).max(highest.saturating_add(1));
        let signature = key.pair().sign(&signed_bytes(kind, number, &payload))?;
        Ok(Self { number, payload: Bytes(payload), signature: Bytes(signature) })
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn open(&self, kind: Kind, trust: &Trust) -> Result<&[u8], Refusal> {
        at_most(MAX_PAYLOAD, "bytes in a signed document", self.payload.0.len())?;
        trust.check_signature(&signed_bytes(kind, self.number, &self.payload.0), &self.signature.0)?;
        Ok(&self.payload.0)
    }
}

/// The label keeps the kinds apart from each other, and from certificates, which the same key signs.
fn signed_bytes(kind: Kind, number: u64, payload: &[u8]) -> Vec<u8> {
    let label: &[u8] = match kind {
        Kind::Table => b"plait table 1\0",
        Kind::Revocations => b"plait revocations 1\0",
    };
    [label, &number.to_be_bytes(), payload].concat()
}

/// The channel table, with its signature checked. What the payload means is the control plane's business.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table(Document);

impl Table {
    pub(crate) fn verify(document: Document, trust: &Trust) -> Result<Self, Refusal> {
        document.open(Kind::Table, trust)?;
        Ok(Self(document))
    }

    pub fn number(&self) -> u64 {
        self.0.number
    }

    pub fn payload(&self) -> &[u8] {
        &self.0.payload.0
    }

    pub fn document(&self) -> &Document {
        &self.0
    }
}
