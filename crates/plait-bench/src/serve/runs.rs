//! The runs in the served folder, and the one at a time that the page may have started.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::plan::unique_name;
use crate::report::{file_stem, replace};
use crate::store::Store;

const LOG: &str = "run.log";
/// How much of the end of a log is read.
const LOG_BYTES: u64 = 16 << 10;
/// How many starts are remembered, so that a form sent twice starts one run.
const REMEMBERED: usize = 64;
const STARTED: &str = "started";
/// The name of the served folder, where it is a run itself.
const ITSELF: &str = ".";

pub struct Runs {
    folder: PathBuf,
    active: Mutex<Option<(String, Child)>>,
    /// The digest of each form that started a run, and the run's name.
    started: Mutex<VecDeque<(Vec<u8>, String)>>,
}

impl Runs {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), active: Mutex::default(), started: Mutex::default() }
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().into_string().ok()).chain([ITSELF.to_owned()]);
        let is_run = |path: PathBuf| Store::exists(&path) || path.join(LOG).is_file();
        let mut names: Vec<_> = all.filter(|name| is_run(self.folder.join(name))).collect();
        names.sort();
        names
    }

    /// A name from a request is only ever compared with those that exist, so it cannot lead out of the folder.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        ensure!(self.names().iter().any(|known| known == name), "there is no run named {name:?}");
        Ok(self.folder.join(name))
    }

    pub fn store(&self, name: &str) -> Result<Store> {
        Store::read(&self.path(name)?)
    }

    /// The end of what a run that the page started has printed.
    pub fn log(&self, name: &str) -> Result<String> {
        let (mut file, mut end) = (File::open(self.path(name)?.join(LOG))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_BYTES)))?;
        file.take(LOG_BYTES).read_to_end(&mut end)?;
        Ok(String::from_utf8_lossy(&end).into_owned())
    }

    /// Whether the run is going, whoever started it.
    pub fn is_running(&self, name: &str) -> bool {
        self.is_active(name) || Store::is_being_written(&self.folder.join(name))
    }

    /// Whether this page started the run, and it is still going.
    pub fn is_active(&self, name: &str) -> bool {
        self.active().as_ref().is_some_and(|(active, _)| active == name)
    }

    /// Starts a plan in a new folder, and returns the folder's name. The same `form` again gives the same run.
    pub fn start(&self, form: Option<&[u8]>, title: &str, plan: &str) -> Result<String> {
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, name)) = started.iter().find(|(earlier, _)| Some(earlier.as_slice()) == form) {
            return Ok(name.clone());
        }
        let mut active = self.idle()?;
        let name = unique_name(&file_stem(title).to_lowercase(), |name| !self.folder.join(name).exists());
        fs::create_dir(self.folder.join(&name))?;
        *active = Some((name.clone(), launch(&self.folder.join(&name), plan)?));
        if let Some(form) = form {
            started.push_front((form.to_owned(), name.clone()));
        }
        started.truncate(REMEMBERED);
        Ok(name)
    }

    pub fn resume(&self, name: &str) -> Result<()> {
        let _one_at_a_time = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_active(name) {
            return Ok(());
        }
        let mut active = self.idle()?;
        *active = Some((name.to_owned(), launch(&self.path(name)?, &self.store(name)?.plan()?)?));
        Ok(())
    }

    pub fn stop(&self, name: &str) {
        if let Some((_, child)) = self.active().as_ref().filter(|(active, _)| active == name) {
            _ = kill_process(Pid::from_child(child), Signal::INT);
        }
    }

    pub fn stop_and_wait(&self) {
        if let Some((_, mut child)) = self.active().take() {
            _ = kill_process(Pid::from_child(&child), Signal::INT);
            _ = child.wait();
        }
    }

    fn active(&self) -> MutexGuard<'_, Option<(String, Child)>> {
        let mut active = self.active.lock().unwrap_or_else(PoisonError::into_inner);
        active.take_if(|(_, child)| !matches!(child.try_wait(), Ok(None)));
        active
    }

    fn idle(&self) -> Result<MutexGuard<'_, Option<(String, Child)>>> {
        let active = self.active();
        let elsewhere = || self.names().into_iter().find(|name| Store::is_being_written(&self.folder.join(name)));
        if let Some(name) = active.as_ref().map(|(name, _)| name.clone()).or_else(elsewhere) {
            bail!("{name} is still running, and two runs at once would spoil each other's times");
        }
        Ok(active)
    }
}

fn launch(folder: &Path, plan: &str) -> Result<Child> {
    // In a folder of its own, where it overwrites no plan of the user's. Its name titles a plan that has no title.
    let folder = std::path::absolute(folder)?;
    let file = folder.join(STARTED).join(folder.file_name().unwrap_or_default()).with_added_extension("toml");
    fs::create_dir_all(folder.join(STARTED))?;
    replace(&file, |path| Ok(fs::write(path, plan)?))?;
    let log = File::options().create(true).append(true).open(folder.join(LOG))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("run").arg(file).arg("--resume").arg("--out").arg(folder);
    command.arg("--parent").arg(std::process::id().to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0);
    // The run stops when its parent ends. To the kernel that is a thread, so this one lasts as long as the run.
    let (send, spawned) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        let child = command.spawn();
        let id = child.as_ref().ok().map(Pid::from_child);
        _ = send.send(child);
        if let Some(id) = id {
            _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(id), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
        }
    });
    spawned.recv()?.context("cannot start the run")
}
