//! The dispatcher's loop: it waits, takes what came, and gives the peers their turns.

mod commands;
mod outbound;
mod report;

use std::{
    collections::BTreeSet,
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{
    policy::route::{PeerId, Routes},
    top_flows::TopFlows,
    tx::{ready::ReadyPeers, schedule::Pacer},
    wire::virtio::MAX_FRAME,
};
use plait_sys::tun::Tun;
use rustc_hash::FxHashMap;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::{
    context::Context,
    peer::Peer,
    poller::{Readiness, Ready},
    receive::Receiver,
    shared::{Input, Notice, signal},
};

/// The inputs that one round takes, so that packets do not wait behind a burst of rekeys.
const INPUTS_PER_ROUND: usize = 64;

pub struct Dispatcher {
    cx: Context,
    tun: Option<Arc<Tun>>,
    inputs: crossbeam_channel::Receiver<Input>,
    receiver: Receiver,
    routes: Arc<Routes>,
    peers: FxHashMap<PeerId, Entry>,
    /// The peers whose state has changed since they were last asked what they want.
    changed: Vec<PeerId>,
    lineup: ReadyPeers<PeerId>,
    site_pace: Option<Pacer>,
    /// When the site's rate last held traffic back.
    site_paced_at: Option<Instant>,
    timers: BTreeSet<(Instant, PeerId)>,
    /// A timer of its own, because epoll's timeout counts in milliseconds; and when it will ring.
    alarm: (OwnedFd, Option<Instant>),
    frame: Box<[u8]>,
    /// The peer that seems to hold the most memory, and how much that was.
    largest: Option<(PeerId, usize)>,
    flows: TopFlows,
}

struct Entry {
    peer: Peer,
    changed: bool,
    /// Its rank in the lineup. It may also stand at a worse one, which is skipped.
    listed: Option<usize>,
    timer: Option<Instant>,
}

impl Dispatcher {
    pub fn new(mut cx: Context, tun: Option<Arc<Tun>>, inputs: crossbeam_channel::Receiver<Input>) -> io::Result<Self> {
        let alarm = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        cx.poller.watch(&alarm, Ready::Timer, false)?;
        cx.poller.watch(&cx.shared.wake, Ready::Wake, false)?;
        if let Some(tun) = &tun {
            cx.poller.watch(tun, Ready::Tun, false)?;
        }
        Ok(Self {
            receiver: Receiver::new(cx.shared.clone(), tun.clone(), cx.workers.is_some()),
            frame: cx.pool.take(MAX_FRAME),
            cx,
            tun,
            inputs,
            routes: Arc::default(),
            peers: FxHashMap::default(),
            changed: Vec::new(),
            lineup: ReadyPeers::default(),
            site_pace: None,
            site_paced_at: None,
            timers: BTreeSet::new(),
            alarm: (alarm, None),
            largest: None,
            flows: TopFlows::default(),
        })
    }

    pub fn run(mut self) -> io::Result<()> {
        let (mut readiness, mut busy) = (Readiness::default(), false);
        loop {
            self.cx.poller.wait(&mut readiness, busy.then_some(Duration::ZERO))?;
            let ready = &readiness.ready;
            if ready.contains(&Ready::Stop) {
                return Ok(());
            }
            let received = self.receive(ready);
            if ready.contains(&Ready::Wake) {
                self.take_inputs();
            }
            if ready.contains(&Ready::Timer) {
                clear(&self.alarm.0);
                self.alarm.1 = None;
            }
            // What was just written is often answered before the write returns.
            if received || ready.contains(&Ready::Tun) {
                self.read_tun()?;
            }
            self.handle_timers(Instant::now());
            let resume = self.transmit();
            busy = self.set_alarm(resume)?;
        }
    }

    /// Returns whether anything came.
    fn receive(&mut self, ready: &[Ready]) -> bool {
        self.receiver.receive_ready(ready, &self.cx.poller);
        for ready in ready {
            if let Ready::Carrier(id) = *ready
                && let Some(entry) = self.peers.get_mut(&id)
            {
                entry.peer.serve_carriers(&mut self.receiver.line, &self.routes, &self.cx);
                entry.mark(&mut self.changed);
            }
        }
        self.receiver.line.finish(Instant::now());
        let mut notices = std::mem::take(&mut self.receiver.line.notices);
        notices.drain(..).for_each(|notice| self.handle_notice(&notice));
        self.receiver.line.notices = notices;
        ready.iter().any(|ready| matches!(ready, Ready::Udp { .. } | Ready::Carrier(_)))
    }

    fn take_inputs(&mut self) {
        clear(&self.cx.shared.wake);
        for _ in 0..INPUTS_PER_ROUND {
            let Ok(input) = self.inputs.try_recv() else { return };
            match input {
                Input::Command(command) => self.obey(command),
                Input::Call(call) => call(self),
                Input::Notice(notice) => self.handle_notice(&notice),
                Input::Busy(peer) => self.with_peer(peer, |peer, cx, now| peer.watch(cx, now)),
                Input::Credit { peer, credit, .. } if !self.peers.contains_key(&peer) => {
                    credit.stream.grant(credit.bytes)
                }
                Input::Credit { peer, channel, path, credit } => {
                    self.with_peer(peer, |peer, cx, now| peer.enqueue_credit(&channel, &path, credit, cx, now));
                }
            }
        }
        signal(&self.cx.shared.wake);
    }

    fn handle_notice(&mut self, notice: &Notice) {
        self.with_peer(notice.lane.peer, |peer, cx, now| peer.handle_notice(notice, cx, now));
    }

    pub fn with_peer(&mut self, id: PeerId, change: impl FnOnce(&mut Peer, &mut Context, Instant)) {
        if let Some(entry) = self.peers.get_mut(&id) {
            change(&mut entry.peer, &mut self.cx, Instant::now());
            entry.mark(&mut self.changed);
        }
    }

    fn handle_timers(&mut self, now: Instant) {
        while let Some((_, id)) = self.timers.first().copied().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            let Some(entry) = self.peers.get_mut(&id) else { continue };
            entry.timer = None;
            entry.mark(&mut self.changed);
            if entry.peer.watch_at() <= now {
                entry.peer.watch(&mut self.cx, Instant::now());
            }
        }
    }

    /// Makes sure of waking by the next deadline. Returns whether one has already passed.
    fn set_alarm(&mut self, resume: Option<Instant>) -> io::Result<bool> {
        let deadlines = [resume, self.timers.first().map(|(due, _)| *due), self.receiver.line.poll_timeout()];
        let Some(due) = deadlines.into_iter().flatten().min() else { return Ok(false) };
        let wait = due.saturating_duration_since(Instant::now());
        // Setting a timer costs more than waking early once.
        if !wait.is_zero() && self.alarm.1.is_none_or(|set| due < set) {
            let it_value = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().into() };
            timerfd_settime(
                &self.alarm.0,
                TimerfdTimerFlags::empty(),
                &Itimerspec { it_interval: Timespec::default(), it_value },
            )?;
            self.alarm.1 = Some(due);
        }
        Ok(wait.is_zero())
    }
}

impl Drop for Dispatcher {
    /// Lets go of the calls that wait, so that their callers do not wait for ever.
    fn drop(&mut self) {
        self.inputs.try_iter().for_each(drop);
    }
}

impl Entry {
    fn mark(&mut self, changed: &mut Vec<PeerId>) {
        if !std::mem::replace(&mut self.changed, true) {
            changed.push(self.peer.id);
        }
    }
}

/// Reads an eventfd or a timerfd. That fails only if it is already clear.
fn clear(signal: &OwnedFd) {
    let _ = rustix::io::read(signal, &mut [0; 8]);
}
