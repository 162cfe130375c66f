//! Works out what a copy's arguments mean, and runs it.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::endpoint::Directory;
use super::folder::check_destination;
use super::location::LocalHost;
use super::message::Request;
use super::transfer::{FolderPair, Transfer};
use super::tuner::Tuner;
use super::walk::{HardLinks, Options, Walk};
use super::window::Window;
use super::{Entry, Event, Fault, Kind, Location, Name, Progress, Remote, merge};
use crate::frame::Buffer;

const TUNING_TICK: Duration = Duration::from_millis(20);

/// Failures of single files go to `progress`, and the copy goes on. `Err` is a failure that ended it.
pub async fn copy(sources: &[Location], to: &Location, options: &Options, progress: &Progress) -> Result<(), Fault> {
    let mut tuner = Tuner::new(options.streams, Instant::now());
    let window = Window::new(tuner.window());
    let remotes = || sources.iter().chain([to]).filter_map(Location::remote);
    let tune = async {
        loop {
            remotes().for_each(|remote| remote.set_streams(tuner.streams()));
            window.resize(tuner.window());
            tokio::time::sleep(TUNING_TICK).await;
            let round_trip = remotes().filter_map(Remote::round_trip).max().unwrap_or_default();
            tuner.handle_progress(Instant::now(), progress.sent_bytes.get(), window.is_backlogged(), round_trip);
        }
    };
    let run = async {
        if let Location::Local(path) = to {
            check_destination(path).map_err(|fault| fault.about(to))?;
        }
        let mut copy = Copy {
            to,
            several: sources.len() > 1,
            options,
            progress,
            window: &window,
            local: LocalHost { partial_key: options.partial_key.clone(), ..LocalHost::default() },
            taken: BTreeMap::new(),
            hard_links: HashMap::new(),
        };
        for source in sources {
            copy.run(source).await.or_else(|fault| progress.fail(fault))?;
        }
        Ok(())
    };
    tokio::select! {
        result = run => result,
        never = tune => never,
    }
}

/// Shows a folder's entries in byte order, or the one entry of anything else.
pub async fn list<E: From<Fault>>(at: &Location, mut show: impl FnMut(Entry) -> Result<(), E>) -> Result<(), E> {
    let (local, about) = (LocalHost::default(), |fault: Fault| fault.about(at));
    let entry = at.stat(&local, false).await.map_err(about)?;
    if entry.kind != Kind::Folder {
        return show(entry);
    }
    let (folder, mut after) = (at.as_folder(&local), None);
    loop {
        let (entries, next) = folder.endpoint.list(&folder.path, after, false).await.map_err(about)?;
        entries.into_iter().try_for_each(&mut show)?;
        let Some(next) = next else { return Ok(()) };
        after = Some(next);
    }
}

struct Copy<'a> {
    to: &'a Location,
    several: bool,
    options: &'a Options,
    progress: &'a Progress,
    window: &'a Window,
    local: LocalHost,
    /// The source that has each name under the destination.
    taken: BTreeMap<Name, String>,
    /// For each site that has been a source.
    hard_links: HashMap<Option<&'a str>, HardLinks>,
}

impl<'a> Copy<'a> {
    async fn run(&mut self, source: &'a Location) -> Result<(), Fault> {
        let Self { options, progress, window, .. } = *self;
        let about_source = |fault: Fault| fault.about(source);
        let mut entry = source.stat(&self.local, true).await.map_err(about_source)?;
        let from = match entry.kind {
            Kind::Folder if options.recursive => source.as_folder(&self.local),
            Kind::Folder => return Err(Fault::other("this is a folder; copy it with -r").about(source)),
            Kind::File => source.as_file(&self.local).map_err(about_source)?.0,
            _ => return Err(Fault::other("this is neither a file nor a folder").about(source)),
        };
        let under = self.name_under(source, entry.kind).await?;
        if let Some(name) = &under
            && !self.take(name, source)?
        {
            return Ok(());
        }
        let to = under.iter().try_fold(self.to.clone(), Location::join).map_err(about_source)?;
        let made = match entry.kind {
            Kind::Folder if source.holds(&to) => Err(Fault::other("a folder cannot be copied into itself")),
            Kind::Folder => self.make_top(source, &from, &to, under, &mut entry).await.map(|into| (into, None)),
            _ => self.make_parent(under).await.map(|(into, name)| (into, Some(name))),
        };
        let (into, rename) = made.map_err(|fault| fault.about(&to))?;
        if !from.endpoint.knows_metadata() && !self.hard_links.contains_key(&source.site()) {
            progress.notify(Event::NoMetadata(source.site().unwrap_or_default()));
        }
        let transfer = Transfer::new(from.endpoint, into.endpoint, window, progress);
        let (shown_from, shown_to) = (source.to_string(), to.to_string());
        let pair = FolderPair { from: from.path, to: into.path, rename, shown_from, shown_to };
        let hard_links = self.hard_links.entry(source.site()).or_default();
        let result = Walk { transfer: &transfer, options, hard_links }.run(pair, entry).await;
        progress.add_not_kept(transfer.to.not_kept());
        result
    }

    /// The copy's name if it goes under the destination, and `None` if the destination names it.
    async fn name_under(&self, source: &Location, kind: Kind) -> Result<Option<Name>, Fault> {
        let is_folder = async || self.to.kind(&self.local).await.map(|kind| kind == Some(Kind::Folder));
        let under = self.several
            || self.to.names_a_parent()
            || kind == Kind::File && is_folder().await.map_err(|fault| fault.about(self.to))?;
        under.then(|| source.name()).transpose().map_err(|fault| fault.about(source))
    }

    /// False if this very source has been copied already.
    fn take(&mut self, name: &Name, source: &Location) -> Result<bool, Fault> {
        match self.taken.get(name) {
            None => Ok(self.taken.insert(name.clone(), source.to_string()).is_none()),
            Some(earlier) if *earlier == source.to_string() => Ok(false),
            Some(earlier) => {
                Err(Fault::other(format_args!("not copied, as {earlier} has the same name and came first"))
                    .about(source))
            }
        }
    }

    /// Makes the folder that will hold a single file, and gives the file's name there.
    async fn make_parent(&self, under: Option<Name>) -> Result<(Directory, Name), Fault> {
        let (into, name) = match under {
            Some(name) => (self.to.as_folder(&self.local), name),
            // The destination's own check would miss a device behind a symlink, such as /dev/stdout.
            None if self.to.site().is_none() && self.to.kind(&self.local).await? == Some(Kind::Special) => {
                return Err(Fault::other("the destination is a special file"));
            }
            None => self.to.as_file(&self.local)?,
        };
        self.make_folder(&into, None).await?;
        Ok((into, name))
    }

    /// Makes the copy of a folder, which `top` describes.
    async fn make_top(
        &self,
        source: &Location,
        from: &Directory,
        to: &Location,
        under: Option<Name>,
        top: &mut Entry,
    ) -> Result<Directory, Fault> {
        let mut into = self.to.as_folder(&self.local);
        let was_there = to.stat(&self.local, false).await.ok().filter(|there| there.kind == Kind::Folder);
        if let Some(name) = under {
            // The user named only the parent, so this is made as any subfolder is, and never through a symlink.
            self.make_folder(&into, None).await?;
            let (folder, entries) = (into.path.clone(), vec![Entry { name: name.clone(), ..top.bare() }]);
            into.endpoint.outcome(Request::Prepare { folder, entries, dry_run: self.options.dry_run }).await?;
            into.path = into.path.join(&name).map_err(Fault::other)?;
        } else {
            let name = source.name().unwrap_or_else(|_| top.name.clone());
            let is_namesake = to.name().is_ok_and(|own| own == name);
            if was_there.is_some()
                && !is_namesake
                && !self.options.merge
                && !merge::is_earlier_copy(from, &name, &into).await?
            {
                return Err(Fault::other(format_args!(
                    "this folder is there already, and is no copy of {source}. \
                     End it with / to copy {name} into it, or give --merge to mix their contents"
                )));
            }
            self.make_folder(&into, Some(Entry { name, ..top.bare() })).await?;
        }
        // Version 1 sets any mode that it is given, and keeps an unfinished folder private.
        if let Some(there) = was_there.filter(|there| !into.endpoint.knows_metadata() && there.mode != 0o700) {
            top.mode = there.mode;
        }
        Ok(into)
    }

    async fn make_folder(&self, folder: &Directory, source: Option<Entry>) -> Result<(), Fault> {
        if self.options.dry_run {
            return Ok(());
        }
        let request = Request::MakeFolder { path: folder.path.clone(), private: source.is_some(), source };
        folder.endpoint.perform(request, Buffer::default()).await
    }
}
