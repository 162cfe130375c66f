//! A share behind in-memory streams that a test can cut or tamper with.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use plait_stream::Duplex;
use plait_stream::copy::{
    self, Access, Dial, Event, Fault, Folder, Hidden, Location, Options, PartialKey, Progress, RelativePath, Remote,
    Shares,
};
use plait_stream::open::Refusal;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex, split};

/// Sees each piece of data and the total so far, in both directions. False cuts that stream.
type Tap = Box<dyn FnMut(&mut [u8], u64) -> bool + Send>;

pub struct Share {
    root: TempDir,
    pub peer: &'static str,
    pub access: Access,
    pub retry_timeout: Duration,
    pub wire: Arc<Wire>,
}

#[derive(Default)]
pub struct Wire {
    pub bytes: AtomicU64,
    pub streams: AtomicU64,
    pub down: AtomicBool,
    tap: Mutex<Option<Tap>>,
}

pub struct Copied {
    pub progress: Arc<Progress>,
    pub names: Vec<String>,
    pub errors: String,
    pub wire_bytes: u64,
}

impl Copied {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.errors, "");
        self
    }

    #[track_caller]
    pub fn fails(self, cause: &str) {
        assert!(self.errors.contains(cause), "{:?} does not say {cause:?}", self.errors);
    }
}

impl Share {
    pub fn new() -> Self {
        let (root, access) = (TempDir::new().unwrap(), Access { read: true, write: true });
        fs::create_dir(root.path().join("share")).unwrap();
        Self { root, peer: "office", access, retry_timeout: Duration::from_secs(60), wire: Arc::default() }
    }

    /// The share is the folder `share`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, size: usize) -> Vec<u8> {
        let (path, mut contents) = (self.path(name), vec![0; size]);
        fastrand::Rng::with_seed(size as u64).fill(&mut contents);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, &contents).unwrap();
        contents
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned()).collect();
        names.sort();
        names
    }

    pub fn tap(&self, tap: impl FnMut(&mut [u8], u64) -> bool + Send + 'static) {
        *self.wire.tap.lock().unwrap() = Some(Box::new(tap));
    }

    /// A path that starts with a colon is in the share.
    pub async fn cp(&self, from: &str, to: &str) -> Copied {
        self.cp_with(&[from], to, Options { recursive: true, ..Options::default() }).await
    }

    pub async fn cp_with(&self, from: &[&str], to: &str, options: Options) -> Copied {
        let seen = Arc::new(Mutex::new((Vec::new(), String::new())));
        let log = seen.clone();
        let progress = Arc::new(Progress::new(move |event| match event {
            Event::Copied(name, _) => log.lock().unwrap().0.push(name.to_owned()),
            Event::Failed(fault) => log.lock().unwrap().1 += &format!("{fault}\n"),
            _ => {}
        }));
        let before = self.wire.bytes.load(SeqCst);
        let sources: Vec<_> = from.iter().map(|text| self.locate(text, &progress)).collect();
        let result = copy::copy(&sources, &self.locate(to, &progress), &options, &progress).await;
        let (names, mut errors) = seen.lock().unwrap().clone();
        errors.extend(result.err().as_ref().map(Fault::to_string));
        Copied { progress, names, errors, wire_bytes: self.wire.bytes.load(SeqCst) - before }
    }

    pub fn locate(&self, text: &str, progress: &Arc<Progress>) -> Location {
        let Some(path) = text.strip_prefix(':') else { return Location::Local(self.path(text)) };
        Location::Remote {
            remote: Remote::new(self.dial(), self.retry_timeout, progress.clone()),
            site: "cloud".into(),
            share: "backups".into(),
            path: RelativePath::parse(path.as_bytes()).unwrap(),
            ends_in_slash: path.ends_with('/'),
        }
    }

    /// The site's own folder is `share/site`.
    pub fn folder(&self) -> impl Fn() -> Folder + use<> {
        let hidden = Hidden::new(vec![self.path("share/site")], vec![self.path("share/site/pki")]);
        let (shares, dir, peer) = (Shares::new(hidden, PartialKey([7; 16])), self.path("share"), self.peer);
        move || shares.folder(dir.clone(), peer)
    }

    fn dial(&self) -> Dial {
        let (wire, folder, access) = (self.wire.clone(), self.folder(), self.access);
        Arc::new(move || {
            let (wire, folder) = (wire.clone(), folder());
            Box::pin(async move {
                if wire.down.load(SeqCst) {
                    return Err(Refusal::temporary("the link is down"));
                }
                wire.streams.fetch_add(1, SeqCst);
                let ((client, near), (far, server)) = (duplex(65_536), duplex(65_536));
                tokio::spawn(copy::serve(server, folder, access));
                tokio::spawn(async move {
                    let ((from_client, to_client), (from_server, to_server)) = (split(near), split(far));
                    tokio::select! {
                        _ = wire.carry(from_client, to_server) => {}
                        _ = wire.carry(from_server, to_client) => {}
                    }
                });
                Ok(Box::new(client) as Box<dyn Duplex>)
            })
        })
    }
}

impl Wire {
    async fn carry(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Option<()> {
        let mut buffer = vec![0; 65_536];
        loop {
            let read = from.read(&mut buffer).await.ok().filter(|&read| read > 0)?;
            let total = self.bytes.fetch_add(read as u64, SeqCst);
            let passes = self.tap.lock().unwrap().as_mut().is_none_or(|tap| tap(&mut buffer[..read], total));
            (passes && !self.down.load(SeqCst)).then_some(())?;
            to.write_all(&buffer[..read]).await.ok()?;
        }
    }
}
