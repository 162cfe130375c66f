//! ESP packets over a TLS connection, where UDP does not pass.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind::WouldBlock, Read, Write},
    net::TcpStream,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::{Duration, Instant},
};

use plait_core::{
    io::{Io, SocketId},
    wire::outer::next_carried,
};
use rustc_hash::FxHashMap;

use crate::{
    poller::{Poller, Ready},
    receive::Receiver,
};

/// What the kernel may hold unsent. The rest of the queue stays in the scheduler, where priority applies.
const NOT_SENT: u32 = 32 << 10;
/// What may wait here while the socket is full. Only probes come then, and more are dropped.
const MAX_BACKLOG: usize = 256 << 10;
/// Room for the longest packet, and for a read behind a part of it.
const INBOX: usize = 2 * (2 + 65_535);
const READS: usize = 32;
/// How long a carrier that was replaced is still read, for what the peer sent before it knew.
const LINGER: Duration = Duration::from_secs(2);
const MAX_REPLACED: usize = 256;

/// A TLS connection whose handshake is done. From here on it holds only ESP packets, each after its 16-bit length.
/// Bytes that `tls` has already buffered, in either direction, are kept.
pub struct Carrier {
    pub socket: TcpStream,
    pub tls: rustls::Connection,
}

/// The carriers that the tunnel's ids stand for. Methods return what the tunnel must hear of.
pub struct Carriers {
    poller: Arc<Poller>,
    /// By serial.
    open: FxHashMap<u64, Connection>,
    /// Those among them that are only read, oldest first, each with when it closes.
    replaced: VecDeque<(Instant, SocketId)>,
}

/// What a carrier's packets travel in.
pub enum Wire {
    Tls(Box<Carrier>),
    /// To the earlier process, which still has the TLS connection.
    Relayed {
        socket: UnixStream,
        unsent: VecDeque<u8>,
    },
}

struct Connection {
    id: SocketId,
    wire: Wire,
    inbox: Vec<u8>,
    filled: usize,
    backlog: usize,
    blocked: bool,
}

impl Carriers {
    pub fn new(poller: Arc<Poller>) -> Self {
        Self { poller, open: FxHashMap::default(), replaced: VecDeque::new() }
    }

    pub fn open(&mut self, id: SocketId, mut carrier: Box<Carrier>) -> io::Result<()> {
        carrier.socket.set_nonblocking(true)?;
        carrier.socket.set_nodelay(true)?;
        socket2::SockRef::from(&carrier.socket).set_tcp_notsent_lowat(NOT_SENT)?;
        carrier.tls.set_buffer_limit(None);
        self.insert(id, Wire::Tls(carrier))
    }

    pub fn insert(&mut self, id: SocketId, wire: Wire) -> io::Result<()> {
        // As if blocked, so that it is served at once: the handshake may have left bytes in either direction.
        self.poller.watch(&wire, Ready::Carrier(id.serial), true)?;
        self.open
            .insert(id.serial, Connection { id, wire, inbox: vec![0; INBOX], filled: 0, backlog: 0, blocked: true });
        Ok(())
    }

    pub fn is_open(&self, id: SocketId) -> bool {
        self.open.contains_key(&id.serial)
    }

    pub fn close(&mut self, id: SocketId) {
        self.open.remove(&id.serial);
    }

    /// Closes one that has been replaced, in a while.
    pub fn linger(&mut self, id: SocketId, now: Instant) {
        self.replaced.push_back((now + LINGER, id));
        if self.replaced.len() > MAX_REPLACED
            && let Some((_, oldest)) = self.replaced.pop_front()
        {
            self.close(oldest);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.replaced.front().map(|(due, _)| *due)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some((_, id)) = self.replaced.pop_front_if(|(due, _)| *due <= now) {
            self.close(id);
        }
    }

    /// Gives up a connection, with the start of a packet that has been read from it.
    pub fn take(&mut self, id: SocketId) -> Option<(Wire, Vec<u8>)> {
        let Connection { wire, mut inbox, filled, .. } = self.open.remove(&id.serial)?;
        inbox.truncate(filled);
        Some((wire, inbox))
    }

    pub fn write(&mut self, id: SocketId, framed: &[u8]) -> Option<Io> {
        self.work_on(id.serial, |connection| connection.write(framed))
    }

    /// Reads and writes what the socket allows.
    pub fn serve(&mut self, serial: u64, receiver: &mut Receiver) -> Option<Io> {
        self.work_on(serial, |connection| connection.read(receiver))
    }

    fn work_on(&mut self, serial: u64, work: impl FnOnce(&mut Connection) -> io::Result<()>) -> Option<Io> {
        let connection = self.open.get_mut(&serial)?;
        let (socket, was_blocked) = (connection.id, connection.blocked);
        if work(connection).and_then(|()| connection.flush(&self.poller)).is_ok() {
            return (connection.blocked != was_blocked).then_some(Io::Writable { socket, writable: was_blocked });
        }
        self.close(socket);
        Some(Io::Closed(socket))
    }
}

impl Connection {
    /// Takes packets, each after its length.
    fn write(&mut self, framed: &[u8]) -> io::Result<()> {
        if self.backlog < MAX_BACKLOG {
            self.backlog += framed.len();
            self.wire.write(framed)?;
        }
        Ok(())
    }

    fn read(&mut self, receiver: &mut Receiver) -> io::Result<()> {
        let mut result = Ok(());
        // No event tells of what TLS has already taken from the socket.
        let mut reads = 0..READS;
        while reads.next().is_some() || self.wire.has_unread() {
            if self.filled > INBOX / 2 {
                self.deliver(receiver);
            }
            match self.wire.read(&mut self.inbox[self.filled..]) {
                Ok(0) => break,
                Ok(len) => self.filled += len,
                Err(error) => {
                    result = Err(error);
                    break;
                }
            }
        }
        self.deliver(receiver);
        result
    }

    fn deliver(&mut self, receiver: &mut Receiver) {
        let mut used = 0;
        loop {
            let (mut packets, mut count) = ([const { 0..0 }; 64], 0);
            while let Some(packet) = next_carried(&self.inbox[..self.filled], used).filter(|_| count < packets.len()) {
                (used, packets[count]) = (packet.end, packet);
                count += 1;
            }
            if count == 0 {
                break;
            }
            receiver.handle_carried(&mut self.inbox, packets.into_iter().take(count));
        }
        self.inbox.copy_within(used..self.filled, 0);
        self.filled -= used;
    }

    fn flush(&mut self, poller: &Poller) -> io::Result<()> {
        self.backlog = self.backlog.saturating_sub(self.wire.flush()?);
        if std::mem::replace(&mut self.blocked, self.wire.has_unsent()) != self.blocked {
            poller.watch(&self.wire, Ready::Carrier(self.id.serial), self.blocked)?;
        }
        Ok(())
    }
}

impl Wire {
    pub fn relayed(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self::Relayed { socket, unsent: VecDeque::new() })
    }

    /// Zero if nothing waits. The end of the connection is an error.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match self {
            Self::Tls(carrier) => carrier.read(buffer),
            Self::Relayed { socket, .. } => socket.read(buffer),
        };
        match read {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == WouldBlock => Ok(0),
            read => read,
        }
    }

    pub fn has_unread(&self) -> bool {
        matches!(self, Self::Tls(carrier) if !carrier.tls.wants_read())
    }

    /// The bytes wait for [`Self::flush`].
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Tls(carrier) => carrier.tls.writer().write_all(bytes),
            Self::Relayed { unsent, .. } => unsent.write_all(bytes),
        }
    }

    /// Returns how much the socket took.
    pub fn flush(&mut self) -> io::Result<usize> {
        let mut total = 0;
        while self.has_unsent() {
            let written = match self {
                Self::Tls(carrier) => carrier.tls.write_tls(&mut carrier.socket),
                Self::Relayed { socket, unsent } => {
                    socket.write(unsent.as_slices().0).inspect(|len| drop(unsent.drain(..*len)))
                }
            };
            match written {
                Ok(len) => total += len,
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(total)
    }

    pub fn has_unsent(&self) -> bool {
        match self {
            Self::Tls(carrier) => carrier.tls.wants_write(),
            Self::Relayed { unsent, .. } => !unsent.is_empty(),
        }
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tls(carrier) => carrier.socket.as_fd(),
            Self::Relayed { socket, .. } => socket.as_fd(),
        }
    }
}

impl Carrier {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..READS {
            self.tls.process_new_packets().map_err(io::Error::other)?;
            match self.tls.reader().read(buffer) {
                Err(error) if error.kind() == WouldBlock => {}
                read => return read,
            }
            if self.tls.read_tls(&mut self.socket)? == 0 {
                return Ok(0);
            }
        }
        self.tls.process_new_packets().map_err(io::Error::other)?;
        self.tls.reader().read(buffer)
    }
}
