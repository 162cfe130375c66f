use std::sync::atomic::Ordering;
use std::{fs, thread};

use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::SignatureScheme::*;
use rustls::sign::{CertifiedKey, SigningKey};

use crate::lab::{Lab, P256};

#[test]
#[ignore = "needs softhsm2 and openssl"]
fn openssl_accepts_every_kind_of_signature() {
    let lab = Lab::new();
    let pss = |hash| format!("-{hash} -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest");
    let rsa = vec![
        (RSA_PKCS1_SHA256, "-sha256".into()),
        (RSA_PKCS1_SHA384, "-sha384".into()),
        (RSA_PKCS1_SHA512, "-sha512".into()),
        (RSA_PSS_SHA256, pss("sha256")),
        (RSA_PSS_SHA384, pss("sha384")),
        (RSA_PSS_SHA512, pss("sha512")),
    ];
    fs::write(lab.path("message"), "hello").unwrap();
    for (id, kind, schemes) in [
        ("01", "rsa:2048", rsa),
        ("02", P256, vec![(ECDSA_NISTP256_SHA256, "-sha256".into())]),
        ("03", "ec -pkeyopt ec_paramgen_curve:P-384", vec![(ECDSA_NISTP384_SHA384, "-sha384".into())]),
        ("04", "ec -pkeyopt ec_paramgen_curve:P-521", vec![(ECDSA_NISTP521_SHA512, "-sha512".into())]),
    ] {
        let certificate = lab.add_key("key", id, kind);
        let key = lab.key(&format!("token=lab;id=%{id};type=private"), &certificate);
        lab.run("openssl x509 -in key.der -out ca.pem");
        lab.run("openssl x509 -in key.der -noout -pubkey -out public");
        for (scheme, options) in schemes {
            let signer = key.choose_scheme(&[ED25519, scheme]).unwrap();
            fs::write(lab.path("signature"), signer.sign(b"hello").unwrap()).unwrap();
            lab.run(&format!("openssl dgst {options} -verify public -signature signature message"));
        }
        assert!(key.choose_scheme(&[ED25519, RSA_PKCS1_SHA1]).is_none());

        let issuer = Issuer::from_ca_cert_der(&certificate.as_slice().into(), &key).unwrap();
        let leaf = CertificateParams::default().signed_by(&KeyPair::generate().unwrap(), &issuer).unwrap();
        fs::write(lab.path("leaf.pem"), leaf.pem()).unwrap();
        lab.run("openssl verify -CAfile ca.pem leaf.pem");
        CertifiedKey::new(vec![certificate.into()], std::sync::Arc::new(key)).keys_match().unwrap();
    }
}

/// One in 128 has a number that starts with a zero byte.
#[test]
#[ignore = "needs softhsm2 and openssl"]
fn threads_share_one_helper_and_each_gets_its_own_signature() {
    let lab = Lab::new();
    let key = lab.key("object=key", &lab.add_key("key", "01", P256));
    thread::scope(|scope| {
        for thread in 0..4 {
            let key = &key;
            scope.spawn(move || {
                for turn in 0..=255 {
                    let signature = key.sign_with(ECDSA_NISTP256_SHA256, &[thread, turn]).unwrap();
                    assert!(key.public().has_signed(ECDSA_NISTP256_SHA256, &[thread, turn], &signature));
                }
            });
        }
    });
    assert_eq!(lab.launches.load(Ordering::Relaxed), 1);
}
