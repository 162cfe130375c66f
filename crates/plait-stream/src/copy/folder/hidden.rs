//! The site's own files, which no share shows. They are known by inode, so no link or mount leads round the check.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::fs::{FileType, Stat};

use super::resolve::MAX_SYMLINKS;

const SCAN_LIFETIME: Duration = Duration::from_secs(1);
/// File times come from a clock that lags by up to a tick.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// Beyond this, files are still hidden by the folder that they are in.
const MAX_INODES: usize = 100_000;

pub struct Hidden {
    folders: Vec<PathBuf>,
    trees: Vec<PathBuf>,
    scan: Mutex<Option<Scan>>,
}

struct Scan {
    inodes: HashMap<(u64, u64), PathBuf>,
    started: Instant,
    since_epoch: Duration,
}

impl Hidden {
    /// `folders` are hidden with their files, but a share's root may be a subfolder of one. `trees` are hidden whole, and
    /// may be single files.
    pub fn new(folders: Vec<PathBuf>, trees: Vec<PathBuf>) -> Self {
        let absolute =
            |paths: Vec<PathBuf>| paths.into_iter().map(|it| std::path::absolute(&it).unwrap_or(it)).collect();
        Self { folders: absolute(folders), trees: absolute(trees), scan: Mutex::default() }
    }

    pub(super) fn contains(&self, stat: &Stat) -> bool {
        let inode = (stat.st_dev, stat.st_ino);
        let is_at = |path: &PathBuf| inodes_at(path).any(|found| found == inode);
        let changed = Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32) + CLOCK_TICK;
        let is_linked = stat.st_nlink > 1 && FileType::from_raw_mode(stat.st_mode) != FileType::Directory;
        let mut scan = self.scan.lock().unwrap_or_else(PoisonError::into_inner);
        scan.take_if(|scan| scan.started.elapsed() > SCAN_LIFETIME || is_linked && changed >= scan.since_epoch);
        let scan = scan.get_or_insert_with(|| self.scan());
        // The number of a file that has been deleted since may be another's by now.
        scan.inodes.get(&inode).is_some_and(is_at)
            || changed >= scan.since_epoch && self.folders.iter().chain(&self.trees).any(is_at)
    }

    fn scan(&self) -> Scan {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut scan = Scan { inodes: HashMap::new(), started: Instant::now(), since_epoch };
        let mut trees = self.trees.clone();
        for path in self.folders.iter().chain(&self.trees) {
            scan.add_symlinks_on_the_way(path);
        }
        for folder in &self.folders {
            scan.add(folder);
            trees.extend(children(folder).filter(|child| !child.is_dir()));
        }
        while let Some(path) = trees.pop().filter(|_| scan.inodes.len() < MAX_INODES) {
            if scan.add(&path) {
                trees.extend(children(&path));
            }
        }
        scan
    }
}

impl Scan {
    /// Whether it is a folder that had not been seen.
    fn add(&mut self, path: &Path) -> bool {
        let new = inodes_at(path).filter(|inode| self.inodes.insert(*inode, path.to_owned()).is_none()).count();
        new > 0 && path.is_dir()
    }

    /// A peer that could replace one of these would choose the site's file.
    fn add_symlinks_on_the_way(&mut self, path: &Path) {
        let mut paths = vec![path.to_owned()];
        for _ in 0..MAX_SYMLINKS {
            let Some(path) = paths.pop() else { return };
            for link in path.ancestors() {
                let (Ok(target), Ok(found)) = (fs::read_link(link), fs::symlink_metadata(link)) else { continue };
                if self.inodes.insert((found.dev(), found.ino()), link.to_owned()).is_none() {
                    paths.push(link.parent().unwrap_or(link).join(target));
                }
            }
        }
    }
}

/// What has this name, and what it leads to.
fn inodes_at(path: &Path) -> impl Iterator<Item = (u64, u64)> {
    let named = fs::symlink_metadata(path).ok();
    let target = named.as_ref().filter(|named| named.is_symlink()).and_then(|_| fs::metadata(path).ok());
    named.into_iter().chain(target).map(|found| (found.dev(), found.ino()))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path())
}
