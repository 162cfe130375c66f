use proptest::prelude::*;

use super::*;
use crate::wire::esp::order_after;

struct Bench {
    reorder: Reorder,
    start: Instant,
    delivered: Vec<u32>,
}

impl Bench {
    fn new(first: u32) -> Self {
        let mut reorder = Reorder::new(first, Arc::default(), Arc::default());
        reorder.terms.hold = Duration::from_millis(50);
        Self { reorder, start: Instant::now(), delivered: Vec::new() }
    }

    fn push(&mut self, order: u32, lane: u64, ms: u64) -> Result<(), Dropped> {
        let mut deliver = |packet: &[u8]| self.delivered.push(u32::from_be_bytes(*packet.first_chunk().unwrap()));
        let arrival = Numbered { order, lane, packet: &order.to_be_bytes().repeat(350), headers: None };
        self.reorder.push(arrival, self.start + Duration::from_millis(ms), &mut deliver)
    }

    fn expire(&mut self) -> Option<Duration> {
        let due = self.reorder.poll_timeout()?;
        self.reorder
            .handle_timeout(due, &mut |packet| self.delivered.push(u32::from_be_bytes(*packet.first_chunk().unwrap())));
        Some(due - self.start)
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn what_arrives_leaves_once_and_in_order(first in prop_oneof![Just(u32::MAX - 100), 1u32..], duplicate: bool, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (delays, mut arrivals) = ([10, 10 + random.u64(..40)], Vec::new());
        for step in 0..400 {
            let chosen = if step < 2 { step } else { random.usize(..2) };
            for lane in (0..2).filter(|lane| (duplicate || *lane == chosen) && random.u8(..20) > 0) {
                arrivals.push((step as u64 + delays[lane], step, lane as u64));
            }
        }
        arrivals.sort_unstable();
        let mut bench = Bench::new(first);
        let copies = arrivals.iter().filter(|(ms, step, lane)| bench.push(order_after(first, *step), *lane, *ms).is_err()).count();
        while bench.expire().is_some() {}
        let steps: std::collections::BTreeSet<_> = arrivals.iter().map(|(_, step, _)| *step).collect();
        prop_assert_eq!(copies, arrivals.len() - steps.len());
        prop_assert_eq!(bench.delivered, steps.into_iter().map(|step| order_after(first, step)).collect::<Vec<_>>());
        prop_assert_eq!(bench.reorder.site_bytes.load(Relaxed), 0);
    }

    #[test]
    fn any_numbers_stay_within_the_bounds(orders in prop::collection::vec(prop_oneof![1u32..40_000, any::<u32>()], 1..50)) {
        let mut bench = Bench::new(1);
        let fresh = orders.iter().filter(|order| bench.push(**order, u64::from(**order % 3), 0).is_ok()).count();
        prop_assert!(bench.reorder.held.len() as u64 <= MAX_SPAN);
        while bench.expire().is_some() {}
        prop_assert_eq!(bench.delivered.len(), fresh);
    }
}

#[test]
fn numbers_wrap_past_zero() {
    assert_eq!([0, 1, 2].map(|steps| order_after(u32::MAX, steps)), [u32::MAX, 1, 2]);
}

#[test]
fn a_gap_waits_for_the_hold_and_a_late_packet_still_passes() {
    let mut bench = Bench::new(1);
    assert_eq!((bench.push(2, 0, 5), bench.delivered.len()), (Ok(()), 0));
    assert_eq!(bench.expire(), Some(Duration::from_millis(55)));
    assert_eq!((bench.push(1, 0, 60), bench.push(1, 0, 60)), (Ok(()), Err(Dropped::Duplicate)));
    assert_eq!(bench.delivered, [2, 1]);
}

#[test]
fn a_gap_that_every_lane_has_passed_is_not_waited_for() {
    let mut bench = Bench::new(1);
    [(1, 0), (2, 1), (4, 1), (5, 0)].into_iter().for_each(|(order, lane)| bench.push(order, lane, 0).unwrap());
    assert_eq!(bench.delivered, [1, 2, 4, 5]);
}

#[test]
fn a_full_buffer_gives_its_gap_up() {
    let mut bench = Bench::new(1);
    for order in 2..7000 {
        bench.push(order, 0, 0).unwrap();
        assert!(bench.reorder.bytes <= CHANNEL_BYTES);
    }
    assert_eq!(bench.delivered, (2..7000).collect::<Vec<_>>());
}

#[test]
fn a_lane_with_a_queue_is_waited_for_while_it_delivers() {
    let mut bench = Bench::new(1);
    bench.push(6, 0, 0).unwrap();
    (1..=5).for_each(|order| bench.push(order, 1, 40 * u64::from(order)).unwrap());
    assert_eq!(bench.delivered, [1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_gap_is_requested_in_pairs_until_it_fills_is_skipped_or_patience_ends() {
    let round_trip = Duration::from_millis(40);
    for (answer, requests, delivered) in [("repair", 2, &[1, 2, 3][..]), ("skip", 2, &[1, 3]), ("none", 4, &[1, 3])] {
        let mut bench = Bench::new(1);
        bench.reorder.terms = Terms { round_trip: Some(round_trip), by_flow: true, ..bench.reorder.terms };
        [1, 3].into_iter().for_each(|order| bench.push(order, 0, 0).unwrap());
        let (gap, mut gaps) = (Gap { first: 2, count: 1 }, Vec::new());
        for ms in 1..=101 {
            let (now, deliver) = (bench.start + Duration::from_millis(ms), &mut |_: &[u8]| bench.delivered.push(3));
            match (ms, answer) {
                (30, "skip") => bench.reorder.handle_skip(gap, deliver),
                (30, "repair") => bench.push(2, 0, ms).unwrap(),
                _ => bench.reorder.handle_timeout(now, deliver),
            }
            bench.reorder.poll_requests(&mut gaps, now);
            assert!(ms >= 30 && answer != "none" || ms > 100 || bench.delivered == [1], "{answer} at {ms}");
        }
        assert_eq!((gaps, &bench.delivered[..]), (vec![gap; requests], delivered), "{answer}");
    }
}
