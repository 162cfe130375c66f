//! The answers to TLS-ALPN-01 challenges (RFC 8737), which exist only while an order waits for them.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};

use rcgen::{CertificateParams, CustomExtension, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls_pki_types::PrivatePkcs8KeyDer;

use crate::lock;

/// What a CA offers by ALPN when it comes to validate a name.
pub const PROTOCOL: &[u8] = b"acme-tls/1";

/// By name. One order runs at a time, so there are no more than a certificate has names.
#[derive(Default)]
pub struct Challenges(Mutex<HashMap<String, Arc<ServerConfig>>>);

/// The challenge is answered until this is dropped.
pub struct Pending<'a> {
    challenges: &'a Challenges,
    name: &'a str,
}

impl Challenges {
    pub fn get(&self, name: &str) -> Option<Arc<ServerConfig>> {
        lock(&self.0).get(&name.trim_end_matches('.').to_ascii_lowercase()).cloned()
    }

    /// `digest` is the SHA-256 of the key authorization.
    pub fn publish<'a>(&'a self, name: &'a str, digest: &[u8]) -> Result<Pending<'a>, Box<dyn Error + Send + Sync>> {
        // Section 3: self-signed, for this name alone, with the digest in a critical extension.
        let (key, mut params) =
            (KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?, CertificateParams::new([name.to_owned()])?);
        params.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
        let signer = aws_lc_rs::sign::any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialized_der()).into())?;
        let answer = CertifiedKey::new(vec![params.self_signed(&key)?.into()], signer);
        let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(answer)));
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        lock(&self.0).insert(name.to_owned(), Arc::new(config));
        Ok(Pending { challenges: self, name })
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        lock(&self.challenges.0).remove(self.name);
    }
}
