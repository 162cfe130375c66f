//! One thread's epoll set, and the files that wake it.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use plait_core::rx::shared::lock;
use plait_sys::udp::Udp;
use rustc_hash::FxHashMap;
use rustix::{
    buffer::spare_capacity,
    event::{
        Timespec,
        epoll::{self, CreateFlags, Event, EventData, EventFlags},
    },
    io::Errno,
    time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime},
};

/// What is ready. These sort in the order in which they should be served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ready {
    Stop,
    Pause,
    Wake,
    Timer,
    Udp {
        priority: u8,
        fd: u32,
    },
    /// By its serial.
    Carrier(u64),
    /// By its queue.
    Tun(usize),
}

impl Ready {
    fn encode(self) -> EventData {
        let (kind, number) = match self {
            Self::Udp { priority, fd } => (priority, fd.into()),
            Self::Carrier(serial) => (8, serial),
            Self::Tun(queue) => (9, queue as u64),
            Self::Timer => (10, 0),
            Self::Wake => (11, 0),
            Self::Pause => (12, 0),
            Self::Stop => (13, 0),
        };
        EventData::new_u64(number << 8 | u64::from(kind))
    }

    fn decode(data: EventData) -> Self {
        let number = data.u64() >> 8;
        match data.u64() as u8 {
            priority @ 0..8 => Self::Udp { priority, fd: number as u32 },
            8 => Self::Carrier(number),
            9 => Self::Tun(number as usize),
            10 => Self::Timer,
            11 => Self::Wake,
            12 => Self::Pause,
            _ => Self::Stop,
        }
    }
}

/// A file leaves the set when it is closed, unless another process has it too.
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

    pub fn forget(&self, file: impl AsFd) {
        // It fails only for a file that is not in the set.
        let _ = epoll::delete(&self.epoll, file);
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

/// A timer in the set, because epoll's own timeout counts in milliseconds.
pub struct Timer {
    file: OwnedFd,
    due: Option<Instant>,
}

impl Timer {
    pub fn new(poller: &Poller) -> io::Result<Self> {
        let file = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        poller.watch(&file, Ready::Timer, false)?;
        Ok(Self { file, due: None })
    }

    /// Makes sure of waking by `due`. Returns whether that has already passed.
    pub fn set(&mut self, due: Instant) -> io::Result<bool> {
        let wait = due.saturating_duration_since(Instant::now());
        // Setting a timer costs more than waking early once.
        if !wait.is_zero() && self.due.is_none_or(|set| due < set) {
            let it_value = Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().into() };
            timerfd_settime(
                &self.file,
                TimerfdTimerFlags::empty(),
                &Itimerspec { it_interval: Timespec::default(), it_value },
            )?;
            self.due = Some(due);
        }
        Ok(wait.is_zero())
    }

    pub fn handle_expiry(&mut self) {
        clear(&self.file);
        self.due = None;
    }
}

/// Makes an eventfd readable. That fails only if it already is.
pub fn signal(event: &OwnedFd) {
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}

/// Reads an eventfd or a timerfd. That fails only if it is already clear.
pub fn clear(signal: &OwnedFd) {
    let _ = rustix::io::read(signal, &mut [0; 8]);
}
