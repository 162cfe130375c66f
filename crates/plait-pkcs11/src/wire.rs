//! The packets between a [`crate::Key`] and its helper. Both are the same program, so there is no version.
//!
//! ```text
//! request:  TLS signature scheme (2 bytes), digest, refused PINs (32 bytes each)
//! answer:   kind (1 byte), then the signature, the refused PIN or the reason
//! ```

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Instant;

use plait_crypto::scheme::Scheme;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags};

use crate::error::{Error, unavailable};
use crate::pin::{MAX_REFUSED, RefusedPin};

/// Room for any request or signature. A longer reason is cut.
const MAX_PACKET: usize = 4096;

const SIGNATURE: u8 = b's';
const MISMATCH: u8 = b'm';
const WRONG_PIN: u8 = b'p';
const UNAVAILABLE: u8 = b'u';

#[derive(Debug)]
pub struct Request {
    pub(crate) scheme: Scheme,
    pub(crate) digest: Vec<u8>,
    pub(crate) refused: Vec<RefusedPin>,
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        let head = u16::from(self.scheme.name).to_be_bytes().into_iter().chain(self.digest.iter().copied());
        head.chain(self.refused.iter().flat_map(|pin| pin.0)).collect()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let (name, rest) = packet.split_first_chunk()?;
        let scheme = Scheme::named(u16::from_be_bytes(*name).into())?;
        let (digest, rest) = rest.split_at_checked(scheme.hash.algorithm().output_len())?;
        let (refused, []) = rest.as_chunks() else { return None };
        let refused: Vec<_> = refused.iter().copied().map(RefusedPin).collect();
        (refused.len() <= MAX_REFUSED).then(|| Self { scheme, digest: digest.to_vec(), refused })
    }
}

pub(crate) fn encode_answer(answer: &Result<Vec<u8>, Error>) -> Vec<u8> {
    match answer {
        Ok(signature) => [&[SIGNATURE], &signature[..]].concat(),
        Err(Error::Mismatch) => vec![MISMATCH],
        Err(Error::WrongPin(pin)) => [&[WRONG_PIN], &pin.0[..]].concat(),
        Err(other) => [&[UNAVAILABLE], other.to_string().as_bytes()].concat(),
    }
}

pub fn decode_answer(packet: &[u8]) -> Result<Vec<u8>, Error> {
    let garbled = || unavailable("the PKCS#11 helper's answer is garbled");
    match packet {
        [SIGNATURE, signature @ ..] => Ok(signature.to_vec()),
        [MISMATCH] => Err(Error::Mismatch),
        [WRONG_PIN, pin @ ..] => Err(pin.try_into().map_or_else(|_| garbled(), |pin| Error::WrongPin(RefusedPin(pin)))),
        [UNAVAILABLE, why @ ..] => Err(unavailable(String::from_utf8_lossy(why).replace(char::is_control, " "))),
        _ => Err(garbled()),
    }
}

/// Each side has one packet on its way at most, so this never has to wait.
pub(crate) fn send(socket: impl AsFd, packet: &[u8]) -> io::Result<()> {
    let packet = &packet[..packet.len().min(MAX_PACKET)];
    retry_on_intr(|| rustix::net::send(&socket, packet, SendFlags::NOSIGNAL | SendFlags::DONTWAIT))?;
    Ok(())
}

/// It is an error too if the other process has ended.
pub(crate) fn receive(socket: impl AsFd, deadline: Option<Instant>) -> io::Result<Vec<u8>> {
    let ready = retry_on_intr(|| {
        let left = deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], left.as_ref())
    })?;
    if ready == 0 {
        return Err(ErrorKind::TimedOut.into());
    }
    let mut packet = vec![0; MAX_PACKET];
    let (length, _) = retry_on_intr(|| rustix::net::recv(&socket, &mut packet[..], RecvFlags::empty()))?;
    packet.truncate(length);
    if packet.is_empty() { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(packet) }
}
