//! Walks the source, as a stack of tasks of which many run at once.
//!
//! The newest task runs first, so the walk stays only a little ahead of the data, and its memory does not grow with the
//! tree.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::message::{BLOCK, MAX_BATCH, Outcome, Request};
use super::transfer::{FolderPair, Transfer};
use super::{Entry, Event, Fault, Kind, Name, RelativePath};
use crate::frame::Buffer;

/// Each task spends most of its time waiting for a round trip.
const MAX_RUNNING_TASKS: usize = 256;
/// Listings wait while this many tasks do.
const MAX_WAITING_TASKS: usize = 256;
const PREPARED_AT_ONCE: usize = 256;
const PREPARED_WEIGHT: usize = 1 << 20;

#[derive(Default)]
pub struct Options {
    pub recursive: bool,
    pub dry_run: bool,
    /// Found automatically if not given.
    pub streams: Option<usize>,
    pub excludes: Excludes,
}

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
    Small(Vec<Entry>),
    Large(Entry),
}

enum Task {
    In(Arc<Visit>, Work),
    Finish(Visit),
}

pub async fn run(transfer: &Transfer<'_>, options: &Options, pair: FolderPair, top: Entry) -> Result<(), Fault> {
    let walk = Walk { transfer, options };
    let (entry, work) =
        if top.kind == Kind::Folder { (Some(top), Work::List(None)) } else { (None, Work::Prepare(vec![top])) };
    let mut waiting =
        vec![Task::In(Arc::new(Visit { pair, path: RelativePath::default(), entry, parent: None }), work)];
    let (mut listings, mut running) = (Vec::new(), FuturesUnordered::new());
    loop {
        while running.len() < MAX_RUNNING_TASKS {
            let listing = if waiting.len() < MAX_WAITING_TASKS { listings.pop() } else { None };
            let Some(task) = listing.or_else(|| waiting.pop()) else { break };
            running.push(walk.run(task));
        }
        let Some(done) = running.next().await else { return Ok(()) };
        for task in done?.into_iter().rev() {
            if matches!(task, Task::In(_, Work::List(_))) { listings.push(task) } else { waiting.push(task) }
        }
    }
}

struct Walk<'a> {
    transfer: &'a Transfer<'a>,
    options: &'a Options,
}

impl Walk<'_> {
    /// Returns the tasks that follow from this one.
    async fn run(&self, task: Task) -> Result<Vec<Task>, Fault> {
        let (mut tasks, transfer) = (Vec::new(), self.transfer);
        let released = match task {
            Task::In(visit, work) => {
                let pair = &visit.pair;
                let result = match work {
                    Work::List(after) => self.list(&visit, after, &mut tasks).await,
                    Work::Prepare(entries) => self.prepare(&visit, entries, &mut tasks).await,
                    Work::Small(files) => transfer.small(pair, files).await,
                    Work::Large(file) => transfer.large(pair, &file).await,
                };
                result.or_else(|fault| transfer.progress.fail(fault))?;
                Some(visit)
            }
            Task::Finish(Visit { pair, entry, parent, .. }) => {
                if !self.options.dry_run {
                    let finished =
                        transfer.to.perform(Request::Finish { folder: pair.to, like: entry }, Buffer::default());
                    finished.await.or_else(|fault| transfer.progress.fail(fault.about(&pair.shown)))?;
                }
                parent
            }
        };
        tasks.extend(released.and_then(Arc::into_inner).map(Task::Finish));
        Ok(tasks)
    }

    async fn list(&self, visit: &Arc<Visit>, after: Option<Name>, tasks: &mut Vec<Task>) -> Result<(), Fault> {
        let pair = &visit.pair;
        let listed = self.transfer.from.list(&pair.from, after).await;
        let (mut entries, next) = listed.map_err(|fault| fault.about(&pair.shown))?;
        entries.retain(|entry| !self.options.excludes.matches(&visit.path, entry));
        for special in entries.extract_if(.., |entry| entry.kind == Kind::Special) {
            self.transfer.progress.notify(Event::Skipped(&pair.show(&special)));
        }
        let batches = batches(entries, PREPARED_AT_ONCE, PREPARED_WEIGHT, Entry::weight).into_iter().map(Work::Prepare);
        tasks.extend(batches.chain(next.map(|next| Work::List(Some(next)))).map(|work| Task::In(visit.clone(), work)));
        Ok(())
    }

    async fn prepare(&self, visit: &Arc<Visit>, entries: Vec<Entry>, tasks: &mut Vec<Task>) -> Result<(), Fault> {
        let (pair, progress, dry_run) = (&visit.pair, self.transfer.progress, self.options.dry_run);
        let targets = entries.iter().map(|entry| pair.target(entry)).collect();
        let request = Request::Prepare { folder: pair.to.clone(), entries: targets, dry_run };
        let prepared = self.transfer.to.outcomes(request, Buffer::default(), entries.len()).await;
        let mut small = Vec::new();
        for (outcome, entry) in prepared.map_err(|fault| fault.about(&pair.shown))?.0.into_iter().zip(entries) {
            match (outcome, entry.kind) {
                (Outcome::Failed(fault), _) => {
                    progress.fail(fault.about(pair.show(&entry)))?;
                    continue;
                }
                (Outcome::Unchanged, Kind::Folder) => {}
                (Outcome::Unchanged, _) => progress.unchanged_files.add(1),
                (Outcome::Made, Kind::Folder | Kind::Link) => {
                    progress.notify(Event::Copied(&pair.show(&entry), entry.kind))
                }
                (Outcome::Wanted, Kind::File) => {
                    progress.found_bytes.add(entry.size);
                    match entry.size {
                        _ if dry_run => progress.notify(Event::Copied(&pair.show(&entry), Kind::File)),
                        ..=BLOCK => small.push(entry),
                        _ => tasks.push(Task::In(visit.clone(), Work::Large(entry))),
                    }
                    continue;
                }
                _ => return Err(Fault::unexpected()),
            }
            if entry.kind == Kind::Folder {
                match enter(visit, &entry) {
                    Ok(inner) => tasks.push(Task::In(Arc::new(inner), Work::List(None))),
                    Err(problem) => progress.fail(Fault::other(problem).about(pair.show(&entry)))?,
                }
            }
        }
        let batches = batches(small, MAX_BATCH, BLOCK as usize, |file| file.size as usize);
        tasks.extend(batches.into_iter().map(|files| Task::In(visit.clone(), Work::Small(files))));
        Ok(())
    }
}

fn enter(parent: &Arc<Visit>, folder: &Entry) -> Result<Visit, String> {
    let (outer, name) = (&parent.pair, &folder.name);
    let pair =
        FolderPair { from: outer.from.join(name)?, to: outer.to.join(name)?, rename: None, shown: outer.show(folder) };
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

/// Patterns of what to leave out, read as .gitignore reads them: one with no `/` matches a name at any depth, one with
/// a `/` matches from the top of the copy, and one that ends in `/` matches only folders.
#[derive(Default)]
pub struct Excludes {
    anything: GlobSet,
    folders: GlobSet,
}

impl Excludes {
    pub fn new(patterns: &[String]) -> Result<Self, globset::Error> {
        let (mut anything, mut folders) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        for pattern in patterns {
            let set = if pattern.ends_with('/') { &mut folders } else { &mut anything };
            let pattern = pattern.trim_end_matches('/');
            let glob = match pattern.contains('/') {
                true => pattern.trim_start_matches("./").trim_start_matches('/').to_owned(),
                false => format!("**/{pattern}"),
            };
            set.add(GlobBuilder::new(&glob).literal_separator(true).build()?);
        }
        Ok(Self { anything: anything.build()?, folders: folders.build()? })
    }

    fn matches(&self, folder: &RelativePath, entry: &Entry) -> bool {
        folder.join(&entry.name).is_ok_and(|path| {
            self.anything.is_match(path.as_os_str())
                || entry.kind == Kind::Folder && self.folders.is_match(path.as_os_str())
        })
    }
}
