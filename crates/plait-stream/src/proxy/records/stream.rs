//! Moves a session's records to and from its socket, many with each system call.
//!
//! The CPU works in buffers that belong to the thread, so an idle connection holds none. What goes to a card has a buffer
//! of its own, and the connection sleeps until it is back.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{io, mem, slice};

use futures_util::future::BoxFuture;
use plait_crypto::Job;
use rustls::ContentType;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::protection::{AAD_LEN, MAX_PLAINTEXT, MAX_RECORDS, Records, record_len};
use super::session::{Received, Session};
use crate::tls::BATCH;

thread_local! {
    /// A place for one record's associated data, and then the records.
    static INCOMING: RefCell<Box<[u8]>> = RefCell::new(vec![0; AAD_LEN + BATCH].into());
    static OUTGOING: RefCell<Records> = RefCell::new(Records::with_capacity(BATCH));
}

/// A bare TCP FIN between two records counts as the end of the data: many public clients send no `close_notify`.
pub struct RecordStream<S> {
    socket: S,
    session: Session,
    /// Records that were read and are still sealed. The last may be incomplete.
    backlog: Vec<u8>,
    /// A copy of the first of them, while a card may have it.
    opening: Option<BoxFuture<'static, Records>>,
    /// Data for which the caller had no room.
    unread: Vec<u8>,
    /// Held back until the data that came before it has been read.
    end: Option<io::Result<()>>,
    /// The only way to the bytes in it is through their being sealed.
    sealing: Option<BoxFuture<'static, Records>>,
    /// How much of the session's `unsent` the socket has taken.
    sent: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> RecordStream<S> {
    /// `backlog` is what was read past the handshake, and is shorter than [`BATCH`].
    pub fn new(socket: S, session: Session, backlog: Vec<u8>) -> Self {
        Self { socket, session, backlog, opening: None, unread: Vec::new(), end: None, sealing: None, sent: 0 }
    }

    /// Takes one step towards more data in `out`.
    fn poll_receive(&mut self, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(opening) = &mut self.opening {
            let opened = ready!(opening.as_mut().poll(cx));
            self.opening = None;
            return Poll::Ready(self.take_opened(&opened, out));
        }
        INCOMING.with_borrow_mut(|buffer| {
            let mut end = AAD_LEN + self.backlog.len();
            if record_len(&self.backlog) == Ok(None) {
                let mut received = ReadBuf::new(&mut buffer[end..]);
                ready!(Pin::new(&mut self.socket).poll_read(cx, &mut received))?;
                match received.filled().len() {
                    0 if self.backlog.is_empty() => self.end = Some(Ok(())),
                    0 => return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "a record was cut"))),
                    len => end += len,
                }
            }
            buffer[AAD_LEN..][..self.backlog.len()].copy_from_slice(&self.backlog);
            let rest = self.open_in_place(&mut buffer[..end], out)?;
            self.backlog = buffer[rest..end].to_vec();
            Poll::Ready(Ok(()))
        })
    }

    /// Opens whole records on the CPU, until one suits the card. Returns where it stopped.
    fn open_in_place(&mut self, buffer: &mut [u8], out: &mut ReadBuf<'_>) -> io::Result<usize> {
        let mut at = AAD_LEN;
        while self.end.is_none()
            && let Some(len) = record_len(&buffer[at..]).map_err(|alert| self.session.fail(alert))?
        {
            let receiving = &self.session.receiving;
            let job = receiving.job(receiving.sequence, buffer, at..at + len, 0);
            let mut job = job.map_err(|alert| self.session.fail(alert))?;
            if self.session.receiving.key.suits_card(job.text.len()) {
                self.start_opening(&buffer[at..]);
                break;
            }
            self.session.receiving.key.open_on_cpu(buffer, slice::from_mut(&mut job));
            self.deliver(buffer, &job, out)?;
            at += len;
        }
        Ok(at)
    }

    /// The first record of `wire` is whole and well formed. One that is not is left for its turn.
    fn start_opening(&mut self, mut wire: &[u8]) {
        let (mut records, receiving) = (Records::with_capacity(wire.len()), &self.session.receiving);
        while records.jobs.len() < MAX_RECORDS
            && let Ok(Some(len)) = record_len(wire)
            && receiving.push_sealed(&wire[..len], &mut records).is_ok()
        {
            wire = &wire[len..];
        }
        let key = Arc::clone(&receiving.key);
        self.opening = Some(Box::pin(async move {
            key.open(&mut records.buffer, &mut records.jobs).await;
            records
        }));
    }

    /// Records after a key update were opened with the wrong key, so they stay in the backlog.
    fn take_opened(&mut self, opened: &Records, out: &mut ReadBuf<'_>) -> io::Result<()> {
        let mut at = 0;
        for job in &opened.jobs {
            at += record_len(&self.backlog[at..]).ok().flatten().expect("the jobs were made from these records");
            if !self.deliver(&opened.buffer, job, out)? {
                break;
            }
        }
        self.backlog = self.backlog[at..].to_vec();
        Ok(())
    }

    /// Whether more records may follow under the same key.
    fn deliver(&mut self, buffer: &[u8], job: &Job, out: &mut ReadBuf<'_>) -> io::Result<bool> {
        match self.session.receive(buffer, job)? {
            Received::Data(data) => {
                let (now, later) = data.split_at(data.len().min(out.remaining()));
                out.put_slice(now);
                self.unread.extend_from_slice(later);
                return Ok(true);
            }
            Received::NewKey => {}
            Received::Closed => self.end = Some(Ok(())),
        }
        Ok(false)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(sealing) = &mut self.sealing {
            let sealed = ready!(sealing.as_mut().poll(cx));
            let (start, later) = (sealed.buffer.len() - sealed.wire().len(), mem::take(&mut self.session.unsent));
            (self.sealing, self.session.unsent, self.sent) = (None, sealed.buffer, start);
            self.session.unsent.extend(later);
        }
        while self.sent < self.session.unsent.len() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.session.unsent[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                taken => self.sent += taken,
            }
        }
        (self.session.unsent, self.sent) = (Vec::new(), 0);
        Poll::Ready(Ok(()))
    }

    fn push(&mut self, data: &[u8], records: &mut Records) {
        for content in data.chunks(MAX_PLAINTEXT) {
            self.session.sending.push(ContentType::ApplicationData, content, records);
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for RecordStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = out.remaining();
        if !self.unread.is_empty() {
            let later = self.unread[room.min(self.unread.len())..].to_vec();
            out.put_slice(&self.unread[..self.unread.len() - later.len()]);
            self.unread = later;
        }
        while room > 0 && out.remaining() == room {
            if let Some(end) = &mut self.end {
                let again = end.as_ref().map(|&()| ()).map_err(|error| error.kind().into());
                return Poll::Ready(mem::replace(end, again));
            }
            if let Err(error) = ready!(self.poll_receive(cx, out)) {
                // The alert is a courtesy; the connection is lost whether or not it leaves.
                let _ = self.poll_send(cx);
                self.end = Some(Err(error));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for RecordStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(BATCH)];
        let prepared = self.session.prepare(data.len());
        let sent = self.poll_send(cx);
        prepared?;
        ready!(sent)?;
        let key = &self.session.sending.key;
        if key.suits_card(data.len().min(MAX_PLAINTEXT)) {
            let (key, mut records) = (Arc::clone(key), Records::with_capacity(data.len()));
            self.push(data, &mut records);
            self.sealing = Some(Box::pin(async move {
                key.seal(&mut records.buffer, &mut records.jobs).await;
                records
            }));
            if let Poll::Ready(sent) = self.poll_send(cx) {
                sent?;
            }
            return Poll::Ready(Ok(data.len()));
        }
        OUTGOING.with_borrow_mut(|records| {
            records.clear();
            self.push(data, records);
            self.session.sending.key.seal_on_cpu(&mut records.buffer, &mut records.jobs);
            let written = Pin::new(&mut self.socket).poll_write(cx, records.wire())?;
            let taken = if let Poll::Ready(taken) = written { taken } else { 0 };
            self.session.unsent = records.wire()[taken..].to_vec();
            Poll::Ready(Ok(data.len()))
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.session.close();
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
