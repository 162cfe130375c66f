//! Files that are whole or absent, whenever the writer is killed.
//!
//! A command run as root must leave nothing that a daemon with a user of its own cannot read, so a replaced file keeps
//! its owner, and what is new inside a store takes the store's.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// An exclusive lock on a folder, which ends when this is dropped or the process dies.
#[derive(Debug)]
pub struct Lock(#[expect(dead_code, reason = "closing the file is what unlocks it")] File);

impl Lock {
    pub fn wait(folder: &Path) -> io::Result<Self> {
        let file = File::open(folder)?;
        file.lock()?;
        Ok(Self(file))
    }
}

/// Replaces `path` in one step. Hold a [`Lock`] meanwhile: the draft has a fixed name, so that none pile up.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    replace_as(Some(path).filter(|path| path.exists()), path, contents, mode)
}

/// The file gets the owner of `model`.
pub(crate) fn replace_as(model: Option<&Path>, path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    match fs::remove_file(&draft) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
    let mut write = || {
        model.map_or(Ok(()), |model| take_owner(&file, model))?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    // On a full disk, a draft that stayed would keep what little room there was.
    write().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    File::open(parent(path))?.sync_all()
}

/// Makes a folder and any missing parents, all with `mode` and the owner of the folder that they are made in.
pub fn make_subfolder(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    make_subfolder(parent(path), mode)?;
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    take_owner(&File::open(path)?, parent(path))
}

fn take_owner(file: &File, model: &Path) -> io::Result<()> {
    let (own, model) = (file.metadata()?, fs::metadata(model)?);
    if own.uid() != 0 || (own.uid(), own.gid()) == (model.uid(), model.gid()) {
        return Ok(());
    }
    match fchown(file, Some(model.uid()), Some(model.gid())) {
        // A daemon that has dropped its capabilities, or a user namespace in which that owner does not exist.
        Err(error) if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput) => Ok(()),
        result => result,
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
