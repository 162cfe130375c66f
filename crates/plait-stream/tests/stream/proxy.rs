mod engine;
mod revocation;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use plait_crypto::Engine;
use plait_stream::http::Monitored;
use plait_stream::proxy::{self, Access, Backend, CertificateFiles, Proxy, ProxyProtocol, Settings, TlsVersion};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SignatureAlgorithm};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::{ClientConfig, HandshakeKind, RootCertStore, SupportedProtocolVersion, version};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// An authority, and a table in front of an echo server.
struct Web {
    folder: TempDir,
    authority: CertifiedIssuer<'static, KeyPair>,
    table: Settings,
    engine: Engine,
}

impl Web {
    async fn new() -> Self {
        let echo = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let table = Settings::new(([127, 0, 0, 1], 0).into(), Backend::Address(echo.local_addr().unwrap()), Vec::new());
        tokio::spawn(async move {
            while let Ok((client, _)) = echo.accept().await {
                let (mut from, mut to) = client.into_split();
                tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
            }
        });
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let mut web = Self { folder: TempDir::new().unwrap(), authority, table, engine: Engine::software() };
        web.table.certs.push(web.issue("a.test", &rcgen::PKCS_ECDSA_P256_SHA256));
        web
    }

    /// One file with the authority, the key and then the certificate: the least convenient order.
    fn issue(&self, name: &str, algorithm: &'static SignatureAlgorithm) -> CertificateFiles {
        let (key, mut params) =
            (KeyPair::generate_for(algorithm).unwrap(), CertificateParams::new([name.into()]).unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        let certificate = params.signed_by(&key, &self.authority).unwrap();
        let text = [self.authority.pem(), key.serialize_pem(), certificate.pem()].concat().replace('\n', "\r\n");
        CertificateFiles { cert: self.save(&format!("{name} {algorithm:?}"), &text), key: None }
    }

    fn save(&self, name: &str, text: &str) -> PathBuf {
        let file = self.folder.path().join(name);
        std::fs::write(&file, text).unwrap();
        file
    }

    fn start(&self) -> Proxy {
        Proxy::start(std::slice::from_ref(&self.table), Access::default(), self.engine.clone()).unwrap()
    }

    fn client(&self, version: &'static SupportedProtocolVersion, identity: Option<&CertificateFiles>) -> ClientConfig {
        self.client_of(default_provider(), version, identity)
    }

    fn client_of(
        &self,
        provider: CryptoProvider,
        version: &'static SupportedProtocolVersion,
        identity: Option<&CertificateFiles>,
    ) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_protocol_versions(&[version]).unwrap().with_root_certificates(roots);
        let Some(files) = identity else { return builder.with_no_client_auth() };
        builder.with_client_auth_cert(vec![leaf(files)], PrivateKeyDer::from_pem_file(&files.cert).unwrap()).unwrap()
    }

    async fn plain(&self, proxy: &Proxy) -> TcpStream {
        TcpStream::connect(proxy.bound(self.table.listen).unwrap()).await.unwrap()
    }

    async fn connect(
        &self,
        proxy: &Proxy,
        name: &'static str,
        config: &ClientConfig,
    ) -> io::Result<TlsStream<TcpStream>> {
        TlsConnector::from(Arc::new(config.clone())).connect(name.try_into().unwrap(), self.plain(proxy).await).await
    }
}

fn leaf(files: &CertificateFiles) -> CertificateDer<'static> {
    CertificateDer::pem_file_iter(&files.cert).unwrap().last().unwrap().unwrap()
}

fn shown(stream: &TlsStream<TcpStream>) -> CertificateDer<'static> {
    stream.get_ref().1.peer_certificates().unwrap()[0].clone()
}

/// Sends `data`, closes its half, and reads the rest.
async fn finish(stream: &mut TlsStream<TcpStream>, data: &[u8]) -> io::Result<Vec<u8>> {
    let ((mut from, mut to), mut answer) = (tokio::io::split(stream), Vec::new());
    let send = async {
        to.write_all(data).await?;
        to.shutdown().await
    };
    tokio::try_join!(send, from.read_to_end(&mut answer))?;
    Ok(answer)
}

async fn counted(proxy: &Proxy, metric: &str, label: &str) -> u64 {
    let text = proxy.monitored().metrics().await;
    let line = text.lines().find(|line| line.starts_with(&format!("plait_proxy_{metric}")) && line.contains(label));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn both_versions_carry_data_negotiate_alpn_and_resume() {
    let mut web = Web::new().await;
    web.table.alpn = vec!["h2".into(), "http/1.1".into()];
    let data: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 251) as u8).collect();
    for (resumption, second) in [(true, HandshakeKind::Resumed), (false, HandshakeKind::Full)] {
        web.table.resumption = resumption;
        let proxy = web.start();
        for version in [&version::TLS12, &version::TLS13] {
            let mut config = web.client(version, None);
            config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
            assert!(finish(&mut web.connect(&proxy, "a.test", &config).await.unwrap(), &data).await.unwrap() == data);
            let again = web.connect(&proxy, "a.test", &config).await.unwrap();
            assert_eq!(
                (again.get_ref().1.handshake_kind(), again.get_ref().1.alpn_protocol()),
                (Some(second), Some(&b"h2"[..]))
            );
        }
        assert_eq!(counted(&proxy, "tx_bytes_total", "").await, 6_000_000);
    }
}

#[tokio::test]
async fn the_certificate_fits_the_name_and_the_clients_algorithms() {
    let mut web = Web::new().await;
    let ecdsa = &rcgen::PKCS_ECDSA_P256_SHA256;
    let more =
        [web.issue("*.b.test", ecdsa), web.issue("x.b.test", ecdsa), web.issue("a.test", &rcgen::PKCS_RSA_SHA256)];
    web.table.certs.extend(more);
    let (proxy, config) = (web.start(), web.client(&version::TLS13, None));
    for (name, index) in [("a.test", 0), ("Y.B.test", 1), ("x.b.test", 2)] {
        assert_eq!(shown(&web.connect(&proxy, name, &config).await.unwrap()), leaf(&web.table.certs[index]), "{name}");
    }
    let unknown = web.connect(&proxy, "y.x.b.test", &config).await.unwrap_err().to_string();
    assert!(unknown.contains("a.test"), "the default is shown: {unknown}");

    let mut provider = default_provider();
    provider.cipher_suites.retain(|suite| format!("{suite:?}").contains("ECDHE_RSA"));
    let rsa_only = web.client_of(provider, &version::TLS12, None);
    assert_eq!(shown(&web.connect(&proxy, "a.test", &rsa_only).await.unwrap()), leaf(&web.table.certs[3]));
}

#[tokio::test]
async fn p_384_serves_only_clients_that_have_nothing_cheaper() {
    let web = Web::new().await;
    let proxy = web.start();
    for (offered, chosen) in [
        (vec![SECP384R1, SECP256R1, X25519], X25519),
        (vec![SECP256R1, X25519], SECP256R1),
        (vec![SECP384R1], SECP384R1),
        (vec![X25519, X25519MLKEM768], X25519MLKEM768),
    ] {
        let config = web.client_of(CryptoProvider { kx_groups: offered, ..default_provider() }, &version::TLS13, None);
        let stream = web.connect(&proxy, "a.test", &config).await.unwrap();
        assert_eq!(stream.get_ref().1.negotiated_key_exchange_group().unwrap().name(), chosen.name());
    }
}

#[tokio::test]
async fn only_known_clients_pass_and_the_back_end_learns_their_name() {
    let (mut web, other) = (Web::new().await, Web::new().await);
    web.table.client_ca = Some(web.save("ca", &web.authority.pem()));
    (web.table.proxy_protocol, web.table.min_tls) = (Some(ProxyProtocol::V2Tls), TlsVersion::V1_3);
    let (proxy, known) = (web.start(), web.issue("laptop", &rcgen::PKCS_ED25519));
    let attempt = async |version, identity| {
        finish(&mut web.connect(&proxy, "a.test", &web.client(version, identity)).await?, b"").await
    };
    assert!(attempt(&version::TLS13, None).await.is_err());
    assert!(attempt(&version::TLS13, Some(&other.table.certs[0])).await.is_err());
    assert!(attempt(&version::TLS12, Some(&known)).await.is_err());
    let header = attempt(&version::TLS13, Some(&known)).await.unwrap();
    assert_eq!(usize::from(header[15]) + 16, header.len());
    let fields =
        b"\x02\0\x06a.test\x20\0\x31\x07\0\0\0\0\x21\0\x07TLSv1.3\x22\0\x06laptop\x23\0\x16TLS_AES_128_GCM_SHA256";
    assert_eq!(header[28..].escape_ascii().to_string(), fields.escape_ascii().to_string());
}

#[tokio::test]
async fn a_reload_keeps_connections_and_a_bad_one_changes_nothing() {
    let web = Web::new().await;
    let (mut proxy, tables) = (web.start(), std::slice::from_ref(&web.table));
    let connect = async |proxy: &Proxy| web.connect(proxy, "a.test", &web.client(&version::TLS13, None)).await.unwrap();
    let mut old = connect(&proxy).await;
    let renewed = leaf(&web.issue("a.test", &rcgen::PKCS_ECDSA_P256_SHA256));
    proxy.reload(tables).unwrap();
    std::fs::write(&web.table.certs[0].cert, "half written").unwrap();
    assert!(proxy.reload(tables).is_err());
    assert_eq!((shown(&connect(&proxy).await), counted(&proxy, "reload_ok", "").await), (renewed, 0));
    assert_eq!(finish(&mut old, b"still here").await.unwrap(), b"still here");
}

#[tokio::test]
async fn draining_refuses_new_clients_and_waits_for_the_old() {
    let web = Web::new().await;
    let proxy = web.start();
    let mut client = web.connect(&proxy, "a.test", &web.client(&version::TLS13, None)).await.unwrap();
    let (monitored, drained) = (proxy.monitored(), tokio::spawn(proxy.drain()));
    tokio::task::yield_now().await;
    assert!(monitored.health().await.is_err() && !drained.is_finished());
    assert_eq!(finish(&mut client, b"last").await.unwrap(), b"last");
    assert_eq!(drained.await.unwrap(), 0);
}

#[tokio::test]
async fn silent_clients_lose_their_place_under_the_limit() {
    let mut web = Web::new().await;
    web.table.max_connections = 1.try_into().unwrap();
    let mut proxy = web.start();
    let (silent, mut refused) = (web.plain(&proxy).await, web.plain(&proxy).await);
    assert!(refused.read_u8().await.is_err());
    assert_eq!(counted(&proxy, "failures_total", "\"limit").await, 1);
    drop(silent);

    web.table.max_connections = 10.try_into().unwrap();
    web.table.idle_timeout = Duration::from_millis(50);
    proxy.reload(std::slice::from_ref(&web.table)).unwrap();
    assert!(web.connect(&proxy, "a.test", &web.client(&version::TLS13, None)).await.unwrap().read_u8().await.is_err());
    assert_eq!(counted(&proxy, "failures_total", "idle_timeout").await, 1);

    web.table.handshake_timeout = Duration::from_millis(50);
    proxy.reload(std::slice::from_ref(&web.table)).unwrap();
    assert!(web.plain(&proxy).await.read_u8().await.is_err());
    assert_eq!(counted(&proxy, "failures_total", "handshake_timeout").await, 1);
}

#[tokio::test]
async fn one_source_cannot_take_the_last_places() {
    let mut web = Web::new().await;
    web.table.max_connections = 10.try_into().unwrap();
    let (proxy, config) = (web.start(), web.client(&version::TLS13, None));
    let mut held = Vec::new();
    for _ in 0..9 {
        held.push(web.connect(&proxy, "a.test", &config).await.unwrap());
    }
    assert!(web.connect(&proxy, "a.test", &config).await.is_err());
    assert_eq!(counted(&proxy, "failures_total", "source_limit").await, 1);

    let other = TcpSocket::new_v4().unwrap();
    other.bind(([127, 0, 0, 2], 0).into()).unwrap();
    let other = other.connect(proxy.bound(web.table.listen).unwrap()).await.unwrap();
    let mut other = TlsConnector::from(Arc::new(config)).connect("a.test".try_into().unwrap(), other).await.unwrap();
    assert_eq!(finish(&mut other, b"served").await.unwrap(), b"served");
}

#[tokio::test]
async fn health_follows_the_back_end() {
    let mut web = Web::new().await;
    let socket = web.folder.path().join("web");
    web.table.to = Backend::Unix(socket.clone());
    let proxy = web.start();
    assert!(web.connect(&proxy, "a.test", &web.client(&version::TLS13, None)).await.unwrap().read_u8().await.is_err());
    assert!(proxy.monitored().health().await.unwrap_err().contains("cannot reach the back end"));
    let _server = tokio::net::UnixListener::bind(socket).unwrap();
    assert_eq!(proxy.monitored().health().await, Ok(()));
}

#[tokio::test]
async fn a_chain_is_served_whole_or_its_fault_is_named() {
    let mut web = Web::new().await;
    let clean = std::fs::read_to_string(&web.table.certs[0].cert).unwrap();
    for text in [format!("\u{feff}{clean}"), format!(" {clean}"), clean.replace("-\r\n-", "--")] {
        web.table.certs[0].cert = web.save("chain", &text);
        let stream = web.connect(&web.start(), "a.test", &web.client(&version::TLS13, None)).await.unwrap();
        assert_eq!(stream.get_ref().1.peer_certificates().unwrap().len(), 2);
    }

    web.save("chain", &clean[1..]);
    let (mut proxy, tables) = (web.start(), std::slice::from_ref(&web.table));
    for outcome in [proxy::check(tables), proxy.reload(tables)] {
        assert!(outcome.unwrap_err().to_string().contains("chain: line 1 is part of a damaged block"));
    }
    web.table.certs[0].cert = "/dev/zero".into();
    assert_eq!(proxy::check(&[web.table]).unwrap_err().to_string(), "/dev/zero: it is larger than 16 MiB");
}

#[tokio::test]
async fn a_bad_file_is_named_with_its_fault() {
    let web = Web::new().await;
    let encrypted = "-----BEGIN ENCRYPTED PRIVATE KEY-----\nAAAA\n-----END ENCRYPTED PRIVATE KEY-----\n";
    for (key, cause) in [
        (KeyPair::generate().unwrap().serialize_pem(), "does not match the certificate"),
        (encrypted.to_owned(), "passphrase"),
        (web.authority.pem(), "no private key"),
    ] {
        let mut table = web.table.clone();
        table.certs[0].key = Some(proxy::KeySource::File(web.save("the.key", &key)));
        let error = proxy::check(&[table]).unwrap_err().to_string();
        assert!(error.contains("the.key") && error.contains(cause), "{error}");
    }
    let table = Settings { ciphers: vec!["RC4".into()], ..web.table.clone() };
    assert!(proxy::check(&[table]).unwrap_err().to_string().contains("TLS_AES_256_GCM_SHA384"));
    assert!(proxy::check(&[web.table.clone(), web.table.clone()]).is_err());
}
