//! What the control plane, the streams and the commands read. The seeds are the other crates' frozen samples.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use plait_control::{dns_answer, message::Message, proxy_answer, relay::Stream, zone::ZonedAddress};
use plait_core::{framing, policy::table::Table};
use plait_crypto::{
    Engine,
    sealed::{self, FileKey, Input, Options},
};
use plait_pki::{Certificate, SignedTable, Token, pem};
use plait_stream::{
    copy::{self, RelativePath},
    frame, http, open,
};
use tokio::runtime::{Builder, Runtime};

use crate::packets::{items, series};

pub fn control(input: &[u8]) {
    if let Ok(message) = Message::decode(input) {
        Message::decode(&message.encode()[4..]).expect("a message that was read can be written");
    }
    if let Some(zoned) = ZonedAddress::parse(&String::from_utf8_lossy(input)) {
        assert_eq!(ZonedAddress::parse(&zoned.to_string()), Some(zoned));
    }
    let (requires, body) = SignedTable::decode(input);
    assert_eq!(requires.0.is_empty(), body == input);
    if let Ok(table) = serde_json::from_slice::<Table>(body) {
        serde_json::from_value::<Table>(serde_json::to_value(table).unwrap())
            .expect("a table that was read can be written");
    }
    assert!(dns_answer(input, 0).is_none_or(|addresses| addresses.len() <= input.len()));
    assert!(proxy_answer(input).is_none_or(|answer| answer.is_ok() || !answer.unwrap_err().contains(char::is_control)));
}

pub fn control_seeds() -> Vec<Vec<u8>> {
    let messages = include_str!("../../plait-control/tests/messages-1.jsonl").lines();
    let hello = r#"{"type":"hello","release":"9","instance":1,"time_ms":1,"features":["port_ranges","teleport"]}"#;
    messages
        .chain(include_str!("../../plait-control/tests/messages-2.jsonl").lines())
        .chain(include_str!("../../plait-control/tests/messages-3.jsonl").lines())
        .chain([
            hello,
            // A name server's answer: a is 10.0.0.1.
            "\0\0\x01\0\0\x01\0\x01\0\0\0\0\x01a\0\0\x01\0\x01\x01a\0\0\x01\0\x01\0\0\0\0\0\x04\x0a\0\0\x01",
            "[fe80::1%wan0]:7443",
            "requires teleport\n[{\"name\":\"data\"}]",
            crate::packets::TABLE,
            "HTTP/1.1 403 Forbidden\r\nVia: proxy\r\n\r\n",
        ])
        .map(Vec::from)
        .collect()
}

/// Each item is a segment of a direct link's control connection.
pub fn relay(input: &[u8]) {
    let (mut stream, mut now, mut read) = (Stream::new(7), Instant::now(), 0);
    for item in items(input) {
        stream.write(item);
        read += stream.handle_segment(item).len();
        now += Duration::from_millis(100);
        stream.handle_timeout(now);
        let segments = std::iter::from_fn(|| stream.poll_segment(200, Duration::from_millis(150), now));
        assert!(segments.take(1000).filter(|segment| segment.len() <= 200).count() < 1000);
    }
    assert!(read <= input.len() && stream.backlog() <= input.len());
}

pub fn relay_seeds() -> Vec<Vec<u8>> {
    let mut other = Stream::new(7);
    other.write(&[22; 300]);
    vec![series(std::iter::from_fn(|| other.poll_segment(100, Duration::ZERO, Instant::now())))]
}

pub fn identity(input: &[u8]) {
    if let Ok(token) = String::from_utf8_lossy(input).parse::<Token>() {
        token.reveal().parse::<Token>().expect("a token that was read can be written");
    }
    let text = String::from_utf8_lossy(input);
    if let Ok(certificates) = pem::certificates(&text) {
        assert_eq!(certificates.len(), text.matches("-----BEGIN").count(), "no block is skipped");
    }
    if let Ok(certificate) = Certificate::from_der(input) {
        assert!(
            certificate.expires().duration_since(certificate.issued()).unwrap_or_default() <= certificate.lifetime()
        );
    }
}

pub fn identity_seeds() -> Vec<Vec<u8>> {
    let grant: serde_json::Value =
        serde_json::from_str(include_str!("../../plait-pki/tests/samples/v1/grant.json")).unwrap();
    let certificates =
        [&grant["site"], &grant["channels"][0]].map(|text| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap());
    let texts = [
        include_str!("../../plait-pki/tests/samples/v1/token.txt"),
        include_str!("../../plait-pki/tests/samples/directory/token.txt"),
        include_str!("../../plait-pki/tests/samples/v1/office/trust.pem"),
    ];
    certificates.into_iter().chain(texts.map(Vec::from)).collect()
}

pub fn stream(input: &[u8]) {
    copy::decode(input);
    http::Request::parse(input);
    drop(framing::decode::<plait::Request>(input));
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    let mut unread = input;
    if RUNTIME.block_on(frame::receive::<open::Purpose>(&mut unread, Duration::MAX)).is_ok() {
        let length = u32::from_be_bytes(*input.first_chunk().unwrap());
        assert_eq!(unread, &input[8 + length as usize..], "what follows a message is the stream's");
    }
    drop((serde_json::from_slice::<open::Purpose>(input), serde_json::from_slice::<open::Refusal>(input)));
    for name in RelativePath::parse(input).iter().flat_map(RelativePath::names) {
        assert!(!matches!(name.as_bytes(), b"" | b"." | b"..") && !name.as_bytes().contains(&b'/'));
    }
}

pub fn stream_seeds() -> Vec<Vec<u8>> {
    let headers =
        include_str!("../../plait-stream/tests/stream/samples/copy-v1.txt").lines().filter_map(|line| line.get(2..));
    headers
        .chain(["GET /metrics HTTP/1.1\r\nAccept: text/plain\r\n\r\n", r#"{"share":"backups"}"#, "a/b/c"])
        .chain([
            "\0\0\0\x0d\0\0\0\0{\"share\":\"a\"}and more",
            r#"{"command":"explain","protocol":6,"source":"10.0.0.1","destination":"[fd00::1]:22"}"#,
            r#"{"command":"unguard","network":"10.0.0.0/8"}"#,
        ])
        .map(Vec::from)
        .collect()
}

const KEY: &str = "aes-128-gcm:000102030405060708090a0b0c0d0e0f\n";
const SEALED: &[u8] = include_bytes!("../../plait-crypto/tests/engine/samples/aes-128-gcm.sealed");

pub fn sealed(mut input: &[u8]) {
    drop((FileKey::from_file(input), FileKey::is_in(input)));
    let (is_genuine, options) = (input == SEALED, Options { workers: Some(1), ..Options::default() });
    let opened =
        sealed::open(&Engine::software(), &KEY.parse().unwrap(), Input::Stream(&mut input), &mut Vec::new(), &options);
    assert_eq!(opened.is_ok(), is_genuine);
}

pub fn sealed_seeds() -> Vec<Vec<u8>> {
    vec![SEALED.into(), KEY.into()]
}
