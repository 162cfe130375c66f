//! The threads that move and seal packets beside the dispatcher, when there is more than one worker.
//!
//! Each queue of the TUN device and each socket belongs to one receiver, which keeps its order. Any sender takes the
//! next batch, so that one lane can use them all; [`tickets`](crate::tickets) restore the order.

use std::{io, sync::Arc, thread::JoinHandle, time::Instant};

use crossbeam_channel::{Receiver as Queue, Sender, bounded, unbounded};
use plait_core::{
    io::{Io, Transmit},
    rx::shared::Shared,
    tx::{encode::Encoder, frames::FrameBatch},
};
use plait_sys::{tun::Tun, udp::Udp};

use crate::{
    mailbox::Mailbox,
    moderation::{Moderation, Work},
    poller::{Poller, Readiness, Ready, signal},
    read::read,
    receive::Receiver,
    send::send,
    tickets::{Gates, Ticket, Tickets},
};

/// Batches beyond one for each worker that may be under way. More would be a queue that priority cannot pass.
const SPARE_BATCHES: usize = 2;
/// Turns wait for room, but probes do not. With this many jobs waiting, the dispatcher does.
const MAX_JOBS: usize = 1024;

struct SendJob {
    transmit: Transmit,
    socket: Arc<Udp>,
    ticket: Ticket,
}

pub struct Senders {
    jobs: Sender<SendJob>,
    sent: Queue<Io>,
    tickets: Tickets,
    /// The batches that may yet be submitted. One turn can make a batch for each lane, and so take it below zero.
    room: isize,
    /// What that is while none is under way.
    most_room: isize,
}

impl Senders {
    pub fn start(count: usize, mailbox: &Arc<Mailbox>, threads: &mut Vec<JoinHandle<()>>) -> io::Result<Self> {
        let ((jobs, queue), (done, sent), tickets) = (bounded(MAX_JOBS), unbounded(), Tickets::default());
        for index in 0..count {
            let (queue, done, gates) = (queue.clone(), done.clone(), tickets.gates.clone());
            threads.push(spawn(format!("plait-send-{index}"), mailbox, move |mailbox| {
                run_sender(&queue, &done, &gates, mailbox)
            })?);
        }
        let room = (count + SPARE_BATCHES) as isize;
        Ok(Self { jobs, sent, tickets, room, most_room: room })
    }

    pub fn has_room(&self) -> bool {
        self.room > 0
    }

    pub fn are_idle(&self) -> bool {
        self.room == self.most_room
    }

    /// Whether it is for them. A frame that has nothing to wait for is sent sooner by the caller.
    pub fn wants(&self, transmit: &Transmit) -> bool {
        !transmit.batch.is_control() || self.tickets.are_outstanding(transmit.lane)
    }

    pub fn submit(&mut self, transmit: Transmit, socket: Arc<Udp>) {
        let ticket = self.tickets.issue(transmit.lane, transmit.batch.is_control());
        self.room -= isize::from(self.jobs.send(SendJob { transmit, socket, ticket }).is_ok());
    }

    pub fn poll_sent(&mut self) -> Option<Io> {
        let sent = self.sent.try_recv().ok()?;
        self.room += 1;
        Some(sent)
    }
}

/// The TUN device, and the way of its frames to the dispatcher.
pub struct Reader {
    pub tun: Arc<Tun>,

    pub shared: Arc<Shared>,
    /// The batches that the dispatcher has emptied.
    pub empty: Queue<FrameBatch>,
}

impl Reader {
    fn read(&self, queue: usize, work: &mut Work, mailbox: &Mailbox) -> io::Result<()> {
        // The dispatcher empties batches before all else, so this is no wait for the link.
        let Ok(mut batch) = self.empty.recv() else { return Ok(()) };
        while !batch.is_full()
            && let Some(len) = read(&self.tun, queue, batch.buffer(), &self.shared.drops)?
        {
            batch.push(len);
            work.add(len);
        }
        mailbox.deliver(batch);
        Ok(())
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

fn run_sender(jobs: &Queue<SendJob>, done: &Sender<Io>, gates: &Gates, mailbox: &Mailbox) -> io::Result<()> {
    let mut encoder = Encoder::default();
    for SendJob { mut transmit, socket, ticket } in jobs {
        let runs = encoder.datagrams(&mut transmit.batch);
        let errors = gates.pass(ticket, || send(runs, &transmit, &socket));
        if done.send(Io::Sent(transmit, errors)).is_ok() {
            mailbox.wake();
        }
    }
    Ok(())
}

pub fn run_receiver(
    mut receiver: Receiver,
    reader: Option<Reader>,
    poller: &Poller,
    mailbox: &Mailbox,
) -> io::Result<()> {
    let (mut readiness, mut moderation) = (Readiness::default(), Moderation::new(Instant::now()));
    loop {
        let timeout = receiver.pipeline.poll_timeout().map(|due| due.saturating_duration_since(Instant::now()));
        poller.wait(&mut readiness, timeout)?;
        if readiness.ready.contains(&Ready::Stop) {
            return Ok(());
        }
        if readiness.ready.contains(&Ready::Pause) {
            mailbox.pause.wait();
            continue;
        }
        receiver.receive_ready(&readiness.ready, poller);
        receiver.flush(Instant::now());
        receiver.pipeline.poll_notices().for_each(|notice| mailbox.notify(notice));
        let (mut work, _) = receiver.take_round();
        for ready in &readiness.ready {
            if let (Ready::Tun(queue), Some(reader)) = (*ready, &reader) {
                reader.read(queue, &mut work, mailbox)?;
            }
        }
        if let Some(pause) = moderation.handle_round(work, Instant::now()) {
            std::thread::sleep(pause);
        }
    }
}
