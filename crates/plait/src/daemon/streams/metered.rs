//! A stream as one flow of its channel: it writes against the scheduler's credit, and its bytes are counted.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use plait_control::PeerStream;
use plait_data::StreamFlow;
use plait_stream::net::KEEPALIVE;
use plait_stream::tls::{BATCH, TlsStream};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

pub struct Metered {
    tls: TlsStream<TcpStream>,
    flow: StreamFlow,
    /// Its user must drop the stream once this is cancelled.
    pub revoked: CancellationToken,
}

impl From<PeerStream> for Metered {
    fn from(stream: PeerStream) -> Self {
        let tls = TlsStream::from(stream.tls);
        if let Err(error) = SockRef::from(tls.socket()).set_tcp_keepalive(&KEEPALIVE) {
            tracing::debug!(%error, "cannot set keepalives on a stream");
        }
        Self { tls, flow: stream.flow, revoked: stream.cancelled }
    }
}

impl AsyncRead for Metered {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.tls).poll_read(cx, out))?;
        self.flow.received(out.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if data.is_empty() {
            return Poll::Ready(Ok(0));
        }
        // Once flushed, the connection takes a whole batch at once, so no credit is drawn and left unused.
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        let allowed = ready!(self.flow.poll_credit(cx, data.len().min(BATCH)));
        Pin::new(&mut self.tls).poll_write(cx, &data[..allowed])
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
