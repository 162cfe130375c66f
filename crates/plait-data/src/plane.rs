//! The control plane's handle on the data plane.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use plait_core::{
    Tunnel,
    api::{Command, Event, Explanation, OrderMark, SiteSnapshot, Snapshot},
    policy::route::PeerId,
    rx::shared::{Shared, lock},
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    carrier::Carrier,
    config::Setup,
    dispatcher::{Dispatcher, Frozen},
    mailbox::{Input, Mailbox},
    poller::signal,
    stream::StreamFlow,
    workers::spawn,
};

/// The events that may wait for the control plane; more are repeated later.
const MAX_EVENTS: usize = 4096;
const FREEZE_TIMEOUT: Duration = Duration::from_secs(3);

/// No method blocks unless it says so, and so each may be called from an asynchronous task.
#[derive(Clone)]
pub struct Plane {
    mailbox: Arc<Mailbox>,
    shared: Arc<Shared>,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Plane {
    /// Binds the UDP port and starts the threads. The events end when the data plane has stopped, or died.
    ///
    /// The port is bound with `SO_REUSEPORT`, so bind the TCP port first to learn whether another site has it.
    pub fn start(setup: Setup) -> io::Result<(Self, mpsc::Receiver<Event>)> {
        let (plane, events, frozen) = Self::start_frozen(setup, true)?;
        frozen.thaw();
        Ok((plane, events))
    }

    /// As [`Self::start`], but nothing is read or sent yet. `binds` is false if the listening sockets are to come from
    /// an earlier process.
    pub fn start_frozen(setup: Setup, binds: bool) -> io::Result<(Self, mpsc::Receiver<Event>, Frozen)> {
        let ((mailbox, inbox), (events, heard)) = (Mailbox::new()?, mpsc::channel(MAX_EVENTS));
        let (mailbox, mut threads) = (Arc::new(mailbox), Vec::new());
        mailbox.pause.begin();
        let dispatcher = Dispatcher::new(setup, binds, &mailbox, inbox, events, &mut threads).inspect_err(|_| {
            signal(&mailbox.stop);
            mailbox.pause.end();
        })?;
        let shared = dispatcher.shared().clone();
        let (frozen, thawed) = Frozen::new(Box::new(dispatcher));
        threads.push(spawn("plait-dispatch".to_owned(), &mailbox, move |_| {
            thawed.recv().map_or(Ok(()), Dispatcher::run)
        })?);
        Ok((Self { mailbox, shared, threads: Arc::new(Mutex::new(threads)) }, heard, frozen))
    }

    /// Blocks until every earlier command has taken effect, and every thread stands still.
    pub fn freeze(&self) -> io::Result<Frozen> {
        let (borrower, frozen) = crossbeam_channel::bounded(0);
        self.mailbox.send(Input::Freeze(borrower));
        frozen.recv_timeout(FREEZE_TIMEOUT).map_err(|_| io::Error::other("the data plane does not come to rest"))
    }

    /// Call it a moment after a takeover, whether that failed or not.
    pub fn settle(&self) {
        self.mailbox.send(Input::Settle);
    }

    /// See [`Tunnel::renew_carriers`].
    pub fn renew_carriers(&self, peer: PeerId) {
        self.mailbox.send(Input::RenewCarriers(peer));
    }

    pub fn send(&self, command: Command) {
        self.mailbox.send(Input::Command(command));
    }

    /// Carries a channel's ESP packets on a path over this connection, in place of any earlier one.
    pub fn carry(&self, peer: PeerId, path: String, channel: String, carrier: Box<Carrier>) {
        self.mailbox.send(Input::Carrier { peer, path, channel, carrier });
    }

    /// Waits while the dispatcher is far behind. Whatever turns a peer's messages into commands calls this first.
    pub async fn ready(&self) {
        if self.mailbox.is_full() {
            self.sync().await;
        }
    }

    /// Resolves once every earlier command has taken effect.
    pub async fn sync(&self) {
        self.call(|_, _| ()).await;
    }

    pub fn order(&self, peer: PeerId, channel: &str) -> OrderMark {
        self.shared.order(peer, channel)
    }

    pub async fn snapshot(&self) -> Snapshot {
        self.call(|tunnel, site| tunnel.snapshot(site, Instant::now())).await
    }

    /// `None` if no peer has a route to the destination.
    pub async fn explain(&self, protocol: u8, source: IpAddr, destination: SocketAddr) -> Option<Explanation> {
        self.call(move |tunnel, _| tunnel.explain(protocol, source, destination)).await
    }

    /// The paths that a channel now uses, best first.
    pub async fn active_paths(&self, peer: PeerId, channel: &str) -> Vec<String> {
        let channel = channel.to_owned();
        self.call(move |tunnel, _| tunnel.active_paths(peer, &channel)).await
    }

    pub fn stream(&self, peer: PeerId, channel: &str, path: &str) -> StreamFlow {
        StreamFlow::new(self.mailbox.clone(), &self.shared, peer, channel, path)
    }

    /// Ends the threads, and waits for them.
    pub fn stop(&self) {
        signal(&self.mailbox.stop);
        for thread in lock(&self.threads).drain(..) {
            // A panic has already been printed.
            let _ = thread.join();
        }
    }

    /// Gives the default value if the data plane has stopped.
    async fn call<T: Default + Send + 'static>(
        &self,
        ask: impl FnOnce(&Tunnel, SiteSnapshot) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        self.mailbox.send(Input::Call(Box::new(|tunnel, site| drop(reply.send(ask(tunnel, site))))));
        answer.await.unwrap_or_default()
    }
}
