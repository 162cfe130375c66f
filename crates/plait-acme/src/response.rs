//! Reads one HTTP/1.1 response (RFC 9112).

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Response, StatusCode};
use httparse::Status::{Complete, Partial};

/// For the whole response. The largest that a CA has reason to send is a chain with a hundred long names.
pub const MAX_LEN: usize = 256 << 10;
const MAX_HEADERS: usize = 100;

const MALFORMED: &str = "the answer is not HTTP";

/// `None` while more bytes are needed. `is_head` tells of the request, and `has_ended` that the server has closed.
pub fn parse(received: &[u8], is_head: bool, has_ended: bool) -> Result<Option<Response<Vec<u8>>>, &'static str> {
    if received.len() > MAX_LEN {
        return Err("the answer is larger than 256 KiB");
    }
    match parse_whole(received, is_head, has_ended)? {
        None if has_ended => Err("the answer was cut short"),
        response => Ok(response),
    }
}

fn parse_whole(mut rest: &[u8], is_head: bool, has_ended: bool) -> Result<Option<Response<Vec<u8>>>, &'static str> {
    let mut response = loop {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        let Complete(length) = head.parse(rest).map_err(|_| MALFORMED)? else { return Ok(None) };
        rest = &rest[length..];
        let start = Response::builder().status(head.code.unwrap_or_default());
        let built = head.headers.iter().fold(start, |built, header| built.header(header.name, header.value));
        let response = built.body(Vec::new()).map_err(|_| MALFORMED)?;
        if !response.status().is_informational() {
            break response;
        }
    };
    // Section 6.3.
    let body = if is_head || matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        Some(Vec::new())
    } else if let Some(coding) = response.headers().get(TRANSFER_ENCODING) {
        if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") {
            return Err("the answer has an unknown transfer coding");
        }
        join_chunks(rest)?
    } else if let Some(length) = response.headers().get(CONTENT_LENGTH) {
        let length: usize = length.to_str().ok().and_then(|length| length.parse().ok()).ok_or(MALFORMED)?;
        rest.get(..length).map(<[u8]>::to_vec)
    } else {
        has_ended.then(|| rest.to_vec())
    };
    Ok(body.map(|body| {
        *response.body_mut() = body;
        response
    }))
}

/// Section 7.1. The connection is not used again, so trailers are not waited for.
fn join_chunks(mut rest: &[u8]) -> Result<Option<Vec<u8>>, &'static str> {
    let mut body = Vec::new();
    loop {
        let (start, length) = match httparse::parse_chunk_size(rest).map_err(|_| MALFORMED)? {
            Partial => return Ok(None),
            Complete((_, 0)) => return Ok(Some(body)),
            Complete((start, length)) => (start, usize::try_from(length).map_err(|_| MALFORMED)?),
        };
        let Some((chunk, after)) = rest[start..].split_at_checked(length) else { return Ok(None) };
        body.extend_from_slice(chunk);
        match after {
            [b'\r', b'\n', after @ ..] => rest = after,
            [] | [b'\r'] => return Ok(None),
            _ => return Err(MALFORMED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_given_once_it_is_whole_however_it_is_framed() {
        for text in [
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
            "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\n",
        ] {
            assert_eq!(parse(text.as_bytes(), false, false).unwrap().unwrap().body(), b"hello");
            for part in (0..text.len()).map(|length| &text.as_bytes()[..length]) {
                assert!(parse(part, false, false).unwrap().is_none() && parse(part, false, true).is_err());
            }
        }
        let unframed = b"HTTP/1.0 200 OK\r\n\r\nhello";
        assert!(parse(unframed, false, false).unwrap().is_none());
        assert_eq!(parse(unframed, false, true).unwrap().unwrap().body(), b"hello");
        let head = parse(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n", true, false);
        assert!(head.unwrap().unwrap().body().is_empty());
    }

    #[test]
    fn what_is_malformed_or_endless_is_refused() {
        for text in [
            "SSH-2.0-OpenSSH\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nhello",
            &format!("HTTP/1.1 200 OK\r\n\r\n{}", " ".repeat(MAX_LEN)),
        ] {
            assert!(parse(text.as_bytes(), false, false).is_err(), "{text:.60}");
        }
    }
}
