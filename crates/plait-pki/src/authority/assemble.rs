//! Puts a certificate together under its issuer's exact name.
//!
//! rcgen keeps one value for each kind of attribute in a name, and so would turn `DC=corp, DC=example` into another
//! issuer. So it only drafts the certificate, and the name is copied in before the CA signs.

use plait_pkcs11::PublicKey;
use rcgen::{CertificateParams, Issuer, KeyIdMethod, PublicKeyData, SignatureAlgorithm, SigningKey};

use super::ca::Ca;
use crate::Error;
use crate::encoding::Bytes;
use crate::root::key_identifier;

/// Places in a TBSCertificate (RFC 5280, section 4.1).
const ALGORITHM: usize = 2;
const ISSUER: usize = 3;

pub(super) fn assemble(mut params: CertificateParams, key: &impl PublicKeyData, ca: &Ca) -> Result<Bytes, Error> {
    let (parsed, mut issuer) = (ca.root.parsed(), CertificateParams::default());
    if let Some(identifier) = key_identifier(&parsed) {
        issuer.key_identifier_method = KeyIdMethod::PreSpecified(identifier.to_vec());
        params.use_authority_key_identifier_extension = true;
    }
    let draft = params.signed_by(key, &Issuer::new(issuer, Unsigned(&ca.root.public_key)))?;
    let mut fields = split(&split(draft.der())[0]);
    fields[ISSUER] = parsed.subject().as_raw().to_vec();
    let body = join(&fields);
    let signature = ca.signer.sign(&ca.root.public_key, &body)?;
    let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, 8 * signature.len()));
    Ok(Bytes(join(&[body, fields.swap_remove(ALGORITHM), signature])))
}

fn split(sequence: &[u8]) -> Vec<Vec<u8>> {
    yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|item| item.read_der())).expect("rcgen writes DER")
}

fn join(items: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| writer.write_sequence(|all| items.iter().for_each(|item| all.next().write_der(item))))
}

struct Unsigned<'a>(&'a PublicKey);

impl PublicKeyData for Unsigned<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for Unsigned<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}
