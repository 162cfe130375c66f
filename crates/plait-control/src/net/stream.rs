//! Connections under a channel's certificates, for streams and for the TCP fallback, and the requests that go with them.

use std::{io, sync::Arc, time::Duration};

use plait_core::{framing::invalid, policy::route::PeerId};
use plait_crypto::Cipher;
use plait_data::Carrier;
use plait_pki::{Certificate, Clock, Tls};
use rustls::{SupportedCipherSuite, crypto::aws_lc_rs::cipher_suite, pki_types::ServerName};
use serde_json::Value;
use tokio::{
    net::TcpStream,
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{StartHandshake, TlsConnector, TlsStream};

use super::{
    Control, Incoming, State,
    calls::{Answer, CarrierKey, PeerStream},
    connect::{Connection, HANDSHAKE_TIMEOUT, connect, within},
};
use crate::{
    failure::Unavailable,
    message::{ALPN_STREAM, MAX_FIRST_MESSAGE, Message, Opening, Purpose, Text},
    node::{Admission, Call, LinkId},
};

/// For this long a failure that may pass is tried again, which hides the replacement of a link.
const RETRY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The most calls of one peer's that this site works on at once.
const MAX_SERVING: usize = 1024;

const PATH_CHECK_INTERVAL: Duration = Duration::from_secs(2);

impl Control {
    /// Opens a stream on the channel's best path, by dialling or by asking the peer to call back.
    pub async fn open_stream(&self, peer: &str, channel: &str) -> Result<PeerStream, Unavailable> {
        let id = self.id(peer)?;
        self.call(id, || async {
            self.with(|state, _| state.node.admit(id, channel))?;
            let path = self.0.plane.active_paths(id, channel).await.into_iter().next();
            let path = path
                .ok_or_else(|| Unavailable::Temporary(format!("channel {channel} has no path to {peer} that is up")))?;
            if let Call::Ask(link) = self.with(|state, _| state.node.call(id, channel, &path))? {
                return match self.ask(link, |id| Message::CallBack { id, channel: channel.into(), path }).await? {
                    Answer::Stream(stream) if stream.channel == channel => Ok(*stream),
                    _ => Err(Unavailable::Temporary(format!("{peer} did not call back on channel {channel}"))),
                };
            }
            let (tls, admission) = self.dial_channel(id, channel, &path, Purpose::Stream).await?;
            Ok(self.stream(tls, admission, &path))
        })
        .await
    }

    /// Returns once the channel has moved from this path to another.
    pub async fn path_left(&self, peer: &str, channel: &str, path: &str) {
        loop {
            tokio::time::sleep(PATH_CHECK_INTERVAL).await;
            let Ok(id) = self.id(peer) else { continue };
            let active = self.0.plane.active_paths(id, channel).await;
            if !active.is_empty() && active.iter().all(|active| active != path) {
                return;
            }
        }
    }

    /// Puts a question to the peer's streams, over the link. The peer may get it twice.
    pub async fn request(&self, peer: &str, body: Value) -> Result<Value, Unavailable> {
        let id = self.id(peer)?;
        self.call(id, || async {
            let link = self.with(|state, _| state.node.link(id))?;
            match self.ask(link, |id| Message::Request { id, body: body.clone() }).await? {
                Answer::Reply(reply) => Ok(reply),
                _ => Err(Unavailable::Temporary(format!("{peer} gave no reply"))),
            }
        })
        .await
    }

    async fn call<T, F>(&self, peer: PeerId, attempt: impl Fn() -> F) -> Result<T, Unavailable>
    where
        F: Future<Output = Result<T, Unavailable>>,
    {
        let (turns, mut end) = (self.with(|state, _| state.calls.turns(peer)), None);
        loop {
            let turn = turns.acquire().await;
            let end = *end.get_or_insert_with(|| Instant::now() + RETRY_TIMEOUT);
            match attempt().await {
                Err(Unavailable::Temporary(_)) if Instant::now() < end => drop(turn),
                outcome => return outcome,
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    pub fn has_peer(&self, peer: &str) -> bool {
        self.id(peer).is_ok()
    }

    fn id(&self, peer: &str) -> Result<PeerId, Unavailable> {
        self.with(|state, _| state.node.id(peer))
            .ok_or_else(|| Unavailable::Permanent(format!("there is no peer {peer}")))
    }

    async fn ask(&self, link: LinkId, question: impl FnOnce(u64) -> Message) -> Result<Answer, Unavailable> {
        let (caller, answer) = oneshot::channel();
        self.with(|state, _| {
            let calls = &mut state.calls;
            calls.waiting.retain(|_, (_, caller)| !caller.is_closed());
            calls.last_id += 1;
            if state.links.contains_key(&link) {
                let id = calls.last_id;
                calls.waiting.insert(id, (link, caller));
                state.send(link, &question(id));
            }
        });
        match timeout(HANDSHAKE_TIMEOUT, answer).await {
            Ok(Ok(Answer::Failed(why))) => Err(Unavailable::Temporary(format!("the peer failed: {why}"))),
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => Err(Unavailable::Temporary("the link broke".into())),
            Err(_) => Err(Unavailable::Temporary("the peer does not answer".into())),
        }
    }

    pub(super) fn handle_call(&self, link: LinkId, message: Message, state: &mut State) {
        let (control, peer) = (self.clone(), link.peer);
        match message {
            Message::Reply { id, body } => state.calls.answer(peer, id, Answer::Reply(body)),
            Message::CallFailed { id, reason } => state.calls.answer(peer, id, Answer::Failed(reason.0)),
            Message::CallBack { id, channel, path } => self.serve_call(link, id, state, async move {
                let (tls, admission) = control.dial_channel(peer, &channel, &path, Purpose::CallBack(id)).await?;
                control.hand_over(Incoming::Stream(Box::new(control.stream(tls, admission, &path))))?;
                Ok(None)
            }),
            Message::Request { id, body } => {
                let peer = state.node.name(peer).unwrap_or_default().to_owned();
                self.serve_call(link, id, state, async move {
                    let (reply, body_of_reply) = oneshot::channel();
                    control.hand_over(Incoming::Request { peer, body, reply })?;
                    Ok(body_of_reply.await.ok().map(|body| Message::Reply { id, body }))
                });
            }
            _ => {}
        }
    }

    fn serve_call<F>(&self, link: LinkId, id: u64, state: &mut State, work: F)
    where
        F: Future<Output = Result<Option<Message>, Unavailable>> + Send + 'static,
    {
        let failed = move |why: String| Message::CallFailed { id, reason: Text(why) };
        let serving = state.calls.serving.entry(link.peer).or_default();
        if *serving >= MAX_SERVING {
            return state.send(link, &failed(format!("it has {MAX_SERVING} calls in hand")));
        }
        *serving += 1;
        let control = self.clone();
        tokio::spawn(async move {
            let answer = work.await.unwrap_or_else(|error| Some(failed(error.to_string())));
            control.with(|state, _| {
                state.calls.serving.entry(link.peer).and_modify(|serving| *serving -= 1);
                if let Some(answer) = answer {
                    state.send(link, &answer);
                }
            });
        });
    }

    pub(super) fn want_carrier(&self, peer: PeerId, path: String, channel: String) {
        let (control, key) = (self.clone(), CarrierKey { peer, path: path.clone(), channel: channel.clone() });
        if !self.with(|state, _| state.calls.carriers.insert(key.clone())) {
            return;
        }
        tokio::spawn(async move {
            let dialled = control.dial_channel(peer, &channel, &path, Purpose::Carrier).await;
            if let Err(error) = dialled.and_then(|(tls, admission)| Ok(control.carry(tls, admission, path.clone())?)) {
                tracing::debug!(path, channel, "cannot fall back to TCP: {error}");
            }
            control.with(|state, _| state.calls.carriers.remove(&key));
        });
    }

    async fn dial_channel(
        &self,
        peer: PeerId,
        channel: &str,
        path: &str,
        purpose: Purpose,
    ) -> Result<(Connection, Admission), Unavailable> {
        let (admission, call) =
            self.with(|state, _| (state.node.admit(peer, channel), state.node.call(peer, channel, path)));
        let (admission, Call::Dial { label, path: settings, address }) = (admission?, call?) else {
            return Err(Unavailable::Temporary("this site does not dial".into()));
        };
        let dialled = within(HANDSHAKE_TIMEOUT, async {
            let tls = Tls::new(&admission.credentials, Clock::System).suite(suite(admission.cipher));
            let mut config = tls.channel_client(&admission.site, channel).map_err(io::Error::other)?;
            config.alpn_protocols = vec![ALPN_STREAM.to_vec()];
            let name = ServerName::try_from(label).map_err(io::Error::other)?;
            let socket = connect(&settings, address, self.0.mark).await?;
            let mut tls = TlsConnector::from(Arc::new(config)).connect(name, socket).await?.into();
            self.confirm(&tls, &admission, path)?;
            Message::Open(Opening { path: path.to_owned(), purpose }).write(&mut tls).await?;
            Ok(tls)
        });
        Ok((dialled.await?, admission))
    }

    pub(super) async fn accept_stream(&self, start: StartHandshake<TcpStream>, label: &str) -> io::Result<()> {
        let admission = self.with(|state, _| state.node.admit_label(label));
        let admission = admission.ok_or_else(|| io::Error::other("its server name leads nowhere"))?;
        let tls = Tls::new(&admission.credentials, Clock::System).suite(suite(admission.cipher));
        let mut config = tls.channel_server(&admission.site, &admission.channel).map_err(io::Error::other)?;
        config.alpn_protocols = vec![ALPN_STREAM.to_vec()];
        let mut tls = start.into_stream(Arc::new(config)).await?.into();
        let Message::Open(Opening { path, purpose }) = Message::read(&mut tls, MAX_FIRST_MESSAGE).await? else {
            return Err(invalid("it did not say what it is for"));
        };
        self.confirm(&tls, &admission, &path)?;
        let peer = admission.peer;
        match purpose {
            Purpose::Carrier => self.carry(tls, admission, path),
            Purpose::Stream => self.hand_over(Incoming::Stream(Box::new(self.stream(tls, admission, &path)))),
            Purpose::CallBack(id) => {
                let stream = Answer::Stream(Box::new(self.stream(tls, admission, &path)));
                self.with(|state, _| state.calls.answer(peer, id, stream));
                Ok(())
            }
        }
    }

    fn confirm(&self, tls: &Connection, admission: &Admission, path: &str) -> io::Result<()> {
        let shown =
            tls.get_ref().1.peer_certificates().and_then(<[_]>::first).ok_or_else(|| invalid("no certificate"))?;
        let shown = Certificate::from_der(shown).map_err(io::Error::other)?;
        self.with(|state, now| state.node.confirm(admission, &shown, path, now)).map_err(invalid)
    }

    fn stream(&self, tls: Connection, admission: Admission, path: &str) -> PeerStream {
        let Admission { peer, site, channel, cancelled, .. } = admission;
        PeerStream {
            tls,
            peer: site,
            flow: self.0.plane.stream(peer, &channel, path),
            channel,
            path: path.into(),
            cancelled,
        }
    }

    fn carry(&self, tls: Connection, Admission { peer, channel, .. }: Admission, path: String) -> io::Result<()> {
        let (socket, tls) = match tls {
            TlsStream::Client(stream) => {
                let (socket, tls) = stream.into_inner();
                (socket, tls.into())
            }
            TlsStream::Server(stream) => {
                let (socket, tls) = stream.into_inner();
                (socket, tls.into())
            }
        };
        let carrier = Box::new(Carrier { socket: socket.into_std()?, tls });
        self.0.plane.carry(peer, path, channel, carrier);
        Ok(())
    }

    fn hand_over(&self, incoming: Incoming) -> io::Result<()> {
        self.0.incoming.try_send(incoming).map_err(|_| io::Error::other("too many streams are waiting"))
    }
}

/// Streams are always encrypted, and TLS has no AES-192.
fn suite(cipher: Cipher) -> SupportedCipherSuite {
    match cipher {
        Cipher::Aes128Gcm => cipher_suite::TLS13_AES_128_GCM_SHA256,
        Cipher::ChaCha20Poly1305 => cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        Cipher::IntegrityOnly | Cipher::Aes192Gcm | Cipher::Aes256Gcm => cipher_suite::TLS13_AES_256_GCM_SHA384,
    }
}
