//! One thread's epoll set.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use plait_core::policy::route::PeerId;
use plait_sys::udp::Udp;
use rustc_hash::FxHashMap;
use rustix::{
    buffer::spare_capacity,
    event::{
        Timespec,
        epoll::{self, CreateFlags, Event, EventData, EventFlags},
    },
    io::Errno,
};

use crate::shared::lock;

/// What is ready. These sort in the order in which they should be served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ready {
    Stop,
    Wake,
    Timer,
    Udp { priority: u8, fd: u32 },
    Carrier(PeerId),
    Tun,
}

impl Ready {
    fn encode(self) -> EventData {
        let (kind, number) = match self {
            Self::Udp { priority, fd } => (priority, fd),
            Self::Carrier(peer) => (8, peer.0),
            Self::Tun => (9, 0),
            Self::Timer => (10, 0),
            Self::Wake => (11, 0),
            Self::Stop => (12, 0),
        };
        EventData::new_u64(u64::from(kind) << 32 | u64::from(number))
    }

    fn decode(data: EventData) -> Self {
        let number = data.u64() as u32;
        match (data.u64() >> 32) as u8 {
            priority @ 0..8 => Self::Udp { priority, fd: number },
            8 => Self::Carrier(PeerId(number)),
            9 => Self::Tun,
            10 => Self::Timer,
            11 => Self::Wake,
            _ => Self::Stop,
        }
    }
}

/// A file leaves the set when it is closed.
pub struct Poller {
    epoll: OwnedFd,
    sockets: Mutex<FxHashMap<u32, Weak<Udp>>>,
}

/// The result of [`Poller::wait`], kept so that its memory serves again.
#[derive(Default)]
pub struct Readiness {
    events: Vec<Event>,
    pub ready: Vec<Ready>,
}

impl Poller {
    pub fn new(stop: &OwnedFd) -> io::Result<Self> {
        let poller = Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, sockets: Mutex::default() };
        poller.watch(stop, Ready::Stop, false)?;
        Ok(poller)
    }

    /// Reports `file` as `ready` while it can be read or, if asked, written. Replaces any earlier request.
    pub fn watch(&self, file: impl AsFd, ready: Ready, writable: bool) -> io::Result<()> {
        let flags = if writable { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        match epoll::modify(&self.epoll, &file, ready.encode(), flags) {
            Err(Errno::NOENT) => Ok(epoll::add(&self.epoll, &file, ready.encode(), flags)?),
            result => Ok(result?),
        }
    }

    pub fn watch_udp(&self, socket: &Arc<Udp>, priority: u8) -> io::Result<()> {
        let fd = socket.as_fd().as_raw_fd() as u32;
        lock(&self.sockets).insert(fd, Arc::downgrade(socket));
        self.watch(socket, Ready::Udp { priority, fd }, false)
    }

    pub fn socket(&self, fd: u32) -> Option<Arc<Udp>> {
        lock(&self.sockets).get(&fd)?.upgrade()
    }

    /// The timeout is rounded up to a millisecond.
    pub fn wait(&self, Readiness { events, ready }: &mut Readiness, timeout: Option<Duration>) -> io::Result<()> {
        events.reserve(64);
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        ready.clear();
        ready.extend(events.drain(..).map(|event| Ready::decode(event.data)));
        ready.sort_unstable();
        Ok(())
    }
}
