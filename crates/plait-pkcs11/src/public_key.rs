//! A certificate's key: how it signs, and whether it has.

use aws_lc_rs::signature::UnparsedPublicKey;
use plait_crypto::scheme::Scheme;
use rustls::SignatureScheme::{self, *};
use x509_parser::oid_registry::{OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521};
use x509_parser::prelude::{FromDer, X509Certificate};
use x509_parser::public_key::PublicKey as Parsed;

use crate::Error;

const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    kind: Kind,
    /// The whole SubjectPublicKeyInfo.
    info: Vec<u8>,
    bits: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Rsa,
    P256,
    P384,
    P521,
}

impl PublicKey {
    pub fn of_certificate(der: &[u8]) -> Result<Self, Error> {
        Self::parse(der).ok_or(Error::UnsupportedKey)
    }

    fn parse(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let info = certificate.public_key();
        let kind = match info.parsed().ok()? {
            Parsed::RSA(key) => {
                let first = key.modulus.iter().position(|byte| *byte != 0)?;
                let bits = (key.modulus.len() - first) * 8 - key.modulus[first].leading_zeros() as usize;
                RSA_BITS.contains(&bits).then_some(Kind::Rsa)?
            }
            Parsed::EC(_) => {
                let curve = info.algorithm.parameters.as_ref()?.as_oid().ok()?;
                let curves =
                    [(OID_EC_P256, Kind::P256), (OID_NIST_EC_P384, Kind::P384), (OID_NIST_EC_P521, Kind::P521)];
                curves.into_iter().find(|(known, _)| *known == curve)?.1
            }
            _ => return None,
        };
        Some(Self { kind, info: info.raw.to_vec(), bits: info.subject_public_key.data.to_vec() })
    }

    /// For TLS, best first. Some tokens offer PSS with SHA-256 alone.
    pub fn schemes(&self) -> &'static [SignatureScheme] {
        match self.kind {
            Kind::Rsa => {
                &[RSA_PSS_SHA256, RSA_PSS_SHA384, RSA_PSS_SHA512, RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512]
            }
            Kind::P256 => &[ECDSA_NISTP256_SHA256],
            Kind::P384 => &[ECDSA_NISTP384_SHA384],
            Kind::P521 => &[ECDSA_NISTP521_SHA512],
        }
    }

    /// How it signs certificates.
    pub fn issuing_scheme(&self) -> SignatureScheme {
        if self.kind == Kind::Rsa { RSA_PKCS1_SHA256 } else { self.schemes()[0] }
    }

    pub fn has_signed(&self, scheme: SignatureScheme, message: &[u8], signature: &[u8]) -> bool {
        let verify = |scheme: Scheme| UnparsedPublicKey::new(scheme.verifier, &self.bits).verify(message, signature);
        self.scheme(scheme).is_some_and(|scheme| verify(scheme).is_ok())
    }

    pub(crate) fn scheme(&self, name: SignatureScheme) -> Option<Scheme> {
        Scheme::named(name).filter(|_| self.schemes().contains(&name))
    }

    pub(crate) fn is_rsa(&self) -> bool {
        self.kind == Kind::Rsa
    }

    pub(crate) fn info(&self) -> &[u8] {
        &self.info
    }
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.bits
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        match self.kind {
            Kind::Rsa => &rcgen::PKCS_RSA_SHA256,
            Kind::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
            Kind::P384 => &rcgen::PKCS_ECDSA_P384_SHA384,
            Kind::P521 => &rcgen::PKCS_ECDSA_P521_SHA512,
        }
    }
}
