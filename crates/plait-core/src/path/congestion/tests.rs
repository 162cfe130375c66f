//! plait-sim tests the finder on whole sites.

use std::time::{Duration, Instant};

use super::{Coverage, Feedback, RateFinder};

#[test]
fn no_feedback_panics_or_stops_the_path() {
    let mut random = fastrand::Rng::with_seed(3);
    for wildness in 1..200 {
        let (mut finder, mut now) = (RateFinder::new(None), Instant::now() + Duration::from_secs(1));
        let (mut clock, mut sent_bytes, mut received_bytes) = (0u64, 0u64, 0u64);
        for _ in 0..2000 {
            let mut next = |value: u64, step: u64| match random.u32(..wildness * 3) {
                0 => random.u64(..) >> random.u32(..64),
                1 => value,
                _ => value.saturating_add(random.u64(..step)),
            };
            (clock, sent_bytes) = (next(clock, 22_000_000), next(sent_bytes, 100_000));
            received_bytes = next(received_bytes, 100_000);
            now += Duration::from_millis(random.u64(..20));
            let sent = now - Duration::from_millis(random.u64(..30));
            let received = Duration::from_nanos(clock);
            let (sent_packets, received_packets) = ((sent_bytes / 1500) as u32, (received_bytes / 1500) as u32);
            finder.handle_feedback(
                Feedback {
                    sent,
                    received,
                    sent_bytes,
                    received_bytes,
                    sent_packets,
                    received_packets,
                    held_back: random.bool(),
                },
                now,
            );
            assert!(finder.rate().is_none_or(|rate| rate >= 100_000));
            assert!(finder.probe_interval() >= Duration::from_millis(10));
        }
    }
}

/// Answers, with no delay, a probe that left `time` after `start`, when so many full packets were sent and received.
fn echo(finder: &mut RateFinder, start: Instant, time: Duration, packets: [u32; 2]) {
    let [sent_packets, received_packets] = packets;
    let [sent_bytes, received_bytes] = packets.map(|packets| 1500 * u64::from(packets));
    let (sent, received, held_back) = (start + time, time, false);
    let feedback = Feedback { sent, received, sent_bytes, received_bytes, sent_packets, received_packets, held_back };
    finder.handle_feedback(feedback, sent);
}

#[test]
fn packets_that_waited_for_the_peers_cpu_leave_no_pace_and_no_repair() {
    let (mut finder, start) = (RateFinder::new(None), Instant::now());
    let mut paced = 0;
    for step in 0..400u32 {
        // Every 10 ms, 100 packets. For 120 ms the peer reads only probes, and then it catches up.
        let (time, received) = (Duration::from_millis(10) * step, if (200..212).contains(&step) { 200 } else { step });
        let [sent_packets, received_packets] = [step, received].map(|steps| 100 * steps);
        echo(&mut finder, start, time, [sent_packets, received_packets]);
        paced += u32::from(finder.rate().is_some());
        assert!(step < 225 || finder.rate().is_none() && !finder.is_lossy(), "at {step}");
    }
    assert!(paced > 0, "the stall looked like a policer at first");
}

#[test]
fn a_fast_start_keeps_no_packets_though_the_peers_backlog_looks_like_loss() {
    let (mut finder, start) = (RateFinder::new(None), Instant::now());
    // Idle for ten seconds, and then 4.8 Gbit/s, of which the peer is always 500 packets behind.
    let idle = (0..=10).map(|second| (1000 * second, 0));
    for (millis, sent_packets) in idle.chain((1..50).map(|step| (10_000 + 10 * step, 4000 * step as u32))) {
        let (time, received_packets) = (Duration::from_millis(millis), sent_packets.saturating_sub(500));
        echo(&mut finder, start, time, [sent_packets, received_packets]);
        assert_eq!(finder.coverage(Duration::from_micros(100)), Coverage::None, "at {millis} ms");
    }
}

#[test]
fn a_local_path_that_has_been_fast_keeps_no_bulk_after_a_lull() {
    let (mut finder, start) = (RateFinder::new(None), Instant::now());
    // A second at 4.8 Gbit/s, whose last packets are lost, and then fifteen idle ones.
    let burst = (0..100).map(|step| (10 * step, 4000 * step as u32, 0));
    for (millis, sent_packets, lost) in burst.chain((1..=15).map(|second| (1000 * second, 400_000, 2))) {
        let (time, received_packets) = (Duration::from_millis(millis), sent_packets - lost);
        echo(&mut finder, start, time, [sent_packets, received_packets]);
    }
    let coverage = [100, 20_000].map(|micros| finder.coverage(Duration::from_micros(micros)));
    assert_eq!(coverage, [Coverage::Small, Coverage::All]);
}
