//! A TCP sender's window: CUBIC (RFC 9438) in outline, with a slow start that ends only in congestion.
//!
//! Nothing is sent twice. What would be a retransmission is new data, so goodput is simply what arrives.

use std::time::{Duration, Instant};

const BETA: f64 = 0.7;
const C: f64 = 0.4;
/// Linux's largest receive window.
const MAX_WINDOW: f64 = (6 << 20) as f64;
const MIN_RTO: Duration = Duration::from_millis(200);

pub struct Cubic {
    pub mss: usize,
    /// The next byte to send, and the first that is still in flight.
    pub next: u64,
    pub acked: u64,
    /// In segments.
    window: f64,
    threshold: f64,
    reno: f64,
    /// The time of the last reduction, and the window before it.
    reduced: Option<(Instant, f64)>,
    /// Congestion of bytes before this one is no news.
    recovery: u64,
    /// One segment at a time is timed: its end, and when it left.
    timed: Option<(u64, Instant)>,
    rtt: Duration,
    timeouts: u32,
    last_progress: Instant,
}

impl Cubic {
    pub fn new(mss: usize, rtt: Duration, now: Instant) -> Self {
        Self {
            mss,
            next: 0,
            acked: 0,
            window: 10.0,
            threshold: f64::MAX,
            reno: 0.0,
            reduced: None,
            recovery: 0,
            timed: None,
            rtt,
            timeouts: 0,
            last_progress: now,
        }
    }

    /// Takes as many segments as the window has room for, and returns their number. As Linux does, it waits for room
    /// for a whole `frame` of them, or for a third of the window.
    pub fn poll_segments(&mut self, frame: usize, now: Instant) -> usize {
        let room = (self.window as usize).saturating_sub((self.next - self.acked) as usize / self.mss);
        let count = if room < frame.min(self.window as usize / 3) { 0 } else { room };
        self.next += (count * self.mss) as u64;
        if count > 0 {
            self.timed.get_or_insert((self.next, now));
        }
        count
    }

    /// All before `end` has arrived or been given up.
    pub fn handle_ack(&mut self, end: u64, now: Instant) {
        let segments = end.saturating_sub(self.acked) as f64 / self.mss as f64;
        (self.acked, self.timeouts, self.last_progress) = (self.acked.max(end), 0, now);
        if let Some((_, sent)) = self.timed.take_if(|(timed, _)| end >= *timed) {
            self.rtt = (self.rtt * 7 + (now - sent)) / 8;
        }
        match self.reduced {
            _ if self.window < self.threshold => self.window += segments,
            Some((then, peak)) if end > self.recovery => {
                self.reno += segments * 3.0 * (1.0 - BETA) / (1.0 + BETA) / self.window;
                let cubic = peak + C * ((now - then).as_secs_f64() - (peak * (1.0 - BETA) / C).cbrt()).powi(3);
                self.window += segments * ((cubic.max(self.reno) - self.window) / self.window).clamp(0.0, 0.5);
            }
            _ => {}
        }
        self.window = self.window.min(MAX_WINDOW / self.mss as f64);
    }

    /// The byte `at` was lost or marked.
    pub fn handle_congestion(&mut self, at: u64, now: Instant) {
        if at >= self.recovery {
            (self.reduced, self.recovery) = (Some((now, self.window)), self.next);
            self.window = (BETA * self.window).max(2.0);
            (self.threshold, self.reno) = (self.window, self.window);
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        self.last_progress + (MIN_RTO + 2 * self.rtt) * (1 << self.timeouts.min(6))
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now >= self.poll_timeout() {
            if self.timeouts == 0 {
                self.handle_congestion(self.next, now);
            }
            (self.window, self.acked, self.recovery, self.timed) = (1.0, self.next, self.next, None);
            (self.timeouts, self.last_progress) = (self.timeouts + 1, now);
        }
    }
}
