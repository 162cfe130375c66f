//! How other threads reach the dispatcher. None of them ever waits for it.

use std::{
    io,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use plait_core::{
    Tunnel,
    api::{Command, SiteSnapshot},
    io::StreamRequest,
    policy::route::PeerId,
    rx::Notice,
    tx::frames::FrameBatch,
};
use rustix::event::{EventfdFlags, eventfd};

use crate::{
    carrier::Carrier,
    dispatcher::Frozen,
    pause::Pause,
    poller::{clear, signal},
};

/// With this many inputs waiting, links read no more messages. A stream or a caller has only one under way.
const MAX_INPUTS: usize = 1024;
/// A notice past this many is a lost probe. They have a queue of their own, so that no burst of inputs kills a path.
const MAX_NOTICES: usize = 4096;

pub enum Input {
    Command(Command),
    Stream(StreamRequest),
    Carrier {
        peer: PeerId,
        path: String,
        channel: String,
        carrier: Box<Carrier>,
    },
    /// Runs after all earlier input.
    Call(Call),
    RenewCarriers(PeerId),
    /// The sockets that came in a takeover hold nothing from before it any more.
    Settle,
    /// Stops the dispatcher after all earlier input, and lends it out.
    Freeze(Sender<Frozen>),
}

/// It gets the tunnel, and what only the dispatcher knows of the site.
pub type Call = Box<dyn FnOnce(&Tunnel, SiteSnapshot) + Send>;

pub struct Mailbox {
    inputs: Sender<Input>,
    notices: Sender<Notice>,
    /// There are only so many batches.
    frames: Sender<FrameBatch>,
    /// Readable when the dispatcher has something to take.
    pub bell: OwnedFd,
    /// Whether it is, which saves ringing again.
    has_rung: AtomicBool,
    /// Readable for good once the threads are to end.
    pub stop: OwnedFd,
    pub pause: Pause,
}

/// The dispatcher's end.
pub struct Inbox {
    pub inputs: Receiver<Input>,
    pub notices: Receiver<Notice>,
    pub frames: Receiver<FrameBatch>,
}

impl Mailbox {
    pub fn new() -> io::Result<(Self, Inbox)> {
        let signal = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (inputs, notices, frames) = (unbounded(), bounded(MAX_NOTICES), unbounded());
        let (bell, has_rung, stop) = (signal()?, AtomicBool::new(false), signal()?);
        let pause = Pause::new(signal()?);
        let mailbox = Self { inputs: inputs.0, notices: notices.0, frames: frames.0, bell, has_rung, stop, pause };
        Ok((mailbox, Inbox { inputs: inputs.1, notices: notices.1, frames: frames.1 }))
    }

    /// After the dispatcher has stopped, input is dropped.
    pub fn send(&self, input: Input) {
        if self.inputs.send(input).is_ok() {
            self.wake();
        }
    }

    pub fn notify(&self, notice: Notice) {
        if self.notices.try_send(notice).is_ok() {
            self.wake();
        }
    }

    pub fn deliver(&self, frames: FrameBatch) {
        if self.frames.send(frames).is_ok() {
            self.wake();
        }
    }

    pub fn wake(&self) {
        if !self.has_rung.swap(true, SeqCst) {
            signal(&self.bell);
        }
    }

    /// The dispatcher calls this before it looks for what woke it.
    pub fn handle_wake(&self) {
        clear(&self.bell);
        self.has_rung.swap(false, SeqCst);
    }

    pub fn is_full(&self) -> bool {
        self.inputs.len() >= MAX_INPUTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dispatcher_that_is_behind_holds_up_no_sender_and_leaves_room_for_probes() {
        let (mailbox, inbox) = Mailbox::new().unwrap();
        for peer in 0..10_000 {
            assert_eq!(mailbox.is_full(), peer as usize >= MAX_INPUTS);
            mailbox.send(Input::Command(Command::RemovePeer(PeerId(peer))));
        }
        assert_eq!((inbox.inputs.len(), inbox.notices.len()), (10_000, 0));
    }
}
