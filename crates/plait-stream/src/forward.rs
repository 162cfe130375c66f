//! The two ends of a forwarded connection. Whatever cuts it short reaches the programs at both ends as a reset.

use std::io;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use crate::backend::LastAck;
use crate::open::{self, Refusal};
use crate::relay::relay;
use crate::{Backend, Duplex};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const EARLY_BYTES: usize = 16 * 1024;

/// A program's connection to a forward.
pub struct Client {
    socket: TcpStream,
    early: Vec<u8>,
}

impl Client {
    /// From here on, dropping the connection resets it, even if this process is killed.
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_zero_linger()?;
        Ok(Self { socket, early: Vec::new() })
    }

    /// What the program has sent so far, which can go with the opening request and save a round trip.
    pub fn early(&mut self) -> io::Result<&[u8]> {
        if self.early.is_empty() {
            self.early.reserve_exact(EARLY_BYTES);
            match self.socket.try_read_buf(&mut self.early) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
        Ok(&self.early)
    }

    /// `stream` has been accepted, and has taken the early bytes.
    pub async fn carry(self, stream: &mut impl Duplex) -> io::Result<()> {
        let Self { mut socket, early } = self;
        drop(early);
        relay(&mut socket, stream, None, |_, _| {}).await?;
        SockRef::from(&socket).set_linger(None)
    }
}

/// Connects to a service's target, tells the opener how that went, and carries the connection.
pub async fn serve(stream: &mut impl Duplex, target: &Backend) -> io::Result<()> {
    let server = match target.connect(CONNECT_TIMEOUT, LastAck::Sent).await {
        Ok(server) => server,
        Err(error) => {
            let refusal = Refusal::temporary(format_args!("the service's target does not answer: {error}"));
            return open::answer(stream, Some(refusal)).await.and(Err(error));
        }
    };
    open::answer(stream, None).await?;
    match server {
        Either::Left(server) => Client::new(server)?.carry(stream).await,
        Either::Right(mut server) => relay(&mut server, stream, None, |_, _| {}).await,
    }
}
