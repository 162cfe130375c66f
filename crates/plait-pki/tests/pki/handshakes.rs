use std::sync::Arc;

use plait_pki::{Caller, Store, Tls, classical_key_exchange, join_client};
use rustls::crypto::{CryptoProvider, aws_lc_rs::kx_group};
use rustls::version::TLS13;
use rustls::{ClientConfig, HandshakeKind, NamedGroup, ProtocolVersion, ServerConfig};

use crate::network::{DAY, Network, handshake};

#[test]
fn a_link_is_post_quantum_tls_1_3_that_shows_no_name_and_never_resumes() {
    let network = Network::new();
    let (cloud, office) = (network.cloud.load().unwrap(), network.admit("office").load().unwrap());
    let client = Arc::new(Tls::new(&office, network.clock()).dial("cloud").unwrap());
    let server = Arc::new(Tls::new(&cloud, network.clock()).listen().unwrap());
    for _ in 0..2 {
        let session = handshake(client.clone(), server.clone()).unwrap();
        assert_eq!(session.client.protocol_version(), Some(ProtocolVersion::TLSv1_3));
        assert_eq!(session.client.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519MLKEM768);
        assert_eq!(session.server.handshake_kind(), Some(HandshakeKind::Full));
        for name in ["cloud", "office", cloud.network()] {
            assert!(!session.wire.windows(name.len()).any(|window| window == name.as_bytes()), "{name}");
        }
        let caller = cloud.identify(session.server.peer_certificates(), network.now).unwrap();
        assert!(matches!(caller, Caller::Member(member) if *member.site() == *"office"));
    }
}

#[test]
fn only_the_expected_site_channel_and_network_pass_in_either_direction() {
    let (network, other) = (Network::new(), Network::new());
    let (office, north, foreign) = (network.admit("office"), network.admit("north"), other.admit("office"));
    let cloud = network.cloud.load().unwrap();
    let tls = || Tls::new(&cloud, network.clock());

    // Each impostor gets the real office's verifier, so that only its certificate differs.
    let configs = |store: &Store, channel: Option<&str>| -> (ClientConfig, ServerConfig) {
        let (real, shown) = (office.load().unwrap(), store.load().unwrap());
        let mut client = Tls::new(&real, network.clock()).channel_client("cloud", "ops").unwrap();
        let mut server = Tls::new(&real, network.clock()).channel_server("cloud", "ops").unwrap();
        let tls = || Tls::new(&shown, network.clock());
        let (as_client, as_server) = match channel {
            Some(channel) => (tls().channel_client("cloud", channel), tls().channel_server("cloud", channel)),
            None => (tls().dial("cloud"), tls().listen()),
        };
        client.client_auth_cert_resolver = as_client.unwrap().client_auth_cert_resolver;
        server.cert_resolver = as_server.unwrap().cert_resolver;
        (client, server)
    };
    for (store, channel, refusal) in [
        (&office, Some("ops"), None),
        (&office, Some("data"), Some("got one for channel data of site office")),
        (&office, None, Some("got one for site office")),
        (&north, Some("ops"), Some("got one for channel ops of site north")),
        (&foreign, Some("ops"), Some("another network")),
    ] {
        let (client, server) = configs(store, channel);
        let inbound = handshake(client, tls().channel_server("office", "ops").unwrap()).err();
        let outbound = handshake(tls().channel_client("office", "ops").unwrap(), server).err();
        for (failure, by_server) in [(inbound, true), (outbound, false)] {
            match (failure, refusal) {
                (None, None) => {}
                (Some(failure), Some(words)) => {
                    assert!(failure.by_server == by_server && failure.reason.contains(words), "{failure:?}");
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn a_link_takes_no_channels_certificate_and_no_other_site_or_network() {
    let (network, other) = (Network::new(), Network::new());
    let (office, north) = (network.admit("office"), network.admit("north"));
    network.link(&office, "north", &north).unwrap();
    assert!(network.link(&office, "cloud", &north).unwrap_err().reason.contains("got one for site north"));
    assert!(network.link(&office, "cloud", &other.cloud).unwrap_err().reason.contains("another network"));

    let (office, foreign) = (office.load().unwrap(), other.admit("office").load().unwrap());
    let listener = Arc::new(Tls::new(&network.cloud.load().unwrap(), network.clock()).listen().unwrap());
    for shown in [
        Tls::new(&office, network.clock()).channel_client("cloud", "ops"),
        Tls::new(&foreign, network.clock()).dial("cloud"),
    ] {
        let mut client = Tls::new(&office, network.clock()).dial("cloud").unwrap();
        client.client_auth_cert_resolver = shown.unwrap().client_auth_cert_resolver;
        assert!(handshake(client, listener.clone()).unwrap_err().by_server);
    }
}

#[test]
fn a_certificate_without_its_key_is_worthless() {
    let network = Network::new();
    let (cloud, office) = (network.cloud.load().unwrap(), network.admit("office").load().unwrap());
    let mut client = Tls::new(&office, network.clock()).dial("cloud").unwrap();
    let own = client.client_auth_cert_resolver.resolve(&[], &[]).unwrap();
    let stolen = network.admit("north").load().unwrap().certificate().der().clone();
    let forged = rustls::sign::CertifiedKey::new(vec![stolen], own.key.clone());
    client.client_auth_cert_resolver = Arc::new(rustls::sign::SingleCertAndKey::from(forged));
    assert!(handshake(client, Tls::new(&cloud, network.clock()).listen().unwrap()).unwrap_err().by_server);
}

#[test]
fn a_joining_site_talks_only_to_the_authority_that_its_token_names() {
    let (network, other) = (Network::new(), Network::new());
    let (north, token) = (network.admit("north"), network.invite("office", false).unwrap());
    let listen = |store: &Store| Tls::new(&store.load().unwrap(), network.clock()).listen().unwrap();
    let join = |server| handshake(join_client(&token, network.clock()).unwrap(), server);

    let session = join(listen(&network.cloud)).unwrap();
    let cloud = network.cloud.load().unwrap();
    assert!(matches!(cloud.identify(session.server.peer_certificates(), network.now), Ok(Caller::Stranger)));
    assert!(north.load().unwrap().identify(None, network.now).is_err());
    assert!(!join(listen(&other.cloud)).unwrap_err().by_server);

    // The CA's certificate is public, so a member and a stranger can both put it in their chains.
    let root = session.client.peer_certificates().unwrap()[1].clone();
    for (impostor, words) in [(&north, "got one for site north"), (&other.cloud, "another network")] {
        let client = Tls::new(&impostor.load().unwrap(), network.clock()).dial("cloud").unwrap();
        let own = client.client_auth_cert_resolver.resolve(&[], &[]).unwrap();
        let chain = rustls::sign::CertifiedKey::new(vec![own.cert[0].clone(), root.clone()], own.key.clone());
        let mut server = listen(&network.cloud);
        server.cert_resolver = Arc::new(rustls::sign::SingleCertAndKey::from(chain));
        let failure = join(server).unwrap_err();
        assert!(!failure.by_server && failure.reason.contains(words), "{failure:?}");
    }
}

#[test]
fn both_sides_can_say_why_a_site_was_refused() {
    let mut network = Network::new();
    let (office, north) = (network.admit("office"), network.admit("north"));
    network.revoke("north", None);
    let failure = network.link(&north, "cloud", &network.cloud).unwrap_err();
    assert!(failure.reason.contains("revoked") && failure.heard.contains("revoked"), "{failure:?}");

    network.pass(121 * DAY);
    let failure = network.link(&office, "cloud", &network.cloud).unwrap_err();
    assert!(failure.reason.contains("expired") && failure.heard.contains("expired"), "{failure:?}");
}

#[test]
fn a_classical_key_exchange_is_told_from_the_usual_one() {
    let network = Network::new();
    let (cloud, office) = (network.cloud.load().unwrap(), network.admit("office"));
    assert_eq!(classical_key_exchange(&network.link(&office, "cloud", &network.cloud).unwrap().server), None);

    let usual = Tls::new(&cloud, network.clock()).listen().unwrap();
    let provider =
        CryptoProvider { kx_groups: vec![kx_group::X25519], ..CryptoProvider::clone(usual.crypto_provider()) };
    let server = ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[&TLS13]).unwrap();
    let client = Tls::new(&office.load().unwrap(), network.clock()).dial("cloud").unwrap();
    let session = handshake(client, server.with_no_client_auth().with_cert_resolver(usual.cert_resolver)).unwrap();
    assert_eq!(classical_key_exchange(&session.client), Some(NamedGroup::X25519));
}
