//! The frames of a takeover, as the first release that could hand over wrote them. They are never edited.

use std::{sync::Arc, time::Instant};

use plait_control::node::handover::Note;
use plait_core::{
    Options, Tunnel,
    api::{
        Bind, Command, Features, PathConfig, PeerConfig,
        handover::{Annex, Reader, records},
    },
    policy::{access::AccessPolicy, route::PeerId},
    tx::encode::Encoder,
};
use plait_crypto::Engine;
use serde_json::Value;

const SITE: &[u8] = include_bytes!("takeover-1/site.frame");
const TRAFFIC: &[u8] = include_bytes!("takeover-1/traffic.frame");

fn split(frame: &[u8]) -> (&[u8], Annex) {
    let (header, rest) = frame.split_first_chunk().unwrap();
    let [json, secrets, ..] = Note::lengths(header).unwrap();
    (&rest[..json], Annex { secrets: rest[json..][..secrets].to_vec().into(), bytes: rest[json + secrets..].into() })
}

fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().all(|(key, part)| whole.get(key).is_some_and(|whole| contains(whole, part)))
        }
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(whole, part)| contains(whole, part))
        }
        _ => whole == part,
    }
}

#[test]
fn every_field_is_still_read_and_written_and_unknown_ones_are_ignored() {
    let notes = include_str!("takeover-1/notes.jsonl").lines().map(str::as_bytes);
    for json in notes.chain([split(SITE).0, split(TRAFFIC).0]) {
        let later = String::from_utf8_lossy(json).replace(r#""name":"#, r#""teleport":[1],"name":"#);
        let (_, written) = Note::decode(later.as_bytes()).unwrap().encode(&Annex::default(), 0).unwrap();
        assert!(
            contains(&serde_json::from_slice(&written).unwrap(), &serde_json::from_slice(json).unwrap()),
            "{later}"
        );
    }
}

#[test]
fn a_frame_past_the_limits_is_refused_by_its_header() {
    for word in 0..4 {
        let mut header = [0; 16];
        header[4 * word] = 0x40;
        assert!(Note::lengths(&header).is_err());
    }
}

#[test]
fn a_tunnel_goes_on_from_the_samples_keys_and_flows() {
    let ((json, annex), now, peer) = (split(TRAFFIC), Instant::now(), PeerId(7));
    let Note::Traffic(traffic) = Note::decode(json).unwrap() else { panic!("it is not the traffic") };
    let options = Options { listen_port: None, offload: true, interface_mtu: 9000 };
    let mut tunnel = Tunnel::new(Engine::software(), options, 0, now);
    let (endpoint, bind) = ("192.0.2.0:7443".parse().ok(), Some(Bind::Interface("main".into())));
    let mut config = PeerConfig { name: "cloud".into(), dials: true, ..Default::default() };
    config.paths = vec![PathConfig { name: "main".into(), endpoint, bind, ..Default::default() }];
    config.features = Features::supported();
    let table = Arc::new(serde_json::from_str(r#"[{"name": "data"}]"#).unwrap());
    tunnel.handle_command(Command::SetAccess(Some(Arc::new(AccessPolicy::new(&[], &[])))), now);
    tunnel.handle_command(Command::SetPeer(peer, config), now);
    tunnel.handle_command(Command::SendWith { peer, table, keys: Vec::new() }, now);

    let mut reader = Reader::new(&annex, now);
    let adopted = tunnel.import(&traffic.tunnel, &|_| Some(peer), &mut reader, now).unwrap();
    assert!(!adopted.is_empty());
    assert_eq!(tunnel.shared().firewall.flows(), 21);
    assert!(records(reader.bytes(traffic.tunnel.queued).unwrap()).count() > 1);
    let key = traffic.tunnel.peers[0].paths[0].lanes[0].sending.as_ref().unwrap();
    let sealed = Encoder::default().framed(&mut tunnel.poll_transmit(now).unwrap().batch).to_vec();
    assert_eq!(&sealed[2..10], [key.key.spi, key.packets as u32 + 1].map(u32::to_be_bytes).as_flattened());
}
