//! One end of a copy, near or far, with the peer's answers checked against what was asked.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::message::{Answer, Outcome, Request, Response, VERSION};
use super::{Entry, Fault, Folder, Hash, Name, NotKept, PartialKey, RelativePath, Remote};
use crate::frame::{Buffer, BufferPool};

/// A folder at one end of a copy.
pub struct Directory {
    pub endpoint: Endpoint,
    pub path: RelativePath,
}

pub struct Endpoint {
    place: Place,
    not_kept: Mutex<NotKept>,
}

enum Place {
    Local(Arc<Folder>, BufferPool),
    Remote(Arc<Remote>),
}

impl Endpoint {
    pub fn local(root: &Path, partial_key: &PartialKey, buffers: &BufferPool) -> Self {
        let folder = Arc::new(Folder::local(root.to_owned(), partial_key.clone()));
        Self { place: Place::Local(folder, buffers.clone()), not_kept: Mutex::default() }
    }

    pub fn remote(remote: Arc<Remote>) -> Self {
        Self { place: Place::Remote(remote), not_kept: Mutex::default() }
    }

    /// Ask this once it has answered a request.
    pub fn knows_metadata(&self) -> bool {
        match &self.place {
            Place::Local(..) => true,
            Place::Remote(remote) => remote.version() >= VERSION,
        }
    }

    /// The sum over its answers so far.
    pub fn not_kept(&self) -> NotKept {
        *self.not_kept.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn call(&self, request: Request, data: Buffer) -> Result<(Response, Buffer), Fault> {
        let Answer { response, data, not_kept } = match &self.place {
            Place::Remote(remote) => remote.call(request, data).await?,
            Place::Local(folder, buffers) => folder.clone().call(request, data, buffers.clone()).await,
        };
        if let Response::Failed(fault) = response {
            return Err(fault);
        }
        self.not_kept.lock().unwrap_or_else(PoisonError::into_inner).add(not_kept);
        Ok((response, data))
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

    /// For a request about one file, which has no data either way.
    pub async fn outcome(&self, request: Request) -> Result<Outcome, Fault> {
        match self.outcomes(request, Buffer::default(), 1).await?.0.pop() {
            Some(Outcome::Failed(fault)) => Err(fault),
            outcome => outcome.ok_or_else(Fault::unexpected),
        }
    }

    pub async fn hashes(&self, request: Request, count: usize) -> Result<Vec<Option<Hash>>, Fault> {
        match self.ask(request).await? {
            Response::Hashes(hashes) if hashes.len() == count => Ok(hashes),
            _ => Err(Fault::unexpected()),
        }
    }

    pub async fn stat(&self, path: &RelativePath, metadata: bool) -> Result<Entry, Fault> {
        match self.ask(Request::Stat { path: path.clone(), metadata }).await? {
            // The name is the caller's, not the peer's to choose.
            Response::Entry(entry) => Ok(Entry { name: path.names().last().unwrap_or(entry.name), ..entry }),
            _ => Err(Fault::unexpected()),
        }
    }

    /// A page of entries, and where the next one starts. Names must ascend, so none can come twice.
    pub async fn list(
        &self,
        folder: &RelativePath,
        after: Option<Name>,
        metadata: bool,
    ) -> Result<(Vec<Entry>, Option<Name>), Fault> {
        let request = Request::List { folder: folder.clone(), after: after.clone(), metadata };
        let Response::Page { entries, more } = self.ask(request).await? else { return Err(Fault::unexpected()) };
        let ascending = after.iter().chain(entries.iter().map(|entry| &entry.name)).is_sorted_by(|a, b| a < b);
        if !ascending || more && entries.is_empty() {
            return Err(Fault::unexpected());
        }
        let next = entries.last().filter(|_| more).map(|entry| entry.name.clone());
        Ok((entries, next))
    }
}
