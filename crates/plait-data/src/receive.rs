//! UDP receive -> [`Pipeline`] -> TUN write

use std::{io, ops::Range, sync::Arc, time::Instant};

use plait_core::{
    drops::Dropped,
    rx::{Pipeline, coalesce::Coalescer, shared::Shared},
    tx::segment::Packet,
    wire::outer::Endpoints,
};
use plait_sys::{
    tun::Tun,
    udp::{Datagram, RecvBatch, Udp},
};

use crate::{
    moderation::Work,
    poller::{Poller, Ready},
};

/// One thread's way in.
pub struct Receiver {
    inbox: RecvBatch,
    /// How many datagrams to ask for: few while they are large, so that they are opened while still in the cache.
    batch_size: usize,
    pub pipeline: Pipeline,
    writer: TunWriter,
    work: Work,
}

struct TunWriter {
    tun: Option<Arc<Tun>>,
    shared: Arc<Shared>,
    has_written: bool,
}

impl Receiver {
    pub fn new(shared: Arc<Shared>, tun: Option<Arc<Tun>>, parallel: bool) -> Self {
        let (tcp, udp) = tun.as_ref().map_or((false, false), |tun| (tun.tcp_offload(), tun.udp_offload()));
        let pipeline = Pipeline::new(shared.clone(), Coalescer::new(tcp, udp), parallel);
        Self {
            inbox: RecvBatch::default(),
            batch_size: RecvBatch::SLOTS,
            pipeline,
            writer: TunWriter { tun, shared, has_written: false },
            work: Work::default(),
        }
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

    /// Takes packets that came over TCP.
    pub fn handle_carried(&mut self, buffer: &mut [u8], packets: impl Iterator<Item = Range<usize>> + Clone) {
        let write = &mut |frame: &[u8], packets| self.writer.write(frame, packets);
        self.pipeline.handle_packets(buffer, packets, None, 0, Instant::now(), write);
    }

    pub fn flush(&mut self, now: Instant) {
        self.pipeline.flush(now, &mut |frame, packets| self.writer.write(frame, packets));
        if self.writer.tun.as_ref().is_some_and(|tun| tun.refuses_joined()) {
            (self.pipeline.coalescer.join_tcp, self.pipeline.coalescer.join_udp) = (false, false);
        }
    }

    /// What it has received since this was last asked, and whether it has written to the TUN device.
    pub fn take_round(&mut self) -> (Work, bool) {
        (std::mem::take(&mut self.work), std::mem::take(&mut self.writer.has_written))
    }

    /// Takes what `socket` has, in at most `calls` batches.
    fn receive(&mut self, socket: &Udp, calls: usize) {
        for _ in 0..calls {
            // An error is that nothing waits, or what ICMP said of an earlier packet; probes decide the path's state.
            let Ok(count) = socket.receive(&mut self.inbox, self.batch_size) else { return };
            let (now, drained, mut total) = (Instant::now(), count < self.batch_size, 0);
            let write = &mut |frame: &[u8], packets| self.writer.write(frame, packets);
            for index in 0..count {
                let Some(Datagram { bytes, segment, remote, local, class }) = self.inbox.get(index) else { continue };
                let len = bytes.len();
                let packets = (0..len).step_by(segment).map(|start| start..len.min(start + segment));
                self.pipeline.handle_packets(bytes, packets, Some(Endpoints { remote, local }), class, now, write);
                self.work.add(len);
                total += len;
            }
            self.batch_size = if total > count * 16_384 { 2 } else { RecvBatch::SLOTS };
            if drained {
                return;
            }
        }
    }
}

impl TunWriter {
    fn write(&mut self, frame: &[u8], packets: usize) {
        self.has_written = true;
        let Some(tun) = &self.tun else { return self.shared.drops.add(Dropped::Interface, packets) };
        let Err(error) = tun.write(frame) else { return };
        let mut written = 0;
        if packets > 1 && error.kind() == io::ErrorKind::InvalidInput {
            Packet::unjoin(frame, |single| written += usize::from(tun.write(single).is_ok()));
        }
        if written > 0 && !tun.note_refused_joined() {
            tracing::warn!(
                "the kernel refuses joined packets on the tunnel's interface ({error}); writing them singly"
            );
        }
        self.shared.drops.add(Dropped::Interface, packets.saturating_sub(written));
    }
}
