//! Reads certificates and keys as certbot and HAProxy users keep them, and picks one for each client.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plait_acme::Managed;
use plait_pkcs11::Uri;
use rustls::RootCertStore;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SigningKey};
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate};

use super::pem::{MAX_LEN, Reader};
use super::token::TokenKey;
use super::{CertificateFiles, Error, KeySource, Services, Settings};

/// What one table shows its clients.
#[derive(Debug)]
pub enum Certificates {
    Listed(Listed),
    Ordered(Arc<Managed>),
}

#[derive(Debug, Default)]
pub struct Listed {
    all: Vec<Arc<Loaded>>,
    /// By DNS name, in lower case. A wildcard is filed as `.example.com`.
    by_name: HashMap<String, Vec<Arc<Loaded>>>,
    /// The first certificate, then those with the same names, such as its RSA twin.
    default: Vec<Arc<Loaded>>,
}

#[derive(Debug)]
pub struct Loaded {
    pub expiry: Expiry,
    pub token: Option<TokenKey>,
    key: Arc<CertifiedKey>,
    names: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Expiry {
    pub file: PathBuf,
    pub unix_time: i64,
}

impl Certificates {
    pub fn load(settings: &Settings, services: &Services, reader: &mut Reader<'_>) -> Result<Self, Error> {
        settings.check().map_err(|problem| Error::Settings { listen: settings.listen, problem: problem.into() })?;
        let Some(acme) = &settings.acme else {
            return Listed::load(&settings.certs, services, reader).map(Self::Listed);
        };
        let roots = acme.directory_ca.as_ref().map(|file| roots(file, reader)).transpose()?;
        services.acme.certificate(acme, roots).map(Self::Ordered).map_err(Error::State)
    }

    pub fn listed(&self) -> &[Arc<Loaded>] {
        if let Self::Listed(listed) = self { &listed.all } else { &[] }
    }

    pub fn ordered(&self) -> Option<&Arc<Managed>> {
        if let Self::Ordered(managed) = self { Some(managed) } else { None }
    }

    /// Fails if not one of them can serve.
    pub fn health(&self) -> Result<(), String> {
        match self {
            Self::Listed(listed) => {
                let faults: Option<Vec<_>> = listed.all.iter().map(|loaded| loaded.fault()).collect();
                faults.iter().flatten().next().map_or(Ok(()), |fault| Err(fault.to_string()))
            }
            Self::Ordered(managed) => managed.health(),
        }
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        match self {
            Self::Listed(listed) => listed.choose(&hello).map(|loaded| loaded.key.clone()),
            Self::Ordered(managed) => managed.key(),
        }
    }
}

impl Listed {
    fn load(all: &[CertificateFiles], services: &Services, reader: &mut Reader<'_>) -> Result<Self, Error> {
        let mut listed = Self::default();
        for files in all {
            let loaded = Arc::new(Loaded::new(files, services, reader)?);
            for name in &loaded.names {
                listed.by_name.entry(name.trim_start_matches('*').to_owned()).or_default().push(loaded.clone());
            }
            if listed.default.first().is_none_or(|first| first.names == loaded.names) {
                listed.default.push(loaded.clone());
            }
            listed.all.push(loaded);
        }
        Ok(listed)
    }

    fn choose(&self, hello: &ClientHello<'_>) -> Option<&Arc<Loaded>> {
        let name = hello.server_name().map(|name| name.trim_end_matches('.'));
        let wildcard = name.and_then(|name| Some(&name[name.find('.')?..]));
        let named = [name, wildcard].into_iter().flatten().filter_map(|name| self.by_name.get(name)).flatten();
        let fits = |loaded: &&Arc<Loaded>| loaded.key.key.choose_scheme(hello.signature_schemes()).is_some();
        first_up(named.filter(fits)).or_else(|| first_up(self.default.iter().filter(fits)))
    }
}

/// If every one's token is away, the first is still better than a certificate for another name: a session can resume.
fn first_up<'a>(mut candidates: impl Iterator<Item = &'a Arc<Loaded>>) -> Option<&'a Arc<Loaded>> {
    let first = candidates.next()?;
    [first].into_iter().chain(candidates).find(|loaded| loaded.fault().is_none()).or(Some(first))
}

impl Loaded {
    fn new(files: &CertificateFiles, services: &Services, reader: &mut Reader<'_>) -> Result<Self, Error> {
        let mut chain: Vec<CertificateDer> = reader.read(&files.cert, "certificate", MAX_LEN)?;
        let parse = |(index, der): (usize, _)| {
            let damaged =
                |error| Error::file(&files.cert, format_args!("certificate {} is damaged: {error}", index + 1));
            X509Certificate::from_der(der).map(|(_, certificate)| certificate).map_err(damaged)
        };
        let parsed = chain.iter().map(|der| &der[..]).enumerate().map(parse).collect::<Result<Vec<_>, _>>()?;
        let (index, key, token): (_, Arc<dyn SigningKey>, _) = match &files.key {
            Some(KeySource::Token(uri)) => {
                let index = end_of_chain(&parsed);
                let key = token_key(uri, &files.cert, &chain[index], services, reader)?;
                (index, Arc::new(key.clone()), Some(key))
            }
            key => {
                let file = if let Some(KeySource::File(file)) = key { file } else { &files.cert };
                let key = file_key(file, services, reader)?;
                let index = parsed.iter().position(|each| Some(each.public_key().raw) == key.public_key().as_deref());
                (index.ok_or_else(|| Error::KeyMismatch { key: file.clone(), cert: files.cert.clone() })?, key, None)
            }
        };
        let (names, expires) = (names(&parsed[index]), parsed[index].validity().not_after);
        if expires < ASN1Time::now() {
            tracing::warn!("the certificate in {} expired on {expires}", files.cert.display());
        }
        // TLS wants the server's own certificate first, wherever the file has it.
        chain[..=index].rotate_right(1);
        let expiry = Expiry { file: files.cert.clone(), unix_time: expires.timestamp() };
        Ok(Self { expiry, token, key: Arc::new(CertifiedKey::new(chain, key)), names })
    }

    fn fault(&self) -> Option<Error> {
        self.token.as_ref()?.fault().map(|cause| Error::Token { cert: self.expiry.file.clone(), cause })
    }
}

fn file_key(file: &Path, services: &Services, reader: &mut Reader<'_>) -> Result<Arc<dyn SigningKey>, Error> {
    let keys: Vec<PrivateKeyDer> = reader.read(file, "private key", MAX_LEN)?;
    services.crypto.engine.signing_key(&keys[0]).map_err(|_| {
        Error::file(file, "the key is not RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519")
    })
}

fn token_key(
    uri: &Uri,
    cert: &Path,
    leaf: &CertificateDer<'_>,
    services: &Services,
    reader: &mut Reader<'_>,
) -> Result<TokenKey, Error> {
    let explain = |cause| Error::Token { cert: cert.to_owned(), cause };
    let (key, fault) = services.tokens.key(uri, leaf, reader.access).map_err(explain)?;
    reader.skipped.extend(fault.map(explain));
    Ok(key)
}

/// The first certificate that issued no other. A token may be away, so its key cannot be asked which is its own.
fn end_of_chain(chain: &[X509Certificate<'_>]) -> usize {
    let is_issuer = |index: usize| {
        let mut others = chain.iter().filter(|other| other.public_key() != chain[index].public_key());
        others.any(|other| other.issuer().as_raw() == chain[index].subject().as_raw())
    };
    (0..chain.len()).find(|&index| !is_issuer(index)).unwrap_or(0)
}

fn roots(file: &Path, reader: &mut Reader<'_>) -> Result<Vec<CertificateDer<'static>>, Error> {
    let roots: Vec<CertificateDer> = reader.read(file, "certificate", MAX_LEN)?;
    for root in &roots {
        RootCertStore::empty().add(root.clone()).map_err(|error| Error::file(file, error))?;
    }
    Ok(roots)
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
