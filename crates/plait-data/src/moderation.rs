//! Limits how often a thread is woken, as a network card's interrupt moderation does.
//!
//! Waking a thread costs its waker, and the thread, more than a small packet does. So under a stream of them, a thread
//! that has caught up pauses instead of waiting for the next. Sparse traffic, and bulk, never meet a pause.

use std::time::{Duration, Instant};

/// The kernel adds its timer slack, which is 50 µs.
const PAUSE: Duration = Duration::from_micros(20);
/// Pauses begin after a window with so many reads, which is 40,000 a second.
const WINDOW: Duration = Duration::from_millis(1);
const STREAM: usize = 40;
/// A round that moved this much was worth its wake-up, and may have left more.
const BATCH: Work = Work { reads: 16, bytes: 32 << 10 };

/// What a round has taken from the kernel: frames and datagrams, each of which could have woken the thread.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub reads: usize,
    pub bytes: usize,
}

impl Work {
    pub fn add(&mut self, bytes: usize) {
        (self.reads, self.bytes) = (self.reads + 1, self.bytes + bytes);
    }
}

pub struct Moderation {
    window_start: Instant,
    reads: usize,
    is_streaming: bool,
}

impl Moderation {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, reads: 0, is_streaming: false }
    }

    /// How long to pause after a round.
    pub fn handle_round(&mut self, work: Work, now: Instant) -> Option<Duration> {
        let elapsed = now - self.window_start;
        self.reads += work.reads;
        if elapsed >= WINDOW {
            self.is_streaming = self.reads as f64 >= STREAM as f64 * elapsed.div_duration_f64(WINDOW);
            (self.window_start, self.reads) = (now, 0);
        }
        (self.is_streaming && (1..BATCH.reads).contains(&work.reads) && work.bytes < BATCH.bytes).then_some(PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fast_stream_of_small_packets_meets_pauses() {
        let (mut now, mut moderation) = (Instant::now(), Moderation::new(Instant::now()));
        let mut pauses = |rounds: usize, micros, reads, bytes| {
            let round = || {
                now += Duration::from_micros(micros);
                moderation.handle_round(Work { reads, bytes }, now)
            };
            std::iter::repeat_with(round).take(rounds).flatten().count()
        };
        assert_eq!(pauses(1000, 30, 1, 100), 0, "33,000 a second");
        assert!(pauses(1000, 10, 1, 100) >= 800);
        assert_eq!(pauses(1000, 80, 8, 800), 1000, "the same stream, in the batches that pauses make of it");
        assert_eq!(pauses(1000, 10, 1, 65_000) + pauses(1000, 100, 64, 6400), 0, "full rounds");
        assert_eq!(pauses(1, 5000, 1, 100), 0, "the first packet after a silence");
    }
}
