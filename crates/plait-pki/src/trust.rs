//! The bundle of CAs that a site believes.

use std::time::Duration;

use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::certificate::{Certificate, Root};
use crate::error::{Refusal, at_most};
use crate::name::Name;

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
    pub fn new<'a>(ders: impl ExactSizeIterator<Item = &'a [u8]>) -> Result<Self, Refusal> {
        at_most(MAX_ROOTS, "CA certificates", ders.len())?;
        let roots = ders.map(Root::from_der).collect::<Result<Vec<_>, _>>()?;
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

    /// Checks that one of the CAs signed the certificate, or a later CA's among `others` that did.
    ///
    /// The signature is checked at a time when the certificate was valid, since webpki would report expiry first, and
    /// "expired" must imply "genuine": it is what lets a site renew.
    pub fn check_issuer(&self, certificate: &Certificate, others: &[CertificateDer<'_>]) -> Result<(), Refusal> {
        let parsed = EndEntityCert::try_from(&certificate.der).map_err(|_| Refusal::Malformed("certificate"))?;
        let anchors: Vec<_> = self.roots.iter().map(|root| root.anchor.clone()).collect();
        let algorithms = [webpki::aws_lc_rs::ECDSA_P256_SHA256];
        let when = UnixTime::since_unix_epoch(Duration::from_secs(certificate.not_after));
        let others = &others[..others.len().min(MAX_ROOTS)];
        // Every certificate is issued for both directions, so one usage stands for both.
        let path = parsed.verify_for_usage(&algorithms, &anchors, others, when, KeyUsage::server_auth(), None, None);
        if path.is_ok() && certificate.identity.network == *self.network() {
            Ok(())
        } else {
            Err(Refusal::OtherNetwork)
        }
    }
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
