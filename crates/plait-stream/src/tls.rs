//! An established TLS connection that moves many records with each system call.
//!
//! tokio-rustls reads its socket 4 KiB at a time, so it does the handshake and then hands the connection over.

use std::cell::RefCell;
use std::io::{self, BufRead, IoSlice, Write};
use std::pin::Pin;
use std::sync::Once;
use std::task::{Context, Poll, ready};

use rustls::Connection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The most that one read or write carries, and so the most that a stalled connection holds in each direction.
pub const BATCH: usize = 256 * 1024;
/// A read asks for this much more than the caller has room for, so that it ends with a whole record.
const RECORD: usize = 17 * 1024;

thread_local! {
    /// Shared by a thread's connections, so that an idle one holds no buffer.
    static RECEIVED: RefCell<Box<[u8]>> = RefCell::new(vec![0; BATCH].into());
}

pub struct TlsStream<S> {
    socket: S,
    tls: Box<Connection>,
    /// Records that were read, but for which the caller had no room.
    backlog: Vec<u8>,
    /// Held back until the data that came before it has been read.
    failure: Option<io::Error>,
}

impl<S> From<tokio_rustls::TlsStream<S>> for TlsStream<S> {
    fn from(stream: tokio_rustls::TlsStream<S>) -> Self {
        let (socket, mut tls) = match stream {
            tokio_rustls::TlsStream::Client(client) => {
                let (socket, tls) = client.into_inner();
                (socket, Box::new(Connection::from(tls)))
            }
            tokio_rustls::TlsStream::Server(server) => {
                let (socket, tls) = server.into_inner();
                (socket, Box::new(Connection::from(tls)))
            }
        };
        tls.set_buffer_limit(None);
        keep_freed_memory();
        Self { socket, tls, backlog: Vec::new(), failure: None }
    }
}

/// rustls allocates each record. glibc would return a batch of them to the kernel when they are freed, and fault the
/// pages in again for the next. Freeing one large block raises its threshold for that; see mallopt(3).
fn keep_freed_memory() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| drop(std::hint::black_box(Vec::<u8>::with_capacity(8 * BATCH))));
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream<S> {
    pub fn socket(&self) -> &S {
        &self.socket
    }

    pub fn connection(&self) -> &Connection {
        &self.tls
    }

    /// Reads until `out` has grown or the peer has closed.
    fn poll_fill(&mut self, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = out.remaining();
        let backlog = std::mem::take(&mut self.backlog);
        let mut open = self.decrypt(&backlog, out)?;
        while open && out.remaining() == room {
            open = ready!(RECEIVED.with_borrow_mut(|scratch| {
                let mut received = ReadBuf::new(&mut scratch[..(room + RECORD).min(BATCH)]);
                if Pin::new(&mut self.socket).poll_read(cx, &mut received)?.is_pending() {
                    // rustls keeps room for its last record, up to 18 KiB, until it is asked to read again.
                    let _ = self.tls.read_tls(&mut NothingYet);
                    return Poll::Pending;
                }
                Poll::Ready(match received.filled() {
                    [] => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was cut")),
                    records => self.decrypt(records, out),
                })
            }))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Decrypts what fits into `out` and keeps the rest. False once the peer has closed.
    fn decrypt(&mut self, mut records: &[u8], out: &mut ReadBuf<'_>) -> io::Result<bool> {
        while out.remaining() > 0 {
            let mut reader = self.tls.reader();
            match reader.fill_buf() {
                Ok([]) => return Ok(false),
                Ok(plain) => {
                    let taken = plain.len().min(out.remaining());
                    out.put_slice(&plain[..taken]);
                    reader.consume(taken);
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if records.is_empty() => break,
                Err(_) => {
                    self.tls.read_tls(&mut records)?;
                    self.tls.process_new_packets().map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why))?;
                }
            }
        }
        self.backlog = records.to_vec();
        Ok(true)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut NonBlocking { socket: &mut self.socket, cx }) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Err(failure));
        }
        let room = out.remaining();
        if room == 0 {
            return Poll::Ready(Ok(()));
        }
        let Err(error) = ready!(self.poll_fill(cx, out)) else { return Poll::Ready(Ok(())) };
        if error.kind() == io::ErrorKind::InvalidData {
            // The alert is a courtesy; the connection is lost whether or not it leaves.
            let _ = self.poll_send(cx);
        }
        if out.remaining() == room {
            return Poll::Ready(Err(error));
        }
        self.failure = Some(error);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let taken = self.tls.writer().write(&data[..data.len().min(BATCH)])?;
        match self.poll_send(cx) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
            _ => Poll::Ready(Ok(taken)),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tls.send_close_notify();
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

struct NothingYet;

impl io::Read for NothingYet {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

/// Lets rustls write to an asynchronous socket.
struct NonBlocking<'a, 'b, S> {
    socket: &'a mut S,
    cx: &'a mut Context<'b>,
}

impl<S: AsyncWrite + Unpin> Write for NonBlocking<'_, '_, S> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match Pin::new(&mut *self.socket).poll_write_vectored(self.cx, data) {
            Poll::Ready(result) => result,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
