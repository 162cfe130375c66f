//! Lays out one direction's records as the engine's jobs.
//!
//! TLS 1.3 is RFC 8446, section 5. TLS 1.2 is RFC 5246, section 6.2.3.3, with the nonces of RFC 5288 and RFC 7905.

use std::ops::Range;
use std::sync::Arc;

use plait_crypto::{Cipher, Engine, Job, RecordKey, TAG_LEN};
use rustls::crypto::cipher::{Iv, Nonce};
use rustls::{AlertDescription, ConnectionTrafficSecrets, ContentType, ProtocolVersion};

pub const HEADER_LEN: usize = 5;
pub(super) const MAX_PLAINTEXT: usize = 1 << 14;

/// TLS 1.2's, which is the longer.
pub(super) const AAD_LEN: usize = 13;
pub(super) const MAX_RECORDS: usize = 32;

/// TLS 1.2's, which is the larger.
const MAX_CIPHERTEXT: usize = MAX_PLAINTEXT + 2048;
const LEGACY_VERSION: [u8; 2] = [3, 3];

/// The length of the record at the start of `wire`, with its header, once all of it is there.
pub fn record_len(wire: &[u8]) -> Result<Option<usize>, AlertDescription> {
    let Some(&[_, _, _, high, low]) = wire.first_chunk() else { return Ok(None) };
    match usize::from(u16::from_be_bytes([high, low])) {
        len if len > MAX_CIPHERTEXT => Err(AlertDescription::RecordOverflow),
        len => Ok(Some(HEADER_LEN + len).filter(|&whole| whole <= wire.len())),
    }
}

/// Up to [`MAX_RECORDS`] records as they are on the wire, after a place for the associated data of each.
pub struct Records {
    pub buffer: Vec<u8>,
    pub jobs: Vec<Job>,
}

impl Records {
    const START: usize = MAX_RECORDS * AAD_LEN;

    /// With room for `len` bytes of content.
    pub fn with_capacity(len: usize) -> Self {
        let mut buffer = Vec::with_capacity(Self::START + len + (len / MAX_PLAINTEXT + 1) * (AAD_LEN + TAG_LEN));
        buffer.resize(Self::START, 0);
        Self { buffer, jobs: Vec::new() }
    }

    pub fn wire(&self) -> &[u8] {
        &self.buffer[Self::START..]
    }

    pub(super) fn clear(&mut self) {
        self.buffer.truncate(Self::START);
        self.jobs.clear();
    }

    fn next_aad(&self) -> usize {
        assert!(self.jobs.len() < MAX_RECORDS, "associated data must not run into the records");
        self.jobs.len() * AAD_LEN
    }
}

/// One direction's key, and the number of its next record.
pub struct Protection {
    pub key: Arc<RecordKey>,
    pub(super) sequence: u64,
    iv: Iv,
    tls13: bool,
    /// The bytes of the nonce that each record carries before its text.
    explicit_len: usize,
}

impl Protection {
    pub fn new(
        engine: &Engine,
        version: ProtocolVersion,
        (sequence, secrets): (u64, ConnectionTrafficSecrets),
    ) -> Result<Self, AlertDescription> {
        let (cipher, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (Cipher::Aes128Gcm, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (Cipher::Aes256Gcm, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (Cipher::ChaCha20Poly1305, key, iv),
            _ => return Err(AlertDescription::InternalError),
        };
        let key = engine.record_key(cipher, key.as_ref()).map_err(|_| AlertDescription::InternalError)?;
        let tls13 = version == ProtocolVersion::TLSv1_3;
        let explicit_len = if tls13 || cipher == Cipher::ChaCha20Poly1305 { 0 } else { 8 };
        Ok(Self { key: Arc::new(key), sequence, iv, tls13, explicit_len })
    }

    /// Adds the next record to `records`, still in the clear. `content` has at most 16 KiB.
    pub fn push(&mut self, kind: ContentType, content: &[u8], records: &mut Records) {
        let nonce = Nonce::new(&self.iv, self.sequence).0;
        let (outer, inner) =
            if self.tls13 { (ContentType::ApplicationData, &[kind.into()][..]) } else { (kind, &[][..]) };
        let len = (self.explicit_len + content.len() + inner.len() + TAG_LEN) as u16;
        let (start, aad) = (records.buffer.len(), records.next_aad());
        let explicit = &nonce[nonce.len() - self.explicit_len..];
        for part in [&[outer.into()][..], &LEGACY_VERSION, &len.to_be_bytes(), explicit, content, inner, &[0; TAG_LEN]]
        {
            records.buffer.extend_from_slice(part);
        }
        let record = start..records.buffer.len();
        let job = self.job(self.sequence, &mut records.buffer, record, aad);
        records.jobs.push(job.expect("it has a tag"));
        self.sequence += 1;
    }

    /// Adds a copy of `record`, which follows those in `records`, to be opened.
    pub(super) fn push_sealed(&self, record: &[u8], records: &mut Records) -> Result<(), AlertDescription> {
        let (start, aad) = (records.buffer.len(), records.next_aad());
        records.buffer.extend_from_slice(record);
        let sequence = self.sequence + records.jobs.len() as u64;
        let job = self.job(sequence, &mut records.buffer, start..start + record.len(), aad)?;
        records.jobs.push(job);
        Ok(())
    }

    /// The job for `record`, a whole one in `buffer`. Its associated data is written at `aad`.
    pub(super) fn job(
        &self,
        sequence: u64,
        buffer: &mut [u8],
        record: Range<usize>,
        aad: usize,
    ) -> Result<Job, AlertDescription> {
        let (header, body) = (record.start..record.start + HEADER_LEN, record.start + HEADER_LEN);
        if record.len() < HEADER_LEN + self.explicit_len + TAG_LEN {
            return Err(AlertDescription::BadRecordMac);
        }
        let text = body + self.explicit_len..record.end - TAG_LEN;
        let mut nonce = Nonce::new(&self.iv, sequence).0;
        nonce[12 - self.explicit_len..].copy_from_slice(&buffer[body..text.start]);
        let aad = if self.tls13 {
            header
        } else {
            buffer[aad..][..8].copy_from_slice(&sequence.to_be_bytes());
            buffer.copy_within(header.start..header.end - 2, aad + 8);
            buffer[aad + 11..][..2].copy_from_slice(&(text.len() as u16).to_be_bytes());
            aad..aad + AAD_LEN
        };
        Ok(Job { nonce, aad, text, ok: false })
    }

    /// The content of the next record, which `job` has opened in `buffer`.
    pub(super) fn accept<'a>(
        &mut self,
        buffer: &'a [u8],
        job: &Job,
    ) -> Result<(ContentType, &'a [u8]), AlertDescription> {
        if !job.ok {
            return Err(AlertDescription::BadRecordMac);
        }
        self.sequence += 1;
        let (outer, text) = (buffer[job.text.start - self.explicit_len - HEADER_LEN].into(), &buffer[job.text.clone()]);
        if text.len() > MAX_PLAINTEXT + usize::from(self.tls13) {
            return Err(AlertDescription::RecordOverflow);
        }
        if !self.tls13 {
            return Ok((outer, text));
        }
        let end = text.iter().rposition(|&byte| byte != 0).filter(|_| outer == ContentType::ApplicationData);
        end.map(|end| (text[end].into(), &text[..end])).ok_or(AlertDescription::UnexpectedMessage)
    }
}
