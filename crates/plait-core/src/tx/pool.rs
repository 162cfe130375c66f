//! The buffers in which outbound packets wait.

use crate::wire::virtio::MAX_FRAME;

const SIZES: [usize; 4] = [256, 2048, 16_384, MAX_FRAME];

/// Allocates only while the traffic's working set grows. Its owner drops packets while it [`is_full`](Self::is_full).
pub struct Pool {
    idle: [Vec<Box<[u8]>>; SIZES.len()],
    /// For each size, the fewest that have been idle since the last trim.
    unused: [usize; SIZES.len()],
    held: usize,
    lent: usize,
    limit: usize,
}

impl Pool {
    pub fn new(limit: usize) -> Self {
        Self { idle: Default::default(), unused: Default::default(), held: 0, lent: 0, limit }
    }

    /// The size of the buffer that would be lent for `len` bytes, at most [`MAX_FRAME`].
    pub fn size_for(len: usize) -> usize {
        SIZES[class(len)]
    }

    pub fn take(&mut self, len: usize) -> Box<[u8]> {
        let size = Self::size_for(len);
        self.lent += size;
        self.unused[class(len)] = self.unused[class(len)].min(self.idle[class(len)].len().saturating_sub(1));
        self.idle[class(len)].pop().unwrap_or_else(|| {
            self.held += size;
            while self.held > self.limit {
                let Some(other) = self.idle.iter_mut().find_map(Vec::pop) else { break };
                self.held -= other.len();
            }
            vec![0; size].into()
        })
    }

    pub fn give(&mut self, buffer: Box<[u8]>) {
        self.lent -= buffer.len();
        self.idle[class(buffer.len())].push(buffer);
    }

    /// Frees the buffers that have not been needed since this was last called.
    pub fn trim(&mut self) {
        for (idle, unused) in self.idle.iter_mut().zip(&mut self.unused) {
            self.held -= idle.drain(..idle.len().min(*unused)).map(|buffer| buffer.len()).sum::<usize>();
            idle.shrink_to(2 * idle.len());
            *unused = idle.len();
        }
    }

    /// The bytes of all buffers, lent or idle.
    pub fn footprint(&self) -> usize {
        self.held
    }

    pub fn is_full(&self) -> bool {
        self.lent > self.limit
    }
}

fn class(len: usize) -> usize {
    SIZES[..SIZES.len() - 1].iter().filter(|size| **size < len).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_buffers_of_one_size_make_room_for_another() {
        let mut pool = Pool::new(1 << 20);
        for len in [100, 60_000, 1500] {
            let mut lent = Vec::new();
            while !pool.is_full() {
                lent.push(pool.take(len));
            }
            assert!(pool.held <= (1 << 20) + MAX_FRAME && lent.len() >= (1 << 20) / Pool::size_for(len));
            lent.into_iter().for_each(|buffer| pool.give(buffer));
        }
        assert_eq!(pool.lent, 0);
    }
}
