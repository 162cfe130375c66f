//! What names a key in a PKCS#11 token, what its helper is sent, and a certificate under a company's CA.

use base64::prelude::{BASE64_STANDARD, Engine};
use plait_pkcs11::{PublicKey, Uri, pin, wire};
use plait_pki::{Certificate, pem};

pub fn pkcs11(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(uri) = text.parse::<Uri>() {
        assert!(uri.module().is_absolute() && !uri.as_str().to_ascii_lowercase().contains("pin-value"));
        assert_eq!(uri.as_str().parse(), Ok(uri));
    }
    if let Ok(pin) = pin::parse(input) {
        assert!(!pin.is_empty() && !pin.contains(char::is_control));
    }
    if let Some(request) = wire::Request::decode(input) {
        assert_eq!(request.encode(), input);
    }
    drop((wire::decode_answer(input), PublicKey::of_certificate(input), Certificate::from_der(input)));
}

pub fn pkcs11_seeds() -> Vec<Vec<u8>> {
    let site: serde_json::Value =
        serde_json::from_str(include_str!("../../plait-pki/tests/samples/company/cloud/site.json")).unwrap();
    let mut seeds = pem::certificates(include_str!("../../plait-pki/tests/samples/company/cloud/trust.pem")).unwrap();
    seeds.extend([
        BASE64_STANDARD.decode(site["certificate"].as_str().unwrap()).unwrap(),
        b"pkcs11:token=a%20b;id=%01;slot-id=1;library-version=2.6?module-path=/p.so&pin-source=file:/pin".into(),
        "\u{feff}1234\r\n".into(),
        [&[4, 3][..], &[7; 64]].concat(),
    ]);
    seeds
}
