//! The threads that seal and open beside the dispatcher, when there is more than one worker.
//!
//! Any sender takes the next batch, so that one lane can use them all; a lane's batches then leave in ticket order.
//! Each socket belongs to one receiver, which keeps its order.

use std::{
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver as Queue, Sender, bounded};
use plait_core::{
    io::{Io, Transmit},
    rx::shared::lock,
    tx::encode::Encoder,
};
use plait_sys::udp::Udp;

use crate::{
    mailbox::Mailbox,
    poller::{Poller, Readiness, Ready, signal},
    receive::Receiver,
    send::send,
};

/// Batches beyond one for each worker that may be under way. More would be a queue that priority cannot pass.
const SPARE_BATCHES: usize = 2;
/// A worker that waits this long for its turn goes ahead, since the one before it must have died.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);
/// Lanes share this many ticket locks. Two that meet on one only wait for each other's sends.
const TICKET_LOCKS: usize = 251;

/// The ticket that may be sent next, on each lock.
type Turns = [(Mutex<u64>, Condvar); TICKET_LOCKS];

struct SendJob {
    transmit: Transmit,
    socket: Arc<Udp>,
    ticket: u64,
}

pub struct Senders {
    jobs: Sender<SendJob>,
    sent: Queue<Io>,
    tickets: [u64; TICKET_LOCKS],
    /// The batches that may yet be submitted. One turn can make a batch for each lane, and so take it below zero.
    room: isize,
}

impl Senders {
    pub fn start(count: usize, mailbox: &Arc<Mailbox>, threads: &mut Vec<JoinHandle<()>>) -> io::Result<Self> {
        let ((jobs, queue), (done, sent)) = (bounded(1024), bounded(2048));
        let turns = Arc::new(std::array::from_fn(|_| Default::default()));
        for index in 0..count {
            let (queue, done, turns) = (queue.clone(), done.clone(), turns.clone());
            threads.push(spawn(format!("plait-send-{index}"), mailbox, move |mailbox| {
                run_sender(&queue, &done, &turns, mailbox)
            })?);
        }
        Ok(Self { jobs, sent, tickets: [0; TICKET_LOCKS], room: (count + SPARE_BATCHES) as isize })
    }

    pub fn has_room(&self) -> bool {
        self.room > 0
    }

    pub fn submit(&mut self, transmit: Transmit, socket: Arc<Udp>) {
        let next = &mut self.tickets[ticket_lock(&transmit)];
        let ticket = std::mem::replace(next, *next + 1);
        self.room -= isize::from(self.jobs.send(SendJob { transmit, socket, ticket }).is_ok());
    }

    pub fn poll_sent(&mut self) -> Option<Io> {
        let sent = self.sent.try_recv().ok()?;
        self.room += 1;
        Some(sent)
    }
}

/// However the thread ends, it stops the others, so that the site never runs on with a part missing.
pub fn spawn(
    name: String,
    mailbox: &Arc<Mailbox>,
    work: impl FnOnce(&Mailbox) -> io::Result<()> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    struct StopAll(Arc<Mailbox>);

    impl Drop for StopAll {
        fn drop(&mut self) {
            signal(&self.0.stop);
        }
    }

    let guard = StopAll(mailbox.clone());
    std::thread::Builder::new().name(name).spawn(move || {
        if let Err(error) = work(&guard.0) {
            tracing::error!("the data plane has stopped: {error}");
        }
    })
}

fn ticket_lock(transmit: &Transmit) -> usize {
    (transmit.lane.serial % TICKET_LOCKS as u64) as usize
}

fn run_sender(jobs: &Queue<SendJob>, done: &Sender<Io>, turns: &Turns, mailbox: &Mailbox) -> io::Result<()> {
    let mut encoder = Encoder::default();
    for SendJob { mut transmit, socket, ticket } in jobs {
        let runs = encoder.datagrams(&mut transmit.batch);
        let (turn, changed) = &turns[ticket_lock(&transmit)];
        let waited = changed.wait_timeout_while(lock(turn), TURN_TIMEOUT, |turn| *turn < ticket);
        let (mut turn, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let errors = send(runs, &transmit, &socket);
        *turn = turn.max(ticket + 1);
        drop(turn);
        changed.notify_all();
        if done.send(Io::Sent(transmit, errors)).is_ok() {
            signal(&mailbox.wake);
        }
    }
    Ok(())
}

pub fn run_receiver(mut receiver: Receiver, poller: &Poller, mailbox: &Mailbox) -> io::Result<()> {
    let mut readiness = Readiness::default();
    loop {
        let timeout = receiver.pipeline.poll_timeout().map(|due| due.saturating_duration_since(Instant::now()));
        poller.wait(&mut readiness, timeout)?;
        if readiness.ready.contains(&Ready::Stop) {
            return Ok(());
        }
        receiver.receive_ready(&readiness.ready, poller);
        receiver.flush(Instant::now());
        receiver.pipeline.poll_notices().for_each(|notice| mailbox.notify(notice));
    }
}
