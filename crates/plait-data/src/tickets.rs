//! Keeps batches in order while any thread may send any of them.
//!
//! A lane's batches leave in the order of their tickets, and different lanes side by side. A probe passes none of its
//! peer's batches and is passed by none, since it carries the count of those before it: otherwise they would seem lost.

use std::{
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::Duration,
};

use plait_core::{io::LaneId, rx::shared::lock};

/// Peers share this many gates, and a gate's lanes this many counts. Two that meet only wait for each other's sends.
const GATES: usize = 61;
const LANES: usize = 61;
/// A thread that waits this long for its turn goes ahead, since the one before it must have died.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

/// A gate's batches, in all and by lane.
#[derive(Clone)]
struct Counts {
    all: u64,
    lanes: [u64; LANES],
}

const NONE: Counts = Counts { all: 0, lanes: [0; LANES] };

pub struct Tickets {
    /// For each gate: what has been issued, and how many of those end with the last probe.
    issued: Vec<(Counts, u64)>,
    pub gates: Arc<Gates>,
}

/// What has passed each.
pub struct Gates(Vec<(Mutex<Counts>, Condvar)>);

/// What must have passed before a batch.
pub struct Ticket {
    gate: usize,
    lane: usize,
    of_all: u64,
    of_lane: u64,
}

impl Default for Tickets {
    fn default() -> Self {
        let gates = (0..GATES).map(|_| (Mutex::new(NONE), Condvar::new()));
        Self { issued: vec![(NONE, 0); GATES], gates: Arc::new(Gates(gates.collect())) }
    }
}

impl Tickets {
    /// Tickets must be taken up in the order of their issue.
    pub fn issue(&mut self, id: LaneId, is_probe: bool) -> Ticket {
        let (gate, lane) = (gate_of(id), (id.serial % LANES as u64) as usize);
        let (issued, last_probe) = &mut self.issued[gate];
        let of_all = if is_probe { issued.all } else { *last_probe };
        let ticket = Ticket { gate, lane, of_all, of_lane: issued.lanes[lane] };
        issued.count(lane);
        if is_probe {
            *last_probe = issued.all;
        }
        ticket
    }

    /// Whether any batch for this lane's peer may still have to pass.
    pub fn are_outstanding(&self, id: LaneId) -> bool {
        lock(&self.gates.0[gate_of(id)].0).all < self.issued[gate_of(id)].0.all
    }
}

impl Gates {
    /// Waits for the ticket's turn, and runs `send` in it.
    pub fn pass<T>(&self, ticket: Ticket, send: impl FnOnce() -> T) -> T {
        let (passed, changed) = &self.0[ticket.gate];
        let is_early = |passed: &mut Counts| passed.all < ticket.of_all || passed.lanes[ticket.lane] < ticket.of_lane;
        drop(changed.wait_timeout_while(lock(passed), TURN_TIMEOUT, is_early).unwrap_or_else(PoisonError::into_inner));
        let outcome = send();
        lock(passed).count(ticket.lane);
        changed.notify_all();
        outcome
    }
}

impl Counts {
    fn count(&mut self, lane: usize) {
        self.all += 1;
        self.lanes[lane] += 1;
    }
}

fn gate_of(id: LaneId) -> usize {
    id.peer.0 as usize % GATES
}

#[cfg(test)]
mod tests {
    use std::{sync::Barrier, thread};

    use plait_core::policy::route::PeerId;

    use super::*;

    #[test]
    fn many_threads_keep_each_lanes_order_and_no_probe_passes_or_is_passed() {
        let (mut random, mut tickets) = (fastrand::Rng::with_seed(1), Tickets::default());
        let lane = |serial: u64| LaneId { peer: PeerId(serial as u32 % 3), serial };
        let batches: Vec<_> = (0..5000).map(|_| (lane(random.u64(..12)), random.u8(..20) == 0)).collect();
        let (jobs, queue) = crossbeam_channel::unbounded();
        for (number, (lane, is_probe)) in batches.iter().enumerate() {
            jobs.send((number, tickets.issue(*lane, *is_probe), random.u8(..4))).unwrap();
        }
        assert!(tickets.are_outstanding(lane(0)) && !tickets.are_outstanding(LaneId { peer: PeerId(3), serial: 0 }));
        let left = Mutex::new(Vec::new());
        let work = || {
            for (number, ticket, pauses) in queue.try_iter() {
                (0..pauses).for_each(|_| thread::yield_now());
                tickets.gates.pass(ticket, || lock(&left).push(number));
            }
        };
        thread::scope(|scope| (0..32).for_each(|_| drop(scope.spawn(work))));

        let left = left.into_inner().unwrap();
        for (place, &later) in left.iter().enumerate() {
            for &passed in left[place..].iter().filter(|other| **other < later) {
                let ((a, a_probes), (b, b_probes)) = (batches[later], batches[passed]);
                assert!(a != b && !(a.peer == b.peer && (a_probes || b_probes)), "{later} passed {passed}");
            }
        }
        assert!(left.len() == batches.len() && !tickets.are_outstanding(lane(0)));
    }

    #[test]
    fn a_peers_lanes_send_at_the_same_time() {
        let (mut tickets, both) = (Tickets::default(), Barrier::new(2));
        let [first, second] = [1, 2].map(|serial| tickets.issue(LaneId { peer: PeerId(1), serial }, false));
        assert_eq!((second.of_all, second.of_lane), (0, 0));
        thread::scope(|scope| {
            scope.spawn(|| tickets.gates.pass(first, || both.wait()));
            tickets.gates.pass(second, || both.wait());
        });
    }
}
