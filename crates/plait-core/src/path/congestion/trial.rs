//! Sends a little less than arrives, to see whose the loss is. If it stops, it was ours.

use super::loss::Point;

/// The pace, as a share of what arrived.
const SLOWER: f64 = 0.9;
/// A trial lasts until so many packets would have been lost without it, within these seconds. It is short, because
/// another host's TCP soon takes up the room, and then the loss returns.
const EXPECTED_LOSSES: f64 = 10.0;
const SHORTEST: f64 = 0.3;
const LONGEST: f64 = 1.5;
/// The loss has fallen if less than this share of it is left.
const FALLEN: f64 = 0.4;
/// If this share more arrives than is sent, a queue is emptying.
const SURPLUS: f64 = 0.02;
/// The least time between two losses over which a rate is measured.
pub const LEAST_EPISODE: f64 = 0.03;

#[derive(Debug)]
pub enum Verdict {
    Ours,
    NotOurs,
    /// The packets were waiting where probes do not: behind a cap on each flow, or for the peer's CPU.
    HiddenQueue,
    /// Every packet that seemed lost has arrived after all.
    NoLoss,
}

/// What a path lost in trials, which is what it loses whatever is sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Floor {
    packets: f64,
    lost: f64,
    /// The sum of the squares of each probe's losses.
    squares: f64,
    pub trials: u32,
}

impl Floor {
    pub fn share(&self) -> f64 {
        (self.lost / self.packets.max(1.0)).clamp(0.0, 0.5)
    }

    /// How many packets are lost together with a lost one.
    pub fn burst(&self) -> f64 {
        if self.lost >= 1.0 { self.squares / self.lost } else { 0.0 }
    }

    /// In whole packets.
    pub fn sums(&self) -> [u32; 3] {
        [self.packets, self.lost, self.squares].map(|sum| sum.round() as u32)
    }

    pub fn from_sums(sums: [u32; 3], trials: u32) -> Self {
        let [packets, lost, squares] = sums.map(f64::from);
        Self { packets, lost, squares, trials }
    }

    pub fn clear(&mut self) {
        (self.lost, self.squares) = (0.0, 0.0);
    }

    /// Earlier trials count for less.
    pub fn add(&mut self, trial: Self) {
        let fade = |old: f64, new: f64| 0.7 * old + new;
        *self = Self {
            packets: fade(self.packets, trial.packets),
            lost: fade(self.lost, trial.lost.max(0.0)),
            squares: fade(self.squares, trial.squares),
            trials: self.trials.saturating_add(1),
        };
    }
}

#[derive(Debug)]
pub struct Trial {
    /// The rate of arrivals that it began with, and the first and last loss of that episode.
    pub rate: f64,
    onset: Option<Point>,
    pub last_loss: Point,
    /// What had been lost before it.
    lost_before: f64,
    /// The share lost in the episode, and over a longer time.
    acute: f64,
    usual: f64,
    began: f64,
    first: Option<Point>,
    pub seen: Floor,
}

impl Trial {
    pub fn new(rate: f64, (calm, onset): (Point, Point), last_loss: Point, acute: f64, usual: f64, now: f64) -> Self {
        Self {
            rate,
            onset: Some(onset),
            last_loss,
            lost_before: calm.lost,
            acute,
            usual,
            began: now,
            first: None,
            seen: Floor::default(),
        }
    }

    /// The rate may have been measured while a bucket still had tokens. What arrived during this trial was not.
    pub fn repeat(&self, last: Point, now: f64) -> Option<Self> {
        let (share, first) = (self.seen.share(), self.first.filter(|_| self.onset.is_some())?);
        Some(Self { onset: None, ..Self::new(last.delivery_rate(&first), (first, first), last, share, share, now) })
    }

    pub fn pace(&self) -> f64 {
        SLOWER * self.rate
    }

    pub fn advance(&mut self, before: Point, point: Point) -> Option<Verdict> {
        if point.lost <= self.lost_before {
            return Some(Verdict::NoLoss);
        }
        let lost = point.lost - before.lost;
        if before.sent_at <= self.began {
            // These left before the pace fell, so they still measure the policer.
            if let Some(onset) = self.onset.filter(|_| lost > 0.0 && point.sent_at <= self.began) {
                self.last_loss = point;
                if point.sent_at - onset.sent_at >= LEAST_EPISODE && point.share_lost(&onset) >= self.acute / 2.0 {
                    self.rate = point.delivery_rate(&onset);
                }
            }
            return None;
        }
        let (first, seen) = (*self.first.get_or_insert(before), &mut self.seen);
        (seen.packets, seen.lost) = (point.packets - first.packets, point.lost - first.lost);
        seen.squares += lost.max(0.0).powi(2);
        let seconds = point.sent_at - first.sent_at;
        if seconds < SHORTEST || seconds < LONGEST && seen.packets * self.usual < EXPECTED_LOSSES {
            return None;
        }
        Some(if -seen.lost > (SURPLUS * seen.packets).max(2.0) {
            Verdict::HiddenQueue
        } else if seen.share() < FALLEN * self.usual.max(self.acute / 2.0) {
            Verdict::Ours
        } else {
            Verdict::NotOurs
        })
    }
}
