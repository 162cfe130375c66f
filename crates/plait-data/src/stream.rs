//! Lets a TLS stream write as one flow of its channel.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use plait_core::{
    io::StreamRequest,
    policy::route::PeerId,
    rx::shared::{ChannelShared, PathShared, Shared, lock},
    tx::queue::{Credit, Stream},
};

use crate::mailbox::{Input, Mailbox};

/// The most that a stream may have waiting in the scheduler.
const MAX_REQUEST: usize = 256 << 10;

/// One stream's account with the scheduler. Both halves of the stream may share it.
pub struct StreamFlow {
    mailbox: Arc<Mailbox>,
    peer: PeerId,
    channel: Arc<ChannelShared>,
    path: Arc<PathShared>,
    flow: u32,
    account: Arc<Account>,
}

#[derive(Default)]
struct Account(Mutex<Balance>);

#[derive(Default)]
struct Balance {
    asked: usize,
    granted: usize,
    waker: Option<Waker>,
}

impl StreamFlow {
    pub(crate) fn new(mailbox: Arc<Mailbox>, shared: &Shared, peer: PeerId, channel: &str, path: &str) -> Self {
        let (channel, path) = (shared.channel(peer, channel), shared.path(peer, path));
        Self { mailbox, peer, channel, path, flow: shared.random(), account: Arc::default() }
    }

    /// Waits for the scheduler, then returns how many of `want` bytes may be written, and counts them as sent.
    /// On a path with no pace and no cap it does not wait. Cancelling loses nothing.
    pub async fn credit(&self, want: usize) -> usize {
        poll_fn(|cx| self.poll_credit(cx, want)).await
    }

    pub fn poll_credit(&self, cx: &mut Context<'_>, mut want: usize) -> Poll<usize> {
        if !self.path.busy.load(Relaxed) && !self.path.busy.swap(true, Relaxed) {
            self.mailbox.send(Input::Stream(StreamRequest::Busy(self.peer)));
        }
        if want > 0 && self.channel.throttled.load(Relaxed) {
            let mut balance = lock(&self.account.0);
            if balance.granted == 0 {
                balance.waker = Some(cx.waker().clone());
                if balance.asked == 0 {
                    balance.asked = want.min(MAX_REQUEST);
                    let credit = Credit { bytes: balance.asked, flow: self.flow, stream: self.account.clone() };
                    drop(balance);
                    let (channel, path) = (self.channel.clone(), self.path.clone());
                    self.mailbox.send(Input::Stream(StreamRequest::Credit { peer: self.peer, channel, path, credit }));
                }
                return Poll::Pending;
            }
            want = want.min(balance.granted);
            balance.granted -= want;
        }
        self.channel.tx_bytes.fetch_add(want as u64, Relaxed);
        self.path.stream_sent.fetch_add(want as u64, Relaxed);
        Poll::Ready(want)
    }

    /// Counts bytes as they are read from the stream.
    pub fn received(&self, bytes: usize) {
        self.channel.rx_bytes.fetch_add(bytes as u64, Relaxed);
        self.path.stream_received.fetch_add(bytes as u64, Relaxed);
    }
}

impl Stream for Account {
    fn grant(&self, bytes: usize) {
        let mut balance = lock(&self.0);
        balance.asked = balance.asked.saturating_sub(bytes);
        balance.granted += bytes;
        if let Some(waker) = balance.waker.take() {
            waker.wake();
        }
    }
}
