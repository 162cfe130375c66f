//! The TLS proxy's files: PEM, and the revocation lists in it.

use std::sync::LazyLock;

use plait_stream::proxy::{RevocationVerifier, pem::parse};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, IsCa, KeyIdMethod, KeyPair,
    RevokedCertParams, date_time_ymd,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier, danger::ClientCertVerifier};
use rustls::{CertificateError, Error, RootCertStore};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, UnixTime};

/// A CA that has revoked its one client.
struct Revoking {
    authority: CertificateDer<'static>,
    client: CertificateDer<'static>,
    list: Vec<u8>,
    builder: ClientCertVerifierBuilder,
}

static CA: LazyLock<Revoking> = LazyLock::new(|| {
    let (mut ca, mut client) = (CertificateParams::default(), CertificateParams::default());
    (ca.is_ca, client.serial_number) = (IsCa::Ca(BasicConstraints::Unconstrained), Some(7.into()));
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    let client = client.signed_by(&KeyPair::generate().unwrap(), &ca).unwrap();
    let this_update = date_time_ymd(2020, 1, 1);
    let revoked = RevokedCertParams {
        serial_number: 7.into(),
        revocation_time: this_update,
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        this_update,
        next_update: date_time_ymd(3000, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: KeyIdMethod::Sha256,
    };
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().clone()).unwrap();
    Revoking {
        authority: ca.der().clone(),
        client: client.der().clone(),
        list: list.signed_by(&ca).unwrap().der().to_vec(),
        builder: WebPkiClientVerifier::builder_with_provider(roots.into(), default_provider().into()),
    }
});

pub fn pem(input: &[u8]) {
    drop((parse::<CertificateDer>(input), parse::<PrivateKeyDer>(input)));

    let verifier = RevocationVerifier::new(&CA.builder, std::slice::from_ref(&CA.authority), &[input.to_vec().into()]);
    let verdict = verifier.map(|verifier| verifier.verify_client_cert(&CA.client, &[], UnixTime::now()).err());
    assert!(verdict != Ok(None), "no change of a list lets in a client that it revokes");
    assert!(input != CA.list || verdict == Ok(Some(Error::InvalidCertificate(CertificateError::Revoked))));
}

pub fn pem_seeds() -> Vec<Vec<u8>> {
    let block = |label| format!("-----BEGIN {label}-----\r\nb25l\r\n-----END {label}-----");
    let text = format!("\u{feff}{}{}\n# {}", block("CERTIFICATE"), block("PRIVATE KEY"), block("PKCS7"));
    vec![text.into(), CA.list.clone()]
}
