//! ESP packets over a TLS connection, where UDP does not pass.

use std::{
    io::{self, ErrorKind::WouldBlock, Read, Write},
    net::TcpStream,
    ops::Range,
    sync::Arc,
};

use plait_core::io::{Io, SocketId};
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
}

struct Connection {
    id: SocketId,
    carrier: Box<Carrier>,
    inbox: Vec<u8>,
    filled: usize,
    backlog: usize,
    blocked: bool,
}

impl Carriers {
    pub fn new(poller: Arc<Poller>) -> Self {
        Self { poller, open: FxHashMap::default() }
    }

    pub fn open(&mut self, id: SocketId, mut carrier: Box<Carrier>) -> io::Result<()> {
        carrier.socket.set_nonblocking(true)?;
        carrier.socket.set_nodelay(true)?;
        socket2::SockRef::from(&carrier.socket).set_tcp_notsent_lowat(NOT_SENT)?;
        carrier.tls.set_buffer_limit(None);
        // As if blocked, so that it is served at once: the handshake may have left bytes in either direction.
        self.poller.watch(&carrier.socket, Ready::Carrier(id.serial), true)?;
        self.open
            .insert(id.serial, Connection { id, carrier, inbox: vec![0; INBOX], filled: 0, backlog: 0, blocked: true });
        Ok(())
    }

    pub fn is_open(&self, id: SocketId) -> bool {
        self.open.contains_key(&id.serial)
    }

    pub fn close(&mut self, id: SocketId) {
        self.open.remove(&id.serial);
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
            self.carrier.tls.writer().write_all(framed)?;
        }
        Ok(())
    }

    fn read(&mut self, receiver: &mut Receiver) -> io::Result<()> {
        let mut result = self.read_plaintext();
        for _ in 0..READS {
            if result.is_err() {
                break;
            }
            if self.filled > INBOX / 2 {
                self.deliver(receiver);
            }
            result = match self.carrier.tls.read_tls(&mut self.carrier.socket) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) => self.read_plaintext(),
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => Err(error),
            };
        }
        self.deliver(receiver);
        result
    }

    fn read_plaintext(&mut self) -> io::Result<()> {
        self.carrier.tls.process_new_packets().map_err(io::Error::other)?;
        while self.filled < INBOX {
            match self.carrier.tls.reader().read(&mut self.inbox[self.filled..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.filled += len,
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn deliver(&mut self, receiver: &mut Receiver) {
        let mut used = 0;
        loop {
            let (mut packets, mut count) = ([const { 0..0 }; 64], 0);
            while let Some(packet) = next_packet(&self.inbox[..self.filled], used).filter(|_| count < packets.len()) {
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
        let Carrier { socket, tls } = &mut *self.carrier;
        while tls.wants_write() {
            match tls.write_tls(socket) {
                Ok(len) => self.backlog = self.backlog.saturating_sub(len),
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        if std::mem::replace(&mut self.blocked, tls.wants_write()) != self.blocked {
            poller.watch(socket, Ready::Carrier(self.id.serial), self.blocked)?;
        }
        Ok(())
    }
}

fn next_packet(bytes: &[u8], at: usize) -> Option<Range<usize>> {
    let end = at + 2 + usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    (end <= bytes.len()).then_some(at + 2..end)
}
