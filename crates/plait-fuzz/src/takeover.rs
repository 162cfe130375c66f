//! What a process reads from the one that it takes over from.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use plait_control::node::handover::Note;
use plait_core::{
    Options, Tunnel,
    api::{
        Command, Features, PathConfig, PeerConfig,
        handover::{self, Annex, Reader},
    },
    io::{Io, SendErrors},
    policy::{access::AccessPolicy, route::PeerId},
    rx::{Pipeline, coalesce::Coalescer},
    tx::encode::Encoder,
};
use plait_crypto::Engine;

pub fn frame(input: &[u8]) {
    let Some((note, annex)) = read(input) else { return };
    if let Ok((_, json)) = note.encode(&annex, 0) {
        // Only a number that is too large for its field is written as something else.
        assert!(Note::decode(&json).is_ok() || matches!(note, Note::Traffic(_)));
    }
    if let Note::Traffic(traffic) = note {
        run(&traffic.tunnel, &annex);
    }
}

pub fn frame_seeds() -> Vec<Vec<u8>> {
    let site = include_bytes!("../../plait-control/tests/takeover-1/site.frame");
    vec![site.into(), include_bytes!("../../plait-control/tests/takeover-1/traffic.frame").into()]
}

fn read(input: &[u8]) -> Option<(Note, Annex)> {
    let (header, rest) = input.split_first_chunk()?;
    let [json, secrets, ..] = Note::lengths(header).ok()?;
    let (json, rest) = rest.split_at_checked(json)?;
    let (secrets, bytes) = rest.split_at_checked(secrets)?;
    Some((Note::decode(json).ok()?, Annex { secrets: secrets.to_vec().into(), bytes: bytes.into() }))
}

/// Imports the state into a tunnel like the sample's, and runs that for a while.
fn run(state: &handover::Tunnel, annex: &Annex) {
    let (mut now, peer) = (Instant::now(), PeerId(1));
    let options = Options { listen_port: None, offload: true, interface_mtu: 9000 };
    let mut tunnel = Tunnel::new(Engine::software(), options, 0, now);
    let path = PathConfig { name: "main".into(), endpoint: "192.0.2.0:7443".parse().ok(), ..Default::default() };
    let mut config = PeerConfig { name: "cloud".into(), dials: true, ..Default::default() };
    (config.paths, config.features) = (vec![path], Features::supported());
    let table = Arc::new(serde_json::from_str(r#"[{"name": "data"}]"#).unwrap());
    tunnel.handle_command(Command::SetAccess(Some(Arc::new(AccessPolicy::new(&[], &[])))), now);
    tunnel.handle_command(Command::SetPeer(peer, config), now);
    tunnel.handle_command(Command::SendWith { peer, table, keys: Vec::new() }, now);
    let mut reader = Reader::new(annex, now);
    if tunnel.import(state, &|name| (name == "cloud").then_some(peer), &mut reader, now).is_err() {
        return;
    }
    tunnel.import_queued(reader.bytes(state.queued).unwrap_or_default(), now);
    let mut pipeline = Pipeline::new(tunnel.shared().clone(), Coalescer::new(true, true), false);
    pipeline.adopt_held();
    let mut encoder = Encoder::default();
    for _ in 0..8 {
        while let Some(mut transmit) = tunnel.poll_transmit(now) {
            encoder.framed(&mut transmit.batch);
            tunnel.handle_io(Io::Sent(transmit, SendErrors::default()), now);
        }
        now += Duration::from_millis(200);
        pipeline.flush(now, &mut |_, _| ());
        tunnel.handle_timeout(now);
    }
    tunnel.snapshot(Default::default(), now);
}
