//! Holds a sender to a rate, in turns of about a millisecond.

use std::time::{Duration, Instant};

use super::{MAX_TURN, PACKET};

const TURN: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy)]
pub struct Pacer {
    /// Bytes per second.
    rate: f64,
    /// When what has been sent will have left.
    free_at: Instant,
    turn: Duration,
}

impl Pacer {
    /// Changes the rate, in bits per second, and keeps any debt.
    pub fn set(pacer: &mut Option<Self>, bits: Option<f64>, now: Instant) {
        let free_at = pacer.map_or(now, |pacer| pacer.free_at);
        *pacer = bits.map(|bits| Self { rate: (bits / 8.0).max(1.0), free_at, turn: TURN });
    }

    /// Halves its bursts, until the rate is next set.
    pub fn smooth(&mut self) {
        self.turn = TURN / 2;
    }

    pub fn bits(&self) -> u64 {
        (8.0 * self.rate).round() as u64
    }

    pub fn blocked_until(&self, now: Instant) -> Option<Instant> {
        (self.free_at > now).then_some(self.free_at)
    }

    pub fn turn(&self) -> usize {
        (self.rate * self.turn.as_secs_f64()).clamp(1.0, MAX_TURN as f64) as usize
    }

    /// A sender that was idle, woken late or kept waiting may catch up by two turns, or by one packet.
    pub fn charge(&mut self, bytes: usize, now: Instant) {
        let slack = (2 * self.turn).max(Duration::from_secs_f64(PACKET / self.rate));
        let start = self.free_at.max(now.checked_sub(slack).unwrap_or(now));
        self.free_at = start + Duration::from_secs_f64(bytes as f64 / self.rate);
    }
}
