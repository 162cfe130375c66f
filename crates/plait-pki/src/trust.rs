//! The bundle of CAs that a site believes.

use std::time::Duration;

use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::aws_lc_rs::{ECDSA_P256_SHA256, ECDSA_P384_SHA384, ECDSA_P521_SHA512, RSA_PKCS1_2048_8192_SHA256};
use webpki::{EndEntityCert, KeyUsage};

use crate::certificate::Certificate;
use crate::error::{Refusal, at_most};
use crate::name::Name;
use crate::root::Root;
use crate::seal::{self, Seal};

const MAX_ROOTS: usize = 8;

/// One or more CAs, all of one network.
#[derive(Clone, Debug)]
pub(crate) struct Trust {
    /// Oldest first.
    roots: Vec<Root>,
    /// Latest first. They vouch for nothing but the documents that this site had stored already.
    retired: Vec<Root>,
}

impl Trust {
    /// A company's CA is taken only for a `network`.
    pub fn new<'a>(ders: impl ExactSizeIterator<Item = &'a [u8]>, network: Option<&Name>) -> Result<Self, Refusal> {
        at_most(MAX_ROOTS, "CA certificates", ders.len())?;
        Self::of(ders.map(|der| Root::from_der(der, network)).collect::<Result<_, _>>()?)
    }

    pub fn of(roots: Vec<Root>) -> Result<Self, Refusal> {
        at_most(MAX_ROOTS, "CA certificates", roots.len())?;
        let first = roots.first().ok_or(Refusal::Malformed("bundle: it holds no CA certificate"))?;
        if roots.iter().any(|root| root.network != first.network) {
            return Err(Refusal::OtherNetwork);
        }
        Ok(Self { roots, retired: Vec::new() })
    }

    /// Takes these out of the bundle, as long as one CA is left.
    pub fn without(mut self, mut retired: Vec<Root>) -> Self {
        let is_kept = |root: &Root| retired.iter().all(|old| old.id != root.id);
        if self.roots.iter().any(is_kept) {
            self.roots.retain(is_kept);
        }
        retired.truncate(MAX_ROOTS);
        Self { retired, ..self }
    }

    /// This bundle, with whatever `earlier` had beside it as retired.
    pub fn after(self, earlier: &Self) -> Self {
        let is_gone = |old: &&Root| self.roots.iter().all(|root| root.id != old.id);
        let gone = earlier.roots.iter().chain(&earlier.retired).filter(is_gone).cloned().collect();
        self.without(gone)
    }

    /// For reading the store's own files.
    pub fn with_retired(&self) -> Self {
        Self { roots: [&self.roots[..], &self.retired].concat(), retired: Vec::new() }
    }

    pub fn retired(&self) -> &[Root] {
        &self.retired
    }

    pub fn newest(&self) -> &Root {
        &self.roots[self.roots.len() - 1]
    }

    pub fn network(&self) -> &Name {
        &self.roots[0].network
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// Checks that one of the CAs signed the certificate, or a later CA among `others` that one of them vouches for.
    pub fn check_issuer(&self, certificate: &Certificate, others: &[CertificateDer<'_>]) -> Result<(), Refusal> {
        let others = &others[..others.len().min(MAX_ROOTS)];
        let is_genuine = match &certificate.seal {
            Some(seal) => self.has_sealed(certificate, seal, others)?,
            None => {
                let own = self.roots.iter().filter(|root| !root.is_company);
                has_path(certificate, &Vec::from_iter(own.map(|root| root.anchor.clone())), others)?
            }
        };
        if is_genuine && certificate.identity.network == *self.network() { Ok(()) } else { Err(Refusal::OtherNetwork) }
    }

    /// No path is built, so no CA above, beside or below a company's counts for anything.
    fn has_sealed(
        &self,
        certificate: &Certificate,
        seal: &Seal,
        others: &[CertificateDer<'_>],
    ) -> Result<bool, Refusal> {
        let is_named = |root: &Root| root.id == seal.issuer;
        let successor = || {
            let new = others.iter().filter_map(|der| Root::from_der(der, Some(self.network())).ok()).find(is_named)?;
            self.roots.iter().any(|old| old.has_signed(&seal::succession(old, &new), &seal.succession)).then_some(new)
        };
        let Some(issuer) = self.roots.iter().find(|root| is_named(root)).cloned().or_else(successor) else {
            return Ok(false);
        };
        let Certificate { identity, key, site_key, not_before, not_after, .. } = certificate;
        let holder = seal::holder(&issuer, identity, [*key, *site_key], [*not_before, *not_after]);
        Ok(issuer.has_signed(&holder, &seal.signature) && has_path(certificate, &[issuer.anchor], &[])?)
    }
}

/// The signature is checked at a time when the certificate was valid, since webpki would report expiry first, and
/// "expired" must imply "genuine": it is what lets a site renew.
fn has_path(
    certificate: &Certificate,
    anchors: &[TrustAnchor<'_>],
    others: &[CertificateDer<'_>],
) -> Result<bool, Refusal> {
    let parsed = EndEntityCert::try_from(&certificate.der).map_err(|_| Refusal::Malformed("certificate"))?;
    let any = [ECDSA_P256_SHA256, ECDSA_P384_SHA384, ECDSA_P521_SHA512, RSA_PKCS1_2048_8192_SHA256];
    // A stranger chooses the keys of `others`, and must not be able to choose slow ones.
    let algorithms = if others.is_empty() { &any[..] } else { &any[..1] };
    let when = UnixTime::since_unix_epoch(Duration::from_secs(certificate.not_after));
    // Every certificate is issued for both directions, so one usage stands for both.
    Ok(parsed.verify_for_usage(algorithms, anchors, others, when, KeyUsage::server_auth(), None, None).is_ok())
}

pub(crate) fn check_time(certificate: &Certificate, now: u64) -> Result<(), Refusal> {
    if now < certificate.not_before {
        Err(Refusal::NotYetValid(certificate.not_before))
    } else if now > certificate.not_after {
        Err(Refusal::Expired(certificate.not_after))
    } else {
        Ok(())
    }
}
