//! What the latest probes say: the delay of the empty path, the queue above it, and the rates at both ends.
//!
//! A one-way delay here includes the offset between the two clocks, so only its differences mean anything.

use std::time::{Duration, Instant};

/// Probes are this far apart, in bits of traffic, so that they take a small share of a slow path.
const PROBE_SPACING: f64 = 64e3;
const SHORTEST_PROBE_INTERVAL: f64 = 0.010;
const LONGEST_PROBE_INTERVAL: f64 = 0.050;
/// Between this many samples and twice as many are kept.
const KEPT: usize = 256;
/// The base delay may rise this fast: twice the drift that two clocks are allowed.
const DRIFT: f64 = 200e-6;
/// A queue stands when every probe of this long a time has met it.
pub const WINDOW: f64 = 0.05;
const WINDOW_SAMPLES: usize = 4;
/// The longest time over which the bottleneck's rate is measured.
const LONGEST_MEASUREMENT: f64 = 0.3;

/// The queue that is tolerated on a path without jitter.
const TOLERANCE: f64 = 0.005;
const JITTER_MARGIN: f64 = 3.0;
const MOST_JITTER: f64 = 0.010;
/// Between these rates, a queue becomes ever more likely to be in a socket whose reader waits for the CPU. A pace
/// would cost such a path speed, so the queue must be deeper and must stand for longer.
const SLOW_PATH: f64 = 300e6;
const FAST_PATH: f64 = 1e9;
const FAST_TOLERANCE: f64 = 0.010;
const FAST_UNPACED_TOLERANCE: f64 = 0.030;
const FAST_UNPACED_WINDOW: f64 = 0.25;
/// A queue that holds fewer bits of ours than this, three full packets, is not one that a pace could shorten.
const LEAST_BACKLOG: f64 = 36e3;
/// Less than this share of a flood arrives.
const FLOODED: f64 = 0.3;
/// A queue that shrinks faster than this is what a stall left behind, and needs no help.
const DRAINING_ALONE: f64 = -0.1;
/// Delay that lasts this long while we send too little to cause it is the path's own.
const IDLE_REBASE: f64 = 3.0;
/// If it moves after this long, it is another host's queue, which is remembered for that long.
const FOREIGN_AGE: f64 = 0.9;
const FOREIGN_MEMORY: f64 = 4.0;
/// The peer may count this many bytes for each of ours.
const MOST_OVERCOUNT: f64 = 1.1;
/// The share of bytes that arrives is averaged over about this many seconds without a queue.
const ARRIVAL_MEMORY: f64 = 2.0;

/// The answer to one probe. Probes bypass Plait's queues and share the bottleneck's.
#[derive(Clone, Copy, Debug)]
pub struct Feedback {
    /// When the probe left.
    pub sent: Instant,
    /// When it arrived, by the peer's clock, which may have any offset and drift by 100 ppm.
    pub received: Duration,
    /// Outer bytes that we had sent on this path before the probe, in all.
    pub sent_bytes: u64,
    /// Outer bytes that the peer had received on it when the probe arrived, in all.
    pub received_bytes: u64,
    /// The same two in packets. They wrap.
    pub sent_packets: u32,
    pub received_packets: u32,
    /// Whether the pace delayed any traffic since the previous probe.
    pub held_back: bool,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    sent: f64,
    delay: f64,
    sent_bytes: u64,
    received_bytes: u64,
}

#[derive(Debug, Default)]
pub struct History {
    /// Both clocks at the first feedback. Times count from there.
    epoch: Option<(Instant, Duration)>,
    samples: Vec<Sample>,
    base: f64,
    /// Since when we have sent too little to cause the delay, and the least delay since.
    idle: Option<(f64, f64)>,
    /// When the delay last moved while that was so, and that least delay. Anything lower means that the queue has gone.
    foreign_queue: Option<(f64, f64)>,
    jitter: f64,
    round_trip: f64,
    /// Fading sums of the bytes sent and received while there was no queue.
    calm_sent: f64,
    calm_received: f64,
}

impl History {
    /// Returns the time now, unless the feedback was overtaken by a later one.
    pub fn record(&mut self, feedback: Feedback, now: Instant) -> Option<f64> {
        let (our_epoch, peer_epoch) = *self.epoch.get_or_insert((feedback.sent, feedback.received));
        let sent = feedback.sent.checked_duration_since(our_epoch)?.as_secs_f64();
        let delay = feedback.received.as_secs_f64() - peer_epoch.as_secs_f64() - sent;
        let sample = Sample { sent, delay, sent_bytes: feedback.sent_bytes, received_bytes: feedback.received_bytes };
        if let Some(&previous) = self.samples.last() {
            if sent <= previous.sent {
                return None;
            }
            self.base += DRIFT * (sent - previous.sent);
            if sample.sent_bytes < previous.sent_bytes || sample.received_bytes < previous.received_bytes {
                self.samples.clear();
            }
        }
        if self.samples.len() == 2 * KEPT {
            self.samples.drain(..KEPT);
        }
        self.samples.push(sample);
        self.base = self.base.min(delay);

        let round_trip = (now.saturating_duration_since(feedback.sent).as_secs_f64() - (delay - self.base)).max(0.0);
        self.round_trip += (round_trip - self.round_trip) / self.samples.len().min(8) as f64;
        self.track_jitter();
        self.track_arrivals();
        self.track_idle_delay(sample);
        Some(now.saturating_duration_since(our_epoch).as_secs_f64())
    }

    /// Jitter is delay that turns round from one probe to the next. A queue that grows or shrinks has none.
    fn track_jitter(&mut self) {
        if let [.., first, second, third] = self.samples[..] {
            let (before, after) = (second.delay - first.delay, third.delay - second.delay);
            let turn = if before * after < 0.0 { before.abs().min(after.abs()) } else { 0.0 };
            self.jitter += (turn.min(MOST_JITTER) - self.jitter) / 32.0;
        }
    }

    fn track_arrivals(&mut self) {
        if let [.., previous, latest] = self.samples[..]
            && previous.delay.max(latest.delay) - self.base < self.tolerance(self.send_rate())
        {
            let fade = (-(latest.sent - previous.sent) / ARRIVAL_MEMORY).exp();
            self.calm_sent = self.calm_sent * fade + (latest.sent_bytes - previous.sent_bytes) as f64;
            self.calm_received = self.calm_received * fade + (latest.received_bytes - previous.received_bytes) as f64;
        }
    }

    fn track_idle_delay(&mut self, sample: Sample) {
        self.foreign_queue.take_if(|(_, least)| sample.delay < *least - TOLERANCE / 2.0);
        let queue = sample.delay - self.base;
        if queue < TOLERANCE || queue.min(WINDOW) * self.send_rate() >= LEAST_BACKLOG / 8.0 {
            self.idle = None;
            return;
        }
        let (since, least) = self.idle.get_or_insert((sample.sent, sample.delay));
        if (sample.delay - *least).abs() > TOLERANCE && sample.sent - *since >= FOREIGN_AGE {
            self.foreign_queue = Some((sample.sent, *least));
        }
        *least = least.min(sample.delay);
        if sample.sent - *since >= IDLE_REBASE {
            (self.base, self.idle) = (*least, None);
        }
    }

    /// Whether another host had a queue on the path just before our traffic began.
    pub fn was_crowded(&self) -> bool {
        self.foreign_queue.is_some_and(|(seen, _)| self.latest() - seen < FOREIGN_MEMORY)
    }

    /// Takes the present delay for that of the empty path. Should that be wrong, the first lower delay corrects it.
    pub fn accept_delay(&mut self) {
        if let Some(window) = self.last(WINDOW) {
            self.base = window.least_delay();
        }
    }

    /// The bottleneck's rate, if traffic of ours stands in its queue.
    pub fn standing_queue(&self, paced: bool) -> Option<f64> {
        if let Some(rate) = self.flooded() {
            return Some(rate);
        }
        let rate = self.delivery_rate(self.last(WINDOW)?)?;
        let caution = if paced { 0.0 } else { fastness(rate) };
        let window = self.last(WINDOW + caution * (FAST_UNPACED_WINDOW - WINDOW))?;
        let queue = window.least_delay() - self.base;
        let stands = queue > self.tolerance(rate).max(caution * FAST_UNPACED_TOLERANCE);
        let ours = queue * rate >= LEAST_BACKLOG;
        (stands && ours && window.slope() > DRAINING_ALONE).then(|| self.busy_rate(rate).unwrap_or(rate))
    }

    /// A flood loses most probes along with the rest, so two that come through must do.
    fn flooded(&self) -> Option<f64> {
        let pair = Span(self.samples.last_chunk::<2>()?);
        let rate = self.delivery_rate(pair)?;
        let deep = self.queue() > FAST_UNPACED_TOLERANCE && self.queue() * rate >= LEAST_BACKLOG;
        (deep && pair.duration() >= WINDOW && rate < FLOODED * pair.send_rate()).then_some(rate)
    }

    /// The rate of arrivals since the queue formed, at a bottleneck of `about` that rate.
    pub fn busy_rate(&self, about: f64) -> Option<f64> {
        let (least, earliest) = (self.base + self.tolerance(about) / 2.0, self.latest() - LONGEST_MEASUREMENT);
        let busy = self.samples.iter().rev().take_while(|sample| sample.delay > least && sample.sent >= earliest);
        self.delivery_rate(Span::new(&self.samples[self.samples.len() - busy.count()..])?)
    }

    /// The rate at which bytes came out of the path. Those that it loses even without a queue count as having come out,
    /// which also makes up for the two ends counting streams differently.
    pub fn delivery_rate(&self, span: Span) -> Option<f64> {
        let (first, last) = span.steady_ends();
        let arriving = if self.calm_sent > 0.0 { (self.calm_received / self.calm_sent).clamp(0.5, 1.0) } else { 1.0 };
        let received = (last.received_bytes - first.received_bytes) as f64 / arriving;
        let bytes = received.min((last.sent_bytes - first.sent_bytes) as f64);
        let time = (last.sent + last.delay) - (first.sent + first.delay);
        (time > 0.0 && bytes > 0.0).then(|| 8.0 * bytes / time)
    }

    /// The queue that a path of this rate may have without anything being done about it.
    pub fn tolerance(&self, rate: f64) -> f64 {
        TOLERANCE + fastness(rate) * (FAST_TOLERANCE - TOLERANCE) + JITTER_MARGIN * self.jitter
    }

    /// The wait at the bottleneck: the lesser of the last two, since one probe alone may have been held up by chance.
    pub fn queue(&self) -> f64 {
        self.samples.iter().rev().take(2).map(|sample| sample.delay - self.base).reduce(f64::min).unwrap_or(0.0)
    }

    pub fn send_rate(&self) -> f64 {
        self.last(WINDOW).map_or(0.0, Span::send_rate)
    }

    /// Without the queue in our direction.
    pub fn round_trip(&self) -> f64 {
        self.round_trip
    }

    /// When the probe that was answered last had arrived, with the offset between the clocks.
    pub fn latest_arrival(&self) -> f64 {
        self.samples.last().map_or(0.0, |sample| sample.sent + sample.delay)
    }

    /// When the probe that was answered last had left.
    pub fn latest(&self) -> f64 {
        self.samples.last().map_or(0.0, |sample| sample.sent)
    }

    /// The probes that left at `time` or later, if there are enough to judge by.
    pub fn since(&self, time: f64) -> Option<Span<'_>> {
        self.between(time, f64::MAX)
    }

    pub fn between(&self, start: f64, end: f64) -> Option<Span<'_>> {
        let position = |time| self.samples.partition_point(|sample| sample.sent < time);
        Span::new(&self.samples[position(start)..position(end)])
    }

    /// Whether waiting longer would push samples since `time` out of the history.
    pub fn is_full_since(&self, time: f64) -> bool {
        self.since(time).is_some_and(|span| span.0.len() >= KEPT)
    }

    /// The fewest latest probes that cover `duration`.
    pub fn last(&self, duration: f64) -> Option<Span<'_>> {
        let earliest = self.latest() - duration;
        let first = self.samples.partition_point(|sample| sample.sent <= earliest).checked_sub(1)?;
        Span::new(&self.samples[first.min(self.samples.len().checked_sub(WINDOW_SAMPLES)?)..])
    }
}

/// From 0 on a slow path to 1 on a fast one.
pub fn fastness(rate: f64) -> f64 {
    ((rate - SLOW_PATH) / (FAST_PATH - SLOW_PATH)).clamp(0.0, 1.0)
}

/// Samples in a row, at least two.
#[derive(Clone, Copy)]
pub struct Span<'a>(&'a [Sample]);

impl<'a> Span<'a> {
    fn new(samples: &'a [Sample]) -> Option<Self> {
        (samples.len() >= WINDOW_SAMPLES).then_some(Self(samples))
    }

    pub fn duration(self) -> f64 {
        self.0[self.0.len() - 1].sent - self.0[0].sent
    }

    pub fn send_rate(self) -> f64 {
        8.0 * (self.0[self.0.len() - 1].sent_bytes - self.0[0].sent_bytes) as f64 / self.duration()
    }

    /// How fast our backlog shrank, in seconds a second, at a bottleneck of this rate. Streams count as sent once they
    /// are in their sockets, so part of it may be there, and show only as more arriving than was sent.
    pub fn relief(self, rate: f64) -> f64 {
        let received =
            8.0 * (self.0[self.0.len() - 1].received_bytes - self.0[0].received_bytes) as f64 / self.duration();
        let surplus = received / MOST_OVERCOUNT - self.send_rate();
        if surplus > 0.0 { (surplus / rate).max(-self.slope()) } else { -self.slope() }
    }

    /// How fast the delay grew, in seconds a second.
    fn slope(self) -> f64 {
        let (first, last) = self.steady_ends();
        (last.delay - first.delay) / (last.sent - first.sent)
    }

    /// How far the delay moved, jitter aside.
    pub fn wander(self) -> f64 {
        let floors = self.0.windows(WINDOW_SAMPLES).map(|samples| Span(samples).least_delay());
        floors.fold(f64::MIN, f64::max) - self.least_delay()
    }

    fn least_delay(self) -> f64 {
        self.0.iter().map(|sample| sample.delay).fold(f64::MAX, f64::min)
    }

    /// The quickest probe near each end. Jitter only ever adds delay, so these two have the least of it.
    fn steady_ends(self) -> (Sample, Sample) {
        let quickest = |samples: &[Sample]| {
            samples
                .iter()
                .copied()
                .fold(samples[0], |best, sample| if sample.delay < best.delay { sample } else { best })
        };
        let near = (self.0.len() / 3).max(1);
        (quickest(&self.0[..near]), quickest(&self.0[self.0.len() - near..]))
    }
}

pub fn probe_interval(rate: f64) -> f64 {
    (PROBE_SPACING / rate).clamp(SHORTEST_PROBE_INTERVAL, LONGEST_PROBE_INTERVAL)
}
