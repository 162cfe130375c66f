//! The bundle of CAs that a site believes.

use std::time::Duration;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls_pki_types::UnixTime;
use webpki::{EndEntityCert, KeyUsage};

use crate::certificate::{Certificate, Root};
use crate::error::{Refusal, at_most};
use crate::name::Name;

const MAX_ROOTS: usize = 8;

/// One or more CAs, all of one network.
#[derive(Clone, Debug)]
pub(crate) struct Trust {
    roots: Vec<Root>,
}

impl Trust {
    pub fn new<'a>(ders: impl ExactSizeIterator<Item = &'a [u8]>) -> Result<Self, Refusal> {
        at_most(MAX_ROOTS, "CA certificates", ders.len())?;
        let roots = ders.map(Root::from_der).collect::<Result<Vec<_>, _>>()?;
        let first = roots.first().ok_or(Refusal::Malformed("bundle: it holds no CA certificate"))?;
        if roots.iter().any(|root| root.network != first.network) {
            return Err(Refusal::OtherNetwork);
        }
        Ok(Self { roots })
    }

    pub fn network(&self) -> &Name {
        &self.roots[0].network
    }

    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// Checks that one of the CAs signed the certificate, and that it is valid at `now`.
    pub fn check(&self, certificate: &Certificate, now: u64) -> Result<(), Refusal> {
        self.check_issuer(certificate)?;
        check_time(certificate, now)
    }

    /// The signature is checked at a time when the certificate was valid, since webpki would report expiry first, and
    /// "expired" must imply "genuine": it is what lets a site renew.
    pub fn check_issuer(&self, certificate: &Certificate) -> Result<(), Refusal> {
        let parsed = EndEntityCert::try_from(&certificate.der).map_err(|_| Refusal::Malformed("certificate"))?;
        let anchors: Vec<_> = self.roots.iter().map(|root| root.anchor.clone()).collect();
        let algorithms = [webpki::aws_lc_rs::ECDSA_P256_SHA256];
        let when = UnixTime::since_unix_epoch(Duration::from_secs(certificate.not_after));
        // Every certificate is issued for both directions, so one usage stands for both.
        let path = parsed.verify_for_usage(&algorithms, &anchors, &[], when, KeyUsage::server_auth(), None, None);
        if path.is_ok() && certificate.identity.network == *self.network() {
            Ok(())
        } else {
            Err(Refusal::OtherNetwork)
        }
    }

    pub fn check_signature(&self, message: &[u8], signature: &[u8]) -> Result<(), Refusal> {
        let signed_by = |root: &Root| {
            UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &root.public_key).verify(message, signature).is_ok()
        };
        if self.roots.iter().any(signed_by) { Ok(()) } else { Err(Refusal::BadSignature) }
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
