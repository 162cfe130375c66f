//! A key in a token, as rustls and rcgen use it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use aws_lc_rs::digest::digest;
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

use crate::client::Client;
use crate::{Error, PublicKey, Uri};

/// Clones share one helper, which makes one signature at a time and ends with the last of them.
#[derive(Clone)]
pub struct Key(Arc<Shared>);

struct Shared {
    public: PublicKey,
    client: Client,
}

impl Key {
    /// Touches no token. `launch` is called whenever a helper is needed: it is [`crate::launch`], or asks a process with
    /// more rights to call that.
    pub fn new(
        uri: Uri,
        certificate: &[u8],
        launch: impl Fn(&Uri) -> io::Result<OwnedFd> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let public = PublicKey::of_certificate(certificate)?;
        Ok(Self(Arc::new(Shared { public, client: Client::new(uri, Box::new(launch)) })))
    }

    pub fn uri(&self) -> &Uri {
        &self.0.client.uri
    }

    pub fn public(&self) -> &PublicKey {
        &self.0.public
    }

    /// Proves, by a trial signature such as TLS 1.3 needs, that the token is there and holds the certificate's key.
    pub fn check(&self) -> Result<(), Error> {
        self.sign_with(self.public().schemes()[0], b"plait trial signature\0").map(drop)
    }

    /// Every signature is verified: the token may have been exchanged, and a faulty RSA signature can give the key away.
    pub fn sign_with(&self, scheme: SignatureScheme, message: &[u8]) -> Result<Vec<u8>, Error> {
        let known = self.public().scheme(scheme).ok_or(Error::UnsupportedKey)?;
        let is_good = |signature: &[u8]| self.public().has_signed(scheme, message, signature);
        self.0.client.sign(known, digest(known.hash.algorithm(), message).as_ref(), is_good)
    }
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = *self.public().schemes().iter().find(|scheme| offered.contains(scheme))?;
        Some(Box::new(TlsSigner { key: self.clone(), scheme }))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.public().info().into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        if self.public().is_rsa() { SignatureAlgorithm::RSA } else { SignatureAlgorithm::ECDSA }
    }
}

#[derive(Debug)]
struct TlsSigner {
    key: Key,
    scheme: SignatureScheme,
}

impl Signer for TlsSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        self.key.sign_with(self.scheme, message).map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}

impl rcgen::PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        self.public().der_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.public().algorithm()
    }
}

/// rcgen's error has no room for the reason. [`Key::sign_with`] gives it.
impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.sign_with(self.public().issuing_scheme(), message).or(Err(rcgen::Error::RemoteKeyError))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Key").field(self.uri()).finish()
    }
}
