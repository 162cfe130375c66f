//! While another host keeps the bottleneck's queue full, the path is unpaced, and its traffic's own congestion control
//! wins its share. A brief dip in the pace, too short to cost a packet, tells how much of the queue is ours.

use super::history::{History, probe_interval};

const DIP_INTERVAL: f64 = 1.0;
/// Shorter than CoDel's interval.
const DIP_LENGTH: f64 = 0.07;
const DIP_PROBES: f64 = 5.0;
const DEEPEST: f64 = 0.5;
/// A dip removes at most this share of the queue, so that the bottleneck stays busy.
const MOST_OF_QUEUE: f64 = 0.7;
/// The path is ours again when the queue answers this many dips in a row by this share of what we held back.
const DIPS_ANSWERED: u32 = 2;
const ALONE: f64 = 0.85;
/// The contest is over once the delay has stayed low, or level, for this long.
const PEACE: f64 = 2.5;

pub enum End {
    /// The queue is gone, or is ours.
    Over,
    /// It is time to try in earnest: steady traffic of others leaves room for a pace.
    Retest,
    LongerRoute,
}

#[derive(Debug)]
pub struct Contest {
    until: f64,
    queue_seen: f64,
    next_dip: f64,
    dip: Option<Dip>,
    answered: u32,
    pace: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
struct Dip {
    start: f64,
    end: f64,
}

impl Contest {
    pub fn new(length: f64, now: f64) -> Self {
        Self { until: now + length, queue_seen: now, next_dip: now + DIP_INTERVAL, dip: None, answered: 0, pace: None }
    }

    pub fn pace(&self) -> Option<f64> {
        self.pace
    }

    pub fn advance(&mut self, history: &History, now: f64) -> Option<End> {
        let tolerance = history.tolerance(history.send_rate());
        if history.queue() > tolerance {
            self.queue_seen = now;
        }
        if let Some(dip) = self.dip {
            self.pace = self.pace.filter(|_| now < dip.end);
            if history.latest() >= dip.end {
                // Had any of the delay been a queue with traffic of ours in it, the dips would have stirred it.
                if history.last(PEACE).is_some_and(|lately| lately.wander() < tolerance / 4.0) {
                    return Some(End::LongerRoute);
                }
                let answer = dip.answer(history);
                self.answered = if answer.is_some_and(|answer| answer >= ALONE) { self.answered + 1 } else { 0 };
                (self.dip, self.next_dip) = (None, if self.answered > 0 { now } else { now + DIP_INTERVAL });
            }
        } else if now >= self.next_dip && history.queue() > 2.0 * tolerance {
            self.begin_dip(history, now);
        }
        let is_over = self.answered >= DIPS_ANSWERED || now >= self.queue_seen + PEACE;
        is_over.then_some(End::Over).or((now >= self.until).then_some(End::Retest))
    }

    fn begin_dip(&mut self, history: &History, now: f64) {
        if let Some(rate) = history.standing_queue(true) {
            let length = DIP_LENGTH.max(DIP_PROBES * probe_interval(rate));
            self.pace = Some(rate * DEEPEST.max(1.0 - MOST_OF_QUEUE * history.queue() / length));
            self.dip = Some(Dip { start: now, end: now + length });
        }
    }
}

impl Dip {
    /// How far the queue fell, as a share of how far it would have had all of it been ours.
    fn answer(self, history: &History) -> Option<f64> {
        let during = history.between(self.start, self.end)?;
        let before = history.delivery_rate(history.between(self.start - 3.0 * (self.end - self.start), self.start)?)?;
        let expected = 1.0 - during.send_rate() / before;
        (expected > 0.0).then(|| during.relief(before) / expected)
    }
}
