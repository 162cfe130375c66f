//! The thread that drives the [`Tunnel`]: it waits, passes on what came, and does what the tunnel asks.
//!
//! A round may read more than it sends. When the CPU is the bottleneck, the queue then forms in the tunnel, where
//! priority applies, and not in the kernel, which would drop packets of every channel alike.

mod takeover;

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use plait_core::{
    Options, Tunnel,
    api::{Event, SiteSnapshot},
    io::{Action, Io, SendErrors, Target, Transmit},
    rx::shared::Shared,
    tx::{encode::Encoder, frames::FrameBatch},
};
use plait_sys::tun::{self, Tun};
use tokio::sync::mpsc;

pub use self::takeover::{Exported, Frozen};
use crate::{
    carrier::Carriers,
    config::{MAX_WORKERS, Setup},
    mailbox::{Inbox, Input, Mailbox},
    moderation::{Moderation, Work},
    poller::{Poller, Readiness, Ready, Timer, signal},
    read::read,
    receive::Receiver,
    send::send,
    sockets::Sockets,
    workers::{Reader, Senders, run_receiver, spawn},
};

/// The inputs that one round takes, so that packets do not wait behind a burst of rekeys.
const INPUTS_PER_ROUND: usize = 64;
const READ_PACKETS: usize = 512;
const READ_BYTES: usize = 1 << 20;
/// Just under a full turn.
const SEND_BYTES: usize = 250 << 10;
/// The least that a packet and a batch count for, so that a round of small ones is no longer than one of large.
const PACKET_COST: usize = 1024;
const BATCH_COST: usize = 8192;
/// The same for a packet in a pack.
const SEGMENT_COST: usize = 256;
/// For each worker: one that it fills, and one on its way.
const FRAME_BATCHES: usize = 2;

pub struct Dispatcher {
    tunnel: Tunnel,
    tun: Option<Arc<Tun>>,
    frame: Box<[u8]>,
    sockets: Sockets,
    carriers: Carriers,
    encoder: Encoder,
    receiver: Receiver,
    /// `None` with one worker.
    senders: Option<Senders>,
    empty_batches: crossbeam_channel::Sender<FrameBatch>,
    poller: Arc<Poller>,
    timer: Timer,
    mailbox: Arc<Mailbox>,
    inbox: Inbox,
    events: mpsc::Sender<Event>,
    /// The file's.
    listen: Option<SocketAddr>,
    /// Where it goes while it is frozen.
    borrower: Option<crossbeam_channel::Sender<Frozen>>,
}

impl Dispatcher {
    /// Adds the workers to `threads`. `binds` is false if the listening sockets are to come from an earlier process.
    pub fn new(
        setup: Setup,
        binds: bool,
        mailbox: &Arc<Mailbox>,
        inbox: Inbox,
        events: mpsc::Sender<Event>,
        threads: &mut Vec<JoinHandle<()>>,
    ) -> io::Result<Self> {
        let (workers, new_poller) = (setup.workers.min(MAX_WORKERS), || Poller::new(&mailbox.stop).map(Arc::new));
        let (poller, parallel) = (new_poller()?, workers > 1);
        let pollers: Vec<_> =
            if parallel { (0..workers).map(|_| new_poller()).collect::<Result<_, _>>()? } else { vec![poller.clone()] };
        let sockets = Sockets::new(&setup, binds, pollers.clone())?;
        let listen_port = sockets.listen_port()?.or(setup.listen.map(|address| address.port()));
        let options = Options { listen_port, offload: setup.offload, interface_mtu: tun::MTU.into() };
        let mut tunnel = Tunnel::new(setup.engine, options, fastrand::u64(..), Instant::now());
        let receiver = || Receiver::new(tunnel.shared().clone(), setup.tun.clone(), parallel);
        // A device that an earlier process made may have more queues than there are receivers.
        for (queue, poller) in (0..setup.tun.as_ref().map_or(0, |tun| tun.queues())).zip(pollers.iter().cycle()) {
            if let Some(file) = setup.tun.as_ref().and_then(|tun| tun.queue(queue)) {
                poller.watch(file, Ready::Tun(queue), false)?;
            }
        }
        let (empty_batches, empty) = crossbeam_channel::unbounded();
        for (queue, poller) in pollers.into_iter().enumerate().filter(|_| parallel) {
            let (receiver, shared) = (receiver(), tunnel.shared());
            (0..FRAME_BATCHES).for_each(|_| drop(empty_batches.send(FrameBatch::new(shared.clone()))));
            let reader = setup.tun.clone().map(|tun| Reader { tun, shared: shared.clone(), empty: empty.clone() });
            poller.watch(&mailbox.pause.event, Ready::Pause, false)?;
            threads.push(spawn(format!("plait-recv-{queue}"), mailbox, move |mailbox| {
                run_receiver(receiver, reader, &poller, mailbox)
            })?);
        }
        poller.watch(&mailbox.bell, Ready::Wake, false)?;
        Ok(Self {
            receiver: receiver(),
            frame: tunnel.frame_buffer(),
            tunnel,
            tun: setup.tun,
            sockets,
            carriers: Carriers::new(poller.clone()),
            encoder: Encoder::default(),
            senders: if parallel { Some(Senders::start(workers, mailbox, threads)?) } else { None },
            empty_batches,
            timer: Timer::new(&poller)?,
            poller,
            mailbox: mailbox.clone(),
            inbox,
            events,
            listen: setup.listen,
            borrower: None,
        })
    }

    pub fn shared(&self) -> &Arc<Shared> {
        self.tunnel.shared()
    }

    pub fn run(mut self: Box<Self>) -> io::Result<()> {
        loop {
            self.serve()?;
            let Some(returned) = self.lend() else { return Ok(()) };
            self = returned;
        }
    }

    /// Returns when it is to stop, or to freeze.
    fn serve(&mut self) -> io::Result<()> {
        let (mut readiness, mut busy) = (Readiness::default(), true);
        let mut moderation = Moderation::new(Instant::now());
        loop {
            self.poller.wait(&mut readiness, busy.then_some(Duration::ZERO))?;
            let ready = &readiness.ready;
            if ready.contains(&Ready::Stop) {
                return Ok(());
            }
            self.receive(ready);
            if ready.contains(&Ready::Wake) {
                self.take_inputs();
            }
            if self.borrower.is_some() {
                return Ok(());
            }
            if ready.contains(&Ready::Timer) {
                self.timer.handle_expiry();
            }
            // What was just written is often answered before the write returns.
            let (mut work, has_written) = self.receiver.take_round();
            if self.senders.is_none() && has_written && !ready.contains(&Ready::Tun(0)) {
                self.read_tun(0, &mut work)?;
            }
            for ready in ready {
                if let Ready::Tun(queue) = *ready {
                    self.read_tun(queue, &mut work)?;
                }
            }
            let now = Instant::now();
            self.tunnel.handle_timeout(now);
            self.carriers.handle_timeout(now);
            busy = self.transmit();
            let due = [self.tunnel.poll_timeout(), self.receiver.pipeline.poll_timeout(), self.carriers.poll_timeout()];
            let due = due.into_iter().flatten().min();
            if let Some(pause) = moderation.handle_round(work, Instant::now()).filter(|_| !busy) {
                std::thread::sleep(pause);
            }
            if let Some(due) = due.filter(|_| !busy) {
                busy = self.timer.set(due)?;
            }
        }
    }

    fn receive(&mut self, ready: &[Ready]) {
        self.receiver.receive_ready(ready, &self.poller);
        for ready in ready {
            if let Ready::Carrier(serial) = *ready
                && let Some(io) = self.carriers.serve(serial, &mut self.receiver)
            {
                self.tunnel.handle_io(io, Instant::now());
            }
        }
        self.receiver.flush(Instant::now());
        self.receiver.pipeline.poll_notices().for_each(|notice| self.tunnel.handle_notice(notice, Instant::now()));
        self.send_decided();
    }

    fn take_inputs(&mut self) {
        self.mailbox.handle_wake();
        self.take_from_receivers();
        for _ in 0..INPUTS_PER_ROUND {
            self.send_decided();
            let Ok(input) = self.inbox.inputs.try_recv() else { return };
            self.handle_input(input, Instant::now());
            if self.borrower.is_some() {
                break;
            }
        }
        self.send_decided();
        self.mailbox.wake();
    }

    fn take_from_receivers(&mut self) {
        for mut batch in self.inbox.frames.try_iter().take(self.inbox.frames.len()) {
            self.tunnel.handle_frames(&mut batch, Instant::now());
            // If the receivers have ended, so will the dispatcher.
            let _ = self.empty_batches.send(batch);
        }
        for notice in self.inbox.notices.try_iter().take(self.inbox.notices.len()) {
            self.tunnel.handle_notice(notice, Instant::now());
        }
    }

    fn handle_input(&mut self, input: Input, now: Instant) {
        match input {
            Input::Command(command) => self.tunnel.handle_command(command, now),
            Input::Stream(request) => self.tunnel.handle_stream(request, now),
            Input::Carrier { peer, path, channel, carrier } => {
                let socket = self.tunnel.handle_carrier(peer, &path, &channel, now);
                if let Err(error) = self.carriers.open(socket, carrier) {
                    tracing::warn!(path, channel, "cannot use a TCP connection: {error}");
                    self.tunnel.handle_io(Io::Closed(socket), now);
                }
                while let Some(action) = self.tunnel.poll_action() {
                    match action {
                        Action::Close(old) if old != socket && self.carriers.is_open(old) => {
                            self.carriers.linger(old, now)
                        }
                        action => self.act(action).into_iter().for_each(|io| self.tunnel.handle_io(io, now)),
                    }
                }
            }
            Input::Call(call) => call(&self.tunnel, self.describe()),
            Input::RenewCarriers(peer) => self.tunnel.renew_carriers(peer),
            Input::Settle => self.sockets.settle(),
            Input::Freeze(borrower) => self.borrower = Some(borrower),
        }
    }

    fn describe(&self) -> SiteSnapshot {
        SiteSnapshot {
            workers: self.sockets.receivers(),
            tun_offload: self.tun.as_ref().is_some_and(|tun| tun.tcp_offload() && !tun.refuses_joined()),
            socket_buffer: self.sockets.buffer,
            ..SiteSnapshot::default()
        }
    }

    fn read_tun(&mut self, queue: usize, work: &mut Work) -> io::Result<()> {
        let (Some(tun), now, enough) = (&self.tun, Instant::now(), work.bytes + READ_BYTES) else { return Ok(()) };
        for _ in 0..READ_PACKETS {
            let Some(len) = read(tun, queue, &mut self.frame, &self.tunnel.shared().drops)? else { break };
            self.tunnel.handle_frame(&mut self.frame, len, now);
            work.add(len);
            if work.bytes >= enough {
                break;
            }
        }
        Ok(())
    }

    /// Sends for one round. Returns whether more could go at once.
    fn transmit(&mut self) -> bool {
        let mut spent = self.send_decided();
        while spent < SEND_BYTES {
            while let Some(sent) = self.senders.as_mut().and_then(Senders::poll_sent) {
                self.tunnel.handle_io(sent, Instant::now());
            }
            // A sender that finishes wakes the dispatcher.
            if self.senders.as_ref().is_some_and(|senders| !senders.has_room()) {
                return false;
            }
            let Some(transmit) = self.tunnel.poll_transmit(Instant::now()) else { return false };
            spent += self.send(transmit) + self.send_decided();
        }
        true
    }

    /// Carries out the tunnel's actions, and sends what it has already decided. Returns what that counts for.
    fn send_decided(&mut self) -> usize {
        let mut spent = 0;
        loop {
            if let Some(action) = self.tunnel.poll_action() {
                self.act(action).into_iter().for_each(|io| self.tunnel.handle_io(io, Instant::now()));
            } else if let Some(transmit) = self.tunnel.poll_decided() {
                spent += self.send(transmit);
            } else {
                return spent;
            }
        }
    }

    fn act(&mut self, action: Action) -> Option<Io> {
        match action {
            Action::Open { socket, remote, bind, lane, priority } => {
                let dialled = self.sockets.dial(remote, bind.as_ref());
                return Some(match dialled.and_then(|udp| self.sockets.open(socket, udp, lane, priority)) {
                    Ok(port) => Io::Opened { socket, port },
                    Err(error) => Io::OpenFailed { socket, error: error.to_string() },
                });
            }
            Action::QueryMtu { lane, remote, bind } => {
                let mtu = self.sockets.dial(remote, bind.as_ref()).and_then(|socket| socket.route_mtu());
                return Some(Io::RouteMtu { lane, mtu: mtu.ok() });
            }
            Action::Listen(bind) => {
                let port = self.sockets.listen_anew(bind.as_ref());
                let port = port.inspect_err(|error| tracing::warn!("cannot open a port for direct links: {error}"));
                return Some(Io::Listening(port.ok().flatten()));
            }
            Action::Event(event) => {
                return self.events.try_send(event).err().map(|full| Io::EventLost(full.into_inner()));
            }
            Action::SetPriority { socket, priority } => self.sockets.set_priority(socket, priority),
            Action::Close(socket) => {
                self.sockets.close(socket);
                self.carriers.close(socket);
            }
        }
        None
    }

    /// Returns what the batch counts for.
    fn send(&mut self, mut transmit: Transmit) -> usize {
        let batch = &transmit.batch;
        let cost = batch.bytes().max(batch.count() * PACKET_COST).max(batch.segments() * SEGMENT_COST).max(BATCH_COST);
        let lost = SendErrors { failed: transmit.batch.count(), ..SendErrors::default() };
        let errors = match (transmit.target, self.sockets.get(transmit.target), &mut self.senders) {
            (Target::Carrier(socket), ..) => {
                let change = self.carriers.write(socket, self.encoder.framed(&mut transmit.batch));
                change.into_iter().for_each(|io| self.tunnel.handle_io(io, Instant::now()));
                if self.carriers.is_open(socket) { SendErrors::default() } else { lost }
            }
            (_, Some(socket), Some(senders)) if senders.wants(&transmit) => {
                senders.submit(transmit, socket.clone());
                return cost;
            }
            (_, Some(socket), _) => send(self.encoder.datagrams(&mut transmit.batch), &transmit, socket),
            (_, None, _) => lost,
        };
        self.tunnel.handle_io(Io::Sent(transmit, errors), Instant::now());
        cost
    }
}

impl Drop for Dispatcher {
    /// Lets go of the calls that wait, so that their callers do not wait for ever, and of receivers that are paused.
    fn drop(&mut self) {
        self.inbox.inputs.try_iter().for_each(drop);
        signal(&self.mailbox.stop);
        self.mailbox.pause.end();
    }
}
