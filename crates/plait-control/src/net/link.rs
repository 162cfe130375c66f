//! A link's connection: dialling it, accepting it, and moving its messages.

use std::{io, sync::Arc, time::Duration};

use plait_pki::{Clock, Credentials, no_server_name};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt, split},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, TlsStream};
use tokio_util::sync::{CancellationToken, DropGuard};
use zeroize::Zeroizing;

use super::{
    Control,
    connect::{HANDSHAKE_LIMIT, connect, describe, is_refusal, within},
};
use crate::{
    message::{ALPN_LINK, MAX_FIRST_MESSAGE, MAX_MESSAGE, Message, Text, invalid},
    node::{Attempt, Candidate, Failure, LinkId},
};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-plait-link";
/// The most bytes that may wait for a peer that does not read.
const MAX_BACKLOG: usize = 2 * MAX_MESSAGE;
/// How long a closed link has to get its last messages out.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

pub(super) type Tls = TlsStream<TcpStream>;

/// A link's queue of messages. Dropping it closes the link.
pub(super) struct Outbox {
    frames: mpsc::UnboundedSender<Frame>,
    room: Arc<Semaphore>,
    _open: DropGuard,
}

struct Frame {
    bytes: Vec<u8>,
    promises_keys: bool,
    _room: OwnedSemaphorePermit,
}

impl Outbox {
    /// False if the queue is full.
    pub fn push(&self, message: &Message) -> bool {
        let bytes = message.encode();
        let cost = u32::try_from(bytes.capacity() + size_of::<Frame>()).unwrap_or(u32::MAX);
        let room = self.room.clone().try_acquire_many_owned(cost);
        room.map(|_room| self.frames.send(Frame { bytes, promises_keys: message.promises_keys(), _room })).is_ok()
    }
}

impl Control {
    pub(super) async fn dial(self, attempt: Attempt) {
        let credentials = self.with(|state, _| state.node.credentials().clone());
        let dialled = within(HANDSHAKE_LIMIT, async {
            let mut config = credentials.tls(Clock::System).dial(&attempt.site).map_err(io::Error::other)?;
            config.alpn_protocols = vec![ALPN_LINK.to_vec()];
            let socket = connect(&attempt.way, attempt.address, self.0.mark).await?;
            let mut tls = TlsConnector::from(Arc::new(config)).connect(no_server_name(), socket).await?.into();
            Ok((candidate(&mut tls, &credentials, Some(attempt.clone())).await?, tls))
        });
        let failure = match dialled.await {
            Ok((candidate, tls)) => match self.adopt(candidate, tls) {
                Ok(()) => return,
                Err((why, _)) => Failure::Refused(why),
            },
            Err(error) if is_refusal(&error) => Failure::Refused(describe(&error)),
            Err(error) => Failure::Missed(describe(&error)),
        };
        self.with(|state, now| state.node.handle_dial_failure(&attempt, failure, now));
    }

    /// The listener says hello first, and the dialler answers on only one of the connections that it has raced.
    pub(super) async fn accept_link(&self, mut tls: Tls, credentials: &Credentials) -> io::Result<()> {
        self.with(|state, now| state.node.hello(now)).write(&mut tls).await?;
        let candidate = candidate(&mut tls, credentials, None).await?;
        let Err((why, mut tls)) = self.adopt(candidate, tls) else { return Ok(()) };
        Message::Close { reason: Text(why.clone()), for_good: false }.write(&mut tls).await?;
        tls.shutdown().await?;
        // Closing with the dialler's next messages unread would reset the connection, and might lose the reason.
        _ = timeout(DRAIN_LIMIT, tokio::io::copy(&mut tls, &mut tokio::io::sink())).await;
        Err(invalid(why))
    }

    fn adopt(&self, candidate: Candidate, tls: Tls) -> Result<(), (String, Box<Tls>)> {
        self.with(|state, now| match state.node.handle_link(candidate, now) {
            Ok(link) => {
                let ((frames, queue), closed) = (mpsc::unbounded_channel(), CancellationToken::new());
                let room = Arc::new(Semaphore::new(MAX_BACKLOG));
                state.links.insert(link, Outbox { frames, room, _open: closed.clone().drop_guard() });
                self.0.links.spawn(self.clone().serve(link, tls, queue, closed));
                Ok(())
            }
            Err(why) => Err((why, Box::new(tls))),
        })
    }

    async fn serve(self, link: LinkId, tls: Tls, queue: mpsc::UnboundedReceiver<Frame>, closed: CancellationToken) {
        let (mut reader, mut writer) = split(tls);
        let read = async {
            loop {
                self.0.plane.ready().await;
                match Message::read(&mut reader, MAX_MESSAGE).await {
                    Ok(message) => self.hear(link, message),
                    Err(error) => return describe(&error),
                }
            }
        };
        let write = async {
            // The peer's last words may explain a failed write, and are worth reading first.
            if let Err(error) = self.write(&mut writer, queue).await {
                tracing::debug!("cannot write to a link: {error}");
            }
            std::future::pending().await
        };
        let drained = async {
            closed.cancelled().await;
            sleep(DRAIN_LIMIT).await;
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

    fn hear(&self, link: LinkId, message: Message) {
        self.with(|state, now| match message {
            Message::CallBack { .. } | Message::CallFailed { .. } | Message::Request { .. } | Message::Reply { .. } => {
                if state.node.link(link.peer) == Ok(link) {
                    self.hear_call(link, message, state);
                }
            }
            message => state.node.handle_message(link, message, now),
        });
    }
}

/// Waits for the other end's hello.
async fn candidate(tls: &mut Tls, credentials: &Credentials, attempt: Option<Attempt>) -> io::Result<Candidate> {
    let caller = credentials.identify(tls.get_ref().1.peer_certificates(), std::time::SystemTime::now());
    let caller = caller.map_err(|refusal| invalid(refusal.to_string()))?;
    let Message::Hello(hello) = Message::read(tls, MAX_FIRST_MESSAGE).await? else {
        return Err(invalid("the peer did not say hello"));
    };
    let mut secret = Zeroizing::new([0; 32]);
    let exported = match tls {
        TlsStream::Client(tls) => tls.get_ref().1.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, None),
        TlsStream::Server(tls) => tls.get_ref().1.export_keying_material(secret.as_mut_slice(), EXPORTER_LABEL, None),
    };
    exported.map_err(io::Error::other)?;
    Ok(Candidate { caller, own: credentials.certificate().clone(), hello, secret, attempt })
}
