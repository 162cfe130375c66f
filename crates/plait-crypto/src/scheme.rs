//! The kinds of signature that a card or a token may be asked for.

use aws_lc_rs::digest::{self, SHA256, SHA384, SHA512};
use aws_lc_rs::signature::{self as aws, VerificationAlgorithm};
use rustls::SignatureScheme as Tls;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Pkcs1,
    Pss,
    Ecdsa,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub name: Tls,
    pub method: Method,
    pub hash: Hash,
    pub verifier: &'static dyn VerificationAlgorithm,
}

impl Scheme {
    pub fn named(name: Tls) -> Option<Self> {
        use {Hash::*, Method::*};
        let (method, hash, verifier): (_, _, &'static dyn VerificationAlgorithm) = match name {
            Tls::RSA_PKCS1_SHA256 => (Pkcs1, Sha256, &aws::RSA_PKCS1_2048_8192_SHA256),
            Tls::RSA_PKCS1_SHA384 => (Pkcs1, Sha384, &aws::RSA_PKCS1_2048_8192_SHA384),
            Tls::RSA_PKCS1_SHA512 => (Pkcs1, Sha512, &aws::RSA_PKCS1_2048_8192_SHA512),
            Tls::RSA_PSS_SHA256 => (Pss, Sha256, &aws::RSA_PSS_2048_8192_SHA256),
            Tls::RSA_PSS_SHA384 => (Pss, Sha384, &aws::RSA_PSS_2048_8192_SHA384),
            Tls::RSA_PSS_SHA512 => (Pss, Sha512, &aws::RSA_PSS_2048_8192_SHA512),
            Tls::ECDSA_NISTP256_SHA256 => (Ecdsa, Sha256, &aws::ECDSA_P256_SHA256_ASN1),
            Tls::ECDSA_NISTP384_SHA384 => (Ecdsa, Sha384, &aws::ECDSA_P384_SHA384_ASN1),
            Tls::ECDSA_NISTP521_SHA512 => (Ecdsa, Sha512, &aws::ECDSA_P521_SHA512_ASN1),
            _ => return None,
        };
        Some(Self { name, method, hash, verifier })
    }
}

impl Hash {
    pub fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha256 => &SHA256,
            Self::Sha384 => &SHA384,
            Self::Sha512 => &SHA512,
        }
    }
}
