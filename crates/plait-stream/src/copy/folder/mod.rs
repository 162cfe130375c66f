//! The file system's side of a copy. Every call but [`Folder::call`] blocks.
//!
//! The kernel opens each path beneath the folder's root, following no symlink, and every change is made to one name in
//! an open folder.

mod attributes;
mod hidden;
mod holes;
mod links;
mod marks;
mod partial;
mod read;
mod resolve;
mod sweep;
mod write;
mod xattrs;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

pub use self::hidden::Hidden;
pub use self::marks::check_destination;
use super::message::{Answer, Cause, Fault, Request, Response};
use super::{NotKept, PartialKey};
use crate::frame::{Buffer, BufferPool};

/// Threads that all peers together, or one `cp`, may keep waiting for disks.
static DISK_THREADS: Semaphore = Semaphore::const_new(128);
/// With a batch of files open on each, these stay under the usual limit of 1,024 descriptors.
const LOCAL_THREADS: usize = 16;
/// How long a request waits for a partial file that another has locked. It holds no thread meanwhile.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LOCK_PAUSE: Duration = Duration::from_millis(250);

/// A share as one peer sees it, or the local end of a copy.
pub struct Folder {
    root: PathBuf,
    /// Only a share has this. Its root is its owner's: no copy makes it, or sets its mode.
    hidden: Option<Arc<Hidden>>,
    partial_key: PartialKey,
    threads: Arc<Semaphore>,
}

impl Folder {
    pub(super) fn share(root: PathBuf, hidden: Arc<Hidden>, partial_key: PartialKey, threads: Arc<Semaphore>) -> Self {
        Self { root, hidden: Some(hidden), partial_key, threads }
    }

    pub(super) fn local(root: PathBuf, partial_key: PartialKey) -> Self {
        Self { root, hidden: None, partial_key, threads: Arc::new(Semaphore::new(LOCAL_THREADS)) }
    }

    pub(super) async fn call(self: Arc<Self>, request: Request, data: Buffer, buffers: BufferPool) -> Answer {
        let (call, deadline) = (Arc::new((request, data)), Instant::now() + LOCK_TIMEOUT);
        let mut pause = Duration::from_millis(1);
        loop {
            let threads = (self.threads.clone().acquire_owned().await, DISK_THREADS.acquire().await);
            let (folder, call, buffers) = (self.clone(), call.clone(), buffers.clone());
            let execute = move || {
                let _threads = threads;
                folder.execute(&call.0, &call.1, &buffers)
            };
            match tokio::task::spawn_blocking(execute).await.unwrap_or_else(|error| Fault::other(error).into()) {
                Answer { response: Response::Failed(Fault { cause: Cause::Busy, .. }), .. }
                    if Instant::now() < deadline => {}
                answer => return answer,
            }
            sleep(pause).await;
            pause = MAX_LOCK_PAUSE.min(pause * 2);
        }
    }

    fn execute(&self, request: &Request, data: &[u8], buffers: &BufferPool) -> Answer {
        let (mut read, mut not_kept) = (Buffer::default(), NotKept::default());
        let result = match request {
            Request::Stat { path, metadata } => self.stat(path, *metadata),
            Request::List { folder, after, metadata } => self.list(folder, after.as_ref(), *metadata),
            Request::Read { folder, parts } => self.read(folder, parts, buffers, &mut read),
            Request::HashFile { folder, part } => self.hash_file(folder, part, buffers),
            Request::Extents { folder, file } => self.extents(folder, file),
            Request::Inspect { folder } => self.inspect(folder),
            Request::MakeFolder { path, private, source } => self.make_folder(path, *private, source.as_ref()),
            Request::Prepare { folder, entries, dry_run } => self.prepare(folder, entries, *dry_run, &mut not_kept),
            Request::Put { folder, files } => self.put(folder, files, data, &mut not_kept),
            Request::Link { folder, file, to } => self.hard_link(folder, file, to),
            Request::Begin { claim, size, sparse } => self.begin(claim, *size, *sparse),
            Request::HashPartial { claim, offset, length } => self.hash_partial(claim, *offset, *length, buffers),
            Request::Write { claim, offset, hash, sparse } => self.write(claim, *offset, *hash, data, *sparse),
            Request::Commit { claim, file } => self.commit(claim, file, &mut not_kept),
            Request::Discard { claim } => self.discard(claim),
            Request::Finish { folder, like } => self.finish(folder, like.as_ref(), &mut not_kept),
        };
        Answer { response: result.unwrap_or_else(Response::Failed), data: read, not_kept }
    }

    fn is_share(&self) -> bool {
        self.hidden.is_some()
    }
}
