//! A CA's certificate, as one network trusts it.

use std::time::{Duration, SystemTime};

use plait_pkcs11::PublicKey;
use rcgen::PublicKeyData;
use rustls_pki_types::{CertificateDer, TrustAnchor};
use x509_parser::prelude::{ParsedExtension, X509Certificate};

use crate::certificate::{only_uri, x509};
use crate::encoding::{Digest, time};
use crate::error::Refusal;
use crate::name::{Identity, Name};

/// Starts the name of every network.
pub(crate) const NETWORK_PREFIX: &str = "plait-";
const LONGEST_NOTICE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone, Debug)]
pub(crate) struct Root {
    pub der: CertificateDer<'static>,
    pub anchor: TrustAnchor<'static>,
    pub network: Name,
    /// Plait did not make it, so it names no network, and its key may serve others too.
    pub is_company: bool,
    pub public_key: PublicKey,
    /// A hash of its key identifier. A company may certify one key twice, so there it is [`Self::hash`].
    pub id: Digest,
    pub not_before: u64,
    pub not_after: u64,
}

impl Root {
    /// A company's CA is taken only for a `network`. One that Plait made names its own.
    pub fn from_der(der: &[u8], network: Option<&Name>) -> Result<Self, Refusal> {
        let root = Self::parse(der, network).ok_or(Refusal::Malformed("CA certificate"))?;
        if network.is_none_or(|network| *network == root.network) { Ok(root) } else { Err(Refusal::OtherNetwork) }
    }

    fn parse(der: &[u8], network: Option<&Name>) -> Option<Self> {
        let parsed = x509(der).filter(|parsed| parsed.is_ca())?;
        let (der, own) = (CertificateDer::from(der.to_vec()), own_network(&parsed));
        Some(Self {
            anchor: webpki::anchor_from_trusted_cert(&der).ok()?.to_owned(),
            is_company: own.is_none(),
            public_key: PublicKey::of_certificate(&der).ok()?,
            id: Digest::of(if own.is_some() { key_identifier(&parsed)? } else { &der }),
            network: own.or_else(|| network.cloned())?,
            not_before: parsed.validity().not_before.timestamp().try_into().unwrap_or(0),
            not_after: parsed.validity().not_after.timestamp().try_into().ok()?,
            der,
        })
    }

    pub fn parsed(&self) -> X509Certificate<'_> {
        x509(&self.der).expect("it has been parsed before")
    }

    pub fn hash(&self) -> Digest {
        Digest::of(&self.der)
    }

    pub fn key_id(&self) -> Digest {
        Digest::of(self.public_key.der_bytes())
    }

    /// A year before its end, or with a third of its life to go if that is later.
    pub fn notice_at(&self) -> SystemTime {
        let life = Duration::from_secs(self.not_after.saturating_sub(self.not_before));
        time(self.not_after) - LONGEST_NOTICE.min(life / 3)
    }

    /// What is signed for a message that is no certificate. Two networks may share a company's CA, and a member of both
    /// must not be able to carry one's documents into the other.
    pub fn bound(&self, message: &[u8]) -> Vec<u8> {
        let label = if self.is_company { format!("plait network 1\0{}\0", self.network) } else { String::new() };
        [label.as_bytes(), message].concat()
    }

    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.public_key.has_signed(self.public_key.issuing_scheme(), &self.bound(message), signature)
    }
}

/// The network, if Plait made this CA: its URI is then `spiffe://NETWORK`, and its name the network's.
pub(crate) fn own_network(ca: &X509Certificate<'_>) -> Option<Name> {
    let network = only_uri(ca)?.strip_prefix(Identity::SCHEME).filter(|name| name.starts_with(NETWORK_PREFIX))?;
    ca.subject().iter_common_name().any(|name| name.as_str() == Ok(network)).then(|| network.parse().ok())?
}

pub(crate) fn key_identifier<'a>(ca: &'a X509Certificate<'_>) -> Option<&'a [u8]> {
    ca.extensions().iter().find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(own) => Some(own.0),
        _ => None,
    })
}
