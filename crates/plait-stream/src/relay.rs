//! Carries bytes both ways between two connections, with half-close and back-pressure.
//!
//! Bytes pass through one buffer per thread. A connection holds memory only for what its receiver has not yet taken.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};

use crate::Duplex;
use crate::tls::BATCH;

/// How much one direction moves before other connections get their turn.
const QUANTUM: usize = 4 * BATCH;
/// Time for one side's last bytes to reach the other, before a reset discards them.
const LINGER: Duration = Duration::from_millis(500);
/// How long the other direction may stall once one side has stopped taking bytes.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BATCH].into());
}

/// Ends well when both sides have closed and all their bytes are delivered. After an error the caller must close both
/// sides in a way that shows it, or a cut stream would pass for a whole one.
///
/// `count` is told how many more bytes were read from `a` and from `b`.
pub async fn relay<A: Duplex, B: Duplex>(
    a: &mut A,
    b: &mut B,
    idle_timeout: Option<Duration>,
    mut count: impl FnMut(u64, u64),
) -> io::Result<()> {
    let (mut there, mut back) = (Direction::default(), Direction::default());
    let mut idle_timeout = idle_timeout.unwrap_or(FOREVER);
    let mut active = Instant::now();
    let mut timer = pin!(sleep(idle_timeout));
    let result = poll_fn(|cx| {
        let (before, had_failed) = ((there.read, back.read), there.write_error.is_some() || back.write_error.is_some());
        let first = there.poll(cx, a, b, back.was_reset());
        let second = back.poll(cx, b, a, there.was_reset());
        count(there.read - before.0, back.read - before.1);
        if let (Poll::Ready(()), Poll::Ready(())) = (first?, second?) {
            return Poll::Ready(there.write_error.take().or(back.write_error.take()).map_or(Ok(()), Err));
        }
        // Only a socket, a card or the timer wakes this task, so any other wake-up than the timer's is a sign of life.
        if !timer.is_elapsed() {
            active = Instant::now();
        }
        if !had_failed && (there.write_error.is_some() || back.write_error.is_some()) {
            idle_timeout = idle_timeout.min(DRAIN_TIMEOUT);
            timer.as_mut().reset(active + idle_timeout);
        }
        while timer.as_mut().poll(cx).is_ready() {
            if (there.read, back.read) != before {
                active = Instant::now();
            }
            if active.elapsed() >= idle_timeout {
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, Idle)));
            }
            timer.as_mut().reset(active + idle_timeout);
        }
        Poll::Pending
    })
    .await;
    if result.is_err() && there.read + back.read > 0 {
        timer.as_mut().reset(active + LINGER);
        timer.await;
    }
    result
}

/// The cause inside the error with which an idle relay ends.
#[derive(Debug, thiserror::Error)]
#[error("the connection was idle for too long")]
pub struct Idle;

#[derive(Default)]
struct Direction {
    read: u64,
    /// What the receiver has not taken yet, from `sent` on.
    held: Vec<u8>,
    sent: usize,
    source_closed: bool,
    finished: bool,
    /// Why the receiver stopped taking bytes. What it said before that is still delivered, by the other direction.
    write_error: Option<io::Error>,
}

impl Direction {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        source_was_reset: bool,
    ) -> Poll<io::Result<()>> {
        let quantum_end = self.read + QUANTUM as u64;
        while !self.finished {
            if let Err(error) = ready!(self.poll_deliver(cx, Pin::new(to))) {
                (self.write_error, self.finished) = (Some(error), true);
            } else if self.source_closed {
                self.finished = true;
            } else if self.read >= quantum_end {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            } else {
                ready!(SCRATCH.with_borrow_mut(|scratch| self.poll_pass(cx, Pin::new(from), Pin::new(to), scratch)))?;
                // Linux reports a reset only once. If a write got that report, the read sees a plain end.
                if self.source_closed && source_was_reset {
                    return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_deliver(&mut self, cx: &mut Context<'_>, mut to: Pin<&mut impl AsyncWrite>) -> Poll<io::Result<()>> {
        while self.sent < self.held.len() {
            match ready!(to.as_mut().poll_write(cx, &self.held[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                taken => self.sent += taken,
            }
        }
        (self.held, self.sent) = (Vec::new(), 0);
        ready!(to.as_mut().poll_flush(cx))?;
        if self.source_closed {
            // A receiver that has gone by now has lost no data.
            let _ = ready!(to.poll_shutdown(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_pass(
        &mut self,
        cx: &mut Context<'_>,
        from: Pin<&mut impl AsyncRead>,
        to: Pin<&mut impl AsyncWrite>,
        scratch: &mut [u8],
    ) -> Poll<io::Result<()>> {
        let mut buffer = ReadBuf::new(scratch);
        ready!(from.poll_read(cx, &mut buffer))?;
        let data = buffer.filled();
        self.read += data.len() as u64;
        self.source_closed = data.is_empty();
        if !self.source_closed {
            match to.poll_write(cx, data) {
                Poll::Ready(Ok(taken)) => self.held = data[taken..].to_vec(),
                Poll::Ready(Err(error)) => (self.write_error, self.finished) = (Some(error), true),
                Poll::Pending => self.held = data.to_vec(),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn was_reset(&self) -> bool {
        self.write_error.as_ref().is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::task::JoinHandle;

    use super::*;

    fn relayed(idle: Option<Duration>) -> (DuplexStream, DuplexStream, JoinHandle<io::Result<(u64, u64)>>) {
        let ((client, mut a), (mut b, server)) = (duplex(100_000), duplex(777));
        let task = tokio::spawn(async move {
            let mut total = (0, 0);
            relay(&mut a, &mut b, idle, |there, back| total = (total.0 + there, total.1 + back)).await?;
            Ok(total)
        });
        (client, server, task)
    }

    #[tokio::test]
    async fn an_answer_follows_a_half_close() {
        let (mut client, mut server, task) = relayed(None);
        let question: Vec<u8> = (0..3_000_000_u32).map(|at| (at % 251) as u8).collect();
        let (mut heard, mut answer) = (Vec::new(), String::new());
        let ask = async {
            client.write_all(&question).await?;
            client.shutdown().await?;
            client.read_to_string(&mut answer).await
        };
        let reply = async {
            server.read_to_end(&mut heard).await?;
            server.write_all(b"done").await?;
            server.shutdown().await
        };
        tokio::try_join!(ask, reply).unwrap();
        assert!(heard == question);
        assert_eq!((answer.as_str(), task.await.unwrap().unwrap()), ("done", (3_000_000, 4)));
    }

    #[tokio::test]
    async fn a_receiver_that_does_not_read_stops_the_sender() {
        let (mut client, _server, _task) = relayed(None);
        let flood = vec![0; 100_000 + BATCH + 777 + 1];
        assert!(tokio::time::timeout(Duration::from_millis(100), client.write_all(&flood)).await.is_err());
    }

    #[tokio::test]
    async fn the_last_bytes_arrive_and_the_loss_is_reported() {
        let (mut client, mut server, task) = relayed(None);
        client.write_all(b"more than is wanted").await.unwrap();
        server.write_all(b"too large").await.unwrap();
        drop(server);
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        assert_eq!(answer, "too large");
        assert_eq!(task.await.unwrap().unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }

    #[tokio::test]
    async fn silence_times_out() {
        let (_client, _server, task) = relayed(Some(Duration::from_millis(20)));
        assert!(task.await.unwrap().unwrap_err().get_ref().unwrap().is::<Idle>());
    }
}
