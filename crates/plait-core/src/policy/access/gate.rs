//! One thread's way to the firewall. It remembers what has just passed, so a busy flow takes the lock once a second.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    firewall::{Direction, Firewall, NO_RULES, Verdict},
    packet::{Connection, is_plain},
};
use crate::{
    policy::route::PeerId,
    wire::headers::{FIN, Headers, RST, SYN},
};

const SLOTS: usize = 256;
/// Far below any flow's lifetime, which is renewed only when the firewall is asked.
const REMEMBER: Duration = Duration::from_secs(1);

pub struct Gate {
    firewall: Arc<Firewall>,
    direction: Direction,
    /// Flows that share a slot only cost each other a lookup. Empty until there are rules.
    passed: Vec<Option<Passed>>,
    /// The slot that was used last. A batch is mostly one flow.
    last: usize,
}

#[derive(Clone, Copy)]
struct Passed {
    connection: Connection,
    generation: u32,
    until: Instant,
}

impl Gate {
    pub fn new(firewall: Arc<Firewall>, direction: Direction) -> Self {
        Self { firewall, direction, passed: Vec::new(), last: 0 }
    }

    /// Judges a packet from or for `peer`, which stands for so many `segments`.
    #[inline]
    pub fn check(
        &mut self,
        packet: &[u8],
        headers: &Headers,
        segments: impl FnOnce() -> usize,
        peer: PeerId,
        now: Instant,
    ) -> Verdict {
        match self.firewall.generation() {
            NO_RULES => Verdict::Pass,
            generation if self.remembers(headers, generation, now) => Verdict::Pass,
            _ => self.ask(packet, headers, segments(), peer, now),
        }
    }

    fn remembers(&mut self, headers: &Headers, generation: u32, now: Instant) -> bool {
        let holds = |slot: Option<&Option<Passed>>| {
            matches!(slot, Some(Some(passed))
                if passed.generation == generation && passed.connection == Connection::of(headers) && now < passed.until)
        };
        is_routine(headers)
            && (holds(self.passed.get(self.last)) || {
                self.last = slot_of(headers);
                holds(self.passed.get(self.last))
            })
    }

    #[inline(never)]
    fn ask(&mut self, packet: &[u8], headers: &Headers, segments: usize, peer: PeerId, now: Instant) -> Verdict {
        let (verdict, generation) = self.firewall.check(packet, headers, segments, (peer, self.direction), now);
        let (connection, slot) = (Connection::of(headers), slot_of(headers));
        self.passed.resize(SLOTS, None);
        if verdict == Verdict::Pass && is_routine(headers) {
            self.passed[slot] = Some(Passed { connection, generation, until: now + REMEMBER });
        } else {
            // A connection that uses its ports again must be seen to complete its handshake.
            self.passed[slot].take_if(|passed| passed.connection == connection);
        }
        verdict
    }
}

/// Whether the packet says no more about its flow than the one before it did.
fn is_routine(headers: &Headers) -> bool {
    headers.tcp_flags & (SYN | FIN | RST) == 0 && is_plain(headers)
}

fn slot_of(headers: &Headers) -> usize {
    headers.flow(0) as usize % SLOTS
}
