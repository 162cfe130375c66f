//! How other threads reach the dispatcher. None of them ever waits for it.

use std::{io, os::fd::OwnedFd};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use plait_core::{
    Tunnel,
    api::{Command, SiteSnapshot},
    io::StreamRequest,
    policy::route::PeerId,
    rx::Notice,
};
use rustix::event::{EventfdFlags, eventfd};

use crate::{carrier::Carrier, poller::signal};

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
}

/// It gets the tunnel, and what only the dispatcher knows of the site.
pub type Call = Box<dyn FnOnce(&Tunnel, SiteSnapshot) + Send>;

pub struct Mailbox {
    inputs: Sender<Input>,
    notices: Sender<Notice>,
    /// Readable when the dispatcher has something to take.
    pub wake: OwnedFd,
    /// Readable for good once the threads are to end.
    pub stop: OwnedFd,
}

/// The dispatcher's end.
pub struct Inbox {
    pub inputs: Receiver<Input>,
    pub notices: Receiver<Notice>,
}

impl Mailbox {
    pub fn new() -> io::Result<(Self, Inbox)> {
        let signal = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (inputs, notices) = (unbounded(), bounded(MAX_NOTICES));
        let mailbox = Self { inputs: inputs.0, notices: notices.0, wake: signal()?, stop: signal()? };
        Ok((mailbox, Inbox { inputs: inputs.1, notices: notices.1 }))
    }

    /// After the dispatcher has stopped, input is dropped.
    pub fn send(&self, input: Input) {
        if self.inputs.send(input).is_ok() {
            signal(&self.wake);
        }
    }

    pub fn notify(&self, notice: Notice) {
        if self.notices.try_send(notice).is_ok() {
            signal(&self.wake);
        }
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
