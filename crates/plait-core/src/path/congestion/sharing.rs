//! Tells a bottleneck that another host shares, and that shows no queue, from a path that loses at random.
//!
//! Both lose as much during a trial, since the other host takes up the room. Repair would starve that host. So when a
//! transfer stays lossy and meets no bottleneck, the pace is halved for a moment: with that much room, the other host's
//! TCP loses far less, and so do we.

use super::loss::{LossMeter, Point};

const SLOWER: f64 = 0.5;
/// How long a transfer goes unexplained before the first test. Each that finds nothing triples that.
const FIRST_WAIT: f64 = 4.0;
const LONGEST_WAIT: f64 = 240.0;
/// A test lasts until so many bursts would have been lost without it, within these seconds.
const EXPECTED_BURSTS: f64 = 12.0;
const SHORTEST: f64 = 0.3;
const LONGEST: f64 = 2.0;
/// The loss has fallen if less than this share of it is left.
const FALLEN: f64 = 0.35;
/// The finding was wrong, or is out of date, if the loss is back at a rate that has fallen to this share.
const COLLAPSED: f64 = 0.25;
const LIFETIME: f64 = 240.0;

#[derive(Debug)]
pub struct Sharing {
    state: State,
    wait: f64,
}

#[derive(Debug, Clone, Copy)]
enum State {
    Explained,
    Unexplained { since: Point },
    Testing { usual: Usual, first: Option<Point> },
    Shared(Usual),
}

/// The rate and the share lost before a test, and when that began.
#[derive(Debug, Clone, Copy)]
struct Usual {
    rate: f64,
    share: f64,
    at: f64,
}

impl Usual {
    fn new(meter: &LossMeter, now: f64) -> Self {
        Self { rate: meter.delivery_rate(1.5), share: meter.share(), at: now }
    }
}

impl Default for Sharing {
    fn default() -> Self {
        Self { state: State::Explained, wait: FIRST_WAIT }
    }
}

impl Sharing {
    pub fn pace(&self) -> Option<f64> {
        if let State::Testing { usual, .. } = self.state { Some(SLOWER * usual.rate) } else { None }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.state, State::Shared(_))
    }

    /// Something else has shown that the path is shared.
    pub fn assume(&mut self, meter: &LossMeter, now: f64) {
        self.state = State::Shared(Usual::new(meter, now));
    }

    /// The path has a bottleneck of its own.
    pub fn forget(&mut self) {
        self.state = State::Explained;
    }

    /// `is_repairing` is whether a transfer's losses are being hidden from it, and `burst` how many come together.
    pub fn advance(&mut self, point: Point, meter: &LossMeter, is_repairing: bool, burst: f64, now: f64) {
        let needed = EXPECTED_BURSTS * burst.max(1.0);
        match &mut self.state {
            State::Explained if is_repairing => self.state = State::Unexplained { since: point },
            State::Explained => {}
            State::Unexplained { .. } if !is_repairing => self.forget(),
            State::Unexplained { since } => {
                let usual = Usual::new(meter, now);
                let expected = SLOWER * usual.rate / 8.0 / meter.packet_size() * usual.share * LONGEST;
                if point.sent_at - since.sent_at >= self.wait && expected >= needed {
                    self.state = State::Testing { usual, first: None };
                }
            }
            State::Testing { usual, .. } if point.sent_at <= usual.at => {}
            State::Testing { usual, first } => {
                let first = *first.get_or_insert(point);
                let (seconds, expected) =
                    (point.sent_at - first.sent_at, (point.packets - first.packets) * usual.share);
                let is_telling = seconds >= SHORTEST && expected >= needed;
                if is_telling || seconds >= LONGEST {
                    tracing::debug!(?usual, lost = point.share_lost(&first), "the pace was halved");
                }
                if is_telling && point.share_lost(&first) < FALLEN * usual.share {
                    (self.state, self.wait) = (State::Shared(*usual), FIRST_WAIT);
                } else if is_telling || seconds >= LONGEST {
                    (self.state, self.wait) = (State::Explained, LONGEST_WAIT.min(3.0 * self.wait));
                }
            }
            State::Shared(usual) => {
                let is_wrong = meter.delivery_rate(1.0) < COLLAPSED * usual.rate && meter.share() > usual.share / 2.0;
                if is_wrong || now - usual.at > LIFETIME {
                    self.forget();
                }
            }
        }
    }
}
