//! Client certificates against revocation lists.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use plait_stream::http::Monitored;
use plait_stream::proxy::Proxy;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType, IsCa, KeyIdMethod,
    KeyPair, RevokedCertParams, date_time_ymd,
};
use rustls::{ClientConfig, RootCertStore, version};
use rustls_pki_types::PrivateKeyDer;

use super::{Web, counted, finish};

type Authority = CertifiedIssuer<'static, KeyPair>;

const HOUR: Duration = Duration::from_secs(3600);

fn params(name: &str, serial: u64) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.serial_number, params.use_authority_key_identifier_extension) = (Some(serial.into()), true);
    params
}

fn authority(name: &str, serial: u64, parent: Option<&Authority>) -> Authority {
    let (mut params, key) = (params(name, serial), KeyPair::generate().unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    match parent {
        Some(parent) => CertifiedIssuer::signed_by(params, key, parent).unwrap(),
        None => CertifiedIssuer::self_signed(params, key).unwrap(),
    }
}

fn list(issuer: &Authority, serials: &[u64], expires: SystemTime) -> String {
    let this_update = date_time_ymd(2020, 1, 1);
    let revoke = |&serial: &u64| RevokedCertParams {
        serial_number: serial.into(),
        revocation_time: this_update,
        reason_code: None,
        invalidity_date: None,
    };
    let params = CertificateRevocationListParams {
        this_update,
        next_update: expires.into(),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: serials.iter().map(revoke).collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    params.signed_by(issuer).unwrap().pem().unwrap()
}

impl Web {
    fn start_with(&mut self, trusted: &[&Authority], lists: &[String]) -> Proxy {
        self.table.client_ca = Some(self.save("ca", &trusted.iter().map(|ca| ca.pem()).collect::<String>()));
        self.table.client_crl = Some(self.save("crl", &lists.concat()));
        self.start()
    }

    /// A client with a new certificate from `issuer`, which also sends `chain`.
    fn client_from(&self, issuer: &Authority, serial: u64, chain: &[&Authority]) -> ClientConfig {
        let key = KeyPair::generate().unwrap();
        let mut certificates = vec![params("laptop", serial).signed_by(&key, issuer).unwrap().der().clone()];
        certificates.extend(chain.iter().map(|authority| authority.der().clone()));
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let builder = builder.with_protocol_versions(&[&version::TLS13]).unwrap().with_root_certificates(roots);
        builder.with_client_auth_cert(certificates, PrivateKeyDer::try_from(key.serialize_der()).unwrap()).unwrap()
    }

    async fn serves(&self, proxy: &Proxy, client: &ClientConfig) -> bool {
        let exchange = async { finish(&mut self.connect(proxy, "a.test", client).await?, b"hello").await };
        exchange.await.is_ok_and(|answer| answer == b"hello")
    }
}

#[tokio::test]
async fn every_list_of_an_issuer_counts_in_any_order() {
    let (mut web, now) = (Web::new().await, SystemTime::now());
    // One name with two keys, and an authority with no list.
    let [old_key, new_key, unlisted] = ["staff", "staff", "guests"].map(|name| authority(name, 100, None));
    let mut lists = [
        list(&old_key, &[1], now - HOUR),
        list(&old_key, &[2], now + HOUR),
        list(&old_key, &[200], now + HOUR),
        list(&new_key, &[4], now + HOUR),
    ];
    for _ in 0..2 {
        let proxy = web.start_with(&[&old_key, &new_key, &unlisted], &lists);
        for (issuer, serial, served) in [
            (&old_key, 1, false),
            (&old_key, 2, false),
            (&old_key, 200, false),
            (&old_key, 4, true),
            (&new_key, 4, false),
            (&new_key, 1, true),
            (&unlisted, 5, false),
        ] {
            assert_eq!(web.serves(&proxy, &web.client_from(issuer, serial, &[])).await, served, "{serial}");
        }
        assert_eq!(proxy.monitored().health().await, Ok(()));
        lists.reverse();
    }
}

#[tokio::test]
async fn a_revoked_authority_admits_nobody() {
    let (mut web, now) = (Web::new().await, SystemTime::now());
    let root = authority("root", 100, None);
    let branch = authority("branch", 7, Some(&root));
    for (roots_list, served) in [
        (list(&root, &[8], now + HOUR), true),
        (list(&root, &[7], now + HOUR), false),
        (list(&root, &[], now - HOUR), false),
    ] {
        let proxy = web.start_with(&[&root], &[roots_list, list(&branch, &[], now + HOUR)]);
        assert_eq!(web.serves(&proxy, &web.client_from(&branch, 1, &[&branch])).await, served);
    }
    let proxy = web.start_with(&[&root, &branch], &[list(&root, &[7], now + HOUR), list(&branch, &[], now + HOUR)]);
    assert!(!web.serves(&proxy, &web.client_from(&branch, 1, &[])).await);
}

#[tokio::test]
async fn an_expired_list_admits_nobody_and_shows_as_unhealthy() {
    let (mut web, issuer) = (Web::new().await, authority("staff", 100, None));
    let proxy = web.start_with(&[&issuer], &[list(&issuer, &[], SystemTime::UNIX_EPOCH + 450_000 * HOUR)]);
    assert!(!web.serves(&proxy, &web.client_from(&issuer, 1, &[])).await);
    assert!(proxy.monitored().health().await.unwrap_err().contains("crl has expired"));
    assert_eq!(counted(&proxy, "crl_expiry_timestamp_seconds", "").await, 450_000 * 3600);
}

#[tokio::test]
async fn a_session_does_not_outlive_its_list() {
    let (mut web, issuer) = (Web::new().await, authority("staff", 100, None));
    let client = web.client_from(&issuer, 1, &[]);
    let expires = SystemTime::now() + Duration::from_secs(4);
    let proxy = web.start_with(&[&issuer], &[list(&issuer, &[], expires)]);
    assert!(web.serves(&proxy, &client).await && web.serves(&proxy, &client).await);
    assert_eq!(counted(&proxy, "handshakes_total", "resumed").await, 1);
    tokio::time::sleep(expires.duration_since(SystemTime::now()).unwrap_or_default()).await;
    assert!(!web.serves(&proxy, &client).await);
}
