//! The messages as they travel.

use plait_control::message::{MAX_FIRST_MESSAGE, Message};
use serde_json::{Value, json};

/// One of each message of the first release, and then of what the directory and the mesh added. Never edit a line: every later
/// release must read them all.
const FROZEN: &str =
    concat!(include_str!("messages-1.jsonl"), include_str!("messages-2.jsonl"), include_str!("messages-3.jsonl"));

#[test]
fn earlier_releases_messages_are_read_and_written_unchanged() {
    for line in FROZEN.lines() {
        let message = Message::decode(line.as_bytes()).unwrap();
        let written: Value = serde_json::from_slice(&message.encode()[4..]).unwrap();
        assert_eq!(written, serde_json::from_str::<Value>(line).unwrap());
    }
}

#[test]
fn a_later_releases_fields_and_messages_are_ignored() {
    for line in FROZEN.lines() {
        let extended = line.replacen('{', r#"{"colour": ["red"], "#, 1);
        assert_eq!(
            Message::decode(extended.as_bytes()).unwrap().encode(),
            Message::decode(line.as_bytes()).unwrap().encode()
        );
    }
    assert!(matches!(Message::decode(br#"{"type": "weather", "rain": true}"#), Ok(Message::Unknown)));
}

#[test]
fn a_list_of_features_is_bounded() {
    let is_read = |features: Vec<String>| {
        let hello = json!({"type": "hello", "release": "9", "instance": 1, "time_ms": 1, "features": features});
        Message::decode(hello.to_string().as_bytes()).is_ok()
    };
    let numbers = |count: u32| (0..count).map(|number| format!("{number:063}")).collect();
    assert!(is_read(numbers(256)) && !is_read(numbers(257)));
    assert!(!is_read(vec!["a".repeat(64)]) && !is_read(vec!["a\u{1b}b".into()]));
}

#[test]
fn a_peers_words_cannot_steer_a_terminal() {
    let json = format!(r#"{{"type": "denied", "reason": "a\n\u001b[2Jb{}"}}"#, "c".repeat(1000));
    let Ok(Message::Denied { reason, .. }) = Message::decode(json.as_bytes()) else { panic!() };
    assert!(reason.0.starts_with("a[2Jbc") && reason.0.len() == 300);
}

#[tokio::test]
async fn a_frame_is_read_exactly_and_an_oversized_one_is_refused_unread() {
    let bytes = [Message::Redial.encode(), b"rest".to_vec()].concat();
    let mut reader = bytes.as_slice();
    assert!(matches!(Message::read(&mut reader, MAX_FIRST_MESSAGE).await, Ok(Message::Redial)));
    let refusal = Message::read(&mut reader, MAX_FIRST_MESSAGE).await.unwrap_err();
    assert!(refusal.to_string().contains("the limit is 65536"), "{refusal}");
    assert!(Message::read(&mut &bytes[..10], MAX_FIRST_MESSAGE).await.is_err());
}

#[test]
fn every_list_has_a_limit() {
    type Sample = fn(usize) -> Value;
    fn names(count: usize) -> Vec<String> {
        (0..count).map(|number| number.to_string()).collect()
    }
    fn reasons(count: usize) -> Value {
        names(count).into_iter().map(|name| (name, json!("why"))).collect()
    }
    let cases: [(usize, Sample); 17] = [
        (65_536, |n| json!({"type": "route_changes", "added": [], "removed": vec!["10.0.0.0/8"; n]})),
        (16, |n| json!({"type": "stance", "documents": Value::from_iter(names(n).into_iter().map(|kind| (kind, 1)))})),
        (8, |n| json!({"type": "paths", "paths": vec![json!({}); n]})),
        (256, |n| json!({"type": "paths", "paths": [{"channels": names(n)}]})),
        (255, |n| json!({"type": "paths", "paths": [{"channels": ["a".repeat(n)]}]})),
        (32, |n| json!({"type": "stance", "pending": names(n)})),
        (32, |n| json!({"type": "stance", "refused": reasons(n)})),
        (16, |n| json!({"type": "stance", "revocations": vec![1; n]})),
        (
            16,
            |n| json!({"type": "revocations", "documents": vec![json!({"number": 1, "payload": "", "signature": ""}); n]}),
        ),
        (65_536, |n| json!({"type": "routes", "routes": vec!["10.0.0.0/8"; n]})),
        (32, |n| json!({"type": "rekey", "channels": names(n)})),
        (32, |n| json!({"type": "offer", "table": 1, "channels": vec![json!({}); n]})),
        (256, |n| json!({"type": "answer", "channels": [{"spis": vec![256; n]}]})),
        (65_536 / 3, |n| json!({"type": "finish", "channels": [{"tls": "AAAA".repeat(n)}]})),
        (32, |n| json!({"type": "done", "failed": reasons(n)})),
        (255, |n| json!({"type": "call_back", "id": 1, "channel": "a".repeat(n), "path": "main"})),
        (63, |n| json!({"type": "request", "id": 1, "body": "a".repeat(n << 10)})),
    ];
    for (limit, sample) in cases {
        let decode = |count| Message::decode(sample(count).to_string().as_bytes());
        assert!(decode(limit).is_ok(), "{}", sample(1));
        assert!(decode(limit + 1).unwrap_err().to_string().contains("the limit is"), "{}", sample(1));
    }
}
