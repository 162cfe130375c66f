//! One direction of the emulated link, with no device and no clock:
//! loss -> size limit -> policer -> the link's queue -> the flow's queue -> CE mark -> delay -> duplication.
//!
//! The lab runs it in real time, and the simulator on virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::mem;
use std::time::{Duration, Instant};

use rustc_hash::{FxBuildHasher, FxHashMap};

pub const ETHERNET_HEADER: usize = 14;
/// More frames than this on their way are lost: about 1.5 s at 1 Gbit/s.
const MOST_FRAMES: usize = 1 << 17;
/// Past this many flows, the idle ones are forgotten.
const MOST_IDLE_FLOWS: usize = 4096;

/// What one direction of a link does to frames. Rates are in bit/s and count whole Ethernet frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// One way.
    pub delay: Duration,
    /// Each frame takes up to this much longer, and none overtakes another.
    pub jitter: Duration,
    pub rate: Option<u64>,
    pub policer: Option<Policer>,
    /// The most that one flow (addresses, protocol and ports) gets, as between cloud regions.
    pub flow_rate: Option<u64>,
    /// The depth of the drop-tail queue ahead of `rate`, and of each one ahead of `flow_rate`.
    pub buffer: Duration,
    /// A frame that uses ECN and waits longer than this is marked CE.
    pub mark_above: Option<Duration>,
    /// The share of frames lost at random, from 0 to 1, and the mean number that are lost in a row.
    pub loss: f64,
    pub loss_burst: f64,
    /// The share of frames delivered twice.
    pub duplicate: f64,
    /// Larger IP packets vanish, with no ICMP.
    pub largest_packet: Option<usize>,
}

/// A token bucket, which drops what exceeds its rate and queues nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policer {
    pub rate: u64,
    /// The bucket's depth, as the time that it takes to fill.
    pub burst: Duration,
}

impl Shape {
    /// A perfect link, with a buffer of 100 ms should it be given a rate.
    pub const fn new() -> Self {
        Self {
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            rate: None,
            policer: None,
            flow_rate: None,
            buffer: Duration::from_millis(100),
            mark_above: None,
            loss: 0.0,
            loss_burst: 1.0,
            duplicate: 0.0,
            largest_packet: None,
        }
    }

    pub const fn delay_ms(self, delay: u64) -> Self {
        Self { delay: Duration::from_millis(delay), ..self }
    }

    pub const fn mbit(self, rate: u64) -> Self {
        Self { rate: Some(rate * 1_000_000), ..self }
    }

    pub const fn flow_mbit(self, rate: u64) -> Self {
        Self { flow_rate: Some(rate * 1_000_000), ..self }
    }

    pub const fn buffer_ms(self, buffer: u64) -> Self {
        Self { buffer: Duration::from_millis(buffer), ..self }
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self::new()
    }
}

pub struct Wire {
    /// By arrival time, then by the order of sending.
    in_flight: BinaryHeap<Reverse<(Instant, u64, Vec<u8>)>>,
    frames_sent: u64,
    last_arrival: Option<Instant>,
    /// Whether the last frame was lost.
    in_burst: bool,
    /// A bucket that lacks tokens is a queue that delays nothing.
    policer: Queue,
    link: Queue,
    flows: FxHashMap<u64, Queue>,
    delivered: Vec<u8>,
    spare_buffers: Vec<Vec<u8>>,
    random: fastrand::Rng,
}

impl Wire {
    pub fn new(seed: u64) -> Self {
        Self {
            in_flight: BinaryHeap::new(),
            frames_sent: 0,
            last_arrival: None,
            in_burst: false,
            policer: Queue::default(),
            link: Queue::default(),
            flows: FxHashMap::default(),
            delivered: Vec::new(),
            spare_buffers: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn handle_frame(&mut self, frame: &[u8], shape: &Shape, now: Instant) {
        let too_big = shape.largest_packet.is_some_and(|largest| frame.len() > largest + ETHERNET_HEADER);
        if too_big || self.loses(shape) || self.in_flight.len() >= MOST_FRAMES {
            return;
        }
        let Some(sent) = self.pass_queues(frame, shape, now) else { return };
        let mut arrival = sent + shape.delay;
        if !shape.jitter.is_zero() {
            arrival = (arrival + shape.jitter.mul_f64(self.random.f64())).max(self.last_arrival.unwrap_or(arrival));
            self.last_arrival = Some(arrival);
        }
        for _ in 0..1 + usize::from(self.random.f64() < shape.duplicate) {
            let mut copy = self.spare_buffers.pop().unwrap_or_default();
            frame.clone_into(&mut copy);
            if shape.mark_above.is_some_and(|threshold| sent - now > threshold) {
                mark_congestion(copy.get_mut(ETHERNET_HEADER..).unwrap_or_default());
            }
            self.frames_sent += 1;
            self.in_flight.push(Reverse((arrival, self.frames_sent, copy)));
        }
    }

    /// How long a frame would now wait in the link's queue.
    pub fn backlog(&self, now: Instant) -> Duration {
        self.link.busy_until.map_or(Duration::ZERO, |busy| busy.saturating_duration_since(now))
    }

    /// The link sends nothing for a while, as a radio or a busy CPU may.
    pub fn stall(&mut self, length: Duration, now: Instant) {
        self.link.busy_until = Some(now + self.backlog(now) + length);
    }

    /// Gilbert's two states, with the chances that give the shape's share and mean burst.
    fn loses(&mut self, &Shape { loss, loss_burst, .. }: &Shape) -> bool {
        let chance = match self.in_burst {
            _ if loss_burst <= 1.0 || loss <= 0.0 || loss >= 1.0 => loss,
            true => 1.0 - 1.0 / loss_burst,
            false => loss / (1.0 - loss) / loss_burst,
        };
        self.in_burst = self.random.f64() < chance;
        self.in_burst
    }

    fn pass_queues(&mut self, frame: &[u8], shape: &Shape, now: Instant) -> Option<Instant> {
        let mut sent = now;
        if let Some(Policer { rate, burst }) = shape.policer {
            self.policer.pass(frame.len(), rate, burst, now)?;
        }
        if let Some(rate) = shape.rate {
            sent = self.link.pass(frame.len(), rate, shape.buffer, sent)?;
        }
        if let Some(rate) = shape.flow_rate {
            if self.flows.len() > MOST_IDLE_FLOWS {
                self.flows.retain(|_, queue| queue.busy_until > Some(now));
            }
            sent = self.flows.entry(flow_of(frame)).or_default().pass(frame.len(), rate, shape.buffer, sent)?;
        }
        Some(sent)
    }

    /// The next frame that has arrived by `now`.
    pub fn poll_frame(&mut self, now: Instant) -> Option<&[u8]> {
        self.poll_timeout().filter(|&due| due <= now)?;
        let Reverse((_, _, frame)) = self.in_flight.pop()?;
        self.spare_buffers.push(mem::replace(&mut self.delivered, frame));
        Some(&self.delivered)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.in_flight.peek().map(|Reverse((due, ..))| *due)
    }
}

#[derive(Default)]
struct Queue {
    busy_until: Option<Instant>,
}

impl Queue {
    /// When a frame that comes at `now` has left, unless the queue is full.
    fn pass(&mut self, size: usize, rate: u64, depth: Duration, now: Instant) -> Option<Instant> {
        let start = self.busy_until.map_or(now, |busy| busy.max(now));
        if start - now > depth {
            return None;
        }
        self.busy_until = Some(start + Duration::from_nanos((size as u64 * 8_000_000_000).checked_div(rate)?));
        self.busy_until
    }
}

/// Sets CE on an IP packet whose sender uses ECN (RFC 3168 section 5).
fn mark_congestion(packet: &mut [u8]) {
    match packet {
        [0x60..=0x6f, class, ..] if *class & 0x30 != 0 => *class |= 0x30,
        [0x45, class, _, _, _, _, _, _, _, _, high, low, ..] if *class & 3 != 0 => {
            let (sum, borrowed) = u16::from_be_bytes([*high, *low]).overflowing_sub((3 - (*class & 3)).into());
            [*high, *low] = (sum - u16::from(borrowed)).to_be_bytes();
            *class |= 3;
        }
        _ => {}
    }
}

/// A hash of protocol, addresses and ports. Whatever is not plain IP is one flow.
fn flow_of(frame: &[u8]) -> u64 {
    let flow = match frame.get(ETHERNET_HEADER..).unwrap_or_default() {
        packet @ [0x45, ..] => (packet.get(9), packet.get(12..24)),
        packet @ [0x60..=0x6f, ..] => (packet.get(6), packet.get(8..44)),
        _ => (None, None),
    };
    FxBuildHasher.hash_one(flow)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An IPv4 frame of 1,250 bytes, which holds a 10 Mbit/s link for one millisecond.
    fn frame(port: u8) -> Vec<u8> {
        let mut frame = vec![0; 1250];
        frame[ETHERNET_HEADER] = 0x45;
        frame[ETHERNET_HEADER + 21] = port;
        frame
    }

    /// Sends a frame from each of `ports` at once, and returns the milliseconds after which they arrive.
    fn arrivals(shape: Shape, ports: impl IntoIterator<Item = u8>) -> Vec<u128> {
        let (mut wire, start) = (Wire::new(7), Instant::now());
        ports.into_iter().for_each(|port| wire.handle_frame(&frame(port), &shape, start));
        let mut arrivals = Vec::new();
        while let Some(due) = wire.poll_timeout() {
            assert!(wire.poll_frame(due - Duration::from_nanos(1)).is_none());
            assert_eq!(wire.poll_frame(due).unwrap().len(), 1250);
            arrivals.push((due - start).as_millis());
        }
        arrivals
    }

    #[test]
    fn a_burst_leaves_at_the_rate_and_its_tail_is_dropped() {
        assert_eq!(arrivals(Shape::new().mbit(10).delay_ms(20).buffer_ms(3), [1; 10]), [21, 22, 23, 24]);
    }

    #[test]
    fn each_flow_has_a_cap_of_its_own_under_the_links() {
        assert_eq!(arrivals(Shape::new().flow_mbit(1), [1, 2, 1, 2]), [10, 10, 20, 20]);
        assert_eq!(arrivals(Shape::new().flow_mbit(1).mbit(10), [1, 2, 1, 2]), [11, 12, 21, 22]);
    }

    #[test]
    fn the_size_limit_counts_the_ip_packet() {
        assert_eq!(arrivals(Shape { largest_packet: Some(1236), ..Shape::new() }, [1]).len(), 1);
        assert_eq!(arrivals(Shape { largest_packet: Some(1235), ..Shape::new() }, [1]).len(), 0);
    }

    #[test]
    fn loss_and_duplication_take_their_share() {
        let count = |shape| arrivals(shape, [1; 10_000]).len();
        assert!((8800..9200).contains(&count(Shape { loss: 0.1, ..Shape::new() })));
        assert!((10_800..11_200).contains(&count(Shape { duplicate: 0.1, ..Shape::new() })));
        assert_eq!(count(Shape { loss: 1.0, ..Shape::new() }), 0);
    }

    #[test]
    fn a_policer_passes_its_burst_at_once_and_then_its_rate() {
        let policer = Some(Policer { rate: 10_000_000, burst: Duration::from_millis(4) });
        assert_eq!(arrivals(Shape { policer, ..Shape::new() }, [1; 10]), [0; 5]);
    }

    #[test]
    fn bursts_of_loss_keep_the_share_and_have_the_mean_length() {
        let (mut wire, shape) = (Wire::new(7), Shape { loss: 0.1, loss_burst: 5.0, ..Shape::new() });
        let lost: Vec<_> = (0..100_000).map(|_| wire.loses(&shape)).collect();
        let bursts = lost.windows(2).filter(|pair| !pair[0] && pair[1]).count();
        let count = lost.iter().filter(|lost| **lost).count();
        assert!((9500..10_500).contains(&count) && (1900..2100).contains(&bursts), "{count} in {bursts}");
    }

    #[test]
    fn jitter_spreads_frames_and_keeps_their_order() {
        let (mut wire, now) = (Wire::new(7), Instant::now());
        let shape = Shape { jitter: Duration::from_millis(10), ..Shape::new() };
        (0..100).for_each(|port| wire.handle_frame(&frame(port), &shape, now));
        assert!(wire.poll_frame(now).is_none());
        assert!((0..100).all(|port| wire.poll_frame(now + shape.jitter).unwrap()[ETHERNET_HEADER + 21] == port));
    }

    #[test]
    fn only_frames_that_use_ecn_and_wait_are_marked() {
        let (mut wire, now) = (Wire::new(7), Instant::now());
        let shape = Shape { mark_above: Some(Duration::from_millis(1)), ..Shape::new().mbit(10) };
        for (class, expected) in [(2, [2, 0, 0]), (2, [3, 0xff, 0xfe]), (0, [0, 0, 0])] {
            let mut frame = frame(1);
            frame[ETHERNET_HEADER + 1] = class;
            wire.handle_frame(&frame, &shape, now);
            let arrived = wire.poll_frame(now + shape.buffer).unwrap();
            assert_eq!([1, 10, 11].map(|at| arrived[ETHERNET_HEADER + at]), expected);
        }
    }

    #[test]
    fn frames_that_are_due_together_keep_their_order() {
        let (mut wire, now) = (Wire::new(7), Instant::now());
        [3, 1, 2].into_iter().for_each(|port| wire.handle_frame(&frame(port), &Shape::new(), now));
        assert_eq!([(); 3].map(|()| wire.poll_frame(now).unwrap()[ETHERNET_HEADER + 21]), [3, 1, 2]);
    }
}
