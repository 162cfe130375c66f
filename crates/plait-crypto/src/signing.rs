//! Keys that sign handshakes: on the card where that pays, and otherwise with aws-lc.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{PrivateKeyDer, SubjectPublicKeyInfoDer};
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

use crate::Engine;
use crate::backend::{AwsLc, Library};
use crate::card::CardKey;

impl Engine {
    /// A key whose signatures show in [`Self::usage`]. With a card they block, so make them on a [`crate::pool::Pool`].
    ///
    /// The first key of each kind and size takes a few signatures' time more, to try the card.
    pub fn signing_key(&self, der: &PrivateKeyDer<'_>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        let software = any_supported_type(der)?;
        let card = self.card.as_ref().and_then(|card| card.signing_key(der.secret_der(), &software));
        Ok(Arc::new(Routed { software, card, engine: self.clone() }))
    }
}

/// A key, or its signer for one scheme.
struct Routed<T> {
    software: T,
    card: Option<Arc<CardKey>>,
    engine: Engine,
}

impl SigningKey for Routed<Arc<dyn SigningKey>> {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let software = self.software.choose_scheme(offered)?;
        Some(Box::new(Routed { software, card: self.card.clone(), engine: self.engine.clone() }))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        self.software.public_key()
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.software.algorithm()
    }
}

impl Signer for Routed<Box<dyn Signer>> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let Engine { cpu, meters, .. } = &self.engine;
        if let Some(signature) = self.card.as_ref().and_then(|card| card.sign(self.scheme(), message)) {
            meters.card.signatures.fetch_add(1, Relaxed);
            return Ok(signature);
        }
        let signature = self.software.sign(message)?;
        let aws_lc = cpu.libraries().iter().position(|library| library.name() == AwsLc.name());
        meters.libraries[aws_lc.expect("every engine has aws-lc")].signatures.fetch_add(1, Relaxed);
        Ok(signature)
    }

    fn scheme(&self) -> SignatureScheme {
        self.software.scheme()
    }
}

impl<T> fmt::Debug for Routed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SigningKey").finish_non_exhaustive()
    }
}
