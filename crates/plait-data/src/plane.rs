//! The control plane's handle on the data plane.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    thread::JoinHandle,
};

use plait_core::policy::route::PeerId;
use tokio::sync::{mpsc, oneshot};

use crate::{
    MAX_WORKERS, Setup, StreamFlow,
    context::Context,
    dispatcher::Dispatcher,
    shared::{Input, Shared, lock, signal},
    workers::{Workers, spawn},
};
use plait_core::api::{Command, Event, Explanation, OrderMark, Snapshot};

/// The inputs that may wait for the dispatcher; a sender of more waits too.
const MAX_INPUTS: usize = 2048;
/// The events that may wait for the control plane; more are repeated later.
const MAX_EVENTS: usize = 4096;

/// Every method is quick, and may be called from an asynchronous task.
#[derive(Clone)]
pub struct Plane {
    shared: Arc<Shared>,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Plane {
    /// Binds the UDP port and starts the threads. The events end when the data plane has stopped, or died.
    ///
    /// The port is bound with `SO_REUSEPORT`, so bind the TCP port first to learn whether another site has it.
    pub fn start(setup: Setup) -> io::Result<(Self, mpsc::Receiver<Event>)> {
        let ((inputs, queue), (events, heard)) = (crossbeam_channel::bounded(MAX_INPUTS), mpsc::channel(MAX_EVENTS));
        let plane = Self { shared: Arc::new(Shared::new(inputs)?), threads: Arc::default() };
        let start = |threads: &mut Vec<_>| {
            let (count, tun) = (setup.workers.min(MAX_WORKERS), setup.tun.clone());
            let workers =
                (count > 1).then(|| Workers::start(count, &plane.shared, tun.as_ref(), threads)).transpose()?;
            let dispatcher = Dispatcher::new(Context::new(setup, plane.shared.clone(), workers, events)?, tun, queue)?;
            spawn("plait-dispatch".to_owned(), &plane.shared, |_| dispatcher.run()).map(|thread| threads.push(thread))
        };
        let started = start(&mut lock(&plane.threads));
        started.inspect_err(|_| plane.stop())?;
        Ok((plane, heard))
    }

    pub fn send(&self, command: Command) {
        self.shared.send(Input::Command(command));
    }

    /// Carries a channel's ESP packets on a path over this connection, in place of any earlier one.
    pub fn carry(&self, peer: PeerId, path: String, channel: String, carrier: Box<crate::Carrier>) {
        self.shared.send(Input::Call(Box::new(move |dispatcher| {
            dispatcher.with_peer(peer, |peer, cx, now| peer.carry(&path, &channel, carrier, cx, now));
        })));
    }

    /// Waits while the dispatcher is far behind. Whatever turns a peer's messages into commands calls this first.
    pub async fn ready(&self) {
        if self.shared.inputs.len() > MAX_INPUTS / 2 {
            self.sync().await;
        }
    }

    /// Resolves once every earlier command has taken effect.
    pub async fn sync(&self) {
        self.call(|_| ()).await;
    }

    pub fn order(&self, peer: PeerId, channel: &str) -> OrderMark {
        let channel = self.shared.channel(peer, channel);
        OrderMark { epoch: channel.epoch, next: channel.order.load(Relaxed) }
    }

    pub async fn snapshot(&self) -> Snapshot {
        self.call(|dispatcher| dispatcher.snapshot()).await
    }

    /// `None` if no peer has a route to the destination.
    pub async fn explain(&self, protocol: u8, source: IpAddr, destination: SocketAddr) -> Option<Explanation> {
        self.call(move |dispatcher| dispatcher.explain(protocol, source, destination)).await
    }

    /// The paths that a channel now uses, best first.
    pub async fn active_paths(&self, peer: PeerId, channel: &str) -> Vec<String> {
        let channel = channel.to_owned();
        self.call(move |dispatcher| dispatcher.active_paths(peer, &channel)).await
    }

    pub fn stream(&self, peer: PeerId, channel: &str, path: &str) -> StreamFlow {
        StreamFlow::new(self.shared.clone(), peer, channel, path)
    }

    /// Ends the threads, and waits for them.
    pub fn stop(&self) {
        signal(&self.shared.stop);
        for thread in lock(&self.threads).drain(..) {
            // A panic has already been printed.
            let _ = thread.join();
        }
    }

    /// Gives the default value if the data plane has stopped.
    async fn call<T: Default + Send + 'static>(&self, ask: impl FnOnce(&mut Dispatcher) -> T + Send + 'static) -> T {
        let (reply, answer) = oneshot::channel();
        self.shared.send(Input::Call(Box::new(|dispatcher| drop(reply.send(ask(dispatcher))))));
        answer.await.unwrap_or_default()
    }
}
