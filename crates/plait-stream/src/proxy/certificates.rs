//! Reads certificates and keys as certbot and HAProxy users keep them, and picks one for each client.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use plait_crypto::Engine;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate};

use super::pem::{MAX_LEN, Reader};
use super::{CertificateFiles, Error};

#[derive(Debug)]
pub struct Certificates {
    /// By DNS name, in lower case. A wildcard is filed as `.example.com`.
    by_name: HashMap<String, Vec<Arc<CertifiedKey>>>,
    /// The first certificate, then those with the same names, such as its RSA twin.
    default: Vec<Arc<CertifiedKey>>,
}

#[derive(Clone)]
pub struct Expiry {
    pub file: PathBuf,
    pub unix_time: i64,
}

impl Certificates {
    pub fn load(
        all: &[CertificateFiles],
        engine: &Engine,
        reader: &mut Reader<'_>,
    ) -> Result<(Self, Vec<Expiry>), Error> {
        let mut certificates = Self { by_name: HashMap::new(), default: Vec::new() };
        let (mut expiries, mut default_names) = (Vec::new(), None);
        for files in all {
            let Loaded { key, names, expires } = load(files, engine, reader)?;
            if expires < ASN1Time::now() {
                tracing::warn!("the certificate in {} expired on {expires}", files.cert.display());
            }
            expiries.push(Expiry { file: files.cert.clone(), unix_time: expires.timestamp() });
            for name in &names {
                certificates.by_name.entry(name.trim_start_matches('*').to_owned()).or_default().push(key.clone());
            }
            if *default_names.get_or_insert_with(|| names.clone()) == names {
                certificates.default.push(key);
            }
        }
        Ok((certificates, expiries))
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().map(|name| name.trim_end_matches('.'));
        let wildcard = name.and_then(|name| Some(&name[name.find('.')?..]));
        let named = [name, wildcard].into_iter().flatten().filter_map(|name| self.by_name.get(name)).flatten();
        let usable = |candidate: &&Arc<CertifiedKey>| candidate.key.choose_scheme(hello.signature_schemes()).is_some();
        named.chain(&self.default).find(usable).cloned()
    }
}

struct Loaded {
    key: Arc<CertifiedKey>,
    names: Vec<String>,
    expires: ASN1Time,
}

fn load(files: &CertificateFiles, engine: &Engine, reader: &mut Reader<'_>) -> Result<Loaded, Error> {
    let mut chain: Vec<CertificateDer> = reader.read(&files.cert, "certificate", MAX_LEN)?;
    let key_file = files.key.as_ref().unwrap_or(&files.cert);
    let keys: Vec<PrivateKeyDer> = reader.read(key_file, "private key", MAX_LEN)?;
    let key = engine.signing_key(&keys[0]).map_err(|_| {
        Error::file(key_file, "the key is not RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519")
    })?;
    let public_key = key.public_key();
    let mut leaf = None;
    for (index, der) in chain.iter().enumerate() {
        let (_, certificate) = X509Certificate::from_der(der)
            .map_err(|error| Error::file(&files.cert, format_args!("certificate {} is damaged: {error}", index + 1)))?;
        if leaf.is_none() && Some(certificate.public_key().raw) == public_key.as_deref() {
            leaf = Some((index, certificate));
        }
    }
    let (index, leaf) = leaf.ok_or_else(|| Error::KeyMismatch { key: key_file.clone(), cert: files.cert.clone() })?;
    let (names, expires) = (names(&leaf), leaf.validity().not_after);
    // TLS wants the server's own certificate first, wherever the file has it.
    chain[..=index].rotate_right(1);
    Ok(Loaded { key: Arc::new(CertifiedKey::new(chain, key)), names, expires })
}

/// The DNS names, or the common name of a certificate that has none.
fn names(certificate: &X509Certificate<'_>) -> Vec<String> {
    let alternatives = certificate.subject_alternative_name().ok().flatten();
    let mut names: Vec<_> = (alternatives.iter().flat_map(|extension| &extension.value.general_names))
        .filter_map(|name| if let GeneralName::DNSName(name) = name { Some(name.to_ascii_lowercase()) } else { None })
        .collect();
    if names.is_empty() {
        names.extend(common_name(certificate).map(str::to_ascii_lowercase));
    }
    names.sort();
    names
}

pub fn common_name<'a>(certificate: &'a X509Certificate<'_>) -> Option<&'a str> {
    certificate.subject().iter_common_name().next()?.as_str().ok()
}
