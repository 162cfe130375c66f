//! plait-sim tests the finder on whole sites.

use std::time::{Duration, Instant};

use super::{Feedback, RateFinder};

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
