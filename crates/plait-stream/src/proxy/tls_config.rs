//! Turns one table's settings into rustls's.

use std::io;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::{self, kx_group};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, ServerSessionMemoryCache, WebPkiClientVerifier};
use rustls::{HandshakeKind, NamedGroup, RootCertStore, ServerConfig, SupportedCipherSuite, version};
use rustls_pki_types::{CertificateDer, UnixTime};
use tokio::net::TcpStream;

use super::certificates::{Certificates, Expiry};
use super::handshake::{Demands, Established, Hello};
use super::pem::{self, Reader};
use super::revocation::{self, RevocationVerifier};
use super::{Error, Services, Settings, TlsVersion};

/// For TLS 1.2 clients that resume by session ID. Tickets need no memory here.
const CACHED_SESSIONS: usize = 4096;

/// For clients without the post-quantum group, cheapest first. rustls would pick P-384 whenever both sides have it, and
/// that costs as much CPU as all the rest of a handshake. So each has a configuration to itself.
const CURVES: [&dyn SupportedKxGroup; 3] = [kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];

/// Ticket keys and cached sessions are new for each one, so no session outlives the `client_ca` that admitted it.
pub struct Acceptor {
    configs: [Arc<ServerConfig>; CURVES.len()],
    verifier: Arc<dyn ClientCertVerifier>,
    demands: Demands,
    pub crl_expiry: Option<Expiry>,
}

impl Acceptor {
    pub fn new(settings: &Settings, certificates: &Arc<Certificates>, reader: &mut Reader<'_>) -> Result<Self, Error> {
        let (verifier, crl_expiry) = client_verifier(settings, reader)?;
        let [x25519, p256, p384] = CURVES.map(|curve| {
            build(settings, certificates.clone(), verifier.clone(), &[kx_group::X25519MLKEM768, curve]).map(Arc::new)
        });
        let token = certificates.listed().iter().any(|loaded| loaded.token.is_some());
        let demands = Demands { client_certificate: verifier.offer_client_auth(), token };
        Ok(Self { configs: [x25519?, p256?, p384?], verifier, demands, crl_expiry })
    }

    /// `None` for a CA that came to validate a name. Its connection ends with the handshake (RFC 8737, section 4).
    pub async fn accept(&self, client: TcpStream, services: &Services) -> io::Result<Option<Established>> {
        let (hello, crypto) = (Hello::read(client).await?, &services.crypto);
        if hello.offer().alpn().is_some_and(|mut offered| offered.any(|protocol| protocol == plait_acme::PROTOCOL)) {
            let challenge = hello.offer().server_name().and_then(|name| services.acme.challenge(name));
            let challenge = challenge.ok_or_else(|| io::Error::other("no ACME challenge is pending for that name"))?;
            return Box::pin(hello.answer(challenge, Demands::default(), crypto)).await.map(|_| None);
        }
        let curve = choose_curve(hello.offer().named_groups().unwrap_or_default());
        let established = hello.answer(self.configs[curve].clone(), self.demands, crypto).await?;
        // Each resumption earns new tickets, so a session could outlive its certificate and its lists for ever.
        let tls = established.tls();
        if tls.handshake_kind() == Some(HandshakeKind::Resumed)
            && let Some([client, intermediates @ ..]) = tls.peer_certificates()
        {
            self.verifier.verify_client_cert(client, intermediates, UnixTime::now()).map_err(io::Error::other)?;
        }
        Ok(Some(established))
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
    verifier: Arc<dyn ClientCertVerifier>,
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
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)
        .map_err(|_| refuse("min_tls is 1.3, but `ciphers` names no TLS 1.3 suite".into()))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(certificates);
    config.enable_secret_extraction = true;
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
    let mut all = aws_lc_rs::ALL_CIPHER_SUITES.to_vec();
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

/// Also returns when the revocation lists expire, if there are any.
fn client_verifier(
    settings: &Settings,
    reader: &mut Reader<'_>,
) -> Result<(Arc<dyn ClientCertVerifier>, Option<Expiry>), Error> {
    let Some(file) = &settings.client_ca else {
        return match settings.client_crl {
            None => Ok((WebPkiClientVerifier::no_client_auth(), None)),
            Some(_) => Err(Error::Settings { listen: settings.listen, problem: "client_crl needs client_ca".into() }),
        };
    };
    let authorities: Vec<CertificateDer> = reader.read(file, "certificate", pem::MAX_LEN)?;
    let mut roots = RootCertStore::empty();
    for authority in &authorities {
        roots.add(authority.clone()).map_err(|error| Error::file(file, error))?;
    }
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), aws_lc_rs::default_provider().into());
    let Some(file) = &settings.client_crl else {
        return Ok((builder.build().map_err(|error| Error::file(file, error))?, None));
    };
    let lists = reader.read(file, "revocation list", revocation::MAX_FILE_LEN)?;
    let verifier = RevocationVerifier::new(&builder, &authorities, &lists).map_err(|error| Error::file(file, error))?;
    let expiry = Expiry { file: file.clone(), unix_time: verifier.expires() };
    Ok((Arc::new(verifier), Some(expiry)))
}
