//! The ways of signing that a card may be asked for.

use std::ffi::CStr;

use aws_lc_rs::digest::{self, SHA256, SHA384, SHA512};
use aws_lc_rs::signature::{self as verify, VerificationAlgorithm};
use rustls::SignatureScheme as Tls;

#[derive(Clone, Copy)]
pub(super) struct Scheme {
    pub name: Tls,
    pub padding: Option<Padding>,
    pub digest: &'static digest::Algorithm,
    /// OpenSSL's name for it.
    pub digest_name: &'static CStr,
    pub verification: &'static dyn VerificationAlgorithm,
}

/// RSA's. ECDSA has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Padding {
    Pkcs1,
    Pss,
}

impl Scheme {
    /// The most usual of each kind of key comes first.
    pub fn all() -> impl Iterator<Item = Self> {
        use Padding::{Pkcs1, Pss};
        let [sha256, sha384, sha512] = [(&SHA256, c"SHA256"), (&SHA384, c"SHA384"), (&SHA512, c"SHA512")];
        let scheme = |name, padding, (digest, digest_name), verification| Self {
            name,
            padding,
            digest,
            digest_name,
            verification,
        };
        [
            scheme(Tls::RSA_PSS_SHA256, Some(Pss), sha256, &verify::RSA_PSS_2048_8192_SHA256),
            scheme(Tls::RSA_PSS_SHA384, Some(Pss), sha384, &verify::RSA_PSS_2048_8192_SHA384),
            scheme(Tls::RSA_PSS_SHA512, Some(Pss), sha512, &verify::RSA_PSS_2048_8192_SHA512),
            scheme(Tls::RSA_PKCS1_SHA256, Some(Pkcs1), sha256, &verify::RSA_PKCS1_2048_8192_SHA256),
            scheme(Tls::RSA_PKCS1_SHA384, Some(Pkcs1), sha384, &verify::RSA_PKCS1_2048_8192_SHA384),
            scheme(Tls::RSA_PKCS1_SHA512, Some(Pkcs1), sha512, &verify::RSA_PKCS1_2048_8192_SHA512),
            scheme(Tls::ECDSA_NISTP256_SHA256, None, sha256, &verify::ECDSA_P256_SHA256_ASN1),
            scheme(Tls::ECDSA_NISTP384_SHA384, None, sha384, &verify::ECDSA_P384_SHA384_ASN1),
            scheme(Tls::ECDSA_NISTP521_SHA512, None, sha512, &verify::ECDSA_P521_SHA512_ASN1),
        ]
        .into_iter()
    }

    /// OpenSSL's name.
    pub fn algorithm(&self) -> &'static CStr {
        if self.padding.is_some() { c"RSA" } else { c"ECDSA" }
    }
}
