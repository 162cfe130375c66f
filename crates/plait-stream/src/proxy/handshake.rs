//! A client's handshake. rustls decides everything; this moves the bytes, and has the pool do the costly steps.
//!
//! It is given one record at a time, so that those after the handshake are left for the engine.

use std::io;
use std::sync::Arc;

use plait_crypto::Engine;
use plait_crypto::pool::Pool;
use rustls::server::{Accepted, Acceptor, ClientHello, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};
use rustls::{CommonState, ContentType, ServerConfig, SupportedCipherSuite};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::records::{RecordStream, Session, record_len};

/// rustls takes a message of up to 64 KiB. This leaves room for its records' headers, and for what follows it.
const MAX_BUFFERED: usize = 128 << 10;
const READ_LEN: usize = 4096;

/// What all of a proxy's handshakes and records run on.
#[derive(Clone)]
pub struct Crypto {
    pub engine: Engine,
    pool: Pool,
}

impl Crypto {
    /// Lets as many handshakes compute at once as the runtime, if there is one, has threads.
    pub fn new(engine: Engine) -> Self {
        let threads = tokio::runtime::Handle::try_current().map_or(1, |runtime| runtime.metrics().num_workers());
        Self { engine, pool: Pool::new(threads) }
    }
}

/// A client that has said what it wants, and has had no answer.
pub struct Hello {
    socket: TcpStream,
    received: Vec<u8>,
    accepted: Accepted,
}

impl Hello {
    pub async fn read(mut socket: TcpStream) -> io::Result<Self> {
        let (mut acceptor, mut received) = (Acceptor::default(), Vec::new());
        loop {
            let start = received.len();
            read_more(&mut socket, &mut received).await?;
            let mut new = &received[start..];
            while !new.is_empty() {
                acceptor.read_tls(&mut new)?;
                match acceptor.accept() {
                    Ok(None) => {}
                    Ok(Some(accepted)) => return Ok(Self { socket, received, accepted }),
                    Err((error, mut alert)) => {
                        let mut bytes = Vec::new();
                        alert.write_all(&mut bytes)?;
                        socket.write_all(&bytes).await?;
                        return Err(invalid(error));
                    }
                }
            }
        }
    }

    pub fn offer(&self) -> ClientHello<'_> {
        self.accepted.client_hello()
    }

    /// Does the rest of the handshake. `config` must allow its secrets to be extracted.
    pub async fn answer(
        self,
        config: Arc<ServerConfig>,
        verifies_clients: bool,
        crypto: &Crypto,
    ) -> io::Result<Established> {
        let server_name = self.offer().server_name().map(str::to_owned);
        let Self { mut socket, received, .. } = self;
        let tls = UnbufferedServerConnection::new(config).map_err(invalid)?;
        let mut handshake = Box::new(Handshake { tls, received, offered: 0, unsent: Vec::new() });
        loop {
            let outcome;
            if handshake.is_costly(verifies_clients) {
                let step = crypto.pool.run(move || (handshake.advance(), handshake));
                (outcome, handshake) = step.await.map_err(io::Error::other)?;
            } else {
                outcome = handshake.advance();
            }
            let sent = socket.write_all(&handshake.unsent).await;
            outcome.and(sent)?;
            handshake.unsent.clear();
            if !handshake.tls.is_handshaking() {
                return Ok(Established { socket, server_name, handshake });
            }
            read_more(&mut socket, &mut handshake.received).await?;
        }
    }
}

/// A connection whose handshake is done.
pub struct Established {
    pub socket: TcpStream,
    pub server_name: Option<String>,
    handshake: Box<Handshake>,
}

impl Established {
    pub fn tls(&self) -> &CommonState {
        &self.handshake.tls
    }

    pub fn into_stream(self, engine: &Engine) -> io::Result<RecordStream<TcpStream>> {
        let Handshake { tls, received, offered, .. } = *self.handshake;
        let (secrets, schedule) = tls.dangerous_into_kernel_connection().map_err(invalid)?;
        let limit = match schedule.negotiated_cipher_suite() {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        let session = Session::new(engine, schedule.protocol_version(), secrets, Box::new(schedule), limit)?;
        Ok(RecordStream::new(self.socket, session, received[offered..].to_vec()))
    }
}

struct Handshake {
    tls: UnbufferedServerConnection,
    received: Vec<u8>,
    /// How much of `received` rustls has seen. It keeps the first parts of a message there.
    offered: usize,
    unsent: Vec<u8>,
}

impl Handshake {
    /// Whether the records that wait may call for a key exchange, a signature or a certificate's check. In TLS 1.3, only
    /// the last of those comes encrypted.
    fn is_costly(&self, verifies_clients: bool) -> bool {
        let mut wire = &self.received[self.offered..];
        while let Ok(Some(len)) = record_len(wire) {
            if verifies_clients || ContentType::from(wire[0]) == ContentType::Handshake {
                return true;
            }
            wire = &wire[len..];
        }
        false
    }

    /// Takes the whole records that wait. The answer, or after an error the alert, is left in `unsent`.
    fn advance(&mut self) -> io::Result<()> {
        while self.tls.is_handshaking()
            && let Some(len) =
                record_len(&self.received[self.offered..]).map_err(|alert| invalid(format!("{alert:?}")))?
        {
            self.offered += len;
            while self.step().inspect_err(|_| while self.tls.wants_write() && self.step().is_ok() {})? {}
        }
        Ok(())
    }

    /// Whether rustls has more to do with what it was offered.
    fn step(&mut self) -> io::Result<bool> {
        let UnbufferedStatus { discard, state } = self.tls.process_tls_records(&mut self.received[..self.offered]);
        let more = match state.map_err(invalid) {
            Ok(ConnectionState::EncodeTlsData(record)) => encode(record, &mut self.unsent).map(|()| true),
            Ok(ConnectionState::TransmitTlsData(flight)) => {
                flight.done();
                Ok(true)
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => Ok(false),
            Ok(state) => Err(invalid(format!("the handshake ended in {state:?}"))),
            Err(error) => Err(error),
        };
        self.received.drain(..discard);
        self.offered -= discard;
        more
    }
}

fn encode<T>(mut record: EncodeTlsData<'_, T>, unsent: &mut Vec<u8>) -> io::Result<()> {
    if let Err(EncodeError::InsufficientSize(needed)) = record.encode(&mut []) {
        let start = unsent.len();
        unsent.resize(start + needed.required_size, 0);
        record.encode(&mut unsent[start..]).map_err(invalid)?;
    }
    Ok(())
}

async fn read_more(socket: &mut TcpStream, received: &mut Vec<u8>) -> io::Result<()> {
    if received.len() >= MAX_BUFFERED {
        return Err(invalid("the handshake is too long"));
    }
    // So a client that connects and says nothing holds no buffer.
    socket.readable().await?;
    received.reserve(READ_LEN);
    match socket.take(READ_LEN as u64).read_buf(received).await? {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the client left during the handshake")),
        _ => Ok(()),
    }
}

fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
