//! Walks the source, as a stack of tasks of which many run at once.
//!
//! The newest task runs first, so the walk stays only a little ahead of the data, and its memory does not grow with the
//! tree.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::entry::Inode;
use super::message::{BLOCK, MAX_BATCH, Outcome, Request};
use super::transfer::{FolderPair, Transfer};
use super::{Cause, Entry, Event, Excludes, Fault, Kind, Name, NotKept, PartialKey, RelativePath, large};
use crate::frame::Buffer;

/// Each task spends most of its time waiting for a round trip.
const MAX_RUNNING_TASKS: usize = 256;
/// Listings wait while this many tasks do.
const MAX_WAITING_TASKS: usize = 256;
const PREPARED_AT_ONCE: usize = 256;
const PREPARED_WEIGHT: usize = 1 << 20;
/// Files with several names that one copy remembers.
const MAX_LINKED_FILES: usize = 1 << 20;
const SET_ID_BITS: u32 = 0o6000;

#[derive(Default)]
pub struct Options {
    pub recursive: bool,
    pub dry_run: bool,
    /// Compares the contents of files that look unchanged, and reads a large file again once it is sent.
    pub checksum: bool,
    /// Copies into a folder that is there, whatever it holds.
    pub merge: bool,
    pub owners: bool,
    /// Found automatically if not given.
    pub streams: Option<usize>,
    pub excludes: Excludes,
    /// For a local destination.
    pub partial_key: PartialKey,
}

/// Where the first name of each of one host's hard-linked files went. The others wait on its lock.
#[derive(Default)]
pub struct HardLinks(Mutex<HashMap<Inode, Arc<tokio::sync::Mutex<Option<RelativePath>>>>>);

/// Every task in a folder holds its visit. The last one to let go finishes the folder.
struct Visit {
    pair: FolderPair,
    /// From the top of the copy, for matching patterns.
    path: RelativePath,
    entry: Option<Entry>,
    parent: Option<Arc<Visit>>,
}

enum Work {
    List(Option<Name>),
    Prepare(Vec<Entry>),
    /// A file with several names, from start to end.
    Linked(Entry, Inode),
    Enter(Entry),
    Compare(Entry),
    Small(Vec<Entry>),
    Large(Entry),
}

enum Task {
    In(Arc<Visit>, Work),
    Finish(Visit),
}

pub struct Walk<'a> {
    pub transfer: &'a Transfer<'a>,
    pub options: &'a Options,
    pub hard_links: &'a HardLinks,
}

impl Walk<'_> {
    pub async fn run(&self, pair: FolderPair, top: Entry) -> Result<(), Fault> {
        let top = self.wanted_of(top);
        let (entry, work) = match (top.kind, self.linked(&top)) {
            (Kind::Folder, _) => {
                self.count_not_kept(&top);
                (Some(top), Work::List(None))
            }
            (_, Some(inode)) => (None, Work::Linked(top, inode)),
            (_, None) => (None, Work::Prepare(vec![top])),
        };
        let mut waiting =
            vec![Task::In(Arc::new(Visit { pair, path: RelativePath::default(), entry, parent: None }), work)];
        let (mut listings, mut running) = (Vec::new(), FuturesUnordered::new());
        loop {
            while running.len() < MAX_RUNNING_TASKS {
                let listing = if waiting.len() < MAX_WAITING_TASKS { listings.pop() } else { None };
                let Some(task) = listing.or_else(|| waiting.pop()) else { break };
                running.push(self.run_task(task));
            }
            let tasks = match running.next().await {
                None => return Ok(()),
                Some(Ok(tasks)) => tasks,
                Some(Err(fault)) if fault.cause == Cause::Lost => return Err(fault),
                Some(Err(fault)) => {
                    // Each file that has begun is finished or discarded, so that no partial file stays.
                    self.transfer.stop();
                    while running.next().await.is_some() {}
                    return Err(fault);
                }
            };
            for task in tasks.into_iter().rev() {
                if matches!(task, Task::In(_, Work::List(_))) { listings.push(task) } else { waiting.push(task) }
            }
        }
    }

    /// Returns the tasks that follow from this one.
    async fn run_task(&self, task: Task) -> Result<Vec<Task>, Fault> {
        let (mut tasks, Transfer { to, progress, .. }) = (Vec::new(), self.transfer);
        let released = match task {
            Task::In(visit, work) => {
                let mut next = Vec::new();
                let result = match work {
                    Work::Linked(file, inode) => self.copy_linked(&visit, file, inode).await,
                    work => self.step(&visit, work, &mut next).await.map(drop),
                };
                result.or_else(|fault| progress.fail(fault))?;
                for work in next {
                    match work {
                        Work::Enter(folder) => match enter(&visit, &folder) {
                            Ok(inner) => tasks.push(Task::In(Arc::new(inner), Work::List(None))),
                            Err(problem) => progress.fail(Fault::other(problem).about(visit.pair.source(&folder)))?,
                        },
                        work => tasks.push(Task::In(visit.clone(), work)),
                    }
                }
                Some(visit)
            }
            Task::Finish(Visit { pair, entry, parent, .. }) => {
                if !self.options.dry_run {
                    let finished = to.perform(Request::Finish { folder: pair.to, like: entry }, Buffer::default());
                    finished.await.or_else(|fault| progress.fail(fault.about(&pair.shown_to)))?;
                }
                parent
            }
        };
        tasks.extend(released.and_then(Arc::into_inner).map(Task::Finish));
        Ok(tasks)
    }

    /// False if any of its files failed, which has then been reported.
    async fn step(&self, visit: &Visit, work: Work, next: &mut Vec<Work>) -> Result<bool, Fault> {
        let (transfer, pair) = (self.transfer, &visit.pair);
        match work {
            Work::List(after) => self.list(visit, after, next).await?,
            Work::Prepare(entries) => return self.prepare(pair, entries, next).await,
            Work::Compare(file) if transfer.is_identical(pair, &file).await? => {
                transfer.progress.unchanged_files.add(1)
            }
            Work::Compare(file) => self.send(pair, vec![file], next),
            Work::Small(files) => return transfer.small(pair, files).await,
            Work::Large(file) => return large::copy(transfer, pair, &file, self.options.checksum).await,
            Work::Linked(..) | Work::Enter(_) => next.push(work),
        }
        Ok(true)
    }

    async fn list(&self, visit: &Visit, after: Option<Name>, next: &mut Vec<Work>) -> Result<(), Fault> {
        let pair = &visit.pair;
        let listed = self.transfer.from.list(&pair.from, after, true).await;
        let (entries, more) = listed.map_err(|fault| fault.about(&pair.shown_from))?;
        let mut plain = Vec::new();
        for entry in entries.into_iter().filter(|entry| !self.options.excludes.matches(&visit.path, entry)) {
            match (entry.kind, self.linked(&entry)) {
                (Kind::Special, _) => self.transfer.progress.notify(Event::Skipped(&pair.source(&entry))),
                (_, Some(inode)) => next.push(Work::Linked(self.wanted_of(entry), inode)),
                (_, None) => plain.push(self.wanted_of(entry)),
            }
        }
        next.extend(batches(plain, PREPARED_AT_ONCE, PREPARED_WEIGHT, Entry::weight).into_iter().map(Work::Prepare));
        next.extend(more.map(|after| Work::List(Some(after))));
        Ok(())
    }

    async fn prepare(&self, pair: &FolderPair, entries: Vec<Entry>, next: &mut Vec<Work>) -> Result<bool, Fault> {
        let progress = self.transfer.progress;
        let targets = entries.iter().map(|entry| pair.target(entry)).collect();
        let request = Request::Prepare { folder: pair.to.clone(), entries: targets, dry_run: self.options.dry_run };
        let prepared = self.transfer.to.outcomes(request, Buffer::default(), entries.len()).await;
        let (mut wanted, mut complete) = (Vec::new(), true);
        for (outcome, entry) in prepared.map_err(|fault| fault.about(&pair.shown_to))?.0.into_iter().zip(entries) {
            if let Outcome::Failed(fault) = outcome {
                progress.fail(fault.about(pair.destination(&entry)))?;
                complete = false;
                continue;
            }
            self.count_not_kept(&entry);
            if matches!(outcome, Outcome::Made) {
                progress.notify(Event::Copied(&pair.source(&entry), entry.kind));
            }
            match (outcome, entry.kind) {
                (Outcome::Unchanged | Outcome::Made, Kind::Folder) => next.push(Work::Enter(entry)),
                (Outcome::Unchanged, Kind::File) if self.options.checksum => next.push(Work::Compare(entry)),
                (Outcome::Unchanged, _) => progress.unchanged_files.add(1),
                (Outcome::Made, Kind::Link) => {}
                (Outcome::Wanted, Kind::File) => wanted.push(entry),
                _ => return Err(Fault::unexpected()),
            }
        }
        self.send(pair, wanted, next);
        Ok(complete)
    }

    fn send(&self, pair: &FolderPair, files: Vec<Entry>, next: &mut Vec<Work>) {
        let (progress, mut small) = (self.transfer.progress, Vec::new());
        for file in files {
            progress.found_bytes.add(file.size);
            match file.size {
                _ if self.options.dry_run => progress.notify(Event::Copied(&pair.source(&file), Kind::File)),
                ..=BLOCK => small.push(file),
                _ => next.push(Work::Large(file)),
            }
        }
        next.extend(batches(small, MAX_BATCH, BLOCK as usize, |file| file.size as usize).into_iter().map(Work::Small));
    }

    /// Links the file to the copy of an earlier name, or else copies it.
    async fn copy_linked(&self, visit: &Visit, file: Entry, inode: Inode) -> Result<(), Fault> {
        let (pair, progress) = (&visit.pair, self.transfer.progress);
        let remembered = {
            let mut all = self.hard_links.0.lock().unwrap_or_else(PoisonError::into_inner);
            (all.len() < MAX_LINKED_FILES || all.contains_key(&inode)).then(|| all.entry(inode).or_default().clone())
        };
        let mut lost = remembered.is_none();
        let mut first = remembered.unwrap_or_default().lock_owned().await;
        if let Some(to) = first.clone() {
            if self.transfer.hard_link(pair, &file, to).await? {
                return Ok(());
            }
            lost = true;
        }
        let (path, mut steps) = (pair.to.join(pair.name_of(&file)), vec![Work::Prepare(vec![file])]);
        while let Some(work) = steps.pop() {
            if !self.step(visit, work, &mut steps).await? {
                return Ok(());
            }
        }
        *first = path.ok();
        progress.add_not_kept(NotKept { hard_links: lost.into(), ..NotKept::default() });
        Ok(())
    }

    fn linked(&self, entry: &Entry) -> Option<Inode> {
        entry.metadata.inode.filter(|_| entry.kind == Kind::File && !self.options.dry_run)
    }

    fn wanted_of(&self, mut entry: Entry) -> Entry {
        if !self.options.owners {
            (entry.metadata.user, entry.metadata.group) = (None, None);
        }
        entry
    }

    /// The part that the destination does not count itself.
    fn count_not_kept(&self, entry: &Entry) {
        let ignored =
            if self.transfer.to.knows_metadata() { NotKept::default() } else { NotKept::all_of(&entry.metadata) };
        self.transfer.progress.add_not_kept(NotKept { set_id_bits: (entry.mode & SET_ID_BITS != 0).into(), ..ignored });
    }
}

fn enter(parent: &Arc<Visit>, folder: &Entry) -> Result<Visit, String> {
    let (outer, name) = (&parent.pair, &folder.name);
    let pair = FolderPair {
        from: outer.from.join(name)?,
        to: outer.to.join(name)?,
        rename: None,
        shown_from: outer.source(folder),
        shown_to: outer.destination(folder),
    };
    Ok(Visit { pair, path: parent.path.join(name)?, entry: Some(folder.clone()), parent: Some(parent.clone()) })
}

fn batches(entries: Vec<Entry>, most: usize, heaviest: usize, weigh: impl Fn(&Entry) -> usize) -> Vec<Vec<Entry>> {
    let (mut batches, mut weight) = (Vec::<Vec<Entry>>::new(), 0);
    for entry in entries {
        weight += weigh(&entry);
        match batches.last_mut() {
            Some(batch) if batch.len() < most && weight <= heaviest => batch.push(entry),
            _ => {
                weight = weigh(&entry);
                batches.push(vec![entry]);
            }
        }
    }
    batches
}
