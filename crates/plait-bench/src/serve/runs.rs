//! The runs in the served folder, and the one at a time that the page may have started.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::plan::unique_name;
use crate::report::file_stem;
use crate::store::Store;

pub const LOG: &str = "run.log";
const STARTED: &str = "started";
/// The name of the served folder, where it is a run itself.
const ITSELF: &str = ".";

pub struct Runs {
    folder: PathBuf,
    active: Mutex<Option<(String, Child)>>,
}

impl Runs {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), active: Mutex::default() }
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

    pub fn file(&self, name: &str, file: &str) -> Result<String> {
        fs::read_to_string(self.path(name)?.join(file)).with_context(|| format!("cannot read {file}"))
    }

    /// Whether this page started the run, and it is still going.
    pub fn is_active(&self, name: &str) -> bool {
        self.active().as_ref().is_some_and(|(active, _)| active == name)
    }

    /// Starts a plan in a new folder, and returns the folder's name.
    pub fn start(&self, title: &str, plan: &str) -> Result<String> {
        let mut active = self.idle()?;
        let name = unique_name(&file_stem(title).to_lowercase(), |name| !self.folder.join(name).exists());
        fs::create_dir(self.folder.join(&name))?;
        *active = Some((name.clone(), launch(&self.folder.join(&name), plan)?));
        Ok(name)
    }

    pub fn resume(&self, name: &str) -> Result<()> {
        let mut active = self.idle()?;
        *active = Some((name.to_owned(), launch(&self.path(name)?, &self.plan(name)?)?));
        Ok(())
    }

    pub fn plan(&self, name: &str) -> Result<String> {
        self.store(name)?.plan()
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
        if let Some((name, _)) = &*active {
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
    fs::write(&file, plan)?;
    let log = File::options().create(true).append(true).open(folder.join(LOG))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("run").arg(file).arg("--resume").arg("--out").arg(folder);
    Ok(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0).spawn()?)
}
