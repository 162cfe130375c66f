//! Turns one table's settings into rustls's.

use std::io;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, ServerSessionMemoryCache, WebPkiClientVerifier};
use rustls::{NamedGroup, RootCertStore, ServerConfig, SupportedCipherSuite, version};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::certificates::{Certificates, read_all};
use super::{Error, Settings, TlsVersion};

/// For TLS 1.2 clients that resume by session ID. Tickets need no memory here.
const CACHED_SESSIONS: usize = 4096;

/// For clients without the post-quantum group, cheapest first. rustls would pick P-384 whenever both sides have it, and
/// that costs as much CPU as all the rest of a handshake. So each has a configuration to itself.
const CURVES: [&dyn SupportedKxGroup; 3] = [kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];

/// Ticket keys and cached sessions are new for each one, so no session outlives the `client_ca` that admitted it.
pub struct Acceptor([Arc<ServerConfig>; CURVES.len()]);

impl Acceptor {
    pub fn new(settings: &Settings, certificates: Certificates) -> Result<Self, Error> {
        let certificates = Arc::new(certificates);
        let build = |curve| build(settings, certificates.clone(), &[kx_group::X25519MLKEM768, curve]).map(Arc::new);
        let [x25519, p256, p384] = CURVES.map(build);
        Ok(Self([x25519?, p256?, p384?]))
    }

    pub async fn accept(&self, client: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let started = LazyConfigAcceptor::new(Default::default(), client).await?;
        let curve = choose_curve(started.client_hello().named_groups().unwrap_or_default());
        started.into_stream(self.0[curve].clone()).await
    }
}

/// A client's first group is the one for which it has sent a key, so taking P-256 there saves a round trip.
fn choose_curve(offered: &[NamedGroup]) -> usize {
    let offered = if offered.first() == Some(&NamedGroup::secp256r1) { &offered[..1] } else { offered };
    CURVES.iter().position(|curve| offered.contains(&curve.name())).unwrap_or(0)
}

fn build(
    settings: &Settings,
    certificates: Arc<Certificates>,
    groups: &[&'static dyn SupportedKxGroup],
) -> Result<ServerConfig, Error> {
    let refuse = |problem: String| Error::Settings { listen: settings.listen, problem };
    let cipher_suites = cipher_suites(&settings.ciphers).map_err(refuse)?;
    let provider =
        Arc::new(CryptoProvider { cipher_suites, kx_groups: groups.to_vec(), ..aws_lc_rs::default_provider() });
    let versions: &[_] = match settings.min_tls {
        TlsVersion::V1_2 => &[&version::TLS13, &version::TLS12],
        TlsVersion::V1_3 => &[&version::TLS13],
    };
    let mut config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(versions)
        .map_err(|_| refuse("min_tls is 1.3, but `ciphers` names no TLS 1.3 suite".into()))?
        .with_client_cert_verifier(client_verifier(settings, provider)?)
        .with_cert_resolver(certificates);
    config.ignore_client_order = true;
    config.alpn_protocols = settings.alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
    if settings.resumption {
        config.ticketer = aws_lc_rs::Ticketer::new().map_err(|error| refuse(error.to_string()))?;
        config.session_storage = ServerSessionMemoryCache::new(CACHED_SESSIONS);
    } else {
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    Ok(config)
}

fn cipher_suites(names: &[String]) -> Result<Vec<SupportedCipherSuite>, String> {
    let mut all: Vec<_> = aws_lc_rs::ALL_CIPHER_SUITES.iter().copied().map(plait_crypto::tls::fastest).collect();
    if names.is_empty() {
        all.sort_by_key(|suite| !iana_name(suite).contains("AES_128"));
        return Ok(all);
    }
    let find = |name: &String| {
        all.iter().find(|suite| iana_name(suite).eq_ignore_ascii_case(name.trim())).copied().ok_or_else(|| {
            format!(
                "{name:?} is none of the cipher suites {}",
                all.iter().map(iana_name).collect::<Vec<_>>().join(", ")
            )
        })
    };
    names.iter().map(find).collect()
}

pub fn iana_name(suite: &SupportedCipherSuite) -> String {
    suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_")
}

fn client_verifier(settings: &Settings, provider: Arc<CryptoProvider>) -> Result<Arc<dyn ClientCertVerifier>, Error> {
    let Some(file) = &settings.client_ca else {
        return match settings.client_crl {
            None => Ok(WebPkiClientVerifier::no_client_auth()),
            Some(_) => Err(Error::Settings { listen: settings.listen, problem: "client_crl needs client_ca".into() }),
        };
    };
    let mut roots = RootCertStore::empty();
    for certificate in read_all(file, "certificate")? {
        roots.add(certificate).map_err(|error| Error::file(file, error))?;
    }
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
    if let Some(crl) = &settings.client_crl {
        verifier = verifier.with_crls(read_all(crl, "revocation list")?).only_check_end_entity_revocation();
    }
    verifier.build().map_err(|error| Error::file(settings.client_crl.as_ref().unwrap_or(file), error))
}
