//! A direct link's control connection: TLS from end to end, so that the hub that relays it can neither read nor forge it.

use std::{
    io::{Read, Write},
    sync::Arc,
};

use plait_core::framing;
use plait_pki::{Caller, Certificate, classical_key_exchange, explain, no_server_name};
use rustls::{ClientConnection, Connection, ServerConnection};
use zeroize::Zeroizing;

use super::{io::Candidate, local::LocalSite};
use crate::{
    failure::{LinkFailure, LinkFailureKind},
    message::{ALPN_DIRECT, Hello, MAX_FIRST_MESSAGE, MAX_MESSAGE, Message},
    relay::Stream,
};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-plait-direct";

pub(super) struct Session {
    pub stream: Stream,
    tls: Connection,
    own: Certificate,
    /// What has arrived of the next messages.
    unread: Vec<u8>,
}

impl Session {
    /// The site that `leads` is the TLS client.
    pub fn new(id: u32, peer: &str, leads: bool, site: &LocalSite) -> Result<Self, plait_pki::Error> {
        let mut tls: Connection = if leads {
            let mut config = site.tls().dial(peer)?;
            config.alpn_protocols = vec![ALPN_DIRECT.to_vec()];
            ClientConnection::new(Arc::new(config), no_server_name())?.into()
        } else {
            let mut config = site.tls().listen()?;
            config.alpn_protocols = vec![ALPN_DIRECT.to_vec()];
            ServerConnection::new(Arc::new(config))?.into()
        };
        tls.set_buffer_limit(None);
        let own = site.credentials().certificate().clone();
        let mut session = Self { stream: Stream::new(id), tls, own, unread: Vec::new() };
        // TLS holds it back until the handshake is done.
        session.send(&site.hello());
        Ok(session)
    }

    pub fn send(&mut self, message: &Message) {
        // With no limit on its buffer, it takes everything.
        _ = self.tls.writer().write_all(&message.encode());
        self.flush();
    }

    pub fn is_backed_up(&self) -> bool {
        self.stream.backlog() > 2 * MAX_MESSAGE
    }

    pub fn handle_segment(&mut self, segment: &[u8]) -> Result<(), LinkFailure> {
        let mut bytes = self.stream.handle_segment(segment);
        while !bytes.is_empty() && self.tls.read_tls(&mut bytes).map_err(broken)? > 0 {
            let processed = self.tls.process_new_packets();
            self.flush();
            processed.map_err(|error| LinkFailure::new(LinkFailureKind::Certificate, explain(&error)))?;
            // It ends with `WouldBlock`, and keeps what it has read.
            _ = self.tls.reader().read_to_end(&mut self.unread);
        }
        Ok(())
    }

    pub fn poll_message(&mut self, is_first: bool) -> Result<Option<Message>, LinkFailure> {
        let Some((length, rest)) = self.unread.split_first_chunk() else { return Ok(None) };
        let limit = if is_first { MAX_FIRST_MESSAGE } else { MAX_MESSAGE };
        let length = framing::check_length(u32::from_be_bytes(*length), limit).map_err(broken)?;
        let Some((json, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        let message = Message::decode(json).map_err(broken)?;
        self.unread = rest.into();
        Ok(Some(message))
    }

    /// The link that it makes, if the other end is `peer`, in good standing. It is thought to be at `remote`.
    pub fn candidate(
        &self,
        (peer, remote): (&str, std::net::IpAddr),
        hello: Hello,
        site: &LocalSite,
    ) -> Result<Candidate, LinkFailure> {
        let refuse = |why: &dyn ToString| LinkFailure::new(LinkFailureKind::Certificate, why.to_string());
        let caller = site.credentials().identify(self.tls.peer_certificates(), site.now.wall);
        let caller = caller.map_err(|refusal| refuse(&refusal))?;
        let is_peer = matches!(&caller, Caller::Member(member) if member.certificate().identity().site == *peer);
        if !is_peer || self.tls.alpn_protocol() != Some(ALPN_DIRECT) {
            return Err(refuse(&format!("the other end has no good certificate for {peer}")));
        }
        let mut secret = Zeroizing::new([0; 32]);
        self.tls.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, None).map_err(broken)?;
        let (own, classical) = (self.own.clone(), classical_key_exchange(&self.tls));
        Ok(Candidate { caller, own, hello, secret, attempt: None, remote, classical, challenge: None })
    }

    fn flush(&mut self) {
        let mut bytes = Vec::new();
        while self.tls.write_tls(&mut bytes).is_ok_and(|written| written > 0) {}
        self.stream.write(&bytes);
    }
}

fn broken(error: impl ToString) -> LinkFailure {
    LinkFailure::new(LinkFailureKind::Protocol, error)
}
