//! The proxy's handshakes and records on the engine: against rustls's client, and on a simulated card.

use std::time::Duration;

use futures_util::future::join_all;
use plait_crypto::{Concurrency, Engine, Plan, Tuning};
use plait_simcard::{Behaviour, Card, Fault};
use plait_stream::proxy::Proxy;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{ALL_CIPHER_SUITES, default_provider};
use rustls::{AlertDescription, ClientConfig, ClientConnection, ServerConfig, version};
use rustls_pki_types::PrivateKeyDer;
use rustls_pki_types::pem::PemObject;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Web, counted, finish, leaf};

/// Gives the card all that it has room for, so that nothing depends on the machine's load.
fn on_card(web: &mut Web, timeout: Duration) -> Card {
    let card = Card::install(Behaviour::default()).unwrap();
    let settings = plait_crypto::Settings { provider: Some(card.provider().into()), ..Default::default() };
    let concurrency = Some(Concurrency { threads: 1, depth: 64 });
    let tuning = Tuning { plan: Some(Plan::EVERYTHING), concurrency, timeout, ..Tuning::default() };
    web.engine = Engine::with_tuning(&settings, &tuning).unwrap();
    card
}

fn pattern(len: u32) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Returns the bytes that went each way.
async fn echo_by_every_suite(web: &Web, proxy: &Proxy) -> u64 {
    let data = pattern(300_000);
    for &suite in ALL_CIPHER_SUITES {
        let config =
            web.client_of(CryptoProvider { cipher_suites: vec![suite], ..default_provider() }, suite.version(), None);
        let mut client = web.connect(proxy, "a.test", &config).await.unwrap();
        // In the middle of what is read at once, where the records after it need the next key.
        for part in data[..50_000].chunks(10_000) {
            let tls = client.get_mut().1;
            std::io::Write::write_all(&mut tls.writer(), part).unwrap();
            assert_eq!(tls.refresh_traffic_keys().is_ok(), suite.tls13().is_some());
        }
        assert!(finish(&mut client, &data[50_000..]).await.unwrap() == data, "{suite:?}");
    }
    (ALL_CIPHER_SUITES.len() * data.len()) as u64
}

async fn with_rsa_too() -> Web {
    let mut web = Web::new().await;
    web.table.certs.push(web.issue("a.test", &rcgen::PKCS_RSA_SHA256));
    web
}

#[tokio::test]
async fn every_suite_carries_data_across_key_updates_and_is_counted() {
    let web = with_rsa_too().await;
    let proxy = web.start();
    let bytes = echo_by_every_suite(&web, &proxy).await;
    assert_eq!(counted(&proxy, "signatures_total", "backend=\"aws-lc\"").await, ALL_CIPHER_SUITES.len() as u64);
    for metric in ["sealed_bytes_total", "opened_bytes_total"] {
        assert!((bytes..bytes + 1000).contains(&counted(&proxy, metric, "backend=\"aws-lc\"").await), "{metric}");
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn a_card_does_the_same() {
    let mut web = with_rsa_too().await;
    let _card = on_card(&mut web, Duration::from_secs(60));
    let proxy = web.start();
    let bytes = echo_by_every_suite(&web, &proxy).await;
    assert_eq!(counted(&proxy, "signatures_total", "provider:").await, ALL_CIPHER_SUITES.len() as u64);
    for metric in ["sealed_bytes_total", "opened_bytes_total"] {
        assert!(counted(&proxy, metric, "provider:").await >= bytes, "{metric}");
    }
    assert_eq!(counted(&proxy, "card_faults_total", "provider:").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs OpenSSL 3"]
async fn a_card_that_fails_or_stalls_loses_no_connection() {
    let data = pattern(400_000);
    for fault in [Fault::Error, Fault::CorruptText, Fault::CorruptTag, Fault::Hang, Fault::Block] {
        let mut web = Web::new().await;
        let card = on_card(&mut web, Duration::from_millis(300));
        let proxy = web.start();
        card.set(Behaviour { fault: Some(fault), after: 20, ..Behaviour::default() }).unwrap();
        let client = async |number: usize| {
            let config = web.client([&version::TLS12, &version::TLS13][number % 2], None);
            finish(&mut web.connect(&proxy, "a.test", &config).await?, &data).await
        };
        for round in 0..2 {
            for echo in join_all((0..6).map(client)).await {
                assert!(echo.unwrap() == data, "{fault:?} in round {round}");
            }
        }
        assert!(counted(&proxy, "card_faults_total", "provider:").await > 0, "{fault:?}");
        card.set(Behaviour::default()).unwrap();
    }
}

#[tokio::test]
#[ignore = "needs OpenSSL 3"]
async fn an_open_connection_goes_on_while_handshakes_wait_for_their_signatures() {
    let mut web = Web::new().await;
    let card = on_card(&mut web, Duration::from_secs(60));
    let (proxy, config) = (web.start(), || web.client(&version::TLS13, None));
    let mut open = web.connect(&proxy, "a.test", &config()).await.unwrap();
    // Only the engine for signatures is slow.
    card.set(Behaviour { ecdsa_us: 30_000_000, ..Behaviour::default() }).unwrap();
    let (config, before) = (config(), web.engine.card().unwrap().counters.requests);
    let echo = async {
        while web.engine.card().unwrap().counters.requests == before {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        finish(&mut open, b"served").await.unwrap()
    };
    tokio::select! {
        _ = web.connect(&proxy, "a.test", &config) => panic!("the handshake ended first"),
        answer = echo => assert_eq!(answer, b"served"),
    }
}

#[tokio::test]
async fn a_handshake_may_come_in_small_records_and_a_byte_at_a_time() {
    let mut web = Web::new().await;
    web.table.client_ca = Some(web.save("ca", &web.authority.pem()));
    let (proxy, identity) = (web.start(), web.issue("laptop", &rcgen::PKCS_ECDSA_P256_SHA256));
    for version in [&version::TLS12, &version::TLS13] {
        let mut config = web.client(version, Some(&identity));
        config.max_fragment_size = Some(32);
        let ((ours, mut theirs), mut socket) = (tokio::io::duplex(1), web.plain(&proxy).await);
        socket.set_nodelay(true).unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional_with_sizes(&mut theirs, &mut socket, 1, 1).await });
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
        let mut client = connector.connect("a.test".try_into().unwrap(), ours).await.unwrap();
        client.write_all(b"slowly").await.unwrap();
        client.flush().await.unwrap();
        let mut echo = [0; 6];
        client.read_exact(&mut echo).await.unwrap();
        assert_eq!(&echo, b"slowly");
    }
}

#[tokio::test]
async fn a_hello_may_be_cut_into_records_anywhere() {
    let web = Web::new().await;
    let (proxy, kx_groups) = (web.start(), vec![rustls::crypto::aws_lc_rs::kx_group::X25519]);
    let config = web.client_of(CryptoProvider { kx_groups, ..default_provider() }, &version::TLS13, None);
    let mut record = Vec::new();
    ClientConnection::new(config.into(), "a.test".try_into().unwrap()).unwrap().write_tls(&mut record).unwrap();
    let hello = &record[5..];
    for cut in 1..hello.len() - 2 {
        let frame = |part: &[u8]| [&[22, 3, 1][..], &(part.len() as u16).to_be_bytes(), part].concat();
        let mut socket = web.plain(&proxy).await;
        socket.write_all(&[&hello[..cut], &hello[cut..cut + 2], &hello[cut + 2..]].map(frame).concat()).await.unwrap();
        assert_eq!(socket.read_u8().await.ok(), Some(22), "no ServerHello, with a cut at {cut}");
    }
}

/// Sends each flight in one piece, and so `data` with the last of the handshake. Returns its echo.
async fn exchange(web: &Web, mut tls: ClientConnection, data: &[u8; 5]) -> [u8; 5] {
    let proxy = web.start();
    std::io::Write::write_all(&mut tls.writer(), data).unwrap();
    let (mut socket, mut echo) = (web.plain(&proxy).await, [0; 5]);
    while std::io::Read::read(&mut tls.reader(), &mut echo).is_err() {
        let (mut flight, mut answer) = (Vec::new(), Vec::with_capacity(4096));
        while tls.wants_write() {
            tls.write_tls(&mut flight).unwrap();
        }
        socket.write_all(&flight).await.unwrap();
        assert_ne!(socket.read_buf(&mut answer).await.unwrap(), 0);
        tls.read_tls(&mut &answer[..]).unwrap();
        tls.process_new_packets().unwrap();
    }
    echo
}

#[tokio::test]
async fn data_that_comes_with_the_handshakes_last_record_is_kept() {
    let web = Web::new().await;
    let tls = ClientConnection::new(web.client(&version::TLS13, None).into(), "a.test".try_into().unwrap()).unwrap();
    assert_eq!(exchange(&web, tls, b"first").await, *b"first");
}

#[tokio::test]
async fn early_data_that_was_meant_for_an_earlier_server_is_skipped() {
    let web = Web::new().await;
    let file = &web.table.certs[0];
    let builder = ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let key = PrivateKeyDer::from_pem_file(&file.cert).unwrap();
    let mut earlier = builder.unwrap().with_no_client_auth().with_single_cert(vec![leaf(file)], key).unwrap();
    let mut config = web.client(&version::TLS13, None);
    (earlier.max_early_data_size, config.enable_early_data) = (16_384, true);
    let (config, (near, far)) = (std::sync::Arc::new(config), tokio::io::duplex(1 << 16));
    let serve =
        async { tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(earlier)).accept(far).await?.shutdown().await };
    let visit = async {
        let connector = tokio_rustls::TlsConnector::from(config.clone());
        connector.connect("a.test".try_into().unwrap(), near).await?.read_to_end(&mut Vec::new()).await
    };
    tokio::try_join!(serve, visit).unwrap();

    let mut tls = ClientConnection::new(config, "a.test".try_into().unwrap()).unwrap();
    for _ in 0..30 {
        std::io::Write::write_all(&mut tls.early_data().unwrap(), &[7; 300]).unwrap();
    }
    assert_eq!(exchange(&web, tls, b"later").await, *b"later");
}

#[tokio::test]
async fn a_client_that_is_refused_learns_why() {
    let mut web = Web::new().await;
    web.table.alpn = vec!["h2".into()];
    let proxy = web.start();
    let mut config: ClientConfig = web.client(&version::TLS13, None);
    config.alpn_protocols = vec![b"imap".to_vec()];
    let refusal = web.connect(&proxy, "a.test", &config).await.unwrap_err().downcast::<rustls::Error>().unwrap();
    assert_eq!(refusal, rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol));
}
