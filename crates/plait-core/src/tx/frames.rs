//! Frames that a thread other than the tunnel's has read and parsed.

use std::sync::Arc;

use super::{pool::Pool, segment::Packet};
use crate::{
    policy::route::Routes,
    rx::shared::Shared,
    wire::{headers::Headers, virtio::MAX_FRAME},
};

/// A batch is full at either. It is about a turn, so that the next is read while this one is sealed.
const MAX_PACKETS: usize = 256;
const MAX_BYTES: usize = 256 << 10;

/// It goes back and forth between a reader and [`Tunnel::handle_frames`](crate::Tunnel::handle_frames), which gives it
/// an empty buffer for each that it takes. So handing packets over copies none.
pub struct FrameBatch {
    shared: Arc<Shared>,
    /// Fetched once for each filling.
    routes: Option<Arc<Routes>>,
    frame: Box<[u8]>,
    pool: Pool,
    packets: Vec<(Packet, Headers)>,
    bytes: usize,
}

impl FrameBatch {
    pub fn new(shared: Arc<Shared>) -> Self {
        let mut pool = Pool::new(2 * MAX_BYTES);
        Self { shared, routes: None, frame: pool.take(MAX_FRAME), pool, packets: Vec::new(), bytes: 0 }
    }

    /// Where to read the next frame.
    pub fn buffer(&mut self) -> &mut [u8] {
        &mut self.frame
    }

    /// Takes the first `len` bytes of the [`buffer`](Self::buffer): a virtio header and a packet.
    pub fn push(&mut self, len: usize) {
        if let Some(translator) = &self.routes.get_or_insert_with(|| self.shared.routes()).translator {
            translator.outbound(&mut self.frame[..len]);
        }
        match Packet::read(&mut self.frame, len, self.shared.flow_seed, &mut self.pool) {
            Ok((packet, headers)) => {
                self.bytes += packet.footprint();
                self.packets.push((packet, headers));
            }
            Err(reason) => self.shared.drops.add(reason, 1),
        }
    }

    pub fn is_full(&self) -> bool {
        self.packets.len() >= MAX_PACKETS || self.bytes >= MAX_BYTES
    }

    /// Empties it, and makes each packet's buffer one of `to`'s.
    pub(crate) fn drain(&mut self, to: &mut Pool) -> impl Iterator<Item = (Packet, Headers)> + use<'_> {
        self.packets.iter().for_each(|(packet, _)| self.pool.give(to.take(packet.footprint())));
        (self.bytes, self.routes) = (0, None);
        self.packets.drain(..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::Sample, wire::virtio};

    #[test]
    fn the_tunnel_accounts_for_what_it_takes_and_the_batch_does_not_grow() {
        let (mut batch, mut pool) =
            (FrameBatch::new(Arc::new(Shared::new(fastrand::Rng::with_seed(1)))), Pool::new(1 << 20));
        let mut held = Vec::new();
        while !pool.is_full() {
            for size in [10, 1000, 60_000] {
                let frame = [&[0; virtio::LEN], &Sample::udp(1, 2).payload(size).bytes()[..]].concat();
                batch.buffer()[..frame.len()].copy_from_slice(&frame);
                batch.push(frame.len());
            }
            held.extend(batch.drain(&mut pool).map(|(packet, _)| packet));
            assert!(held.len() <= 3 * 16 && batch.pool.footprint() < 3 * MAX_FRAME);
        }
        assert!(held.iter().map(|packet| packet.bytes().len() - 28).eq([10, 1000, 60_000].repeat(16)));
        held.into_iter().for_each(|packet| packet.release(&mut pool));
        assert!(!pool.is_full());
    }
}
