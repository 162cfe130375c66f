//! UDP receive -> open -> police -> reorder -> coalesce -> TUN write

use std::{
    ops::Range,
    sync::{Arc, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use plait_core::{
    drops::Dropped,
    policy::{filter::IngressFilter, route::Routes},
    rx::coalesce::Coalescer,
    tx::segment::Packet,
    wire::{
        esp::{self, Opened, Opening},
        frame::{Frame, Probe},
        headers::Headers,
    },
};
use plait_sys::{
    tun::Tun,
    udp::{Datagram, Inbox, Origin, Udp},
};

use crate::{
    poller::{Poller, Ready},
    shared::{Inlet, Notice, Shared, lock, outer_header},
};

/// The notices that may wait for the dispatcher. Past this, a peer is probing far faster than it should.
const MAX_NOTICES: usize = 1024;

/// One thread's receiving line.
pub struct Receiver {
    inbox: Inbox,
    /// How many datagrams to ask for: few while they are large, so that they are opened while still in the cache.
    appetite: usize,
    pub line: Line,
}

pub struct Line {
    shared: Arc<Shared>,
    opening: Opening,
    exit: Exit,
    /// Whether other threads receive too, so that what leaves a reorder buffer must be written before it is unlocked.
    parallel: bool,
    /// The keys whose reorder buffers hold packets.
    holding: Vec<Arc<Inlet>>,
    pub notices: Vec<Notice>,
}

/// The end of the line.
struct Exit {
    shared: Arc<Shared>,
    tun: Option<Arc<Tun>>,
    coalescer: Coalescer,
}

impl Receiver {
    pub fn new(shared: Arc<Shared>, tun: Option<Arc<Tun>>, parallel: bool) -> Self {
        let (tcp, udp) = tun.as_ref().map_or((false, false), |tun| (tun.tcp_offload(), tun.udp_offload()));
        let exit = Exit { shared: shared.clone(), tun, coalescer: Coalescer::new(tcp, udp) };
        let line =
            Line { shared, opening: Opening::default(), exit, parallel, holding: Vec::new(), notices: Vec::new() };
        Self { inbox: Inbox::default(), appetite: Inbox::SLOTS, line }
    }

    /// Serves every socket that is ready, and the first priority among them the most.
    pub fn receive_ready(&mut self, ready: &[Ready], poller: &Poller) {
        let mut first = None;
        for ready in ready {
            if let Ready::Udp { priority, fd } = *ready
                && let Some(socket) = poller.socket(fd)
            {
                self.receive(&socket, if *first.get_or_insert(priority) == priority { 4 } else { 1 });
            }
        }
    }

    /// Takes what `socket` has, in at most `calls` batches.
    fn receive(&mut self, socket: &Udp, calls: usize) {
        for _ in 0..calls {
            // An error is that nothing waits, or what ICMP said of an earlier packet; the probes judge the path.
            let Ok(count) = socket.receive(&mut self.inbox, self.appetite) else { return };
            let (now, drained, mut bytes) = (Instant::now(), count < self.appetite, 0);
            let routes = self.line.shared.routes();
            for index in 0..count {
                let Some(Datagram { bytes: datagram, segment, origin, class }) = self.inbox.get(index) else {
                    continue;
                };
                let len = datagram.len();
                let packets = (0..len).step_by(segment).map(|start| start..len.min(start + segment));
                self.line.handle(datagram, packets, Some(origin), class, &routes, now);
                bytes += len;
            }
            self.appetite = if bytes > count * 16_384 { 2 } else { Inbox::SLOTS };
            if drained {
                return;
            }
        }
    }
}

impl Line {
    /// Takes the ESP packets at `packets` in `buffer`. They came from `origin`, or over TCP.
    pub fn handle(
        &mut self,
        buffer: &mut [u8],
        packets: impl Iterator<Item = Range<usize>> + Clone,
        origin: Option<Origin>,
        class: u8,
        routes: &Routes,
        now: Instant,
    ) {
        let mut rest = packets.peekable();
        while let Some(first) = rest.peek() {
            let (spi, same) = (esp::spi(&buffer[first.clone()]), rest.clone());
            let count = std::iter::from_fn(|| rest.next_if(|packet| esp::spi(&buffer[packet.clone()]) == spi)).count();
            let inlets = self.shared.inlets.read().unwrap_or_else(PoisonError::into_inner);
            let inlet = spi.and_then(|spi| inlets.get(&spi).cloned());
            drop(inlets);
            let Some(inlet) = inlet else {
                self.shared.drops.add(Dropped::UnknownSpi, count);
                continue;
            };
            inlet
                .opener
                .open(buffer, same.take(count), &mut self.opening, |reason| inlet.lane.channel.drops.add(reason, 1));
            if !self.opening.opened.is_empty() {
                self.count(&inlet, buffer, origin, now);
                self.accept(&inlet, buffer, class, routes, now);
            }
        }
    }

    /// Releases what has waited long enough for its turn, and writes all that was gathered.
    pub fn finish(&mut self, now: Instant) {
        let Self { holding, exit, shared, .. } = self;
        holding.retain(|inlet| {
            let Some(mut reorder) = inlet.reorder.as_deref().map(lock) else { return false };
            if reorder.poll_timeout().is_some_and(|due| due <= now) {
                let routes = shared.routes();
                reorder
                    .handle_timeout(now, &mut |packet| exit.release(packet, &mut police(inlet, &routes), inlet, now));
                exit.flush();
            }
            reorder.poll_timeout().is_some()
        });
        exit.flush();
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.holding.iter().filter_map(|inlet| lock(inlet.reorder.as_ref()?).poll_timeout()).min()
    }

    /// Counts what was opened for its path, and passes on what the dispatcher must hear of.
    fn count(&mut self, inlet: &Inlet, buffer: &[u8], origin: Option<Origin>, now: Instant) {
        let (lane, tcp, opened) = (&inlet.lane, origin.is_none(), &self.opening.opened);
        let probe = |opened: &Opened| match (opened.next_header == esp::NEXT_PLAIT)
            .then(|| Frame::parse(&buffer[opened.payload.clone()]))
        {
            Some(Some(Frame::Probe(probe))) => Some(probe),
            _ => None,
        };
        let counted = opened.iter().filter(|opened| probe(opened).is_none_or(|probe| !probe.is_trial()));
        let size = |opened: &Opened| (outer_header(origin.as_ref()) + esp::sealed_len(opened.payload.len())) as u64;
        let (packets, bytes) = counted.fold((0, 0), |(packets, bytes), opened| (packets + 1, bytes + size(opened)));
        let received = lane.path.received(tcp);
        received.packets.fetch_add(packets, Relaxed);
        received.bytes.fetch_add(bytes, Relaxed);
        let mut notify = |frame: Option<Probe>| {
            if self.notices.len() < MAX_NOTICES {
                self.notices.push(Notice { lane: lane.clone(), origin, frame, arrival: lane.path.arrival(tcp, now) });
            }
        };
        let probes = opened.iter().filter_map(probe).map(|probe| notify(Some(probe))).count();
        received.data.fetch_add((opened.len() - probes) as u64, Relaxed);
        let moved = origin.is_some_and(|new| lock(&lane.heard).replace((new, now)).is_none_or(|(old, _)| old != new));
        if moved && probes == 0 {
            notify(None);
        }
    }

    fn accept(&mut self, inlet: &Arc<Inlet>, buffer: &mut [u8], class: u8, routes: &Routes, now: Instant) {
        let (channel, exit) = (&inlet.lane.channel, &mut self.exit);
        let drop = |reason| channel.drops.add(reason, 1);
        let (mut police, mut reorder) = (police(inlet, routes), inlet.reorder.as_deref().map(lock));
        reorder
            .iter_mut()
            .for_each(|reorder| reorder.set_hold(Duration::from_micros(channel.hold_micros.load(Relaxed).into())));
        let (mut parts, mut bytes, mut last) = (None, 0, None);
        for Opened { payload, next_header, order } in &self.opening.opened {
            let packet = match *next_header {
                esp::NEXT_IPV4 | esp::NEXT_IPV6 => Some(&mut buffer[payload.clone()]),
                esp::NEXT_PLAIT => match Frame::parse(&buffer[payload.clone()]) {
                    Some(Frame::Part(part, bytes)) => {
                        parts.get_or_insert_with(|| lock(&channel.parts)).push(part, bytes, drop)
                    }
                    frame => frame.is_none().then(|| drop(Dropped::Malformed)).and(None),
                },
                _ => {
                    drop(Dropped::Malformed);
                    None
                }
            };
            let Some(packet) = packet else { continue };
            let verdict = police.check(packet, class, now);
            if let Ok(headers) = verdict {
                (bytes, last) = (bytes + packet.len(), Some(headers));
            }
            match (verdict, reorder.as_mut().filter(|_| *order != 0)) {
                (Ok(headers), None) => exit.push(packet, &headers),
                (Err(reason), None) => drop(reason),
                (verdict, Some(reorder)) => {
                    // A fragment may have overtaken its first, so it is policed again when its turn comes.
                    let refused =
                        verdict.err().filter(|reason| *reason != Dropped::Fragment).inspect(|reason| drop(*reason));
                    let packet: &[u8] = if refused.is_some() { &[] } else { packet };
                    let mut deliver = |packet: &[u8]| exit.release(packet, &mut police, inlet, now);
                    reorder.push(*order, inlet.lane.id, packet, now, &mut deliver).unwrap_or_else(drop);
                }
            }
        }
        if let Some(reorder) = &reorder {
            let same_buffer =
                |other: &Arc<Inlet>| other.reorder.as_ref().map(Arc::as_ptr) == inlet.reorder.as_ref().map(Arc::as_ptr);
            if reorder.poll_timeout().is_some() && !self.holding.iter().any(same_buffer) {
                self.holding.push(inlet.clone());
            }
            if self.parallel {
                exit.flush();
            }
        } else {
            channel.rx_bytes.fetch_add(bytes as u64, Relaxed);
        }
        // An estimate is all that is asked: a batch counts for its last packet's flow.
        if let (Some(headers), Ok(mut flows)) = (last, self.shared.inbound_flows.try_lock()) {
            flows.add(headers.flow(self.shared.seed), &headers, inlet.lane.peer, inlet.channel, bytes);
        }
    }
}

fn police<'a>(inlet: &'a Inlet, routes: &'a Routes) -> IngressFilter<'a> {
    let Inlet { lane, table, channel, .. } = inlet;
    IngressFilter {
        routes,
        peer: lane.peer,
        table,
        channel: *channel,
        fragments: &lane.channel.fragments,
        admitted: None,
    }
}

impl Exit {
    /// Takes a packet out of a reorder buffer.
    fn release(&mut self, packet: &[u8], police: &mut IngressFilter<'_>, inlet: &Inlet, now: Instant) {
        if packet.is_empty() {
            return;
        }
        let verdict = Headers::parse(packet).and_then(|headers| match headers.fragment {
            Some(_) => police.check_channel(packet, &headers, now).map(|()| headers),
            None => Ok(headers),
        });
        match verdict {
            Ok(headers) => {
                inlet.lane.channel.rx_bytes.fetch_add(packet.len() as u64, Relaxed);
                self.push(packet, &headers);
            }
            Err(reason) => inlet.lane.channel.drops.add(reason, 1),
        }
    }

    fn push(&mut self, packet: &[u8], headers: &Headers) {
        let Self { shared, tun, coalescer } = self;
        coalescer.push(packet, headers, &mut |frame, packets| write(tun.as_deref(), frame, packets, shared));
    }

    fn flush(&mut self) {
        let Self { shared, tun, coalescer } = self;
        coalescer.flush(&mut |frame, packets| write(tun.as_deref(), frame, packets, shared));
        if shared.tun_joins_fail.load(Relaxed) {
            (coalescer.join_tcp, coalescer.join_udp) = (false, false);
        }
    }
}

fn write(tun: Option<&Tun>, frame: &[u8], packets: usize, shared: &Shared) {
    let Some(tun) = tun else { return shared.drops.add(Dropped::Interface, packets) };
    let Err(error) = tun.write(frame) else { return };
    let mut written = 0;
    if packets > 1 && error.kind() == std::io::ErrorKind::InvalidInput {
        Packet::unjoin(frame, |single| written += usize::from(tun.write(single).is_ok()));
    }
    if written > 0 && !shared.tun_joins_fail.swap(true, Relaxed) {
        tracing::warn!("the kernel refuses joined packets on the tunnel's interface ({error}); writing them singly");
    }
    shared.drops.add(Dropped::Interface, packets.saturating_sub(written));
}
