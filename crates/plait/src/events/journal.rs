//! The events on disk: `events/CLASS.jsonl`, and the full one before it, `events/CLASS.1.jsonl`.
//!
//! Root's commands write in a folder that the service owns, so no link in it is followed.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{FileExt, MetadataExt, fchown},
    time::Duration,
};

use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat, renameat};
use strum::IntoEnumIterator;

use super::Event;
use crate::folder::{Folder, lock_within};

const MAX_FILE: u64 = 4 << 20;
/// Appending is safe without the lock, so a writer that is stopped while it has it holds nobody up for long.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Each has its own files and its own share of the queue, so that a flood of one pushes out none of another.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display, strum::EnumCount, strum::EnumIter)]
#[strum(serialize_all = "lowercase")]
pub enum Class {
    /// What a person did.
    Changes,
    /// What the site did by itself.
    Site,
    /// What a bad link or a stranger can cause at any rate.
    Network,
}

impl Class {
    pub fn of(event: &Event) -> Self {
        let is_noise = |word| ["path", "peer", "refused", "denied"].contains(&word);
        match &event.actor {
            Some(_) => Self::Changes,
            None if event.kind.split('_').any(is_noise) => Self::Network,
            None => Self::Site,
        }
    }

    /// The older first.
    fn files(self) -> [String; 2] {
        [format!("{self}.1.jsonl"), format!("{self}.jsonl")]
    }
}

#[derive(Clone)]
pub struct Journal {
    folder: Folder,
    max_file: u64,
}

/// The journal's folder.
pub(super) struct Open {
    folder: File,
    max_file: u64,
}

impl Journal {
    pub fn new(folder: &Folder) -> Self {
        Self { folder: folder.clone(), max_file: MAX_FILE }
    }

    /// Oldest first. A line that is not an event, as a crash or a full disk leaves one, is passed over.
    pub fn read(&self) -> io::Result<Vec<Event>> {
        let folder = match open(CWD, &self.folder.events(), OFlags::DIRECTORY) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            folder => folder?,
        };
        lock_within(&folder, LOCK_TIMEOUT);
        let files = Class::iter().flat_map(Class::files).map(|name| open(&folder, name.as_ref(), OFlags::RDONLY));
        let files: Vec<_> = files.collect();
        drop(folder);
        let mut events = Vec::<Event>::new();
        for file in files.into_iter().filter(|file| !matches!(file, Err(error) if error.kind() == ErrorKind::NotFound))
        {
            let mut bytes = Vec::new();
            file?.take(2 * MAX_FILE).read_to_end(&mut bytes)?;
            events.extend(bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()));
        }
        events.sort_by(|a, b| a.time.cmp(&b.time));
        Ok(events)
    }

    pub(super) fn append(&self, events: &[Event]) -> io::Result<()> {
        self.lock()?.map_or(Ok(()), |journal| journal.append(events))
    }

    pub(super) fn lock(&self) -> io::Result<Option<Open>> {
        Ok(self.open()?.inspect(|journal| lock_within(&journal.folder, LOCK_TIMEOUT)))
    }

    /// `None` if there is no site, and then nothing is made.
    pub(super) fn open(&self) -> io::Result<Option<Open>> {
        if !self.folder.has_site() {
            return Ok(None);
        }
        let path = self.folder.events();
        let made = mkdirat(CWD, &path, Mode::RWXU).or_else(|error| if path.exists() { Ok(()) } else { Err(error) });
        let folder = made.map_err(io::Error::from).and_then(|()| open(CWD, &path, OFlags::DIRECTORY))?;
        adopt(&folder, &File::open(self.folder.state())?)?;
        Ok(Some(Open { folder, max_file: self.max_file }))
    }
}

impl Open {
    pub fn append(&self, events: &[Event]) -> io::Result<()> {
        for class in Class::iter() {
            let mut last = None;
            for event in events.iter().filter(|event| Class::of(event) == class) {
                last = Some(self.append_line(class, &serde_json::to_vec(event)?)?);
            }
            // A flapping path must not wear out a gateway's flash.
            last.filter(|_| class != Class::Network).map_or(Ok(()), |file| file.sync_data())?;
        }
        Ok(())
    }

    fn append_line(&self, class: Class, line: &[u8]) -> io::Result<File> {
        let [older, name] = class.files();
        let mut file = self.file(&name, OFlags::APPEND)?;
        let size = file.metadata()?.len();
        let mut last = *b"\n";
        if size + line.len() as u64 >= self.max_file {
            renameat(&self.folder, &name, &self.folder, older)?;
            file = self.file(&name, OFlags::APPEND)?;
        } else if size > 0 {
            file.read_exact_at(&mut last, size - 1)?;
        }
        // A torn line is ended first, or it would take this one with it.
        let start: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
        file.write_all(&[start, line, b"\n"].concat())?;
        Ok(file)
    }

    /// For reading and writing, and made if it is missing.
    pub fn file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let file = open(&self.folder, name.as_ref(), OFlags::RDWR | OFlags::CREATE | flags)?;
        if !file.metadata().is_ok_and(|file| file.is_file() && file.nlink() <= 1) {
            return Err(io::Error::other(format!("{name} is not a plain file")));
        }
        adopt(&file, &self.folder).map(|()| file)
    }

    pub fn read(&self, name: &str, limit: u64) -> io::Result<String> {
        io::read_to_string(open(&self.folder, name.as_ref(), OFlags::RDONLY)?.take(limit))
    }

    pub fn replace(&self, name: &str, text: &str) -> io::Result<()> {
        let draft = format!("{name}.draft");
        let mut file = self.file(&draft, OFlags::empty())?;
        file.set_len(0)?;
        file.write_all(text.as_bytes())?;
        file.sync_data()?;
        Ok(renameat(&self.folder, draft, &self.folder, name)?)
    }
}

fn open(folder: impl std::os::fd::AsFd, name: &std::path::Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// At every use and not only the first, which mends what a command that was killed left to root.
fn adopt(file: &File, parent: &File) -> io::Result<()> {
    let (own, parent) = (file.metadata()?, parent.metadata()?);
    if own.uid() == 0 && parent.uid() != 0 {
        // Only root may, and for anyone else the write that follows says what is wrong.
        _ = fchown(file, Some(parent.uid()), Some(parent.gid()));
    }
    Ok(())
}

#[cfg(test)]
pub(super) mod tests {
    use std::{fs, thread, time::SystemTime};

    use super::*;
    use crate::events::Actor;

    pub fn journal(max_file: u64) -> (tempfile::TempDir, Journal) {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::single(dir.path());
        fs::create_dir(folder.store().folder()).unwrap();
        fs::write(folder.file(), "").unwrap();
        (dir, Journal { folder, max_file })
    }

    pub fn event(kind: &str, second: u64) -> Event {
        Event::new(kind, "", SystemTime::UNIX_EPOCH + Duration::from_secs(second))
    }

    fn kinds(journal: &Journal) -> Vec<String> {
        journal.read().unwrap().into_iter().map(|event| event.kind).collect()
    }

    #[test]
    fn a_flood_stays_within_its_files_and_pushes_out_nothing_else() {
        let (_dir, journal) = journal(1000);
        let changed = Event { actor: Some(Actor::default()), ..event("changed", 1) };
        journal.append(&[event("joined", 2), changed.clone()]).unwrap();
        let flood: Vec<_> = (3..500).map(|n| event(["path_down", "join_refused"][n as usize % 2], n)).collect();
        journal.append(&flood).unwrap();
        let kept = journal.read().unwrap();
        assert_eq!((&kept[..2], kept.last()), (&[changed, event("joined", 2)][..], flood.last()));
        let sizes = fs::read_dir(journal.folder.events()).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
        assert!(sizes.sum::<u64>() < 2200);
    }

    #[test]
    fn a_torn_line_costs_only_itself() {
        let (_dir, journal) = journal(MAX_FILE);
        journal.append(&[event("first", 1), event("torn", 2)]).unwrap();
        let file = File::options().write(true).open(journal.folder.events().join("site.jsonl")).unwrap();
        file.set_len(file.metadata().unwrap().len() - 9).unwrap();
        journal.append(&[event("next", 3)]).unwrap();
        assert_eq!(kinds(&journal), ["first", "next"]);
    }

    #[test]
    fn writers_that_meet_at_a_full_file_lose_nothing() {
        let (_dir, journal) = journal(10_000);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50).for_each(|n| journal.append(&[event("path_up", n)]).unwrap()));
            }
        });
        assert!(journal.folder.events().join("network.1.jsonl").exists());
        assert_eq!(kinds(&journal).len(), 200);
    }

    #[test]
    fn a_link_in_the_folder_is_not_written_through() {
        let (dir, journal) = journal(MAX_FILE);
        journal.open().unwrap();
        std::os::unix::fs::symlink(dir.path().join("plait.toml"), journal.folder.events().join("site.jsonl")).unwrap();
        assert!(journal.append(&[event("started", 1)]).is_err());
        assert_eq!(fs::read(journal.folder.file()).unwrap(), b"");
    }
}
