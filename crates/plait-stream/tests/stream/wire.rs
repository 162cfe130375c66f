//! The protocol as it was first released, and what each side makes of bad messages.

use std::sync::Arc;
use std::time::Duration;

use plait_stream::copy::{self, Access, Dial, Location, Options, Progress, RelativePath, Remote};
use plait_stream::open::{self, Purpose, Refusal};
use plait_stream::{Duplex, frame};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use crate::share::Share;

const SAMPLE: &str = include_str!("samples/copy-v1.txt");
const TIMEOUT: Duration = Duration::from_secs(60);

fn framed(header: &[u8]) -> Vec<u8> {
    [&(header.len() as u32).to_be_bytes(), &[0; 4], header].concat()
}

fn serve(share: &Share) -> (DuplexStream, tokio::task::JoinHandle<std::io::Result<()>>) {
    let (client, server) = duplex(65_536);
    (client, tokio::spawn(copy::serve(server, share.folder()(), Access { read: true, write: true })))
}

/// `None` if the server hangs up.
async fn exchange(client: &mut DuplexStream, request: &[u8]) -> Option<Value> {
    client.write_all(&framed(request)).await.ok()?;
    loop {
        let reply: Value = frame::receive(client, TIMEOUT).await.ok()?;
        if reply != json!({"id": 0, "response": "done"}) {
            return Some(reply);
        }
    }
}

#[tokio::test]
async fn version_1_of_the_copy_protocol_is_still_served() {
    let share = Share::new();
    let (mut client, _server) = serve(&share);
    for pair in SAMPLE.lines().collect::<Vec<_>>().chunks(2) {
        let expected: Value = serde_json::from_str(&pair[1][2..]).unwrap();
        assert_eq!(exchange(&mut client, &pair[0].as_bytes()[2..]).await.unwrap(), expected);
    }
    assert_eq!(share.names("share/a/b"), ["f", "g", "l\u{fffd}"]);
}

#[tokio::test]
async fn version_1_of_the_opening_is_still_spoken() {
    let (mut opener, mut other) = duplex(1000);
    other.write_all(&framed(br#"{"version":7,"refused":{"reason":"no","passing":true},"new":1}"#)).await.unwrap();
    let refusal = open::ask(&mut opener, &Purpose::Service("db".into()), b"early").await.unwrap_err();
    assert_eq!((refusal.to_string().as_str(), refusal.temporary), ("no", true));
    drop(opener);
    let mut sent = Vec::new();
    other.read_to_end(&mut sent).await.unwrap();
    assert_eq!(sent, [framed(br#"{"version":1,"open":{"service":"db"}}"#), b"early".to_vec()].concat());
}

#[tokio::test]
async fn an_overlong_or_unknown_opening_is_refused_at_once() {
    for bytes in [vec![0xff; 8], framed(br#"{"version":9,"open":{"teleport":1}}"#), framed(b"\xff")] {
        let (mut opener, mut other) = duplex(1000);
        opener.write_all(&bytes).await.unwrap();
        assert!(matches!(open::read_request::<Purpose>(&mut other).await, Err(Refusal { temporary: false, .. })));
    }
}

#[tokio::test]
async fn mutated_requests_are_answered_or_refused_and_stay_inside() {
    let (share, mut random) = (Share::new(), fastrand::Rng::with_seed(6));
    let requests: Vec<_> = SAMPLE.lines().step_by(2).map(|line| &line[2..]).collect();
    let values =
        ["18446744073709551615", "9223372036854775807", "262144", "-1", "\"..\"", "\"/\"", "\"\"", "[]", "null"];
    let (mut answered, mut refused) = (0, 0);
    for _ in 0..1500 {
        let mut request = random.choice(&requests).unwrap().as_bytes().to_vec();
        let starts: Vec<_> =
            (8..request.len()).filter(|&at| request[at - 1] == b':' && !b"{[".contains(&request[at])).collect();
        let start = *random.choice(&starts).unwrap();
        let end = start + request[start..].iter().position(|byte| b",}".contains(byte)).unwrap();
        match random.u8(..4) {
            0 => *random.choice(&mut request[8..]).unwrap() = random.u8(..),
            _ => drop(request.splice(start..end, random.choice(values).unwrap().bytes())),
        }
        let (mut client, server) = serve(&share);
        let reply = exchange(&mut client, &request).await;
        assert_eq!(reply.is_some(), copy::decode(&request), "{}", request.escape_ascii());
        *(if reply.is_some() { &mut answered } else { &mut refused }) += 1;
        drop(client);
        let _ = server.await.expect("the server panicked");
    }
    assert!(answered > 100 && refused > 100);
    assert_eq!(share.names(""), ["share"]);
}

#[tokio::test]
async fn a_download_refuses_a_listing_that_climbs_or_repeats_a_name() {
    let entry = |name: &str, kind: &str| json!({"name": name, "kind": kind, "mode": 493, "size": 0, "modified": [0, 0], "changed": [0, 0], "target": ".."});
    for entries in
        [vec![entry("..", "folder")], vec![entry("../escaped", "link")], vec![entry("a", "link"), entry("a", "folder")]]
    {
        let responses =
            [json!({"entry": entry("root", "folder")}), json!({"page": {"entries": entries, "more": false}})];
        let dial: Dial = Arc::new(move || {
            let ((client, mut server), responses) = (duplex(65_536), responses.clone());
            tokio::spawn(async move {
                for response in responses {
                    let call: Value = frame::receive(&mut server, TIMEOUT).await?;
                    frame::send(&mut server, &json!({"id": call["id"], "response": response})).await?;
                }
                server.read_u8().await
            });
            Box::pin(async { Ok(Box::new(client) as Box<dyn Duplex>) })
        });
        let (share, progress) = (Share::new(), Arc::new(Progress::new(|_| {})));
        let (remote, path) = (Remote::new(dial, TIMEOUT, progress.clone()), RelativePath::default());
        let source = Location::Remote { remote, site: "a".into(), share: "b".into(), path, ends_in_slash: false };
        let options = Options { recursive: true, ..Options::default() };
        assert!(copy::copy(&[source], &Location::Local(share.path("share")), &options, &progress).await.is_err());
        assert_eq!((share.names("").len(), share.names("share").len()), (1, 0));
    }
}
