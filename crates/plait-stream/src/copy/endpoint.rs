//! One end of a copy, near or far, with the peer's answers checked against what was asked.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::message::{Outcome, Request, Response};
use super::{Entry, Fault, Folder, Hash, Name, RelativePath, Remote};
use crate::frame::{Buffer, BufferPool};

/// With a batch of files open on each, these stay under the usual limit of 1,024 descriptors.
static DISK_THREADS: Semaphore = Semaphore::const_new(16);

pub enum Endpoint {
    Local(Arc<Folder>, BufferPool),
    Remote(Arc<Remote>),
}

impl Endpoint {
    pub async fn call(&self, request: Request, data: Buffer) -> Result<(Response, Buffer), Fault> {
        let answer = match self {
            Self::Remote(remote) => remote.call(request, data).await?,
            Self::Local(folder, buffers) => {
                let (folder, buffers, thread) = (folder.clone(), buffers.clone(), DISK_THREADS.acquire().await);
                let execute = move || {
                    let _thread = thread;
                    folder.execute(&request, &data, &buffers)
                };
                tokio::task::spawn_blocking(execute).await.map_err(Fault::other)?
            }
        };
        match answer {
            (Response::Failed(fault), _) => Err(fault),
            answer => Ok(answer),
        }
    }

    pub async fn ask(&self, request: Request) -> Result<Response, Fault> {
        Ok(self.call(request, Buffer::default()).await?.0)
    }

    /// For a request that is answered with `done`.
    pub async fn perform(&self, request: Request, data: Buffer) -> Result<(), Fault> {
        match self.call(request, data).await?.0 {
            Response::Done => Ok(()),
            _ => Err(Fault::unexpected()),
        }
    }

    /// For a request about `count` files.
    pub async fn outcomes(
        &self,
        request: Request,
        data: Buffer,
        count: usize,
    ) -> Result<(Vec<Outcome>, Buffer), Fault> {
        match self.call(request, data).await? {
            (Response::Outcomes(outcomes), data) if outcomes.len() == count => Ok((outcomes, data)),
            _ => Err(Fault::unexpected()),
        }
    }

    pub async fn hashes(&self, request: Request, count: usize) -> Result<Vec<Option<Hash>>, Fault> {
        match self.ask(request).await? {
            Response::Hashes(hashes) if hashes.len() == count => Ok(hashes),
            _ => Err(Fault::unexpected()),
        }
    }

    pub async fn stat(&self, path: &RelativePath) -> Result<Entry, Fault> {
        match self.ask(Request::Stat { path: path.clone() }).await? {
            // The name is the caller's, not the peer's to choose.
            Response::Entry(entry) => Ok(Entry { name: path.names().last().unwrap_or(entry.name), ..entry }),
            _ => Err(Fault::unexpected()),
        }
    }

    /// A page of entries, and where the next one starts. Names must ascend, so none can come twice.
    pub async fn list(&self, folder: &RelativePath, after: Option<Name>) -> Result<(Vec<Entry>, Option<Name>), Fault> {
        let request = Request::List { folder: folder.clone(), after: after.clone() };
        let Response::Page { entries, more } = self.ask(request).await? else { return Err(Fault::unexpected()) };
        let ascending = after.iter().chain(entries.iter().map(|entry| &entry.name)).is_sorted_by(|a, b| a < b);
        if !ascending || more && entries.is_empty() {
            return Err(Fault::unexpected());
        }
        let next = entries.last().filter(|_| more).map(|entry| entry.name.clone());
        Ok((entries, next))
    }
}
