//! One channel on one path: a sending key, a UDP port of its own, and the NAT mapping that goes with it.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{policy::route::PeerId, wire::esp::Sealer};
use plait_sys::udp::{Origin, Udp};

use crate::{
    context::Context,
    shared::{LaneShared, PathShared, lock},
};
use plait_core::api::Bind;

const KEEPALIVE: Duration = Duration::from_secs(20);
/// A lane that sends for this long and hears nothing is probed.
const QUIET: Duration = Duration::from_secs(1);
/// After this many probes with no answer the lane is avoided, and after twice as many the dialler changes its port.
const SUSPECT_TRIES: u32 = 3;
const MAX_RETRY: Duration = Duration::from_secs(5);
const CHALLENGE_TRIES: u32 = 5;

pub struct Lane {
    pub shared: Arc<LaneShared>,
    pub channel: String,
    pub number: u8,
    pub priority: u8,
    pub sealer: Option<Sealer>,
    pub receives: bool,
    /// On the dialler: the socket and its port, and the socket before it, for what is still on its way there.
    pub socket: Option<Arc<Udp>>,
    pub port: Option<u16>,
    previous: Option<Arc<Udp>>,
    /// Where packets go.
    pub origin: Option<Origin>,
    /// On the listener: an address that packets came from, which has yet to echo.
    challenge: Option<Challenge>,
    /// The ticket of the next batch for a worker.
    pub tickets: u64,
    /// The bytes by which it is ahead of its channel's other lanes.
    pub lead: usize,
    pub last_sent: Instant,
    pub last_data: Option<Instant>,
    last_probe: Instant,
    /// The probes that have had no answer; `Some(0)` if one is to go at once.
    tries: Option<u32>,
}

struct Challenge {
    origin: Origin,
    secret: u32,
    due: Instant,
    tries: u32,
}

impl Lane {
    pub fn new(
        channel: &str,
        number: u8,
        peer: PeerId,
        path: &Arc<PathShared>,
        cx: &mut Context,
        now: Instant,
    ) -> Self {
        let (id, path) = (cx.new_lane_id(), path.clone());
        let shared = LaneShared {
            id,
            peer,
            channel: cx.shared.channel(peer, channel),
            path,
            heard: Default::default(),
            turn: Default::default(),
        };
        Self {
            shared: Arc::new(shared),
            channel: channel.to_owned(),
            number,
            priority: 0,
            sealer: None,
            receives: false,
            socket: None,
            port: None,
            previous: None,
            origin: None,
            challenge: None,
            tickets: 0,
            lead: 0,
            last_sent: now,
            last_data: None,
            last_probe: now,
            tries: None,
        }
    }

    pub fn key(&mut self, sealer: Sealer, priority: u8, cx: &mut Context) {
        (self.sealer, self.priority) = (Some(sealer), priority);
        self.refresh();
        // If this fails, the socket is still read, at its old priority.
        let _ = self.socket.as_ref().map(|socket| cx.watch(socket, priority, self.shared.id));
    }

    /// On the dialler, takes a new source port.
    pub fn connect(&mut self, remote: SocketAddr, bind: Option<&Bind>, cx: &mut Context) -> io::Result<()> {
        self.disconnect();
        let socket = Arc::new(cx.dial(remote, bind)?);
        cx.watch(&socket, self.priority, self.shared.id)?;
        self.port = Some(socket.local_address()?.port());
        (self.socket, self.origin) = (Some(socket), Some(Origin { remote, local: None }));
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.previous = self.socket.take().or(self.previous.take());
        (self.origin, self.port, self.challenge) = (None, None, None);
    }

    /// Has the lane probed at once.
    pub fn refresh(&mut self) {
        self.tries = Some(0);
    }

    pub fn is_suspect(&self) -> bool {
        self.tries.is_some_and(|tries| tries > SUSPECT_TRIES)
    }

    pub fn wants_new_port(&self) -> bool {
        self.tries.is_some_and(|tries| tries % (2 * SUSPECT_TRIES) == 0)
    }

    pub fn handle_echo(&mut self) {
        self.tries = None;
    }

    /// When the next probe is due. `patience` is how long an answer may take.
    pub fn next_probe(&self, patience: Duration, keepalive: bool, path_up: bool) -> Option<Instant> {
        self.origin.filter(|_| self.sealer.is_some())?;
        let heard = lock(&self.shared.heard).map_or(self.last_probe, |(_, at)| at.max(self.last_probe));
        match self.tries {
            Some(0) => Some(self.last_probe),
            _ if !path_up => None,
            Some(tries) => Some(self.last_probe + (patience * (1 << (tries - 1).min(8))).min(MAX_RETRY.max(patience))),
            None if self.last_data.is_some_and(|sent| sent > heard + QUIET) => Some(self.last_probe),
            None => keepalive.then(|| self.last_sent + KEEPALIVE),
        }
    }

    pub fn start_probe(&mut self, now: Instant) {
        (self.tries, self.last_probe) = (Some(self.tries.unwrap_or(0).saturating_add(1)), now);
    }

    /// On the listener, an authentic packet came from `origin`. A lane with no address has none to lose, and takes it.
    pub fn handle_origin(&mut self, origin: Origin, now: Instant) {
        if *self.origin.get_or_insert(origin) != origin && self.challenge.as_ref().is_none_or(|it| it.origin != origin)
        {
            self.challenge = Some(Challenge { origin, secret: fastrand::u32(..), due: now, tries: 0 });
        }
    }

    pub fn next_challenge(&self) -> Option<Instant> {
        self.challenge.as_ref().map(|challenge| challenge.due)
    }

    /// The address to probe now, and the id to probe it with.
    pub fn poll_challenge(&mut self, patience: Duration, now: Instant) -> Option<(Origin, u32)> {
        self.challenge.take_if(|challenge| challenge.due <= now && challenge.tries == CHALLENGE_TRIES);
        let challenge = self.challenge.as_mut().filter(|challenge| challenge.due <= now)?;
        (challenge.due, challenge.tries) = (now + patience, challenge.tries + 1);
        Some((challenge.origin, challenge.secret))
    }

    /// Adopts the address that was challenged with `secret`, and says whether there was one.
    pub fn handle_challenge_echo(&mut self, secret: u32) -> bool {
        let met = self.challenge.take_if(|challenge| challenge.secret == secret);
        met.map(|challenge| (self.origin, self.tries) = (Some(challenge.origin), None)).is_some()
    }
}
