//! Streams that this site opens: for its forwards, and for `cp`, `ls` and `speedtest`.

use std::io;
use std::sync::Arc;

use plait_control::failure::Unavailable;
use plait_stream::open::{self, LocalRequest, Purpose, Refusal};
use plait_stream::relay::relay;
use plait_stream::{forward, frame, net};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::metered::Metered;
use super::offers::{Answer, Query};
use super::{Streams, lock};
use crate::config::Target;

/// For each forward.
const MAX_CONNECTIONS: usize = 16_384;
const MAX_KNOWN_CHANNELS: usize = 4096;

impl Streams {
    pub(super) async fn accept(self, listener: Arc<TcpListener>, to: watch::Receiver<Target>) {
        let (permits, warnings) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(net::SharedThrottle::new()));
        let mut accepts = self.0.accepts.subscribe();
        while accepts.wait_for(|accepts| *accepts).await.is_ok() {
            let (client, _) = tokio::select! {
                biased;
                _ = accepts.wait_for(|accepts| !accepts) => continue,
                accepted = net::accept(|| listener.accept()) => accepted,
            };
            let (streams, to, warnings) = (self.clone(), to.borrow().clone(), warnings.clone());
            let (permit, opening) = (permits.clone().try_acquire_owned(), self.0.opening.token());
            self.0.open.spawn(async move {
                let result = match permit {
                    Ok(_permit) => streams.forward(client, &to, opening).await,
                    Err(_) => Err(Refusal::temporary(format_args!("it has {MAX_CONNECTIONS} connections already"))),
                };
                if let Err(refusal) = result
                    && warnings.allow()
                {
                    tracing::warn!("the forward to {}/{} failed: {refusal}", to.peer, to.service);
                }
            });
        }
    }

    async fn forward(&self, client: TcpStream, to: &Target, opening: TaskTrackerToken) -> Result<(), Refusal> {
        let mut client = forward::Client::new(client).map_err(Refusal::temporary)?;
        let purpose = Purpose::Service(to.service.to_string());
        // Boxed, so that an idle connection does not keep the memory that its handshake needed.
        let mut stream = Box::pin(self.open(&to.peer, &purpose, Some(&mut client))).await?;
        drop(opening);
        if let Some(Err(error)) = stream.revoked.clone().run_until_cancelled(client.carry(&mut stream)).await {
            tracing::debug!(peer = %to.peer, service = %to.service, %error, "a forwarded connection ended early");
        }
        Ok(())
    }

    /// Takes over a connection to the control socket.
    pub async fn serve_local(&self, command: UnixStream) {
        let _open = self.0.open.token();
        if let Err(error) = self.serve_local_request(command).await {
            tracing::debug!(%error, "a command's stream ended early");
        }
    }

    async fn serve_local_request(&self, mut command: UnixStream) -> io::Result<()> {
        let refusal = match open::read_request(&mut command).await {
            Ok(LocalRequest::Stream { peer, purpose: Purpose::Share(share), .. })
                if !self.0.control.has_peer(&peer) =>
            {
                Refusal::permanent(format_args!("there is no peer {peer}; a local name is written ./{peer}:{share}"))
            }
            Ok(LocalRequest::PartialKey) => {
                let key = self.0.shares.key_for_user(command.peer_cred()?.uid());
                open::answer(&mut command, None).await?;
                return frame::send(&mut command, &key.0).await;
            }
            Ok(LocalRequest::Stream { peer, purpose, channel }) => {
                let opening = self.0.opening.token();
                let opened = match channel {
                    Some(channel) => self.open_on(&peer, &channel, &purpose, None).await,
                    None => self.open(&peer, &purpose, None).await,
                };
                drop(opening);
                match opened {
                    Ok(mut stream) => {
                        open::answer(&mut command, None).await?;
                        let (revoked, channel, path) =
                            (stream.revoked.clone(), stream.channel.clone(), stream.path.clone());
                        let is_copy = matches!(purpose, Purpose::Share(_));
                        let relayed = revoked.run_until_cancelled(relay(&mut command, &mut stream, None, |_, _| {}));
                        // A copy dials again, and goes on where it was.
                        return tokio::select! {
                            relayed = relayed => relayed.unwrap_or(Ok(())),
                            () = self.0.control.path_left(&peer, &channel, &path), if is_copy => Ok(()),
                        };
                    }
                    Err(refusal) => refusal,
                }
            }
            Ok(LocalRequest::Shares { peer }) => match self.query(&peer, Query::Shares).await {
                Ok(Answer::Shares(shares)) => {
                    open::answer(&mut command, None).await?;
                    return frame::send(&mut command, &shares).await;
                }
                other => other.err().unwrap_or_else(|| unexpected(&peer)),
            },
            Err(refusal) => refusal,
        };
        open::answer(&mut command, Some(refusal)).await
    }

    /// Opens a stream on the channel that the peer names for `purpose`.
    async fn open(
        &self,
        peer: &str,
        purpose: &Purpose,
        mut client: Option<&mut forward::Client>,
    ) -> Result<Metered, Refusal> {
        let key = (peer.to_owned(), purpose.clone());
        let known = lock(&self.0.channels).get(&key).cloned();
        let mut failed = None;
        if let Some(channel) = known {
            match self.open_on(peer, &channel, purpose, client.as_deref_mut()).await {
                Ok(stream) => return Ok(stream),
                Err(refusal) => failed = Some((channel, refusal)),
            }
        }
        let Answer::Channel(channel) = self.query(peer, Query::ChannelOf(purpose.clone())).await? else {
            return Err(unexpected(peer));
        };
        // The early bytes are sent again only if the peer has moved the service, and so cannot have taken them.
        if let Some((_, refusal)) = failed.filter(|(tried, _)| *tried == channel) {
            return Err(refusal);
        }
        self.remember(key, &channel);
        self.open_on(peer, &channel, purpose, client).await
    }

    fn remember(&self, key: (String, Purpose), channel: &str) {
        let mut channels = lock(&self.0.channels);
        if channels.len() >= MAX_KNOWN_CHANNELS {
            channels.clear();
        }
        // A speed test may be allowed on any channel, so no refusal need show that this one is out of date.
        if !matches!(key.1, Purpose::Speedtest(_)) {
            channels.insert(key, channel.to_owned());
        }
    }

    async fn open_on(
        &self,
        peer: &str,
        channel: &str,
        purpose: &Purpose,
        client: Option<&mut forward::Client>,
    ) -> Result<Metered, Refusal> {
        let mut stream = Metered::from(self.0.control.open_stream(peer, channel).await.map_err(refusal)?);
        let early = client.map(forward::Client::early).transpose().map_err(Refusal::temporary)?;
        open::ask(&mut stream, purpose, early.unwrap_or_default()).await?;
        Ok(stream)
    }

    async fn query(&self, peer: &str, query: Query) -> Result<Answer, Refusal> {
        match serde_json::from_value(self.0.control.request(peer, serde_json::json!(query)).await.map_err(refusal)?) {
            Ok(Answer::Refused(refusal)) => Err(refusal),
            answer => answer.map_err(|_| unexpected(peer)),
        }
    }
}

fn refusal(error: Unavailable) -> Refusal {
    match error {
        Unavailable::Permanent(why) => Refusal::permanent(why),
        Unavailable::Temporary(why) => Refusal::temporary(why),
    }
}

fn unexpected(peer: &str) -> Refusal {
    Refusal::permanent(format_args!("{peer} gave an answer that does not fit the question"))
}
