//! A stream as one flow of its channel: it writes against the scheduler's credit, and its bytes are counted.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use plait_control::PeerStream;
use plait_data::StreamFlow;
use plait_stream::net::KEEPALIVE;
use plait_stream::tls::{BATCH, TlsStream};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

/// How often a paced stream is charged for what TCP has sent again.
const AUDIT_INTERVAL: Duration = Duration::from_millis(100);

pub struct Metered {
    tls: TlsStream<TcpStream>,
    flow: StreamFlow,
    /// The bytes that TCP had sent again, and when that was asked.
    audited: (u64, Instant),
    pub channel: String,
    pub path: String,
    /// Its user must drop the stream once this is cancelled.
    pub revoked: CancellationToken,
}

impl From<PeerStream> for Metered {
    fn from(stream: PeerStream) -> Self {
        let tls = TlsStream::from(stream.tls);
        if let Err(error) = SockRef::from(tls.socket()).set_tcp_keepalive(&KEEPALIVE) {
            tracing::debug!(%error, "cannot set keepalives on a stream");
        }
        let PeerStream { flow, channel, path, cancelled, .. } = stream;
        Self { tls, flow, audited: (0, Instant::now()), channel, path, revoked: cancelled }
    }
}

impl Metered {
    fn charge_retransmissions(&mut self) -> io::Result<()> {
        let (before, then) = self.audited;
        if then.elapsed() >= AUDIT_INTERVAL {
            self.audited = (plait_sys::socket::retransmitted(self.tls.socket())?, Instant::now());
            if self.flow.is_paced() {
                self.flow.owe(self.audited.0.saturating_sub(before) as usize);
            }
        }
        Ok(())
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
        self.charge_retransmissions()?;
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
