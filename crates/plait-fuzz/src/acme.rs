//! What an ACME CA answers, and the state that the proxy's broker is asked to store.

use plait_stream::proxy::acme::{Directory, Name, State, response};

pub fn acme(input: &[u8]) {
    for (is_head, has_ended) in [(false, false), (false, true), (true, false)] {
        match response::parse(input, is_head, has_ended) {
            Ok(Some(response)) => assert!(response.body().len() < input.len()),
            Ok(None) => assert!(!has_ended && input.len() <= response::MAX_LEN),
            Err(_) => {}
        }
    }
    if let Ok(state) = State::read(input)
        && let Ok(json) = state.encode()
    {
        assert!(State::read(&json[..]).unwrap() == state);
    }
    let text = String::from_utf8_lossy(input);
    drop(text.parse::<Name>());
    if let Ok(directory) = text.parse::<Directory>() {
        assert!(directory.as_str().starts_with("https://"));
    }
}

pub fn acme_seeds() -> Vec<Vec<u8>> {
    vec![
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}".into(),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n".into(),
        include_bytes!("../../plait-acme/tests/acme/samples/acme-v1.json").into(),
        b"https://[::1]:14000/dir?a=b".into(),
        b"WWW.example.com.".into(),
    ]
}
