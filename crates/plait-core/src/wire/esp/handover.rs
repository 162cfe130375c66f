//! Keys, with all that says which of their numbers are spent, for a process that takes over.

use std::sync::{Arc, PoisonError, atomic::Ordering::Relaxed};

use plait_crypto::Engine;

use super::{Association, Opener, Sealer};
use crate::api::handover::{Damaged, Key, Reader, ReceivingKey, SendingKey, Span, Writer, count};

impl Sealer {
    /// This is a second sealer in all but name. Only one of the two may ever reserve again.
    pub(crate) fn export(&self, writer: &mut Writer) -> SendingKey {
        SendingKey { key: self.association.export(writer), packets: self.packets, bytes: self.bytes }
    }

    pub(crate) fn import(state: &SendingKey, reader: &Reader<'_>, engine: &Engine) -> Result<Self, Damaged> {
        let association = Arc::new(Association::import(&state.key, reader, engine)?);
        Ok(Self { association, packets: count(state.packets), bytes: count(state.bytes) })
    }
}

impl Opener {
    pub(crate) fn export(&self, table: Span, reorders: bool, writer: &mut Writer) -> ReceivingKey {
        let window = writer.window(&self.window.lock().unwrap_or_else(PoisonError::into_inner));
        let (key, failures) = (self.association.export(writer), self.failures.load(Relaxed));
        ReceivingKey { key, window, failures, table, reorders }
    }

    pub(crate) fn import(state: &ReceivingKey, reader: &Reader<'_>, engine: &Engine) -> Result<Self, Damaged> {
        let association = Association::import(&state.key, reader, engine)?;
        Ok(Self { association, window: reader.window(&state.window)?.into(), failures: state.failures.into() })
    }
}

impl Association {
    fn export(&self, writer: &mut Writer) -> Key {
        let (cipher, secret) = &self.material;
        Key { cipher: *cipher, spi: self.spi, secret: writer.secret(secret) }
    }

    fn import(key: &Key, reader: &Reader<'_>, engine: &Engine) -> Result<Self, Damaged> {
        Self::new(engine, key.cipher, key.spi, reader.secret(key.secret)?).or(Err(Damaged("key")))
    }
}
