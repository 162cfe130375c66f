//! Streams that a peer opens, and its questions about them.

use std::io;
use std::sync::Arc;

use plait_control::PeerStream;
use plait_stream::copy::{self, Folder};
use plait_stream::open::{self, Purpose, Refusal};
use plait_stream::{forward, speedtest};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::metered::Metered;
use super::offers::{Answer, Permission, Query, Resource};
use super::{Streams, lock};

/// For each peer.
const MAX_STREAMS: usize = 16_384;
const MAX_BULK_STREAMS: usize = 256;

impl Streams {
    pub async fn serve(&self, stream: PeerStream) {
        let (peer, channel) = (stream.peer.clone(), stream.channel.clone());
        let stream = Metered::from(stream);
        let served = stream.revoked.clone().run_until_cancelled_owned(self.serve_metered(stream, &peer, &channel));
        if let Some(Err(error)) = served.await {
            tracing::debug!(peer, channel, %error, "a stream ended early");
        }
    }

    async fn serve_metered(&self, mut stream: Metered, peer: &str, channel: &str) -> io::Result<()> {
        let mut offers = self.0.offers.subscribe();
        let admit = async {
            let permit = self.take_permit(peer, false)?;
            let purpose = open::read_request(&mut stream).await?;
            let grant = offers.borrow().grant(peer, &purpose)?;
            if !matches!(purpose, Purpose::Speedtest(_)) && self.channel_of(&grant)? != channel {
                return Err(Refusal::temporary(format_args!("that is not offered on channel {channel}")));
            }
            let permit = if matches!(purpose, Purpose::Service(_)) { permit } else { self.take_permit(peer, true)? };
            Ok((purpose, grant, permit))
        };
        let (purpose, grant, _permit) = match admit.await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                tracing::debug!(peer, %refusal, "refused a stream");
                return open::answer(&mut stream, Some(refusal)).await;
            }
        };
        let withdrawn = async { drop(offers.wait_for(|offers| !offers.still_allows(peer, &purpose, &grant)).await) };
        tokio::select! {
            result = provide(stream, grant.what.clone()) => result,
            () = withdrawn => Err(io::Error::other("the file no longer allows it")),
        }
    }

    fn take_permit(&self, peer: &str, bulk: bool) -> Result<OwnedSemaphorePermit, Refusal> {
        let mut all = lock(&self.0.permits);
        let empty = || [MAX_STREAMS, MAX_BULK_STREAMS].map(|most| Arc::new(Semaphore::new(most)));
        let permits = all.entry(peer.to_owned()).or_insert_with(empty)[usize::from(bulk)].clone();
        permits.try_acquire_owned().map_err(|_| Refusal::temporary(format_args!("{peer} has too many streams open")))
    }

    /// Answers a peer's question over the link.
    pub fn answer(&self, peer: &str, query: Value) -> Value {
        let offers = self.0.offers.borrow();
        let answer = match serde_json::from_value(query) {
            Ok(Query::Shares) => Ok(Answer::Shares(offers.list_shares(peer))),
            Ok(Query::ChannelOf(purpose)) => {
                offers.grant(peer, &purpose).and_then(|grant| self.channel_of(&grant)).map(Answer::Channel)
            }
            Err(_) => Err(Refusal::permanent("this release of Plait does not understand the request")),
        };
        serde_json::json!(answer.unwrap_or_else(Answer::Refused))
    }

    fn channel_of(&self, grant: &Permission) -> Result<String, Refusal> {
        let channel = grant.channel.as_ref().map(ToString::to_string).or_else(|| self.0.control.rest_channel());
        channel.ok_or_else(|| Refusal::temporary("the site has no channel table yet"))
    }
}

async fn provide(mut stream: Metered, what: Resource) -> io::Result<()> {
    match what {
        Resource::Service(target) => forward::serve(&mut stream, &target).await,
        Resource::Share(dir, access) => {
            open::answer(&mut stream, None).await?;
            Box::pin(copy::serve(stream, Folder::share(dir), access)).await
        }
        Resource::Speedtest(role) => {
            open::answer(&mut stream, None).await?;
            Box::pin(speedtest::serve(stream, role)).await
        }
    }
}
