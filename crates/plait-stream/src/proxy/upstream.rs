//! A client's connection to the back end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::either::Either;

use super::handshake::OpenConnection;
use crate::backend::Connection;

pub struct Upstream {
    pub connection: Connection,
    /// The client's first bytes carry it, if they are there by the first read. Otherwise it must go then, for a server
    /// that speaks first.
    holds_ack: bool,
    /// Until the server has said all that it will.
    open: Option<OpenConnection>,
}

impl Upstream {
    /// `connection` was made with [`crate::backend::LastAck::Held`].
    pub fn new(connection: Connection, open: OpenConnection) -> Self {
        Self { connection, holds_ack: true, open: Some(open) }
    }
}

impl AsyncRead for Upstream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.holds_ack)
            && let Either::Left(socket) = &self.connection
        {
            SockRef::from(socket).set_tcp_quickack(true)?;
        }
        let room = out.remaining();
        ready!(Pin::new(&mut self.connection).poll_read(cx, out))?;
        self.open.take_if(|_| out.remaining() == room);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Upstream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(cx)
    }
}
