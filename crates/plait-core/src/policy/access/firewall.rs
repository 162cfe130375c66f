//! Judges packets by the rules and by the flows that they have allowed.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    AccessPolicy,
    flows::{Account, Flows, Seconds, Stage, State},
    packet::{self, Connection, Kind},
    refusals::{self, Reason, Refusals, Sample},
};
use crate::{
    drops::Dropped,
    policy::{fragments::Fragments, route::PeerId},
    throttle::Throttle,
    wire::headers::{ACK, FIN, Headers, RST, SYN, TCP},
};

/// The generation while there is no policy.
pub(super) const NO_RULES: u32 = 0;
/// The keep-alives that one peer's stray segments are turned into, each second.
pub(super) const KEEP_ALIVES: u32 = 1024;
/// A sweep visits so many flows at once and then pauses, so that no packet waits long for it.
const SWEEP_STEP: usize = 1024;
const SWEEP_PAUSE: Duration = Duration::from_millis(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop(Dropped),
    /// It is refused, but may be a reply on an allowed TCP connection whose flow was lost. A
    /// [`KeepAlive`](crate::wire::keep_alive::KeepAlive) goes in its place, and the opener's answer makes the flow anew.
    KeepAlive,
}

/// A site's rules and flows, which all its threads share, each through a [`Gate`](super::Gate).
pub struct Firewall {
    /// [`Rules::generation`], to be read without the lock.
    generation: AtomicU32,
    inner: Mutex<Inner>,
    seed: u64,
}

pub(super) struct Inner {
    pub rules: Option<Rules>,
    last_generation: u32,
    pub peers: BTreeMap<PeerId, Peer>,
    events: Throttle,
}

pub(super) struct Peer {
    name: String,
    refusals: Refusals,
    keep_alives: Throttle,
    /// For each direction, the connection that let a first fragment pass, if one did.
    pub fragments: [Fragments<Option<Connection>>; 2],
}

pub(super) struct Rules {
    pub policy: Arc<AccessPolicy>,
    /// New with each policy.
    generation: u32,
    pub flows: Flows,
    pub origin: Instant,
    /// The flows before this index are still to be visited by the present sweep.
    unswept: usize,
    /// Whether that sweep is the first under this policy.
    is_revising: bool,
}

enum Refusal {
    Because(Reason),
    /// See [`Verdict::KeepAlive`].
    Stray,
}

/// The two ends of a flow, as indexes of [`State::flags`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Opener,
    Responder,
}

impl Firewall {
    /// `seed` keys the table of flows, and must be secret.
    pub fn new(seed: u64) -> Self {
        let inner =
            Inner { rules: None, last_generation: NO_RULES, peers: BTreeMap::new(), events: refusals::site_throttle() };
        Self { generation: AtomicU32::new(NO_RULES), inner: Mutex::new(inner), seed }
    }

    /// Holds from the next packet on. Call [`sweep`](Self::sweep) next.
    pub fn set_policy(&self, policy: Option<Arc<AccessPolicy>>, now: Instant) {
        let inner = &mut *self.lock();
        let generation = inner.last_generation.checked_add(1).unwrap_or(1);
        inner.last_generation = generation;
        inner.rules = policy.map(|policy| {
            let (flows, origin) = match inner.rules.take() {
                Some(mut old) => {
                    // Or a flow would outlive a rule that was removed and soon put back.
                    old.sweep(if old.is_revising { usize::MAX } else { 0 }, now);
                    (old.flows, old.origin)
                }
                None => (Flows::new(self.seed), now),
            };
            Rules { policy, generation, unswept: flows.len(), flows, origin, is_revising: true }
        });
        if inner.rules.is_none() {
            inner.peers.values_mut().for_each(|peer| peer.fragments = Default::default());
        }
        self.generation.store(if inner.rules.is_some() { generation } else { NO_RULES }, Relaxed);
    }

    pub fn policy(&self) -> Option<Arc<AccessPolicy>> {
        Some(self.lock().rules.as_ref()?.policy.clone())
    }

    /// Under rules, nothing passes to or from a peer until this is called. `name` is for the events.
    pub fn set_peer(&self, id: PeerId, name: &str) {
        let new = || Peer {
            name: String::new(),
            refusals: Refusals::default(),
            keep_alives: Throttle::new(KEEP_ALIVES, Duration::from_secs(1)),
            fragments: Default::default(),
        };
        name.clone_into(&mut self.lock().peers.entry(id).or_insert_with(new).name);
    }

    /// Its flows stay, since another peer may carry them on.
    pub fn remove_peer(&self, id: PeerId) {
        self.lock().peers.remove(&id);
    }

    /// Does a step of forgetting what has expired, or is no longer allowed. Returns when to call it again.
    pub fn sweep(&self, now: Instant) -> Option<Instant> {
        let inner = &mut *self.lock();
        let rules = inner.rules.as_mut()?;
        if rules.unswept == 0 {
            rules.unswept = rules.flows.len();
        }
        rules.sweep(SWEEP_STEP, now);
        if rules.unswept > 0 {
            return Some(now + SWEEP_PAUSE);
        }
        rules.is_revising = false;
        rules.flows.trim();
        inner.peers.values_mut().flat_map(|peer| &mut peer.fragments).for_each(|fragments| fragments.trim(now));
        Some(now + SWEEP_INTERVAL)
    }

    pub fn flows(&self) -> usize {
        self.lock().rules.as_ref().map_or(0, |rules| rules.flows.len())
    }

    /// The memory of the flows and fragments.
    pub fn footprint(&self) -> usize {
        let inner = self.lock();
        let fragments = inner.peers.values().flat_map(|peer| &peer.fragments).map(Fragments::footprint);
        fragments.chain(inner.rules.as_ref().map(|rules| rules.flows.footprint())).sum()
    }

    #[inline]
    pub(super) fn generation(&self) -> u32 {
        self.generation.load(Relaxed)
    }

    /// Also returns the generation that the verdict holds for.
    pub(super) fn check(
        &self,
        packet: &[u8],
        headers: &Headers,
        segments: usize,
        (id, direction): (PeerId, Direction),
        now: Instant,
    ) -> (Verdict, u32) {
        let mut guard = self.lock();
        let Inner { rules, peers, events, .. } = &mut *guard;
        let Some(rules) = rules else { return (Verdict::Pass, NO_RULES) };
        let generation = rules.generation;
        let Some(peer) = peers.get_mut(&id) else { return (Verdict::Drop(Dropped::Access), generation) };
        let fragments = &mut peer.fragments[direction as usize];
        if headers.is_later_fragment() {
            let verdict = match fragments.classify(headers, now, || None) {
                Ok(Some(first)) if rules.policy.allows(&first) && !headers.is_source_routed(packet) => Verdict::Pass,
                Ok(_) => {
                    peer.refusals.count(segments);
                    Verdict::Drop(Dropped::Access)
                }
                Err(reason) => Verdict::Drop(reason),
            };
            return (verdict, generation);
        }
        let (connection, kind) = packet::read(packet, headers);
        let judged = rules.judge(connection, kind, headers.tcp_flags, (id, direction), now);
        _ = fragments.classify(headers, now, || judged.as_ref().ok().copied());
        let (verdict, reason) = match judged {
            Ok(_) => return (Verdict::Pass, generation),
            Err(Refusal::Stray) if headers.fragment.is_none() && peer.keep_alives.allow(now).is_some() => {
                (Verdict::KeepAlive, Reason::NoFlow)
            }
            Err(Refusal::Stray) => (Verdict::Drop(Dropped::Access), Reason::NoFlow),
            Err(Refusal::Because(reason)) => (Verdict::Drop(Dropped::Access), reason),
        };
        peer.refusals.count(segments);
        if let Some(refused) = peer.refusals.poll_sample(events, now) {
            let sample = Sample { peer: peer.name.clone(), connection, reason, refused };
            // The log may be slow, and other threads wait.
            drop(guard);
            sample.log();
        }
        (verdict, generation)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Rules {
    /// If the packet may pass, the connection that a rule allows: its own, the one that it answers, or that it quotes.
    fn judge(
        &mut self,
        own: Connection,
        kind: Kind,
        flags: u8,
        via: (PeerId, Direction),
        now: Instant,
    ) -> Result<Connection, Refusal> {
        let (now, answered) = (self.seconds(now), own.reversed());
        let (by_opener, by_responder) = match kind {
            Kind::Invalid => return Err(Refusal::Because(Reason::Invalid)),
            Kind::Error(quoted, sides) => {
                let flows = [(quoted, sides.by_opener), (quoted.reversed(), sides.by_responder)];
                let live = flows.into_iter().find(|(flow, possible)| *possible && self.live(flow, now).is_some());
                return live.map(|(flow, _)| flow).ok_or(Refusal::Because(Reason::NoFlow));
            }
            // A SYN is never a reply, so no flow lets a connection be opened the other way.
            Kind::Tcp if flags & (SYN | ACK) == SYN => (false, false),
            Kind::Tcp | Kind::Datagram => (true, true),
            Kind::EchoRequest => (true, false),
            Kind::EchoReply => (false, true),
            Kind::OneWay => (false, false),
        };
        for (flow, side, possible) in [(own, Side::Opener, by_opener), (answered, Side::Responder, by_responder)] {
            if possible && let Some(index) = self.live(&flow, now) {
                self.note(index, side, flags, now);
                return Ok(flow);
            }
        }
        match kind {
            Kind::Tcp if by_opener => self.judge_midstream(&own, flags)?,
            _ if !self.policy.allows(&own) => return Err(Refusal::Because(Reason::NoRule)),
            _ => {}
        }
        let is_reset = by_opener && flags & RST != 0;
        if !is_reset && !matches!(kind, Kind::EchoReply | Kind::OneWay) {
            let index = self.open(own, kind == Kind::Tcp && !by_opener, via, now);
            self.note(index, Side::Opener, flags, now);
        }
        Ok(own)
    }

    /// A TCP segment that opens nothing and has no flow. The flow may have expired, or been seen only by another site
    /// or an earlier process.
    fn judge_midstream(&self, own: &Connection, flags: u8) -> Result<(), Refusal> {
        // A flow that is left is a revoked one. It shows who really opened the connection.
        let may_have_opened =
            |flow: &Connection| self.policy.allows(flow) && self.flows.find(&flow.reversed()).is_none();
        let as_responder = || may_have_opened(&own.reversed());
        match may_have_opened(own) {
            // It may answer a keep-alive, and would tell a host that may open nothing here which addresses are in use.
            true if flags & RST != 0 && !as_responder() => Err(Refusal::Because(Reason::NoFlow)),
            true => Ok(()),
            false if flags & (SYN | RST | ACK) == ACK && as_responder() => Err(Refusal::Stray),
            false => Err(Refusal::Because(Reason::NoRule)),
        }
    }

    fn open(
        &mut self,
        connection: Connection,
        from_syn: bool,
        (peer, direction): (PeerId, Direction),
        now: Seconds,
    ) -> usize {
        if connection.protocol == TCP
            && let Some(earlier) = self.flows.find(&connection.reversed())
        {
            self.flows.remove(earlier);
        }
        let state = State { generation: self.generation, from_syn, ..State::default() };
        if let Some(index) = self.flows.find(&connection) {
            *self.flows.get_mut(index).1 = state;
            return index;
        }
        let far_end = if direction == Direction::Inbound { connection.source } else { connection.destination };
        self.flows.insert(connection, state, Account { peer, site: self.policy.site_of(far_end) }, now)
    }

    /// Records a packet of a flow.
    fn note(&mut self, index: usize, side: Side, flags: u8, now: Seconds) {
        let (connection, state) = self.flows.get_mut(index);
        state.flags[side as usize] |= flags;
        state.answered |= side == Side::Responder;
        let [opener, responder] = state.flags;
        let is_open = opener & responder & (ACK | FIN) == ACK && (opener | responder) & RST == 0;
        let stage = match connection.protocol {
            TCP if is_open => Stage::Established,
            protocol if protocol != TCP && state.answered && !connection.is_icmp() => Stage::Datagram,
            _ => Stage::Transient,
        };
        self.flows.touch(index, stage, now);
    }

    fn live(&mut self, connection: &Connection, now: Seconds) -> Option<usize> {
        self.flows.find(connection).filter(|index| self.revise(*index, now))
    }

    /// Whether a flow is still live. If not it is removed, but a revoked one whose SYN was seen stays until it expires.
    fn revise(&mut self, index: usize, now: Seconds) -> bool {
        let is_expired = self.flows.is_expired(index, now);
        let (connection, state) = self.flows.get_mut(index);
        if std::mem::replace(&mut state.generation, self.generation) != self.generation {
            state.revoked = state.revoked || !self.policy.allows(connection);
        }
        let is_live = !is_expired && !state.revoked;
        if is_expired || (state.revoked && !state.from_syn) {
            self.flows.remove(index);
        }
        is_live
    }

    /// It goes downwards, since a removal moves only the last flow.
    fn sweep(&mut self, most: usize, now: Instant) {
        let (now, end) = (self.seconds(now), self.unswept.min(self.flows.len()));
        self.unswept = end.saturating_sub(most);
        (self.unswept..end).rev().for_each(|index| _ = self.revise(index, now));
    }

    pub fn seconds(&self, now: Instant) -> Seconds {
        now.saturating_duration_since(self.origin).as_secs().try_into().unwrap_or(Seconds::MAX)
    }
}
