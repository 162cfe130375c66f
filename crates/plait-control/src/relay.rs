//! A reliable stream of bytes over segments that may be lost, repeated or reordered: go-back-N.
//!
//! A direct link's control connection runs in it, through a hub until the link's own path is up, and then over that. It
//! carries a few kilobytes every few minutes, so it has a fixed window and no congestion control. TLS runs inside it.
//!
//! ```text
//! session (4) | offset of the data (8) | bytes received so far (8) | data
//! ```

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

const HEADER: usize = 20;
const WINDOW: usize = 32 << 10;
/// The wait for an acknowledgment doubles so many times.
const MAX_DOUBLINGS: u32 = 3;

pub struct Stream {
    session: u32,
    /// What has not been acknowledged, and its offset.
    unacked: VecDeque<u8>,
    acked: u64,
    /// How much of that has gone since the last timeout.
    sent: usize,
    received: u64,
    owes_ack: bool,
    resend_at: Option<Instant>,
    timeouts: u32,
}

impl Stream {
    /// Both ends know `session`, and ignore the segments of any other.
    pub fn new(session: u32) -> Self {
        let (unacked, resend_at) = (VecDeque::new(), None);
        Self { session, unacked, acked: 0, sent: 0, received: 0, owes_ack: false, resend_at, timeouts: 0 }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.unacked.extend(bytes);
    }

    /// Has a segment go, even if there is nothing to say.
    pub fn greet(&mut self) {
        self.owes_ack = true;
    }

    pub fn session_of(segment: &[u8]) -> Option<u32> {
        segment.first_chunk().copied().map(u32::from_be_bytes)
    }

    pub fn backlog(&self) -> usize {
        self.unacked.len()
    }

    /// Returns the bytes that are next in order.
    pub fn handle_segment<'a>(&mut self, segment: &'a [u8]) -> &'a [u8] {
        let Some((offset, acked, data)) = self.parse(segment) else { return &[] };
        if let Some(count) =
            acked.checked_sub(self.acked).filter(|count| (1..=self.unacked.len() as u64).contains(count))
        {
            self.unacked.drain(..count as usize);
            (self.acked, self.sent) = (acked, self.sent.saturating_sub(count as usize));
            (self.resend_at, self.timeouts) = (None, 0);
        }
        if self.unacked.is_empty() {
            self.unacked.shrink_to_fit();
        }
        self.owes_ack |= !data.is_empty();
        let known = self.received.checked_sub(offset).and_then(|known| usize::try_from(known).ok());
        let new = known.and_then(|known| data.get(known..)).unwrap_or_default();
        self.received += new.len() as u64;
        new
    }

    fn parse<'a>(&self, segment: &'a [u8]) -> Option<(u64, u64, &'a [u8])> {
        let (offset, rest) = segment.strip_prefix(&self.session.to_be_bytes())?.split_first_chunk()?;
        let (acked, data) = rest.split_first_chunk()?;
        Some((u64::from_be_bytes(*offset), u64::from_be_bytes(*acked), data))
    }

    /// Says whether segments have gone unanswered, and are to go again.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        let is_due = self.resend_at.is_some_and(|at| at <= now);
        if is_due {
            (self.sent, self.resend_at, self.timeouts) = (0, None, MAX_DOUBLINGS.min(self.timeouts + 1));
        }
        is_due
    }

    /// What was sent has probably been lost, since the way has changed.
    pub fn resend_now(&mut self) {
        (self.sent, self.resend_at, self.timeouts) = (0, None, 0);
    }

    /// The next segment, of at most `size` bytes, for a way on which an answer may take `patience`.
    pub fn poll_segment(&mut self, size: usize, patience: Duration, now: Instant) -> Option<Vec<u8>> {
        let range = self.sent..self.unacked.len().min(WINDOW).min(self.sent + size - HEADER);
        let (offset, owes_ack) = (self.acked + self.sent as u64, std::mem::take(&mut self.owes_ack));
        self.sent = range.end;
        if self.sent > 0 {
            self.resend_at.get_or_insert(now + patience * (1 << self.timeouts));
        }
        (owes_ack || !range.is_empty()).then(|| {
            let mut segment =
                [&self.session.to_be_bytes()[..], &offset.to_be_bytes(), &self.received.to_be_bytes()].concat();
            segment.extend(self.unacked.range(range));
            segment
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.resend_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_once_and_in_order_through_loss_repeats_and_reordering() {
        for seed in 0..20 {
            let (mut random, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
            let written = [(); 2].map(|()| Vec::from_iter((0..random.usize(..100_000)).map(|_| random.u8(..))));
            let (mut ends, mut read) = ([Stream::new(7), Stream::new(7)], [Vec::new(), Vec::new()]);
            let mut stranger = Stream::new(8);
            stranger.write(b"of another session");
            let mut flying = vec![(0, stranger.poll_segment(100, Duration::ZERO, now).unwrap())];
            (0..2).for_each(|end| ends[end].write(&written[end]));
            for _ in 0..5000 {
                now += Duration::from_millis(100);
                for (number, end) in ends.iter_mut().enumerate() {
                    end.handle_timeout(now);
                    let size = random.usize(100..3000);
                    while let Some(segment) = end.poll_segment(size, Duration::from_millis(300), now) {
                        assert!(segment.len() <= size);
                        flying.extend(vec![(1 - number, segment); [0, 2, 1, 1, 1, 1, 1, 1][random.usize(..8)]]);
                    }
                }
                for (to, segment) in flying.extract_if(.., |_| random.u8(..10) > 0) {
                    read[1 - to].extend_from_slice(ends[to].handle_segment(&segment));
                }
            }
            assert!(read == written, "seed {seed}");
            assert!(ends.iter().all(|end| end.backlog() == 0 && end.poll_timeout().is_none()));
        }
    }
}
