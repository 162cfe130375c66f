use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::{
    testing::Sample,
    wire::{
        headers::Headers,
        rewrite::{CE, ECT_0},
    },
};

struct Bench {
    queue: Queue,
    pool: Pool,
    drops: Drops,
    now: Instant,
    rtt: Duration,
}

impl Bench {
    fn new() -> Self {
        let (now, rtt) = (Instant::now(), Duration::from_millis(10));
        Self { queue: Queue::default(), pool: Pool::new(usize::MAX), drops: Drops::default(), now, rtt }
    }

    /// The flow is the source port.
    fn push(&mut self, sample: Sample<'_>, segment: usize) {
        let mut packet = sample.packet(segment, &mut self.pool);
        packet.flow = sample.ports.0.into();
        self.queue.push(Item::Packet(packet), self.now, &mut self.pool, &self.drops);
    }

    fn pop_item(&mut self, bytes: usize) -> Option<Item> {
        let budget = Budget {
            slack: Duration::ZERO,
            bytes,
            overhead: 0,
            segments: 128,
            quantum: 1500,
            mtu: 1438,
            rtt: self.rtt,
            now: self.now,
        };
        self.queue.pop(budget, &mut self.pool, &self.drops)
    }

    /// The headers and the number of segments.
    fn pop(&mut self, bytes: usize) -> Option<(Headers, usize)> {
        let Item::Packet(mut packet) = self.pop_item(bytes)? else { return None };
        let popped = (packet.headers().unwrap(), packet.segments());
        packet.release(&mut self.pool);
        Some(popped)
    }

    fn dropped(&self) -> u64 {
        self.drops.counts().get(&Dropped::Queue).copied().unwrap_or(0)
    }
}

#[test]
fn a_sparse_flow_passes_the_backlog_and_bulk_flows_share_by_bytes() {
    let mut bench = Bench::new();
    (0..100).for_each(|_| bench.push(Sample::udp(1, 9).payload(1372), 0));
    (0..700).for_each(|_| bench.push(Sample::udp(2, 9).payload(172), 0));
    let large = (0..400).filter(|_| bench.pop(1500).unwrap().0.ports.0 == 1).count();
    assert!((48..=52).contains(&large), "{large}");
    bench.push(Sample::udp(3, 9), 0);
    assert_eq!(bench.pop(1500).unwrap().0.ports.0, 3);
}

#[test]
fn a_joined_packet_leaves_a_turn_at_a_time() {
    let mut bench = Bench::new();
    bench.push(Sample::tcp(1, 9).payload(10_000), 1000);
    assert_eq!([4200, 1, 60_000].map(|bytes| bench.pop(bytes).unwrap().1), [4, 1, 5]);
    assert!(bench.queue.is_empty() && bench.queue.footprint() == 0);
}

/// A sender that keeps `window` packets under way, adds one for each 10 ms round trip, and halves it on a signal.
/// Returns the share of the link used, the final delay, and the marks.
fn respond(bench: &mut Bench, class: u8) -> (f64, Duration, usize) {
    let (mut window, mut queued, mut flying, mut used, mut marks) = (200.0f64, 0, VecDeque::new(), 0, 0);
    for _ in 0..20_000 {
        bench.now += Duration::from_millis(1);
        flying.retain(|arrives| *arrives > bench.now);
        while ((queued + flying.len()) as f64) < window {
            bench.push(Sample::tcp(1, 9).class(class).payload(100), 0);
            queued += 1;
        }
        let before = bench.dropped();
        let Some((headers, _)) = bench.pop(1) else { continue };
        let (lost, marked) = ((bench.dropped() - before) as usize, headers.traffic_class == CE);
        (queued, used, marks) = (queued - 1 - lost, used + 1, marks + usize::from(marked));
        flying.push_back(bench.now + Duration::from_millis(10));
        window = if lost > 0 || marked { (window * 0.7).max(2.0) } else { window + 0.5 / window };
    }
    (f64::from(used) / 20_000.0, bench.queue.delay(), marks)
}

#[test]
fn codel_keeps_the_link_full_and_the_queue_short_by_drops_or_by_marks() {
    for class in [0, ECT_0] {
        let mut bench = Bench::new();
        let (used, delay, marks) = respond(&mut bench, class);
        assert!(used > 0.95 && delay < Duration::from_millis(15), "{used} {delay:?}");
        assert_eq!((bench.dropped() > 0, marks > 0), (class == 0, class != 0));
    }
}

#[test]
fn a_flood_pays_for_itself_in_bounded_memory() {
    let mut bench = Bench::new();
    bench.push(Sample::udp(2, 9), 0);
    (0..6000).for_each(|_| bench.push(Sample::udp(1, 9).payload(1200), 0));
    assert!(bench.queue.footprint() <= MAX_BYTES && bench.dropped() > 1000);
    assert_eq!(bench.pop(1500).unwrap().0.ports.0, 2);
    bench.now += 2 * STALE;
    assert!(std::iter::from_fn(|| bench.pop(1500)).count() <= 2, "stale packets are not sent");
}

#[test]
fn a_queue_for_a_short_path_holds_half_as_much() {
    for (micros, most) in [(300, 4 << 20), (10_000, 8 << 20)] {
        let mut bench = Bench { rtt: Duration::from_micros(micros), ..Bench::new() };
        bench.pop(1500);
        (0..6000).for_each(|_| bench.push(Sample::udp(1, 9).payload(1200), 0));
        assert_eq!(bench.queue.footprint(), most);
    }
}

impl Stream for AtomicUsize {
    fn grant(&self, bytes: usize) {
        self.fetch_add(bytes, Relaxed);
    }
}

#[test]
fn a_stream_gets_its_credit_in_turns_and_is_never_dropped() {
    let (mut bench, granted) = (Bench::new(), Arc::new(AtomicUsize::new(0)));
    let credit = Item::Credit(Credit { bytes: 10_000, flow: 1, stream: granted.clone() });
    bench.queue.push(credit, bench.now, &mut bench.pool, &bench.drops);
    assert!(!bench.queue.shed(&mut bench.pool, &bench.drops));
    bench.now += 2 * STALE;
    assert_eq!(bench.pop_item(6000).map(|item| item.bytes()), Some(6000));
    bench.queue.drain().for_each(|item| item.discard(Dropped::NoPath, &mut bench.pool, &bench.drops));
    assert_eq!((granted.load(Relaxed), bench.drops.counts().len()), (4000, 0));
}

#[test]
fn a_flood_of_small_packets_queues_no_longer_on_a_short_path_than_one_of_large() {
    let held = |payload| {
        let mut bench = Bench { rtt: Duration::from_micros(300), ..Bench::new() };
        bench.push(Sample::udp(1, 9), 0);
        bench.pop(1500).unwrap();
        (0..20_000).for_each(|_| bench.push(Sample::udp(1, 9).payload(payload), 0));
        20_000 - bench.dropped()
    };
    assert_eq!([held(64), held(1400)], [2048, 2048]);
}
