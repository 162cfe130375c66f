//! Reads certificates and keys as certbot and HAProxy users keep them, and picks one for each client.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate};
use zeroize::Zeroizing;

use super::{CertificateFiles, Error};

#[derive(Debug)]
pub struct Certificates {
    /// By DNS name, in lower case. A wildcard is filed as `.example.com`.
    by_name: HashMap<String, Vec<Arc<CertifiedKey>>>,
    /// The first certificate, then those with the same names, such as its RSA twin.
    default: Vec<Arc<CertifiedKey>>,
}

pub struct Expiry {
    pub file: PathBuf,
    pub unix_time: i64,
}

impl Certificates {
    pub fn load(all: &[CertificateFiles]) -> Result<(Self, Vec<Expiry>), Error> {
        let mut certificates = Self { by_name: HashMap::new(), default: Vec::new() };
        let (mut expiries, mut default_names) = (Vec::new(), None);
        for files in all {
            let Loaded { key, names, expires } = load(files)?;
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

fn load(files: &CertificateFiles) -> Result<Loaded, Error> {
    let mut chain: Vec<CertificateDer> = read_all(&files.cert, "certificate")?;
    let key_file = files.key.as_ref().unwrap_or(&files.cert);
    let key = any_supported_type(&read_key(key_file)?).map_err(|_| {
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

fn read_key(file: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let pem = read(file)?;
    PrivateKeyDer::from_pem_slice(&pem).map_err(|error| match error {
        _ if pem.windows(9).any(|word| word == b"ENCRYPTED") => {
            Error::file(file, "the key is encrypted with a passphrase; `openssl pkey` writes a copy without one")
        }
        rustls_pki_types::pem::Error::NoItemsFound => Error::file(file, "there is no private key in PEM form"),
        _ => Error::file(file, "the PEM is damaged"),
    })
}

/// Every section of one kind in a PEM file, which must have at least one.
pub fn read_all<T: PemObject>(file: &Path, kind: &str) -> Result<Vec<T>, Error> {
    let pem = read(file)?;
    let sections: Result<Vec<T>, _> = T::pem_slice_iter(&pem).collect();
    match sections {
        Ok(sections) if sections.is_empty() => Err(Error::file(file, format_args!("there is no {kind} in PEM form"))),
        Ok(sections) => Ok(sections),
        // The parser's own error would quote a line, which may belong to a key.
        Err(_) => Err(Error::file(file, "the PEM is damaged, or holds a key that is encrypted with a passphrase")),
    }
}

fn read(file: &Path) -> Result<Zeroizing<Vec<u8>>, Error> {
    std::fs::read(file).map(Zeroizing::new).map_err(|error| Error::file(file, error))
}
