//! Bulk TCP. Senders repeat a pseudo-random pattern, and receivers check every byte against it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::SockRef;

use super::{Stop, Worker, connect, listen};
use crate::{Host, eventually};

/// A prime, so that no run of whole packets that is lost, repeated or swapped lines up with the pattern again.
const PERIOD: usize = 262_139;
const CHUNK: usize = 128 * 1024;
/// Small enough that a limited flow is smooth.
const LIMITED_CHUNK: usize = 8 * 1024;

/// One period, and enough of the next that a chunk can start anywhere.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut pattern = vec![0; PERIOD];
    fastrand::Rng::with_seed(PERIOD as u64).fill(&mut pattern);
    pattern.extend_from_within(..CHUNK);
    pattern
});

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub connections: usize,
    /// Bit/s of payload on each connection; as much as fits by default.
    pub rate: Option<u64>,
    /// The side that listens sends.
    pub reverse: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self { connections: 1, rate: None, reverse: false }
    }
}

/// TCP connections that send until they are finished. They use CUBIC, which fills any queue it finds.
pub struct Bulk {
    flows: Vec<Flow>,
    received: Arc<AtomicU64>,
    started: Instant,
}

struct Flow {
    sockets: [Arc<TcpStream>; 2],
    sender: Worker<u64>,
    receiver: Worker<u64>,
}

/// Payload that arrived intact, and the time it took.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub bytes: u64,
    pub elapsed: Duration,
}

impl Transfer {
    pub fn mbit(&self) -> f64 {
        self.bytes as f64 * 8e-6 / self.elapsed.as_secs_f64()
    }
}

impl Bulk {
    /// One connection from `client` to `address`, which is one of `server`'s.
    pub fn start(client: &Host, server: &Host, address: impl Into<SocketAddr>) -> Result<Self> {
        Self::start_with(client, server, address, Load::default())
    }

    pub fn start_with(client: &Host, server: &Host, address: impl Into<SocketAddr>, load: Load) -> Result<Self> {
        let listener = listen(server, address)?;
        Self::start_through(client, listener.local_addr()?, &listener, load)
    }

    /// Connections from `client` to `address`, which something such as a port forward leads on to `listener`.
    pub fn start_through(client: &Host, address: SocketAddr, listener: &TcpListener, load: Load) -> Result<Self> {
        let mut connections = Vec::new();
        for _ in 0..load.connections {
            let [dialled, accepted] = connect(client, address, listener)?;
            connections.push(if load.reverse { [accepted, dialled] } else { [dialled, accepted] });
        }
        let mut bulk = Self { flows: Vec::new(), received: Arc::default(), started: Instant::now() };
        for sockets in connections {
            bulk.flows.push(Flow::start(sockets.map(Arc::new), load.rate, bulk.received.clone())?);
        }
        Ok(bulk)
    }

    /// Bytes that have arrived intact so far.
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }

    /// What arrives during the next `duration`.
    pub fn measure(&self, duration: Duration) -> Transfer {
        let (before, start) = (self.received(), Instant::now());
        thread::sleep(duration);
        Transfer { bytes: self.received() - before, elapsed: start.elapsed() }
    }

    /// Waits until `bytes` more have arrived, or a connection has ended; [`Bulk::finish`] then tells why.
    pub fn wait_for(&self, bytes: u64) -> Result<()> {
        let goal = self.received() + bytes;
        let ended = || self.flows.iter().any(|flow| flow.receiver.is_finished());
        eventually(&format!("{bytes} bytes arrive"), || Ok(self.received() >= goal || ended()))
    }

    /// Stops sending and waits for the rest. It is an error unless every byte arrived, unchanged and in order.
    pub fn finish(mut self) -> Result<Transfer> {
        self.flows.iter().for_each(|flow| flow.sender.stop.ask());
        eventually("the transfer drains", || Ok(self.flows.iter().all(|flow| flow.receiver.is_finished())))?;
        for flow in &mut self.flows {
            let (received, sent) = (flow.receiver.finish()?, flow.sender.finish()?);
            ensure!(received == sent, "{received} bytes arrived of {sent}");
        }
        Ok(Transfer { bytes: self.received(), elapsed: self.started.elapsed() })
    }
}

impl Flow {
    fn start(sockets: [Arc<TcpStream>; 2], rate: Option<u64>, total: Arc<AtomicU64>) -> Result<Self> {
        let [sending, receiving] = sockets.clone();
        // An ordinary user may not be allowed CUBIC, and then gets the machine's default.
        let _ = SockRef::from(&*sending).set_tcp_congestion(b"cubic");
        // Without this, megabytes would still wait in the socket when the flow is told to stop.
        SockRef::from(&*sending).set_tcp_notsent_lowat(2 * CHUNK as u32)?;
        let sender = Worker::start("bulk-send", move |stop| send(&sending, rate, &stop))?;
        let receiver = Worker::start("bulk-receive", move |_| receive(&receiving, &total))?;
        Ok(Self { sockets, sender, receiver })
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        for socket in &self.sockets {
            // Discard what is unsent, so that it does not load the link after the flow is gone.
            let _ = SockRef::from(&**socket).set_linger(Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn send(mut socket: &TcpStream, rate: Option<u64>, stop: &Stop) -> Result<u64> {
    let (start, mut sent) = (Instant::now(), 0);
    let chunk = if rate.is_some() { LIMITED_CHUNK } else { CHUNK };
    while !stop.is_asked() {
        socket.write_all(pattern(sent, chunk)).context("cannot send")?;
        sent += chunk as u64;
        if let Some(rate) = rate {
            let due = Duration::try_from_secs_f64(sent as f64 * 8.0 / rate as f64)?;
            thread::sleep(due.saturating_sub(start.elapsed()));
        }
    }
    socket.shutdown(Shutdown::Write)?;
    Ok(sent)
}

fn receive(mut socket: &TcpStream, total: &AtomicU64) -> Result<u64> {
    let (mut chunk, mut received) = (vec![0; CHUNK], 0);
    loop {
        let size = socket.read(&mut chunk).context("cannot receive")?;
        if size == 0 {
            return Ok(received);
        }
        ensure!(chunk[..size] == *pattern(received, size), "corrupt data in the {size} bytes from offset {received}");
        received += size as u64;
        total.fetch_add(size as u64, Ordering::Relaxed);
    }
}

fn pattern(offset: u64, size: usize) -> &'static [u8] {
    &PATTERN[(offset % PERIOD as u64) as usize..][..size]
}
