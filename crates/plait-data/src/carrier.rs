//! ESP packets over a TLS connection, where UDP does not pass.

use std::{
    io::{self, ErrorKind::WouldBlock, Read, Write},
    net::TcpStream,
    ops::Range,
    time::Instant,
};

use plait_core::policy::route::{PeerId, Routes};

use crate::{
    poller::{Poller, Ready},
    receive::Line,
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

pub struct Connection {
    carrier: Box<Carrier>,
    peer: PeerId,
    pub since: Instant,
    inbox: Vec<u8>,
    filled: usize,
    backlog: usize,
    blocked: bool,
}

impl Connection {
    pub fn new(mut carrier: Box<Carrier>, peer: PeerId, poller: &Poller, now: Instant) -> io::Result<Self> {
        carrier.socket.set_nonblocking(true)?;
        carrier.socket.set_nodelay(true)?;
        socket2::SockRef::from(&carrier.socket).set_tcp_notsent_lowat(NOT_SENT)?;
        carrier.tls.set_buffer_limit(None);
        // As if blocked, so that it is served at once: the handshake may have left bytes in either direction.
        poller.watch(&carrier.socket, Ready::Carrier(peer), true)?;
        Ok(Self { carrier, peer, since: now, inbox: vec![0; INBOX], filled: 0, backlog: 0, blocked: true })
    }

    pub fn is_ready(&self) -> bool {
        !self.blocked
    }

    /// Takes packets, each after its length.
    pub fn write(&mut self, framed: &[u8], poller: &Poller) -> io::Result<()> {
        if self.backlog < MAX_BACKLOG {
            self.backlog += framed.len();
            self.carrier.tls.writer().write_all(framed)?;
        }
        self.flush(poller)
    }

    /// Reads and writes what the socket allows. An error ends the connection.
    pub fn serve(&mut self, line: &mut Line, routes: &Routes, poller: &Poller) -> io::Result<()> {
        let mut result = self.read_plaintext();
        for _ in 0..READS {
            if result.is_err() {
                break;
            }
            if self.filled > INBOX / 2 {
                self.deliver(line, routes);
            }
            result = match self.carrier.tls.read_tls(&mut self.carrier.socket) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) => self.read_plaintext(),
                Err(error) if error.kind() == WouldBlock => break,
                Err(error) => Err(error),
            };
        }
        self.deliver(line, routes);
        result.and_then(|()| self.flush(poller))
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

    fn deliver(&mut self, line: &mut Line, routes: &Routes) {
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
            line.handle(&mut self.inbox, packets.into_iter().take(count), None, 0, routes, Instant::now());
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
            poller.watch(socket, Ready::Carrier(self.peer), self.blocked)?;
        }
        Ok(())
    }
}

fn next_packet(bytes: &[u8], at: usize) -> Option<Range<usize>> {
    let end = at + 2 + usize::from(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    (end <= bytes.len()).then_some(at + 2..end)
}
