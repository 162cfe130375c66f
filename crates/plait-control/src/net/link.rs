//! A link's connection: dialling it, accepting it, and moving its messages.

use std::{io, sync::Arc, time::Duration};

use plait_core::framing::invalid;
use plait_pki::{Clock, Credentials, Tls, classical_key_exchange, no_server_name};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt, split},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, TlsStream};
use tokio_util::sync::CancellationToken;
use zeroize::Zeroizing;

use super::{
    Control, Phase, State,
    connect::{Connection, HANDSHAKE_TIMEOUT, classify, connect, describe, within},
    outbox::{Frame, Outbox},
};
use crate::{
    failure::{LinkFailure, LinkFailureKind},
    message::{ALPN_LINK, MAX_FIRST_MESSAGE, MAX_MESSAGE, Message, Text},
    node::{Attempt, Candidate, LinkId, NotLinked},
};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-plait-link";
/// How long a closed link has to get its last messages out.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

impl Control {
    pub(super) async fn dial(self, attempt: Attempt) {
        let credentials = self.with(|state, _| state.node.credentials().clone());
        let dialled = within(HANDSHAKE_TIMEOUT, async {
            let mut config = Tls::new(&credentials, Clock::System).dial(&attempt.site).map_err(io::Error::other)?;
            config.alpn_protocols = vec![ALPN_LINK.to_vec()];
            let socket = connect(&attempt.path, attempt.address, self.0.mark).await?;
            let mut tls = TlsConnector::from(Arc::new(config)).connect(no_server_name(), socket).await?.into();
            Ok((candidate(&mut tls, &credentials, Some(attempt.clone())).await?, tls))
        });
        let failure = match dialled.await {
            Ok((candidate, tls)) => match self.adopt(candidate, tls).await {
                Ok(()) => return,
                Err((why, _)) => LinkFailure::new(LinkFailureKind::Refused, why),
            },
            Err(error) => LinkFailure::new(classify(&error), describe(&error)),
        };
        self.with(|state, now| state.node.handle_dial_failure(&attempt, failure, now));
    }

    /// The listener says hello first, and the dialler answers on only one of the connections that it has raced.
    pub(super) async fn accept_link(&self, mut tls: Connection, credentials: &Credentials) -> io::Result<()> {
        // The authority lets a stranger through the handshake, so that it can join. A hello would tell it the release.
        if tls.get_ref().1.peer_certificates().is_none() {
            return Err(invalid("a link needs a certificate"));
        }
        self.with(|state, now| state.node.hello(now)).write(&mut tls).await?;
        let candidate = candidate(&mut tls, credentials, None).await?;
        let Err((why, mut tls)) = self.adopt(candidate, tls).await else { return Ok(()) };
        Message::Close { reason: Text(why.clone()), for_good: false }.write(&mut tls).await?;
        tls.shutdown().await?;
        // Closing with the dialler's next messages unread would reset the connection, and might lose the reason.
        _ = timeout(DRAIN_TIMEOUT, tokio::io::copy(&mut tls, &mut tokio::io::sink())).await;
        Err(invalid(why))
    }

    async fn adopt(&self, mut candidate: Candidate, mut tls: Connection) -> Result<(), (String, Box<Connection>)> {
        loop {
            match self.offer(candidate, tls) {
                Ok(()) => return Ok(()),
                Err((NotLinked::Refused(why), tls)) => return Err((why, tls)),
                Err((NotLinked::Waiting(waiting), open)) => (candidate, tls) = (*waiting, *open),
            }
            sleep(NotLinked::PAUSE).await;
        }
    }

    fn offer(&self, candidate: Candidate, tls: Connection) -> Result<(), (NotLinked, Box<Connection>)> {
        let admit = |state: &mut State, now| match *self.0.phase.borrow() {
            Phase::Retired => Err("another process has taken over".into()),
            _ => state.node.handle_link(candidate, now),
        };
        self.with(|state, now| match admit(state, now) {
            Ok(link) => {
                let ((frames, queue), closed) = (mpsc::unbounded_channel(), CancellationToken::new());

                state.links.insert(link, Outbox::new(frames, closed.clone()));
                self.0.links.spawn(self.clone().serve(link, tls, queue, closed));
                Ok(())
            }
            Err(why) => Err((why, Box::new(tls))),
        })
    }

    async fn serve(
        self,
        link: LinkId,
        tls: Connection,
        queue: mpsc::UnboundedReceiver<Frame>,
        closed: CancellationToken,
    ) {
        let (mut reader, mut writer) = split(tls);
        let read = async {
            let mut is_new = true;
            loop {
                self.0.plane.ready().await;
                self.unpaused().await;
                match Message::read(&mut reader, MAX_MESSAGE).await {
                    Ok(message) => self.dispatch(link, message),
                    Err(error) => return describe(&error),
                }
                // Only now is it sure that the peer knows this link's server names.
                if std::mem::take(&mut is_new) {
                    self.0.plane.renew_carriers(link.peer);
                }
            }
        };
        let write = async {
            // The reader goes on, since the peer's `Close` may explain the failed write.
            if let Err(error) = self.write(&mut writer, queue).await {
                tracing::debug!("cannot write to a link: {error}");
            }
            std::future::pending().await
        };
        let drained = async {
            closed.cancelled().await;
            sleep(DRAIN_TIMEOUT).await;
            "the peer does not read".to_owned()
        };
        let reason = tokio::select! { reason = read => reason, reason = write => reason, reason = drained => reason };
        self.with(|state, now| state.node.handle_closed(link, &reason, now));
    }

    async fn write(
        &self,
        to: &mut (impl AsyncWrite + Unpin),
        mut queue: mpsc::UnboundedReceiver<Frame>,
    ) -> io::Result<()> {
        while let Some(frame) = queue.recv().await {
            if frame.promises_keys {
                self.0.plane.sync().await;
            }
            to.write_all(&frame.bytes).await?;
            to.flush().await?;
        }
        to.shutdown().await
    }

    fn dispatch(&self, link: LinkId, message: Message) {
        self.with(|state, now| match message {
            Message::CallBack { .. } | Message::CallFailed { .. } | Message::Request { .. } | Message::Reply { .. } => {
                if state.node.link(link.peer) == Ok(link) {
                    self.handle_call(link, message, state);
                }
            }
            message => state.node.handle_message(link, message, now),
        });
    }
}

/// Waits for the other end's hello.
async fn candidate(tls: &mut Connection, credentials: &Credentials, attempt: Option<Attempt>) -> io::Result<Candidate> {
    let caller = credentials.identify(tls.get_ref().1.peer_certificates(), std::time::SystemTime::now());
    let caller = caller.map_err(|refusal| io::Error::new(io::ErrorKind::InvalidData, refusal))?;
    let Message::Hello(hello) = Message::read(tls, MAX_FIRST_MESSAGE).await? else {
        return Err(invalid("the peer did not say hello"));
    };
    let mut secret = Zeroizing::new([0; 32]);
    let exported = match tls {
        TlsStream::Client(tls) => tls.get_ref().1.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, None),
        TlsStream::Server(tls) => tls.get_ref().1.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, None),
    };
    exported.map_err(io::Error::other)?;
    let (socket, session) = tls.get_ref();
    let (remote, classical) = (socket.peer_addr()?.ip().to_canonical(), classical_key_exchange(session));
    let own = credentials.certificate().clone();
    Ok(Candidate { caller, own, hello, secret, attempt, remote, classical, challenge: None })
}
