//! Serves a share on one stream. Requests are pipelined, and answered as they finish.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::message::{Answer, Call, Reply, Request, Response, VERSION};
use super::{Cause, Fault, Folder, NotKept};
use crate::Duplex;
use crate::frame::{self, Buffer, BufferPool};

/// Requests of one stream that are running, or whose answers wait to be sent.
const IN_PROGRESS: usize = 8;
/// Lets the client tell a slow disk from a dead path.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// Enough for a request's header; data is read past this buffer.
pub(super) const READ_AHEAD: usize = 4096;

/// What one peer may do in a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
}

impl Access {
    fn check(self, request: &Request) -> Result<(), Fault> {
        let (allowed, action) = match request {
            Request::Stat { metadata: false, .. } => (self.read || self.write, "read"),
            Request::Stat { .. } | Request::List { .. } | Request::Read { .. } => (self.read, "read"),
            Request::HashFile { .. } | Request::Extents { .. } => (self.read, "read"),
            // The new name may lie in another share, which the peer can read.
            Request::Link { .. } if self.write => (self.read, "read"),
            _ => (self.write, "write"),
        };
        let denied = || format!("permission denied: the share's `{action}` list does not name this site");
        if allowed { Ok(()) } else { Err(Fault::new(Cause::Denied, denied())) }
    }
}

/// Runs until the client hangs up.
pub async fn serve(stream: impl Duplex, folder: Folder, access: Access) -> io::Result<()> {
    let (from, to) = tokio::io::split(stream);
    let (replies, finished) = mpsc::channel(IN_PROGRESS);
    let result = tokio::select! {
        result = take_requests(from, Arc::new(folder), access, replies) => result,
        result = send_replies(to, finished) => result,
    };
    result.or_else(|error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) })
}

async fn take_requests(
    from: impl AsyncRead + Unpin,
    folder: Arc<Folder>,
    access: Access,
    replies: mpsc::Sender<(Reply, Buffer)>,
) -> io::Result<()> {
    let (mut from, buffers) = (BufReader::with_capacity(READ_AHEAD, from), BufferPool::default());
    let mut running = JoinSet::new();
    while let Ok(permit) = replies.clone().reserve_owned().await {
        let (Call::<Request> { id, request, version }, data) = frame::read(&mut from, &buffers, None).await?;
        let (folder, buffers) = (folder.clone(), buffers.clone());
        while running.try_join_next().is_some() {}
        running.spawn(async move {
            let Answer { response, data, not_kept } = match access.check(&request) {
                Ok(()) => folder.call(request, data, buffers).await,
                Err(fault) => fault.into(),
            };
            permit.send((Reply { id, response, version: version.min(VERSION), not_kept }, data));
        });
    }
    Ok(())
}

async fn send_replies(
    mut to: impl AsyncWrite + Unpin,
    mut finished: mpsc::Receiver<(Reply, Buffer)>,
) -> io::Result<()> {
    let heartbeat = || {
        Some((Reply { id: 0, response: Response::Done, version: 0, not_kept: NotKept::default() }, Buffer::default()))
    };
    while let Some((reply, data)) = timeout(HEARTBEAT_INTERVAL, finished.recv()).await.unwrap_or_else(|_| heartbeat()) {
        frame::write(&mut to, &reply, &data).await?;
    }
    Ok(())
}
