//! rustls configurations: TLS 1.3 only, post-quantum key exchange first, and no name on the wire.
//!
//! Resumption is off everywhere, because a resumed handshake checks no certificate.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WantsClientCert};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::time_provider::TimeProvider;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, CommonState, ConfigBuilder, DigitallySignedStruct,
    DistinguishedName, NamedGroup, OtherError, PeerIncompatible, ServerConfig, SignatureScheme, SupportedCipherSuite,
    version,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use crate::credentials::{Caller, Credentials, OwnCertificate, check_name};
use crate::encoding::{Digest, date, seconds, time};
use crate::error::{Error, Refusal};
use crate::trust::{Trust, check_time};
use crate::{Certificate, Name, Token};

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP256_SHA256;
static ALGORITHMS: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[webpki::aws_lc_rs::ECDSA_P256_SHA256],
    mapping: &[(SCHEME, &[webpki::aws_lc_rs::ECDSA_P256_SHA256])],
};

/// The time by which a handshake judges certificates.
#[derive(Clone, Copy, Debug)]
pub enum Clock {
    /// For a configuration that is kept and used again.
    System,
    At(SystemTime),
}

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        let now = match self {
            Self::System => SystemTime::now(),
            Self::At(now) => *now,
        };
        Some(UnixTime::since_unix_epoch(Duration::from_secs(seconds(now))))
    }
}

/// Builds configurations under one snapshot of the credentials.
pub struct Tls<'a> {
    credentials: &'a Credentials,
    clock: Clock,
    provider: CryptoProvider,
}

impl<'a> Tls<'a> {
    pub fn new(credentials: &'a Credentials, clock: Clock) -> Self {
        Self { credentials, clock, provider: provider() }
    }

    /// Permits only this TLS 1.3 suite.
    pub fn suite(mut self, suite: SupportedCipherSuite) -> Self {
        self.provider.cipher_suites = vec![plait_crypto::tls::fastest(suite)];
        self
    }

    /// For a link to `peer`. Afterwards, ask [`Credentials::identify`] what it may do.
    pub fn dial(self, peer: &str) -> Result<ClientConfig, Error> {
        let credentials = self.credentials;
        self.client(&credentials.0.site, Verifier::Site(credentials.clone(), Some(peer.parse()?)))
    }

    /// For a link from any site of the network. Afterwards, ask [`Credentials::identify`] who it is and what it may do.
    pub fn listen(self) -> Result<ServerConfig, Error> {
        let credentials = self.credentials;
        self.server(&credentials.0.site, Verifier::Site(credentials.clone(), None))
    }

    pub fn channel_client(self, peer: &str, channel: &str) -> Result<ClientConfig, Error> {
        let (held, verifier) = self.channel(peer, channel)?;
        self.client(held, verifier)
    }

    pub fn channel_server(self, peer: &str, channel: &str) -> Result<ServerConfig, Error> {
        let (held, verifier) = self.channel(peer, channel)?;
        self.server(held, verifier)
    }

    fn channel(&self, peer: &str, channel: &str) -> Result<(&'a OwnCertificate, Verifier), Error> {
        let held = self.credentials.0.channels.get(channel).ok_or_else(|| Error::NoCertificate(channel.into()))?;
        Ok((held, Verifier::Channel(self.credentials.clone(), peer.parse()?, channel.parse()?)))
    }

    fn client(self, held: &OwnCertificate, verifier: Verifier) -> Result<ClientConfig, Error> {
        let builder = client_builder(self.provider, self.clock, verifier)?;
        let mut config = builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(held.tls.clone())));
        config.resumption = Resumption::disabled();
        Ok(config)
    }

    fn server(self, held: &OwnCertificate, verifier: Verifier) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_details(Arc::new(self.provider), Arc::new(self.clock))
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(held.tls.clone())));
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// For a site with no certificate yet. The handshake succeeds only with the authority that the token names.
pub fn join_client(token: &Token, clock: Clock) -> Result<ClientConfig, Error> {
    let verifier = Verifier::Authority(token.ca, token.authority.clone(), token.network.clone());
    let mut config = client_builder(provider(), clock, verifier)?.with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// The name to connect with: rustls sends no SNI for an address, and the verifiers here ignore it.
pub fn no_server_name() -> ServerName<'static> {
    ServerName::from(IpAddr::from(Ipv4Addr::UNSPECIFIED))
}

/// A failed handshake, in words that an operator can act on.
pub fn explain(error: &rustls::Error) -> String {
    let theirs = |what: &str| format!("the peer refuses this site's certificate: {what}");
    match error {
        rustls::Error::InvalidCertificate(error) => match error {
            CertificateError::Other(refusal) => refusal.to_string(),
            CertificateError::Revoked => "the peer's certificate is revoked".into(),
            CertificateError::UnknownIssuer => "the peer belongs to another network".into(),
            CertificateError::BadEncoding => "the peer's certificate is not one of Plait's".into(),
            CertificateError::ExpiredContext { not_after, .. } => {
                format!("the peer's certificate expired at {}, by this machine's clock", date(&not_after.as_secs()))
            }
            CertificateError::NotValidYetContext { not_before, .. } => {
                format!("the peer's certificate starts at {}: check both clocks", date(&not_before.as_secs()))
            }
            other => format!("the peer's certificate is not valid: {other}"),
        },
        rustls::Error::AlertReceived(AlertDescription::CertificateExpired) => {
            theirs("it has expired, or one of the two clocks is wrong")
        }
        rustls::Error::AlertReceived(AlertDescription::CertificateRevoked) => theirs("it is revoked"),
        rustls::Error::AlertReceived(AlertDescription::UnknownCA) => theirs("it belongs to another network"),
        rustls::Error::AlertReceived(AlertDescription::CertificateUnknown) => theirs("it expected another name"),
        rustls::Error::AlertReceived(AlertDescription::CertificateRequired) => {
            "the peer is not the authority, and admits no site without a certificate".into()
        }
        other => other.to_string(),
    }
}

/// Whether a handshake failed because one side does not accept the other's certificate.
pub fn is_about_certificate(error: &rustls::Error) -> bool {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRevoked, CertificateUnknown, UnknownCA};
    matches!(
        error,
        rustls::Error::InvalidCertificate(_)
            | rustls::Error::AlertReceived(
                BadCertificate | CertificateExpired | CertificateRevoked | CertificateUnknown | UnknownCA
            )
    )
}

/// The key exchange of a finished handshake, unless it was post-quantum.
pub fn classical_key_exchange(connection: &CommonState) -> Option<NamedGroup> {
    connection
        .negotiated_key_exchange_group()
        .map(|group| group.name())
        .filter(|name| *name != NamedGroup::X25519MLKEM768)
}

fn provider() -> CryptoProvider {
    CryptoProvider {
        cipher_suites: [
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
            cipher_suite::TLS13_AES_128_GCM_SHA256,
        ]
        .map(plait_crypto::tls::fastest)
        .to_vec(),
        kx_groups: vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1],
        ..default_provider()
    }
}

fn client_builder(
    provider: CryptoProvider,
    clock: Clock,
    verifier: Verifier,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    Ok(ClientConfig::builder_with_details(Arc::new(provider), Arc::new(clock))
        .with_protocol_versions(&[&version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier)))
}

/// The verifier for both directions. The stock ones want a DNS name, or check none.
#[derive(Debug)]
enum Verifier {
    /// The named site, or any.
    Site(Credentials, Option<Name>),
    Channel(Credentials, Name, Name),
    /// The CA's hash, the authority's name and the network's. The hash alone would let any member pose as the authority.
    Authority(Digest, Name, Option<Name>),
}

impl Verifier {
    fn check(&self, leaf: &CertificateDer<'_>, others: &[CertificateDer<'_>], now: u64) -> Result<(), Refusal> {
        let chain = [std::slice::from_ref(leaf), others].concat();
        let chain = Some(&chain[..]);
        match self {
            Self::Site(credentials, expected) => {
                let certificate = match credentials.identify(chain, time(now))? {
                    Caller::Member(member) => member.proof().0,
                    Caller::Lapsed(lapsed) => lapsed.proof().0,
                    Caller::Stranger => return Err(Refusal::Malformed("certificate")),
                };
                expected.as_ref().map_or(Ok(()), |site| check_name(&certificate.identity, site, None))
            }
            Self::Channel(credentials, site, channel) => {
                credentials.verify(chain, site, Some(channel), time(now)).map(drop)
            }
            Self::Authority(ca, name, network) => {
                let root = others.iter().find(|der| Digest::of(der) == *ca).ok_or(Refusal::OtherNetwork)?;
                let certificate = Certificate::from_der(leaf)?;
                Trust::new([root.as_ref()].into_iter(), network.as_ref())?.check_issuer(&certificate, others)?;
                check_time(&certificate, now)?;
                check_name(&certificate.identity, name, None)
            }
        }
    }
}

/// The variant decides which alert the peer gets, and so what it can tell its operator.
fn to_rustls(refusal: Refusal, now: UnixTime) -> rustls::Error {
    let at = |seconds| UnixTime::since_unix_epoch(Duration::from_secs(seconds));
    rustls::Error::InvalidCertificate(match refusal {
        Refusal::Expired(when) => CertificateError::ExpiredContext { time: now, not_after: at(when) },
        Refusal::NotYetValid(when) => CertificateError::NotValidYetContext { time: now, not_before: at(when) },
        Refusal::Revoked(_) | Refusal::ChannelRevoked { .. } => CertificateError::Revoked,
        Refusal::OtherNetwork => CertificateError::UnknownIssuer,
        Refusal::Malformed(_) => CertificateError::BadEncoding,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    })
}

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(leaf, others, now.as_secs()).map_err(|refusal| to_rustls(refusal, now))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        verify_tls13_signature(message, leaf, by, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SCHEME]
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        !matches!(self, Self::Site(credentials, None) if credentials.is_authority())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(leaf, others, now.as_secs()).map_err(|refusal| to_rustls(refusal, now))?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, message: &[u8], leaf: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        verify_tls13_signature(message, leaf, by, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SCHEME]
    }
}
