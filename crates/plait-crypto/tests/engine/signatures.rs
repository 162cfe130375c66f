//! Handshakes' signatures, on a simulated card and on OpenSSL's own provider.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use plait_crypto::pool::Pool;
use plait_crypto::{Engine, Plan, Settings, Tuning};
use plait_simcard::{Behaviour, Card, Fault};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384, PKCS_ED25519, PKCS_RSA_SHA256};
use rustls::SignatureScheme::{self, *};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;
use tokio::task::JoinSet;

use crate::TIMEOUT;
use crate::card::{fixed, settings, with};

#[derive(Clone)]
struct Certificate {
    key: Arc<dyn SigningKey>,
    public: Vec<u8>,
}

impl Certificate {
    fn new(engine: &Engine, algorithm: &'static rcgen::SignatureAlgorithm) -> Self {
        let pair = KeyPair::generate_for(algorithm).unwrap();
        let key = engine.signing_key(&PrivateKeyDer::Pkcs8(pair.serialized_der().into())).unwrap();
        Self { key, public: pair.public_key_raw().to_vec() }
    }

    /// The signature must pass a TLS client's check.
    fn sign(&self, scheme: SignatureScheme) {
        let signature = self.key.choose_scheme(&[scheme]).unwrap().sign(b"a transcript").unwrap();
        let known = default_provider().signature_verification_algorithms.mapping;
        let (_, verifiers) = known.iter().find(|(name, _)| *name == scheme).unwrap();
        verifiers[0].verify_signature(&self.public, b"a transcript", &signature).unwrap();
    }
}

/// By the card, and by the CPU.
fn signatures(engine: &Engine) -> (u64, u64) {
    let mut usage = engine.usage();
    (usage.pop().unwrap().1.signatures, usage.iter().map(|(_, library)| library.signatures).sum())
}

/// Forty handshakes for one core.
fn flood(certificate: &Certificate) -> JoinSet<()> {
    let (pool, mut tasks) = (Pool::new(1), JoinSet::new());
    for certificate in vec![certificate.clone(); 40] {
        let signed = pool.spawn(move || certificate.sign(ECDSA_NISTP256_SHA256)).unwrap();
        tasks.spawn(async { signed.await.unwrap() });
    }
    tasks
}

fn forced() -> Tuning {
    Tuning { plan: Some(Plan::EVERYTHING), overflow: false, ..fixed() }
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_provider_signs_by_every_scheme_and_the_cpu_by_those_it_lacks() {
    let card = Card::install(Behaviour::default()).unwrap();
    for provider in [card.provider(), "default"] {
        let engine =
            Engine::with_tuning(&Settings { provider: Some(provider.into()), ..Settings::default() }, &forced())
                .unwrap();
        let rsa = Certificate::new(&engine, &PKCS_RSA_SHA256);
        for scheme in
            [RSA_PSS_SHA256, RSA_PSS_SHA384, RSA_PSS_SHA512, RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512]
        {
            rsa.sign(scheme);
        }
        Certificate::new(&engine, &PKCS_ECDSA_P256_SHA256).sign(ECDSA_NISTP256_SHA256);
        Certificate::new(&engine, &PKCS_ECDSA_P256_SHA256).sign(ECDSA_NISTP256_SHA256);
        Certificate::new(&engine, &PKCS_ECDSA_P384_SHA384).sign(ECDSA_NISTP384_SHA384);
        Certificate::new(&engine, &PKCS_ED25519).sign(ED25519);
        assert_eq!(signatures(&engine), (9, 1), "{provider}");
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_card_that_costs_more_than_the_signature_makes_none_though_the_cpu_is_busy() {
    let card = Card::install(Behaviour::default()).unwrap();
    let engine = Engine::with_tuning(&settings(&card), &Tuning { ciphers: Vec::new(), plan: None, ..fixed() }).unwrap();
    card.set(Behaviour { submit_ns: 2_000_000, ..Behaviour::default() }).unwrap();
    flood(&Certificate::new(&engine, &PKCS_ECDSA_P256_SHA256)).join_all().await;
    assert_eq!(signatures(&engine), (0, 40));
}

#[test]
#[ignore = "needs OpenSSL 3"]
fn a_bad_signature_never_leaves_and_the_card_signs_again_once_it_is_well() {
    for (fault, timeout) in
        [(Fault::CorruptText, TIMEOUT), (Fault::Error, TIMEOUT), (Fault::Hang, Duration::from_millis(200))]
    {
        let card = Card::install(Behaviour::default()).unwrap();
        let tuning = Tuning { retry_after: Duration::from_millis(1), timeout, ..forced() };
        let engine = Engine::with_tuning(&settings(&card), &tuning).unwrap();
        let certificate = Certificate::new(&engine, &PKCS_RSA_SHA256);
        let sign_until_on_card = || {
            let (before, start) = (signatures(&engine).0, Instant::now());
            while signatures(&engine).0 == before {
                assert!(start.elapsed() < TIMEOUT, "{fault:?}");
                thread::sleep(Duration::from_millis(2));
                certificate.sign(RSA_PSS_SHA256);
            }
        };
        sign_until_on_card();
        card.set(with(fault)).unwrap();
        let (on_card, on_cpu) = signatures(&engine);
        (0..3).for_each(|_| certificate.sign(RSA_PSS_SHA256));
        assert_eq!((signatures(&engine), engine.card().unwrap().counters.faults > 0), ((on_card, on_cpu + 3), true));
        card.set(Behaviour::default()).unwrap();
        sign_until_on_card();
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn one_core_has_many_signatures_in_flight() {
    let card = Card::install(Behaviour::default()).unwrap();
    let engine = Engine::with_tuning(&settings(&card), &forced()).unwrap();
    let certificate = Certificate::new(&engine, &PKCS_ECDSA_P256_SHA256);
    card.set(with(Fault::Hang)).unwrap();
    let (tasks, start) = (flood(&certificate), Instant::now());
    while engine.card().unwrap().counters.requests < 2 {
        assert!(start.elapsed() < TIMEOUT / 2);
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    card.set(Behaviour::default()).unwrap();
    tasks.join_all().await;
    assert_eq!(signatures(&engine), (40, 0));
}
