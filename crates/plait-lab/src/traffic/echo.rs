//! UDP round trips: a server that echoes, and a probe that numbers, times and checks them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Stop, Times, Worker};
use crate::Host;

const LARGEST_DATAGRAM: usize = 65_535;
/// How long a probe waits for its last answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const NUMBER_SIZE: usize = size_of::<u32>();

/// Sends every datagram back.
pub struct Echo(Worker<()>);

impl Echo {
    /// On `port` of every IPv4 address.
    pub fn start(host: &Host, port: u16) -> Result<Self> {
        Self::start_at(host, (Ipv4Addr::UNSPECIFIED, port))
    }

    pub fn start_at(host: &Host, address: impl Into<SocketAddr>) -> Result<Self> {
        let socket = bind(host, address.into())?;
        let serve = move |stop: Stop| {
            let mut datagram = vec![0; LARGEST_DATAGRAM];
            while !stop.is_asked() {
                if is_readable(&socket, Duration::from_millis(50))
                    && let Ok((size, sender)) = socket.recv_from(&mut datagram)
                {
                    // No route counts as a loss.
                    let _ = socket.send_to(&datagram[..size], sender);
                }
            }
            Ok(())
        };
        Ok(Self(Worker::start("echo", serve)?))
    }
}

impl Drop for Echo {
    /// The port is free once this returns.
    fn drop(&mut self) {
        let _ = self.0.finish();
    }
}

/// Round trips to an [`Echo`], in the background until it is finished.
pub struct Probe(Worker<Trips>);

/// What became of a [`Probe`]'s datagrams.
#[derive(Clone, Debug, Default)]
pub struct Trips {
    pub sent: usize,
    pub lost: usize,
    pub duplicates: usize,
    /// Answers that came after the answer to a later datagram.
    pub reordered: usize,
    /// Answers that differ from what was sent.
    pub corrupt: usize,
    /// The longest silence.
    pub gap: Duration,
    /// Of the datagrams that were answered.
    pub times: Times,
}

impl Trips {
    pub fn percentile(&self, percent: usize) -> Result<Duration> {
        self.times.percentile(percent)
    }

    /// It is an error unless every datagram came back once and unchanged.
    pub fn ensure_whole(&self) -> Result<()> {
        ensure!(self.sent > 0 && self.lost + self.duplicates + self.corrupt == 0, "imperfect round trips: {self:?}");
        Ok(())
    }
}

impl Probe {
    /// 100 datagrams of 100 bytes a second.
    pub fn start(host: &Host, to: impl Into<SocketAddr>) -> Result<Self> {
        Self::start_with(host, to, Duration::from_millis(10), 100)
    }

    pub fn start_with(host: &Host, to: impl Into<SocketAddr>, interval: Duration, size: usize) -> Result<Self> {
        let mut prober = Prober::new(host, to.into(), size)?;
        Ok(Self(Worker::start("probe", move |stop| Ok(prober.run(interval, &stop)))?))
    }

    /// Whether one datagram of `size` bytes comes back within half a second.
    pub fn once(host: &Host, to: impl Into<SocketAddr>, size: usize) -> Result<bool> {
        let mut prober = Prober::new(host, to.into(), size)?;
        prober.send();
        prober.linger(Duration::from_millis(500));
        Ok(prober.trips.lost == 0)
    }

    /// Stops sending, and waits for the last answers.
    pub fn finish(mut self) -> Result<Trips> {
        self.0.finish()
    }

    pub fn finish_after(self, duration: Duration) -> Result<Trips> {
        thread::sleep(duration);
        self.finish()
    }
}

struct Prober {
    socket: UdpSocket,
    to: SocketAddr,
    /// A number, then random bytes that stay the same.
    datagram: Vec<u8>,
    answer: Vec<u8>,
    /// When each datagram left, until it is answered.
    unanswered: Vec<Option<Instant>>,
    highest_answered: usize,
    last_heard: Instant,
    trips: Trips,
}

impl Prober {
    fn new(host: &Host, to: SocketAddr, size: usize) -> Result<Self> {
        ensure!((NUMBER_SIZE..=LARGEST_DATAGRAM).contains(&size), "a probe cannot have {size} bytes");
        let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let mut datagram = vec![0; size];
        fastrand::fill(&mut datagram);
        Ok(Self {
            socket: bind(host, (any, 0).into())?,
            to,
            datagram,
            answer: vec![0; LARGEST_DATAGRAM],
            unanswered: Vec::new(),
            highest_answered: 0,
            last_heard: Instant::now(),
            trips: Trips::default(),
        })
    }

    fn run(&mut self, interval: Duration, stop: &Stop) -> Trips {
        let mut due = Instant::now();
        while self.trips.sent == 0 || !stop.is_asked() {
            let now = Instant::now();
            if now >= due {
                self.send();
                // After a stall, carry on at the usual pace instead of making it up in a burst.
                due = (due + interval).max(now);
            }
            self.receive(due.saturating_duration_since(Instant::now()));
        }
        self.trips.gap = self.trips.gap.max(self.last_heard.elapsed());
        self.linger(ANSWER_TIMEOUT);
        self.trips.clone()
    }

    fn send(&mut self) {
        self.datagram[..NUMBER_SIZE].copy_from_slice(&(self.trips.sent as u32).to_be_bytes());
        self.unanswered.push(Some(Instant::now()));
        self.trips.sent += 1;
        self.trips.lost += 1;
        // No route counts as a loss.
        let _ = self.socket.send_to(&self.datagram, self.to);
    }

    fn linger(&mut self, timeout: Duration) {
        let (start, gap) = (Instant::now(), self.trips.gap);
        while self.trips.lost > 0 && start.elapsed() < timeout {
            self.receive(timeout.saturating_sub(start.elapsed()));
        }
        self.trips.gap = gap;
    }

    fn receive(&mut self, timeout: Duration) {
        if !is_readable(&self.socket, timeout) {
            return;
        }
        while let Ok(size) = self.socket.recv(&mut self.answer) {
            let intact =
                self.answer[..size].split_first_chunk().filter(|(_, rest)| **rest == self.datagram[NUMBER_SIZE..]);
            match intact.map(|(number, _)| u32::from_be_bytes(*number) as usize) {
                Some(number) if number < self.trips.sent => self.handle_answer(number, Instant::now()),
                _ => self.trips.corrupt += 1,
            }
        }
    }

    fn handle_answer(&mut self, number: usize, now: Instant) {
        let Some(sent) = self.unanswered[number].take() else {
            self.trips.duplicates += 1;
            return;
        };
        self.trips.lost -= 1;
        self.trips.reordered += usize::from(number < self.highest_answered);
        self.trips.gap = self.trips.gap.max(now - self.last_heard);
        self.trips.times.0.push(now - sent);
        self.highest_answered = self.highest_answered.max(number);
        self.last_heard = now;
    }
}

fn bind(host: &Host, address: SocketAddr) -> Result<UdpSocket> {
    let socket = host.enter(|| UdpSocket::bind(address).with_context(|| format!("cannot bind UDP to {address}")))?;
    socket.set_nonblocking(true)?;
    socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
    Ok(socket)
}

/// Unlike a socket's own time-out, this is not rounded up to the kernel's tick.
fn is_readable(socket: &UdpSocket, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref())
        .is_ok_and(|ready| ready > 0)
}
