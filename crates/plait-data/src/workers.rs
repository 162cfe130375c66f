//! The threads that seal and open beside the dispatcher, when there is more than one worker.
//!
//! Any sender takes the next batch, so that one lane can use them all; a lane's batches then leave in ticket order.
//! Each socket belongs to one receiver, which keeps its order.

use std::{
    io,
    sync::{Arc, PoisonError},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver as Queue, Sender, bounded};
use plait_core::tx::segment::Packet;
use plait_sys::tun::Tun;

use crate::{
    poller::{Poller, Readiness, Ready},
    receive::Receiver,
    send::{Batch, Outbox, Target},
    shared::{Input, LaneShared, Shared, lock, signal},
};

/// Batches beyond one for each worker that may be under way. More would be a queue that priority cannot pass.
const SPARE_BATCHES: usize = 2;
/// A worker that waits this long for its turn goes ahead, since the one before it must have died.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Job {
    pub batch: Batch,
    pub target: Target,
    pub lane: Arc<LaneShared>,
    pub ticket: u64,
}

pub struct Workers {
    jobs: Sender<Job>,
    sent: Queue<Vec<Packet>>,
    under_way: usize,
    pub pollers: Vec<Arc<Poller>>,
}

impl Workers {
    pub fn start(
        count: usize,
        shared: &Arc<Shared>,
        tun: Option<&Arc<Tun>>,
        threads: &mut Vec<JoinHandle<()>>,
    ) -> io::Result<Self> {
        // One turn can make a batch for each lane of each path, so the queues have room beyond `has_room`.
        let ((jobs, queue), (done, sent)) = (bounded(1024), bounded(2048));
        let mut pollers = Vec::new();
        for index in 0..count {
            let (queue, done, poller) = (queue.clone(), done.clone(), Arc::new(Poller::new(&shared.stop)?));
            let receiver = Receiver::new(shared.clone(), tun.cloned(), true);
            pollers.push(poller.clone());
            threads.push(spawn(format!("plait-send-{index}"), shared, move |shared| send(&queue, &done, shared))?);
            threads
                .push(spawn(format!("plait-recv-{index}"), shared, move |shared| receive(receiver, &poller, shared))?);
        }
        Ok(Self { jobs, sent, under_way: 0, pollers })
    }

    pub fn has_room(&self) -> bool {
        self.under_way < self.pollers.len() + SPARE_BATCHES
    }

    pub fn submit(&mut self, job: Job) {
        self.under_way += usize::from(self.jobs.send(job).is_ok());
    }

    /// The packets of a batch that has been sent.
    pub fn take_sent(&mut self) -> Option<Vec<Packet>> {
        self.sent.try_recv().ok().inspect(|_| self.under_way -= 1)
    }
}

/// However the thread ends, it stops the others, so that the site never runs on with a part missing.
pub fn spawn(
    name: String,
    shared: &Arc<Shared>,
    work: impl FnOnce(&Shared) -> io::Result<()> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    struct StopAll(Arc<Shared>);

    impl Drop for StopAll {
        fn drop(&mut self) {
            signal(&self.0.stop);
        }
    }

    let guard = StopAll(shared.clone());
    std::thread::Builder::new().name(name).spawn(move || {
        if let Err(error) = work(&guard.0) {
            tracing::error!("the data plane has stopped: {error}");
        }
    })
}

fn send(jobs: &Queue<Job>, done: &Sender<Vec<Packet>>, shared: &Shared) -> io::Result<()> {
    let mut outbox = Outbox::default();
    for Job { mut batch, target, lane, ticket } in jobs {
        outbox.seal_batch(&mut batch, false);
        let (turn, changed) = &lane.turn;
        let waited = changed.wait_timeout_while(lock(turn), PATIENCE, |turn| *turn < ticket);
        let (mut turn, _) = waited.unwrap_or_else(PoisonError::into_inner);
        outbox.send(&target, &lane, |reason, packets| lane.channel.drops.add(reason, packets));
        *turn = turn.max(ticket + 1);
        drop(turn);
        changed.notify_all();
        if done.send(batch.packets).is_ok() {
            signal(&shared.wake);
        }
    }
    Ok(())
}

fn receive(mut receiver: Receiver, poller: &Poller, shared: &Shared) -> io::Result<()> {
    let mut readiness = Readiness::default();
    loop {
        let timeout = receiver.line.poll_timeout().map(|due| due.saturating_duration_since(Instant::now()));
        poller.wait(&mut readiness, timeout)?;
        if readiness.ready.contains(&Ready::Stop) {
            return Ok(());
        }
        receiver.receive_ready(&readiness.ready, poller);
        receiver.line.finish(Instant::now());
        for notice in receiver.line.notices.drain(..) {
            // A notice that finds no room is a lost probe.
            if shared.inputs.try_send(Input::Notice(notice)).is_ok() {
                signal(&shared.wake);
            }
        }
    }
}
