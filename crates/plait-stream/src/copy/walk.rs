//! Walks the source, as a stack of jobs of which many run at once.
//!
//! The newest job runs first, so the walk stays only a little ahead of the data, and its memory does not grow with the
//! tree.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::message::{BLOCK, MAX_BATCH, Outcome, Request};
use super::transfer::Transfer;
use super::{Entry, Event, Fault, Kind, Name, Options, RelativePath};
use crate::frame::Buffer;

/// Each job spends most of its time waiting for a round trip.
const RUNNING_JOBS: usize = 256;
/// Listings wait while this many jobs do.
const WAITING_JOBS: usize = 256;
const PREPARED_AT_ONCE: usize = 256;
const PREPARED_WEIGHT: usize = 1 << 20;

/// A folder of the source, and its counterpart.
pub struct Place {
    pub from: RelativePath,
    pub to: RelativePath,
    /// Set when the source is one file: the name of its copy.
    pub rename: Option<Name>,
    /// The source as the user would write it.
    pub shown: String,
}

impl Place {
    /// The entry under the name that its copy has.
    pub fn target(&self, entry: &Entry) -> Entry {
        Entry { name: self.rename.as_ref().unwrap_or(&entry.name).clone(), ..entry.clone() }
    }

    pub fn show(&self, entry: &Entry) -> String {
        match self.rename {
            Some(_) => self.shown.clone(),
            None => format!("{}/{}", self.shown.trim_end_matches('/'), entry.name),
        }
    }
}

/// Every job in a folder holds its visit. The last one to let go finishes the folder.
struct Visit {
    place: Place,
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

enum Job {
    In(Arc<Visit>, Work),
    Finish(Visit),
}

pub async fn run(transfer: &Transfer<'_>, options: &Options, place: Place, top: Entry) -> Result<(), Fault> {
    let walk = Walk { transfer, options };
    let (entry, work) =
        if top.kind == Kind::Folder { (Some(top), Work::List(None)) } else { (None, Work::Prepare(vec![top])) };
    let mut waiting =
        vec![Job::In(Arc::new(Visit { place, path: RelativePath::default(), entry, parent: None }), work)];
    let (mut listings, mut running) = (Vec::new(), FuturesUnordered::new());
    loop {
        while running.len() < RUNNING_JOBS {
            let listing = if waiting.len() < WAITING_JOBS { listings.pop() } else { None };
            let Some(job) = listing.or_else(|| waiting.pop()) else { break };
            running.push(walk.run(job));
        }
        let Some(done) = running.next().await else { return Ok(()) };
        for job in done?.into_iter().rev() {
            if matches!(job, Job::In(_, Work::List(_))) { listings.push(job) } else { waiting.push(job) }
        }
    }
}

struct Walk<'a> {
    transfer: &'a Transfer<'a>,
    options: &'a Options,
}

impl Walk<'_> {
    /// Returns the jobs that follow from this one.
    async fn run(&self, job: Job) -> Result<Vec<Job>, Fault> {
        let (mut jobs, transfer) = (Vec::new(), self.transfer);
        let released = match job {
            Job::In(visit, work) => {
                let place = &visit.place;
                let result = match work {
                    Work::List(after) => self.list(&visit, after, &mut jobs).await,
                    Work::Prepare(entries) => self.prepare(&visit, entries, &mut jobs).await,
                    Work::Small(files) => transfer.small(place, files).await,
                    Work::Large(file) => transfer.large(place, &file).await,
                };
                result.or_else(|fault| transfer.report.fail(fault))?;
                Some(visit)
            }
            Job::Finish(Visit { place, entry, parent, .. }) => {
                if !self.options.dry_run {
                    let finished =
                        transfer.to.perform(Request::Finish { folder: place.to, like: entry }, Buffer::default());
                    finished.await.or_else(|fault| transfer.report.fail(fault.about(&place.shown)))?;
                }
                parent
            }
        };
        jobs.extend(released.and_then(Arc::into_inner).map(Job::Finish));
        Ok(jobs)
    }

    async fn list(&self, visit: &Arc<Visit>, after: Option<Name>, jobs: &mut Vec<Job>) -> Result<(), Fault> {
        let place = &visit.place;
        let listed = self.transfer.from.list(&place.from, after).await;
        let (mut entries, next) = listed.map_err(|fault| fault.about(&place.shown))?;
        entries.retain(|entry| !self.options.excludes.matches(&visit.path, entry));
        for special in entries.extract_if(.., |entry| entry.kind == Kind::Special) {
            self.transfer.report.tell(Event::Skipped(&place.show(&special)));
        }
        let batches = batches(entries, PREPARED_AT_ONCE, PREPARED_WEIGHT, Entry::weight).into_iter().map(Work::Prepare);
        jobs.extend(batches.chain(next.map(|next| Work::List(Some(next)))).map(|work| Job::In(visit.clone(), work)));
        Ok(())
    }

    async fn prepare(&self, visit: &Arc<Visit>, entries: Vec<Entry>, jobs: &mut Vec<Job>) -> Result<(), Fault> {
        let (place, report, dry_run) = (&visit.place, self.transfer.report, self.options.dry_run);
        let targets = entries.iter().map(|entry| place.target(entry)).collect();
        let request = Request::Prepare { folder: place.to.clone(), entries: targets, dry_run };
        let prepared = self.transfer.to.outcomes(request, Buffer::default(), entries.len()).await;
        let mut small = Vec::new();
        for (outcome, entry) in prepared.map_err(|fault| fault.about(&place.shown))?.0.into_iter().zip(entries) {
            match (outcome, entry.kind) {
                (Outcome::Failed(fault), _) => {
                    report.fail(fault.about(place.show(&entry)))?;
                    continue;
                }
                (Outcome::Unchanged, Kind::Folder) => {}
                (Outcome::Unchanged, _) => report.unchanged_files.add(1),
                (Outcome::Made, Kind::Folder | Kind::Link) => {
                    report.tell(Event::Copied(&place.show(&entry), entry.kind))
                }
                (Outcome::Wanted, Kind::File) => {
                    report.found_bytes.add(entry.size);
                    match entry.size {
                        _ if dry_run => report.tell(Event::Copied(&place.show(&entry), Kind::File)),
                        ..=BLOCK => small.push(entry),
                        _ => jobs.push(Job::In(visit.clone(), Work::Large(entry))),
                    }
                    continue;
                }
                _ => return Err(Fault::unexpected()),
            }
            if entry.kind == Kind::Folder {
                match enter(visit, &entry) {
                    Ok(inner) => jobs.push(Job::In(Arc::new(inner), Work::List(None))),
                    Err(problem) => report.fail(Fault::other(problem).about(place.show(&entry)))?,
                }
            }
        }
        let batches = batches(small, MAX_BATCH, BLOCK as usize, |file| file.size as usize);
        jobs.extend(batches.into_iter().map(|files| Job::In(visit.clone(), Work::Small(files))));
        Ok(())
    }
}

fn enter(parent: &Arc<Visit>, folder: &Entry) -> Result<Visit, String> {
    let (outer, name) = (&parent.place, &folder.name);
    let place =
        Place { from: outer.from.join(name)?, to: outer.to.join(name)?, rename: None, shown: outer.show(folder) };
    Ok(Visit { place, path: parent.path.join(name)?, entry: Some(folder.clone()), parent: Some(parent.clone()) })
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
