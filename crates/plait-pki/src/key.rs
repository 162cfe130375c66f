//! P-256 keys, and the requests that prove their possession.

use std::sync::Arc;

use rcgen::{CertificateParams, CertificateSigningRequestParams, KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData};
use rustls::sign::SigningKey;
use rustls_pki_types::PrivatePkcs8KeyDer;
use zeroize::Zeroizing;

use crate::encoding::{Bytes, Digest};
use crate::error::{Error, Refusal};

/// An uncompressed P-256 point (SEC 1, section 2.3.3).
const POINT_LENGTH: usize = 65;

pub(crate) struct Key(Zeroizing<KeyPair>);

impl Key {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(Zeroizing::new(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)))
    }

    pub fn from_pem(pem: &str) -> Result<Self, rcgen::Error> {
        Ok(Self(Zeroizing::new(KeyPair::from_pem_and_sign_algo(pem, &PKCS_ECDSA_P256_SHA256)?)))
    }

    pub fn to_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(self.0.serialize_pem())
    }

    pub fn pair(&self) -> &KeyPair {
        &self.0
    }

    pub fn id(&self) -> Digest {
        key_id(self.pair())
    }

    pub fn for_tls(&self) -> Result<Arc<dyn SigningKey>, Error> {
        let der = PrivatePkcs8KeyDer::from(self.0.serialized_der());
        Ok(rustls::crypto::aws_lc_rs::sign::any_ecdsa_type(&der.into())?)
    }

    /// A PKCS #10 request with no names in it: the authority decides those.
    pub fn request(&self) -> Result<Bytes, Error> {
        Ok(Bytes(CertificateParams::default().serialize_request(self.pair())?.der().to_vec()))
    }
}

/// Takes the public key from a request and nothing else, for a request may ask for any name, or to be a CA.
pub(crate) fn requested_key(request: &Bytes) -> Result<rcgen::PublicKey, Refusal> {
    CertificateSigningRequestParams::from_der(&request.0.as_slice().into())
        .ok()
        .map(|request| request.public_key)
        .filter(|key| key.algorithm() == &PKCS_ECDSA_P256_SHA256 && key.der_bytes().len() == POINT_LENGTH)
        .ok_or(Refusal::Malformed("certificate request"))
}

pub(crate) fn key_id(key: &impl PublicKeyData) -> Digest {
    Digest::of(key.der_bytes())
}
