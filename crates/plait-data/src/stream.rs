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
/// The TLS, TCP and IP headers of a write, however small it is.
const WRITE_OVERHEAD: usize = 74;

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
    /// What went on the wire beyond the bytes that were granted. The next grant pays for it first.
    owed: usize,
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
                    balance.asked = (want + balance.owed).min(MAX_REQUEST);
                    let credit = Credit { bytes: balance.asked, flow: self.flow, stream: self.account.clone() };
                    drop(balance);
                    let (channel, path) = (self.channel.clone(), self.path.clone());
                    self.mailbox.send(Input::Stream(StreamRequest::Credit { peer: self.peer, channel, path, credit }));
                }
                return Poll::Pending;
            }
            want = want.min(balance.granted);
            balance.granted -= want;
            drop(balance);
            self.owe(WRITE_OVERHEAD);
        }
        self.channel.tx_bytes.fetch_add(want as u64, Relaxed);
        self.path.stream_sent.fetch_add(want as u64, Relaxed);
        Poll::Ready(want)
    }

    pub fn is_paced(&self) -> bool {
        self.channel.throttled.load(Relaxed)
    }

    /// Charges the stream for bytes that the kernel sent for it.
    pub fn owe(&self, bytes: usize) {
        lock(&self.account.0).owed += bytes;
        self.path.stream_sent.fetch_add(bytes as u64, Relaxed);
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
        let paid = balance.owed.min(bytes);
        (balance.owed, balance.granted) = (balance.owed - paid, balance.granted + bytes - paid);
        if let Some(waker) = balance.waker.take() {
            waker.wake();
        }
    }
}
