//! open -> reassemble -> filter -> reorder -> access -> coalesce

use std::{
    ops::Range,
    sync::{Arc, MutexGuard, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{
    coalesce::Coalescer,
    reassemble::Reassembler,
    reorder::{Numbered, Terms},
    shared::{Arrival, ChannelShared, InboundSa, LaneId, Shared, lock},
};
use crate::{
    api::Encapsulation,
    drops::Dropped,
    policy::{
        access::{Direction, Gate, Verdict},
        filter::IngressFilter,
        route::Routes,
    },
    wire::{
        esp::{self, Opened, Opening},
        frame::{Control, Frame, Gap, Gaps, Pack},
        headers::Headers,
        keep_alive::KeepAlive,
        outer::{self, Endpoints},
    },
};

/// The notices that may wait to be taken. Past this, a peer is probing far faster than it should.
const MAX_NOTICES: usize = 1024;

/// One thread's way from ESP packets to frames for the TUN device.
///
/// Methods take `write`, which gets each frame and the number of packets that are joined in it.
pub struct Pipeline {
    shared: Arc<Shared>,
    /// Fetched once between two flushes.
    routes: Option<Arc<Routes>>,
    opening: Opening,
    gate: Gate,
    pub coalescer: Coalescer,
    /// Whether other threads receive too, so that what leaves a reorder buffer must be written before it is unlocked.
    parallel: bool,
    /// The keys whose reorder buffers hold packets.
    holding: Vec<Arc<InboundSa>>,
    missing: Vec<Gap>,
    notices: Vec<Notice>,
}

/// What the tunnel must hear of.
pub struct Notice {
    pub(crate) lane: LaneId,
    pub(crate) news: News,
}

pub(crate) enum News {
    /// A frame came, or else the lane's packets come from a new address. `from` is `None` over TCP.
    Heard { frame: Option<Control>, from: Option<Endpoints>, arrival: Arrival },
    /// These of the channel's packets are to be requested.
    Missing(Gaps),
    /// A segment of the control connection.
    Link(Vec<u8>),
}

impl Pipeline {
    pub fn new(shared: Arc<Shared>, coalescer: Coalescer, parallel: bool) -> Self {
        let (opening, holding, missing, notices) = Default::default();
        let gate = Gate::new(shared.firewall.clone(), Direction::Inbound);
        Self { shared, routes: None, opening, gate, coalescer, parallel, holding, missing, notices }
    }

    /// Takes the ESP packets at `packets` in `buffer`. They came `from` there, or over TCP, with `class` as their DSCP
    /// and ECN. Some may be kept until [`flush`](Self::flush).
    pub fn handle_packets(
        &mut self,
        buffer: &mut [u8],
        packets: impl Iterator<Item = Range<usize>> + Clone,
        from: Option<Endpoints>,
        class: u8,
        now: Instant,
        write: &mut impl FnMut(&[u8], usize),
    ) {
        let mut rest = packets.peekable();
        while let Some(first) = rest.peek() {
            let (spi, same) = (esp::spi(&buffer[first.clone()]), rest.clone());
            let count = std::iter::from_fn(|| rest.next_if(|packet| esp::spi(&buffer[packet.clone()]) == spi)).count();
            let Some(sa) = spi.and_then(|spi| self.shared.association(spi)) else {
                self.shared.drops.add(Dropped::UnknownSpi, count);
                continue;
            };
            sa.opener.open(buffer, same.take(count), &mut self.opening, |reason| sa.lane.channel.drops.add(reason, 1));
            if !self.opening.opened.is_empty() {
                self.count(&sa, buffer, from, now);
                let inner = self.deliver(&sa, buffer, class, now, write);
                sa.lane.path.inner_received.fetch_add(inner, Relaxed);
            }
        }
    }

    /// Releases what has waited long enough for its turn, and writes all that was gathered.
    pub fn flush(&mut self, now: Instant, write: &mut impl FnMut(&[u8], usize)) {
        for sa in &self.holding {
            fetch_routes(&mut self.routes, &self.shared, &mut self.coalescer);
            let Some(mut reorder) = sa.reorder.as_deref().map(lock) else { continue };
            if reorder.poll_timeout().is_some_and(|due| due <= now) {
                reorder.handle_timeout(now, &mut |packet| {
                    release(packet, sa, &mut self.gate, &mut self.coalescer, now, write)
                });
                self.coalescer.flush(write);
                reorder.poll_requests(&mut self.missing, now);
                let requests = self.missing.chunks(Gaps::MAX).map(|gaps| News::Missing(gaps.iter().copied().collect()));
                self.notices.extend(requests.map(|news| Notice { lane: sa.lane.id, news }));
                self.missing.clear();
            }
        }
        self.notices.truncate(MAX_NOTICES);
        self.holding.retain(|sa| reorder_timeout(sa).is_some());
        self.coalescer.flush(write);
        self.routes = None;
    }

    /// After a takeover, one pipeline must look after the packets that came in the reorder buffers.
    pub fn adopt_held(&mut self) {
        self.holding = self.shared.holding();
    }

    pub fn poll_notices(&mut self) -> impl Iterator<Item = Notice> {
        self.notices.drain(..)
    }

    /// When [`flush`](Self::flush) is due.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.holding.iter().filter_map(|sa| reorder_timeout(sa)).min()
    }

    /// Counts what was opened for its path, and passes on what the tunnel must hear of.
    fn count(&mut self, sa: &InboundSa, buffer: &[u8], from: Option<Endpoints>, now: Instant) {
        let (lane, over) = (&sa.lane, if from.is_some() { Encapsulation::Udp } else { Encapsulation::Tcp });
        let (mut packets, mut bytes, mut data) = (0, 0, 0);
        for opened in &self.opening.opened {
            let control = control_in(opened, buffer);
            data += u64::from(control.is_none());
            if control.is_none_or(|control| !control.is_trial()) {
                packets += 1;
                bytes += (outer::header_len(from) + esp::sealed_len(opened.payload.len())) as u64;
            }
        }
        let received = lane.path.received(over);
        received.packets.fetch_add(packets, Relaxed);
        received.bytes.fetch_add(bytes, Relaxed);
        received.data.fetch_add(data, Relaxed);
        let before = from.and_then(|from| lock(&lane.heard).replace((from, now)));
        let notice =
            |frame| Notice { lane: lane.id, news: News::Heard { frame, from, arrival: lane.path.arrival(over, now) } };
        if data < self.opening.opened.len() as u64 {
            self.notices.extend(self.opening.opened.iter().filter_map(|opened| {
                Some(match control_in(opened, buffer)? {
                    Control::Link => {
                        Notice { lane: lane.id, news: News::Link(buffer[opened.payload.clone()][1..].into()) }
                    }
                    frame => notice(Some(frame)),
                })
            }));
        } else if from != before.map(|(from, _)| from) {
            self.notices.push(notice(None));
        }
        self.notices.truncate(MAX_NOTICES);
    }

    /// Returns the number of inner packets.
    fn deliver(
        &mut self,
        sa: &Arc<InboundSa>,
        buffer: &mut [u8],
        class: u8,
        now: Instant,
        write: &mut impl FnMut(&[u8], usize),
    ) -> u64 {
        let (channel, gate, coalescer) = (&sa.lane.channel, &mut self.gate, &mut self.coalescer);
        let drop = |reason| channel.drops.add(reason, 1);
        let routes = fetch_routes(&mut self.routes, &self.shared, coalescer);
        let (mut filter, mut reorder, mut parts) = (filter(sa), None, None);
        let lock_reorder = || {
            sa.reorder.as_deref().map(lock).map(|mut reorder| {
                reorder.terms = terms(sa);
                reorder
            })
        };
        let (mut bytes, mut direct, mut inner, mut numbered, mut last) = (0, 0, 0, 0, None);
        for opened in &self.opening.opened {
            if let Some(Control::Skip(gaps)) = control_in(opened, buffer)
                && let Some(reorder) = reorder.get_or_insert_with(lock_reorder)
            {
                let mut release = |packet: &[u8]| release(packet, sa, gate, coalescer, now, write);
                gaps.as_slice().iter().for_each(|gap| reorder.handle_skip(*gap, &mut release));
                reorder.handle_timeout(now, &mut release);
            }
            let mut take = |packet: &mut [u8], class: u8, order: u32| {
                inner += 1;
                let verdict = filter.check(packet, class, routes, now);
                if let Ok(headers) = verdict {
                    (bytes, last) = (bytes + packet.len(), Some(headers));
                }
                let Some(Some(reorder)) = (order != 0).then(|| reorder.get_or_insert_with(lock_reorder)) else {
                    match &verdict {
                        Ok(headers) => direct += admit(packet, headers, sa, gate, coalescer, now, write),
                        Err(reason) => drop(*reason),
                    }
                    return;
                };
                let packet: &[u8] = match verdict {
                    // A fragment may have overtaken its first, so it is checked again when its turn comes.
                    Ok(_) | Err(Dropped::Fragment) => packet,
                    Err(reason) => {
                        drop(reason);
                        &[]
                    }
                };
                let mut release = |packet: &[u8]| release(packet, sa, gate, coalescer, now, write);
                let arrival = Numbered { order, lane: sa.lane.id.serial, packet, headers: verdict.as_ref().ok() };
                reorder.push(arrival, now, &mut release).unwrap_or_else(drop);
                numbered += 1;
            };
            decapsulate(opened, buffer, class, channel, &mut parts, &mut take);
        }
        channel.rx_bytes.fetch_add(direct as u64, Relaxed);
        if let Some(Some(reorder)) = &reorder {
            channel.rx_numbered.fetch_add(numbered, Relaxed);
            let buffer_of = |sa: &InboundSa| sa.reorder.as_ref().map(Arc::as_ptr);
            if reorder.poll_timeout().is_some() {
                // Requests are known by this key's lane, so it must be one that still exists.
                self.holding.retain(|held| buffer_of(held) != buffer_of(sa));
                self.holding.push(sa.clone());
            }
            if self.parallel {
                coalescer.flush(write);
            }
        }
        // An estimate is all that is asked: a batch counts for its last packet's flow.
        if let (Some(headers), Ok(mut flows)) = (last, self.shared.inbound_flows.try_lock()) {
            flows.add(headers.flow(self.shared.flow_seed), &headers, sa.lane.id.peer, sa.channel, bytes);
        }
        inner
    }
}

fn fetch_routes<'a>(held: &'a mut Option<Arc<Routes>>, shared: &Shared, coalescer: &mut Coalescer) -> &'a Routes {
    held.get_or_insert_with(|| {
        let routes = shared.routes();
        coalescer.translator.clone_from(&routes.translator);
        routes
    })
}

fn terms(sa: &InboundSa) -> Terms {
    let (channel, micros) = (&sa.lane.channel, |micros: u32| Duration::from_micros(micros.into()));
    Terms {
        hold: micros(channel.hold_micros.load(Relaxed)),
        round_trip: Some(micros(channel.repair_micros.load(Relaxed))).filter(|time| !time.is_zero()),
        by_flow: !sa.classifier.table.channels()[sa.channel].multipath.is_ordered(),
    }
}

fn control_in(opened: &Opened, buffer: &[u8]) -> Option<Control> {
    match (opened.next_header == esp::NEXT_PLAIT).then(|| Frame::parse(&buffer[opened.payload.clone()]))?? {
        Frame::Control(control) => Some(control),
        _ => None,
    }
}

/// Gives `take` each packet that a payload holds or completes, with its outer class and its order number.
/// `parts` is locked at the first part, for the whole batch.
fn decapsulate<'c>(
    opened: &Opened,
    buffer: &mut [u8],
    mut class: u8,
    channel: &'c ChannelShared,
    parts: &mut Option<MutexGuard<'c, Reassembler>>,
    take: &mut impl FnMut(&mut [u8], u8, u32),
) {
    let drop = |reason| channel.drops.add(reason, 1);
    let (payload, order) = (&mut buffer[opened.payload.clone()], opened.order);
    match opened.next_header {
        esp::NEXT_IPV4 | esp::NEXT_IPV6 => take(payload, class, order),
        esp::NEXT_PLAIT => match Frame::parse(payload) {
            Some(Frame::Part(part, bytes)) => {
                let parts = parts.get_or_insert_with(|| lock(&channel.parts));
                if let Some(whole) = parts.push(part, bytes, &mut class, drop) {
                    take(whole, class, order);
                }
            }
            Some(Frame::Pack) => {
                for (position, packet) in Pack::split(payload).enumerate() {
                    take(packet, class, if order == 0 { 0 } else { esp::order_after(order, position) });
                }
            }
            Some(Frame::Control(_)) => {}
            Some(Frame::Unknown) => drop(Dropped::UnknownFrame),
            None => drop(Dropped::Malformed),
        },
        _ => drop(Dropped::Malformed),
    }
}

/// Takes a packet out of a reorder buffer.
fn release(
    packet: &[u8],
    sa: &InboundSa,
    gate: &mut Gate,
    coalescer: &mut Coalescer,
    now: Instant,
    write: &mut impl FnMut(&[u8], usize),
) {
    if packet.is_empty() {
        return;
    }
    let verdict = Headers::parse(packet).and_then(|headers| match headers.fragment {
        Some(_) => filter(sa).check_channel(packet, &headers, now).map(|()| headers),
        None => Ok(headers),
    });
    match verdict {
        Ok(headers) => {
            let bytes = admit(packet, &headers, sa, gate, coalescer, now, write);
            sa.lane.channel.rx_bytes.fetch_add(bytes as u64, Relaxed);
        }
        Err(reason) => sa.lane.channel.drops.add(reason, 1),
    }
}

/// Passes a packet on if the access rules allow it, and returns its length if so. They come last, so that they see
/// each packet once and in order, and so that a change holds for those that were waiting.
#[inline(always)]
fn admit(
    packet: &[u8],
    headers: &Headers,
    sa: &InboundSa,
    gate: &mut Gate,
    coalescer: &mut Coalescer,
    now: Instant,
    write: &mut impl FnMut(&[u8], usize),
) -> usize {
    match gate.check(packet, headers, || 1, sa.lane.id.peer, now) {
        Verdict::Pass => {
            coalescer.push(packet, headers, write);
            return packet.len();
        }
        Verdict::Drop(reason) => sa.lane.channel.drops.add(reason, 1),
        Verdict::KeepAlive => {
            sa.lane.channel.drops.add(Dropped::Access, 1);
            push_keep_alive(packet, headers, coalescer, write);
        }
    }
    0
}

#[cold]
fn push_keep_alive(packet: &[u8], headers: &Headers, coalescer: &mut Coalescer, write: &mut impl FnMut(&[u8], usize)) {
    let keep_alive = KeepAlive::new(packet, headers);
    coalescer.push(keep_alive.bytes(), &keep_alive.headers, write);
}

fn filter(sa: &InboundSa) -> IngressFilter<'_> {
    IngressFilter::new(sa.lane.id.peer, &sa.classifier, sa.channel, &sa.lane.channel.fragments)
}

fn reorder_timeout(sa: &InboundSa) -> Option<Instant> {
    lock(sa.reorder.as_ref()?).poll_timeout()
}
