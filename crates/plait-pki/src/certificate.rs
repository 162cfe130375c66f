//! A member's certificate, parsed.

use std::fmt;
use std::time::{Duration, SystemTime};

use rustls_pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate, X509Extension};

use crate::encoding::{Digest, time};
use crate::error::Refusal;
use crate::name::Identity;
use crate::seal::{self, Seal};

/// Certificates start this many seconds before their issue, for peers whose clocks are behind.
pub(crate) const BACKDATE: u64 = 5 * 60;
const RENEW_AFTER: Duration = Duration::from_secs(24 * 60 * 60);
pub(crate) const MAX_SIZE: usize = 4096;

/// A site's or a channel's certificate. Parsed is not verified: [`crate::Verified`] is.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate {
    pub(crate) der: CertificateDer<'static>,
    pub(crate) identity: Identity,
    pub(crate) key: Digest,
    /// The key of the site that holds it, from the subject's organisational unit. Revocation goes by this.
    pub(crate) site_key: Digest,
    /// The [`crate::root::Root::id`] of the CA that it names as its issuer.
    pub(crate) issuer: Option<Digest>,
    pub(crate) seal: Option<Box<Seal>>,
    pub(crate) not_before: u64,
    pub(crate) not_after: u64,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, Refusal> {
        Self::parse(der).ok_or(Refusal::Malformed("certificate"))
    }

    fn parse(der: &[u8]) -> Option<Self> {
        let parsed = x509(der)?;
        let site_key = parsed.subject().iter_organizational_unit().next()?.as_str().ok()?;
        let is_seal = |extension: &&X509Extension| extension.oid.iter().is_some_and(|arcs| arcs.eq(seal::OID));
        let seal = match parsed.extensions().iter().find(is_seal) {
            Some(extension) => Some(Box::new(Seal::decode(extension.value)?)),
            None => None,
        };
        let by_key_identifier = parsed.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(issuer) => Some(Digest::of(issuer.key_identifier.as_ref()?.0)),
            _ => None,
        });
        Some(Self {
            identity: Identity::from_uri(only_uri(&parsed)?)?,
            key: Digest::of(&parsed.public_key().subject_public_key.data),
            site_key: Digest(hex::FromHex::from_hex(site_key).ok()?),
            issuer: seal.as_ref().map(|seal| seal.issuer).or(by_key_identifier),
            seal,
            not_before: parsed.validity().not_before.timestamp().try_into().ok()?,
            not_after: parsed.validity().not_after.timestamp().try_into().ok()?,
            der: der.to_vec().into(),
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The hash of its site's key, which all of one gateway's certificates share.
    pub fn site_key(&self) -> Digest {
        self.site_key
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn issued(&self) -> SystemTime {
        time(self.not_before + BACKDATE)
    }

    pub fn expires(&self) -> SystemTime {
        time(self.not_after)
    }

    /// Counted from issue, so without the backdating.
    pub fn lifetime(&self) -> Duration {
        self.expires().duration_since(self.issued()).unwrap_or_default()
    }

    /// Within a day or a third of the lifetime; at once if it was issued by a clock that has since been set back.
    ///
    /// Each site has a moment of its own in a cycle of most of that time. So sites that joined together, or all renewed
    /// for a new channel, renew apart.
    ///
    /// One that ends with its CA is renewed daily. By thirds, each would be shorter than the last, down to a second.
    pub(crate) fn renew_at(&self, ca_ends: u64, now: SystemTime) -> SystemTime {
        if now < time(self.not_before) {
            return now;
        }
        let longest = if self.not_after == ca_ends { RENEW_AFTER } else { (self.lifetime() / 3).min(RENEW_AFTER) };
        let longest = longest.as_secs();
        // Certificates count in whole seconds, so one renewed within the same second would be due again at once.
        let shortest = (longest / 8).max(1);
        let (cycle, earliest) = (longest.saturating_sub(shortest) + 1, self.not_before + BACKDATE + shortest);
        let [a, b, c, d, ..] = Digest::of(self.identity.site.as_bytes()).0;
        let moment = u64::from(u32::from_be_bytes([a, b, c, d])) % cycle;
        time(earliest + (moment + cycle - earliest % cycle) % cycle).min(self.expires())
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} until {}", self.identity, crate::encoding::date(&self.not_after))
    }
}

pub(crate) fn x509(der: &[u8]) -> Option<X509Certificate<'_>> {
    if der.len() > MAX_SIZE {
        return None;
    }
    X509Certificate::from_der(der).ok().filter(|(rest, _)| rest.is_empty()).map(|(_, parsed)| parsed)
}

pub(crate) fn only_uri<'a>(certificate: &'a X509Certificate<'_>) -> Option<&'a str> {
    match certificate.subject_alternative_name().ok()??.value.general_names[..] {
        [GeneralName::URI(uri)] => Some(uri),
        _ => None,
    }
}
