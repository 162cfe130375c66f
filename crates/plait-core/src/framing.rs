//! JSON messages on a byte stream: after their length between sites, and one to a line on the control socket.

use std::io;

use serde::{Serialize, de::DeserializeOwned};

use crate::text::excerpt;

/// `JSON's length (4) | fields | JSON`, big-endian.
pub fn length_prefixed(message: &impl Serialize, fields: &[u8]) -> Vec<u8> {
    let json = encode(message);
    [&u32::try_from(json.len()).unwrap_or(u32::MAX).to_be_bytes(), fields, &json].concat()
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = encode(message);
    line.push(b'\n');
    line
}

/// Checks a length that a peer has announced, before anything is allocated for it.
pub fn check_length(length: u32, limit: usize) -> io::Result<usize> {
    if length as usize > limit {
        return Err(invalid(format!("a message of {length} bytes is too long; the limit is {limit}")));
    }
    Ok(length as usize)
}

pub fn decode<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json).map_err(|error| invalid(format!("a malformed message: {error}")))
}

/// A peer's breach of the protocol. `what` may quote the peer.
pub fn invalid(what: impl AsRef<str>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, excerpt(what.as_ref()))
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("messages have only text for keys")
}
