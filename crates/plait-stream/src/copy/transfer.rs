//! Moves and compares the contents of files. Each fault is put down to the end that it came from.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use super::endpoint::Endpoint;
use super::message::{BLOCK, MAX_HASHED, Outcome, Part, Request};
use super::window::Window;
use super::{Cause, Entry, Event, Fault, Hash, Kind, Name, Progress, RelativePath};
use crate::frame::Buffer;

/// A large file takes one permit for each MiB, up to a quarter of these. So many modest files overlap their round trips,
/// while few huge ones are unfinished at once.
pub const FILE_PERMITS: u32 = 128;
/// What one request hashes.
pub const STRETCH: u64 = MAX_HASHED * BLOCK;
/// Stretches of one file that are compared at once.
pub const COMPARED_AT_ONCE: usize = 8;

/// A folder of the source, and its counterpart.
pub struct FolderPair {
    pub from: RelativePath,
    pub to: RelativePath,
    /// Set when the source is one file: the name of its copy.
    pub rename: Option<Name>,
    /// The two as the user would write them.
    pub shown_from: String,
    pub shown_to: String,
}

impl FolderPair {
    pub fn name_of<'a>(&'a self, entry: &'a Entry) -> &'a Name {
        self.rename.as_ref().unwrap_or(&entry.name)
    }

    /// The entry under the name that its copy has.
    pub fn target(&self, entry: &Entry) -> Entry {
        Entry { name: self.name_of(entry).clone(), ..entry.clone() }
    }

    pub fn source(&self, entry: &Entry) -> String {
        self.show(&self.shown_from, entry)
    }

    pub fn destination(&self, entry: &Entry) -> String {
        self.show(&self.shown_to, entry)
    }

    fn show(&self, folder: &str, entry: &Entry) -> String {
        match self.rename {
            Some(_) => folder.to_owned(),
            None => format!("{}/{}", folder.trim_end_matches('/'), entry.name),
        }
    }
}

pub struct Transfer<'a> {
    pub from: Endpoint,
    pub to: Endpoint,
    pub progress: &'a Progress,
    pub window: &'a Window,
    pub file_permits: Semaphore,
    stopped: AtomicBool,
}

impl<'a> Transfer<'a> {
    pub fn new(from: Endpoint, to: Endpoint, window: &'a Window, progress: &'a Progress) -> Self {
        Self { from, to, progress, window, file_permits: Semaphore::new(FILE_PERMITS as usize), stopped: false.into() }
    }

    /// From now on, no file begins.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Copies a batch of files of a block or less. False if any is left out.
    pub async fn small(&self, pair: &FolderPair, files: Vec<Entry>) -> Result<bool, Fault> {
        let _permit = self.window.acquire(files.iter().map(|file| file.size).sum()).await;
        if self.is_stopped() {
            return Ok(false);
        }
        let parts = files.iter().map(|file| part(file, 0, file.size)).collect();
        let answer =
            self.from.outcomes(Request::Read { folder: pair.from.clone(), parts }, Buffer::default(), files.len());
        let (outcomes, data) = answer.await.map_err(|fault| fault.about(&pair.shown_from))?;
        let (mut read, mut made) = (Vec::new(), 0);
        for (outcome, file) in outcomes.into_iter().zip(&files) {
            match outcome {
                Outcome::Read(hash) => read.push((pair.target(file), hash)),
                Outcome::Failed(fault) => self.progress.fail(fault.about(pair.source(file)))?,
                _ => return Err(Fault::unexpected()),
            }
        }
        let answer = self.to.outcomes(Request::Put { folder: pair.to.clone(), files: read.clone() }, data, read.len());
        let (outcomes, _) = answer.await.map_err(|fault| fault.about(&pair.shown_to))?;
        for (outcome, (file, _)) in outcomes.into_iter().zip(&read) {
            match outcome {
                Outcome::Made => {
                    made += 1;
                    self.progress.sent_bytes.add(file.size);
                    self.progress.notify(Event::Copied(&pair.source(file), Kind::File));
                }
                Outcome::Failed(fault) => self.progress.fail(fault.about(pair.destination(file)))?,
                _ => return Err(Fault::unexpected()),
            }
        }
        Ok(made == files.len())
    }

    /// Gives `to` the file's name too. False if the destination cannot, or may not.
    pub async fn hard_link(&self, pair: &FolderPair, file: &Entry, to: RelativePath) -> Result<bool, Fault> {
        if !self.to.knows_metadata() {
            return Ok(false);
        }
        match self.to.outcome(Request::Link { folder: pair.to.clone(), file: pair.target(file).bare(), to }).await {
            Ok(Outcome::Made) => self.progress.notify(Event::Copied(&pair.source(file), Kind::File)),
            Ok(Outcome::Unchanged) => self.progress.unchanged_files.add(1),
            Ok(_) => return Err(Fault::unexpected()),
            Err(fault) => return unless_lost(fault, pair, file),
        }
        Ok(true)
    }

    /// Whether a file's copy has the same contents. One that cannot be read counts as different.
    pub async fn is_identical(&self, pair: &FolderPair, file: &Entry) -> Result<bool, Fault> {
        let path = pair.to.join(pair.name_of(file)).map_err(Fault::other)?;
        let copy = match self.to.stat(&path, false).await {
            Ok(copy) if copy.size == file.size => copy,
            Ok(_) => return Ok(false),
            Err(fault) => return unless_lost(fault, pair, file),
        };
        let compare = async |offset| {
            let _permit = self.window.acquire(0).await;
            match tokio::join!(hash(&self.from, &pair.from, file, offset), hash(&self.to, &pair.to, &copy, offset)) {
                (Err(fault), _) => Err(fault.about(pair.source(file))),
                (_, Err(fault)) => unless_lost(fault, pair, file),
                (Ok(here), Ok(there)) => Ok(here == there),
            }
        };
        let stretches = stream::iter((0..file.size).step_by(STRETCH as usize));
        stretches.map(&compare).buffered(COMPARED_AT_ONCE).try_all(std::future::ready).await
    }
}

/// The hashes of the blocks of the stretch at `offset`.
pub async fn hash(at: &Endpoint, folder: &RelativePath, file: &Entry, offset: u64) -> Result<Vec<Option<Hash>>, Fault> {
    let part = part(file, offset, STRETCH);
    let blocks = part.length.div_ceil(BLOCK) as usize;
    at.hashes(Request::HashFile { folder: folder.clone(), part }, blocks).await
}

pub fn part(file: &Entry, offset: u64, most: u64) -> Part {
    Part { file: file.bare(), offset, length: most.min(file.size - offset) }
}

/// For a short cut that failed at the destination, where copying the file may still succeed.
fn unless_lost(fault: Fault, pair: &FolderPair, file: &Entry) -> Result<bool, Fault> {
    if fault.cause == Cause::Lost { Err(fault.about(pair.destination(file))) } else { Ok(false) }
}
