//! A snapshot of what a site holds and believes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use plait_core::api::Features;
use rustls::sign::CertifiedKey;
use rustls_pki_types::CertificateDer;

use crate::certificate::Certificate;
use crate::document::{Document, SignedTable};
use crate::documents::BUNDLE;
use crate::encoding::{seconds, time};
use crate::error::Refusal;
use crate::name::{Identity, Name};
use crate::registry::Registry;
use crate::revocation::{Revocations, STALE_AFTER};
use crate::token::Token;
use crate::trust::{Trust, check_time};
use crate::{Digest, Directory, Documents, Site, Versions};

/// Cheap to clone, and never changes: load it again after anything has written to the store.
#[derive(Clone, Debug)]
pub struct Credentials(pub(crate) Arc<Snapshot>);

#[derive(Debug)]
pub(crate) struct Snapshot {
    pub authority: Name,
    /// Names this site's keys.
    pub token: Option<Digest>,
    pub trust: Trust,
    pub site: OwnCertificate,
    pub channels: BTreeMap<Name, OwnCertificate>,
    pub revocations: Revocations,
    pub tables: Vec<SignedTable>,
    pub documents: Documents,
    pub directory: Arc<Directory>,
    /// Whether the signed bundle names the newest CA. An authority of the first release signs none.
    pub has_bundle: bool,
    /// On the authority only.
    pub registry: Option<Registry>,
}

/// A certificate with its private key.
#[derive(Debug)]
pub(crate) struct OwnCertificate {
    pub certificate: Certificate,
    pub tls: Arc<CertifiedKey>,
}

/// Who is at the other end of a site-to-site TLS connection.
#[derive(Clone, Debug)]
pub enum Caller {
    /// It showed no certificate, and may only enrol. Seen only by the authority.
    Stranger,
    /// Its certificate is out of date but within `renew_grace`, and it may only renew. Seen only by the authority.
    Lapsed(Lapsed),
    Member(Verified),
}

/// A certificate that was genuine, current and unrevoked when it was checked.
#[derive(Clone, Debug)]
pub struct Verified(Certificate);

#[derive(Clone, Debug)]
pub struct Lapsed(Certificate);

/// What [`crate::Authority::renew`] takes as evidence of a site's key.
#[derive(Clone, Debug)]
pub struct Proof(pub(crate) Certificate);

impl Proof {
    pub fn certificate(&self) -> &Certificate {
        &self.0
    }
}

impl Credentials {
    pub fn network(&self) -> &Name {
        self.0.trust.network()
    }

    pub fn site(&self) -> &Name {
        &self.certificate().identity.site
    }

    pub fn authority(&self) -> &Name {
        &self.0.authority
    }

    pub fn is_authority(&self) -> bool {
        self.0.registry.is_some()
    }

    pub fn certificate(&self) -> &Certificate {
        &self.0.site.certificate
    }

    /// What this site shows in a handshake under [`Self::certificate`].
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.0.site.tls.cert
    }

    pub fn channel_certificate(&self, channel: &str) -> Option<&Certificate> {
        self.0.channels.get(channel).map(|held| &held.certificate)
    }

    /// The site's certificate, then its channels'.
    pub fn certificates(&self) -> impl Iterator<Item = &Certificate> {
        [&self.0.site].into_iter().chain(self.0.channels.values()).map(|held| &held.certificate)
    }

    /// When the CA that issues certificates expires.
    pub fn ca_expires(&self) -> SystemTime {
        time(self.0.trust.newest().not_after)
    }

    /// From when that deserves a warning.
    pub fn ca_notice_at(&self) -> SystemTime {
        self.0.trust.newest().notice_at()
    }

    /// Whether that CA is a company's, which only an operator can replace.
    pub fn has_company_ca(&self) -> bool {
        self.0.trust.newest().is_company
    }

    /// Whether this is the certificate of one of the network's CAs, or of one that it has retired.
    pub fn knows_ca(&self, der: &[u8]) -> bool {
        self.0.trust.with_retired().roots().iter().any(|root| *root.der == *der)
    }

    /// The newest table.
    pub fn table(&self) -> Option<&SignedTable> {
        self.0.tables.last()
    }

    /// Oldest first: the newest table, after those that a site which lacks one of its features could still obey.
    pub fn tables(&self) -> &[SignedTable] {
        &self.0.tables
    }

    /// On the authority: the features that it has on record for a member.
    pub fn member_features(&self, site: &str) -> Option<&Features> {
        Some(&self.0.registry.as_ref()?.members.get(site)?.features)
    }

    /// On the authority: the key that a member's name is bound to.
    pub fn member_key(&self, site: &str) -> Option<Digest> {
        self.0.registry.as_ref()?.members.get(site)?.key
    }

    /// On the authority: whether [`crate::Authority::record_move`] is due for a member that has stored these versions.
    pub fn has_just_moved(&self, member: &Proof, stored: &Versions) -> bool {
        let record = self.0.registry.as_ref().and_then(|registry| registry.members.get(&member.0.identity.site));
        record.is_some_and(|record| record.is_moved_by(&member.0, &self.0.trust))
            && self.0.has_bundle
            && stored.get(BUNDLE) == self.0.documents.versions().get(BUNDLE)
    }

    /// On the authority: the sites that joined with a reusable token, of which its file says nothing.
    pub fn self_enrolled(&self) -> impl Iterator<Item = (&Name, &Site)> {
        self.0.registry.iter().flat_map(Registry::self_enrolled)
    }

    pub fn documents(&self) -> &Documents {
        &self.0.documents
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.0.directory
    }

    /// On the authority: the latest date on a certificate that it has issued to a present member.
    pub fn last_renewal(&self) -> Option<SystemTime> {
        let members = self.0.registry.as_ref()?.members.values();
        members.filter(|record| !record.revoked).filter_map(|record| record.renewed).max().map(time)
    }

    /// To show to each peer when a link comes up, and whenever they change. Nearly always one document.
    pub fn revocations(&self) -> Vec<Document> {
        self.0.revocations.documents()
    }

    pub fn revocations_issued(&self) -> SystemTime {
        time(self.0.revocations.issued())
    }

    /// When nothing will have come from the authority for a week. That deserves a warning, and stops nothing.
    pub fn revocations_stale_at(&self) -> SystemTime {
        self.revocations_issued() + Duration::from_secs(STALE_AFTER)
    }

    pub fn joined_with(&self, token: &Token) -> bool {
        self.0.token == Some(token.key_set)
    }

    /// Whether the token is one of this network's.
    pub fn shares_network_with(&self, token: &Token) -> bool {
        token.is_of(&self.0.trust)
    }

    /// When to ask for new certificates: no later than `now` if one of the table's `channels` lacks one and may have it,
    /// or if there is a new CA.
    ///
    /// The answer rests on the authority's clock, so leave a pause between attempts.
    pub fn renew_at(&self, channels: impl IntoIterator<Item = impl AsRef<str>>, now: SystemTime) -> SystemTime {
        let is_outdated = |held: &Certificate| self.0.has_bundle && held.issuer != Some(self.0.trust.newest().id);
        let renew_at = |held| if is_outdated(held) { now } else { held.renew_at(self.0.trust.newest().not_after, now) };
        let due = |channel: &str| self.channel_certificate(channel).map_or(now, renew_at);
        let wanted = channels.into_iter().filter(|channel| !self.is_revoked(self.certificate(), channel.as_ref()));
        wanted.map(|channel| due(channel.as_ref())).fold(renew_at(self.certificate()), SystemTime::min)
    }

    /// Whether the site that holds `certificate`, which may be this one, is shut out of `channel`.
    pub fn is_revoked(&self, certificate: &Certificate, channel: &str) -> bool {
        let site = &certificate.identity.site;
        let listed = |channel: Option<&Name>| self.0.revocations.covers(certificate, channel);
        let blocked = self.0.registry.as_ref().is_some_and(|registry| registry.blocks(site, channel));
        blocked || listed(None) || channel.parse().is_ok_and(|channel| listed(Some(&channel)))
    }

    /// Whether a certificate that was verified earlier, or one of this site's own, is still current and unrevoked.
    pub fn recheck(&self, certificate: &Certificate, now: SystemTime) -> Result<(), Refusal> {
        self.check_revocation(certificate)?;
        check_time(certificate, seconds(now))
    }

    /// Sorts the other end of a finished [`crate::Tls::dial`] or `listen` handshake by its `peer_certificates()`.
    pub fn identify(&self, chain: Option<&[CertificateDer<'_>]>, now: SystemTime) -> Result<Caller, Refusal> {
        let Some(chain) = chain.filter(|chain| !chain.is_empty()) else {
            return if self.is_authority() { Ok(Caller::Stranger) } else { Err(Refusal::Malformed("certificate")) };
        };
        let certificate = self.genuine(chain)?;
        if certificate.identity.channel.is_some() {
            return Err(Refusal::WrongName { expected: "a site".into(), found: certificate.identity.to_string() });
        }
        let now = seconds(now);
        match check_time(&certificate, now) {
            Ok(()) => Ok(Caller::Member(Verified(certificate))),
            Err(_) if self.0.registry.as_ref().is_some_and(|registry| registry.within_grace(&certificate, now)) => {
                Ok(Caller::Lapsed(Lapsed(certificate)))
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Checks that `chain` starts with a good certificate of exactly this site and channel.
    pub fn verify(
        &self,
        chain: Option<&[CertificateDer<'_>]>,
        site: &str,
        channel: Option<&str>,
        now: SystemTime,
    ) -> Result<Verified, Refusal> {
        let certificate = self.genuine(chain.unwrap_or_default())?;
        check_name(&certificate.identity, site, channel)?;
        check_time(&certificate, seconds(now))?;
        Ok(Verified(certificate))
    }

    fn genuine(&self, chain: &[CertificateDer<'_>]) -> Result<Certificate, Refusal> {
        let (der, others) = chain.split_first().ok_or(Refusal::Malformed("certificate"))?;
        let certificate = Certificate::from_der(der)?;
        self.0.trust.check_issuer(&certificate, others)?;
        self.check_revocation(&certificate)?;
        Ok(certificate)
    }

    fn check_revocation(&self, certificate: &Certificate) -> Result<(), Refusal> {
        self.0.revocations.check(certificate)?;
        self.0.registry.as_ref().map_or(Ok(()), |registry| registry.check(certificate))
    }
}

pub(crate) fn check_name(found: &Identity, site: &str, channel: Option<&str>) -> Result<(), Refusal> {
    if found.site == *site && found.channel.as_deref() == channel {
        return Ok(());
    }
    let describe = |site: &str, channel: Option<&str>| match channel {
        Some(channel) => format!("channel {channel} of site {site}"),
        None => format!("site {site}"),
    };
    Err(Refusal::WrongName {
        expected: describe(site, channel),
        found: describe(&found.site, found.channel.as_deref()),
    })
}

impl Verified {
    pub fn site(&self) -> &Name {
        &self.0.identity.site
    }

    pub fn certificate(&self) -> &Certificate {
        &self.0
    }

    pub fn proof(&self) -> Proof {
        Proof(self.0.clone())
    }
}

impl Lapsed {
    pub fn site(&self) -> &Name {
        &self.0.identity.site
    }

    pub fn proof(&self) -> Proof {
        Proof(self.0.clone())
    }
}
