//! The CA: the only code that signs a certificate.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PublicKeyData, SanType, SerialNumber,
};

use crate::certificate::{BACKDATE, Root};
use crate::encoding::{Bytes, Digest, random, time};
use crate::key::Key;
use crate::{Error, Identity, Name};

const LIFETIME: u64 = 20 * 31_557_600;
/// The start of 2025. A clock that shows less has not been set.
const EARLIEST_TIME: u64 = 1_735_689_600;

pub(super) struct Ca {
    pub key: Key,
    pub root: Root,
}

impl Ca {
    /// The network is named after its first key, so two networks never share a name.
    pub fn first(key: Key, now: u64) -> Result<Self, Error> {
        let network = format!("plait-{}", key.id().short()).parse()?;
        Self::new(key, &network, now)
    }

    pub fn new(key: Key, network: &Name, now: u64) -> Result<Self, Error> {
        let root = Root::from_der(ca_params(network, now, now + LIFETIME)?.self_signed(key.pair())?.der())?;
        Ok(Self { key, root })
    }

    /// A certificate for `successor`, by which a site that trusts only this CA can verify that one's certificates.
    /// Both have one name, so this is a key rollover, and no longer a path (RFC 5280, section 6.1).
    pub fn cross_certify(&self, successor: &Self, now: u64) -> Result<Bytes, Error> {
        let mut params = ca_params(&self.root.network, now.min(EARLIEST_TIME), successor.root.not_after)?;
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_der(&self.root.der, self.key.pair())?;
        Ok(Bytes(params.signed_by(successor.key.pair(), &issuer)?.der().to_vec()))
    }

    pub fn could_be_time(now: u64) -> bool {
        now >= EARLIEST_TIME
    }

    /// Whether certificates dated `now` could be of any use. The CA's own date is no proof alone: it may have been made
    /// under a clock that was ahead.
    pub fn is_current(&self, now: u64) -> bool {
        (self.root.not_before.min(EARLIEST_TIME)..self.root.not_after).contains(&now)
    }

    pub fn expiry(&self, lifetime: Duration, now: u64) -> u64 {
        now.saturating_add(lifetime.as_secs().max(1)).min(self.root.not_after)
    }

    pub fn issue(&self, holder: &Holder<'_>, channel: Option<&Name>, key: &impl PublicKeyData) -> Result<Bytes, Error> {
        if holder.issued >= self.root.not_after {
            return Err(Error::CaExpired(self.root.not_after));
        }
        let identity =
            Identity { network: self.root.network.clone(), site: holder.site.clone(), channel: channel.cloned() };
        let mut params = params(identity.to_string(), holder.issued, holder.expires)?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, holder.site_key.to_string());
        params.distinguished_name.push(DnType::CommonName, channel.unwrap_or(holder.site).as_str());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_der(&self.root.der, self.key.pair())?;
        Ok(Bytes(params.signed_by(key, &issuer)?.der().to_vec()))
    }
}

/// What the certificates of one site, issued together, have in common.
pub(super) struct Holder<'a> {
    pub site: &'a Name,
    pub site_key: Digest,
    pub issued: u64,
    pub expires: u64,
}

fn ca_params(network: &Name, issued: u64, expires: u64) -> Result<CertificateParams, Error> {
    let mut params = params(format!("{}{network}", Identity::SCHEME), issued, expires)?;
    params.distinguished_name.push(DnType::CommonName, network.as_str());
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    Ok(params)
}

fn params(uri: String, issued: u64, expires: u64) -> Result<CertificateParams, Error> {
    let mut serial: [u8; 16] = random();
    // Positive, and of full length (RFC 5280, section 4.1.2.2).
    serial[0] = serial[0] & 0x7f | 0x40;
    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.not_before = time(issued.saturating_sub(BACKDATE)).into();
    params.not_after = time(expires).into();
    params.subject_alt_names = vec![SanType::URI(uri.try_into()?)];
    params.distinguished_name = DistinguishedName::new();
    Ok(params)
}
