//! The CA: the only code that signs a certificate.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose, PublicKeyData, SanType, SerialNumber,
};

use super::assemble::assemble;
use crate::certificate::BACKDATE;
use crate::disk::Disk;
use crate::encoding::{Bytes, Digest, random, time};
use crate::key::{Key, key_id};
use crate::root::{NETWORK_PREFIX, Root};
use crate::seal::{self, Seal};
use crate::signer::Signer;
use crate::{CompanyCa, Error, Identity, Name};

const LIFETIME: u64 = 20 * 31_557_600;
/// The start of 2025. A clock that shows less has not been set.
const EARLIEST_TIME: u64 = 1_735_689_600;

pub(crate) struct Ca {
    pub signer: Signer,
    pub root: Root,
}

/// How an old CA vouches for its successor, to a site that knows only the old one.
#[derive(Default)]
pub(crate) struct Voucher {
    /// Shown after each certificate.
    pub chain: Vec<Bytes>,
    /// For each certificate's seal.
    succession: Vec<u8>,
}

impl Ca {
    pub fn first(key: Key, now: u64) -> Result<Self, Error> {
        let network = network_of(&key)?;
        Self::new(key, &network, now)
    }

    pub fn new(key: Key, network: &Name, now: u64) -> Result<Self, Error> {
        let root = Root::from_der(ca_params(network, now, now + LIFETIME)?.self_signed(key.pair())?.der(), None)?;
        Ok(Self { signer: Signer::Own(key), root })
    }

    pub fn of_company(company: &CompanyCa, network: &Name, disk: &Disk<'_>) -> Result<Self, Error> {
        let root = company.root(network)?;
        Ok(Self { signer: Signer::of_company(&company.key_text, &root, disk.folder).map_err(Error::UnfitCa)?, root })
    }

    /// For anything but a certificate.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.signer.sign(&self.root.public_key, &self.root.bound(message))
    }

    /// For a step that must not begin unless it can be signed.
    pub fn check_key(&self) -> Result<(), Error> {
        self.signer.check(&self.root.public_key)
    }

    pub fn vouch_for(&self, successor: &Root, now: u64) -> Result<Voucher, Error> {
        if self.root.is_company || successor.is_company {
            let succession = self.sign(&seal::succession(&self.root, successor))?;
            return Ok(Voucher { chain: vec![Bytes(successor.der.to_vec())], succession });
        }
        // Both have one name, so this is a key rollover, and no longer a path (RFC 5280, section 6.1).
        let params = ca_params(&self.root.network, now.min(EARLIEST_TIME), successor.not_after)?;
        Ok(Voucher { chain: vec![assemble(params, &successor.public_key, self)?], succession: Vec::new() })
    }

    /// For what is to last as long as a site's key, which outlives a company's CA.
    pub fn horizon(&self, now: u64) -> u64 {
        if self.root.is_company { now + LIFETIME } else { self.root.not_after }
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
        if self.root.is_company || !holder.voucher.succession.is_empty() {
            let validity = [holder.issued.saturating_sub(BACKDATE), holder.expires];
            let signature =
                self.sign(&seal::holder(&self.root, &identity, [key_id(key), holder.site_key], validity))?;
            let seal = Seal { issuer: self.root.id, signature, succession: holder.voucher.succession.clone() };
            params.custom_extensions.push(CustomExtension::from_oid_content(&seal::OID, seal.encode()));
        }
        assemble(params, key, self)
    }
}

/// A network is named after a key that it alone has, so two never share a name.
pub(super) fn network_of(key: &Key) -> Result<Name, Error> {
    Ok(format!("{NETWORK_PREFIX}{}", key.id().short()).parse()?)
}

/// What the certificates of one site, issued together, have in common.
pub(crate) struct Holder<'a> {
    pub site: &'a Name,
    pub site_key: Digest,
    pub issued: u64,
    pub expires: u64,
    pub voucher: &'a Voucher,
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
