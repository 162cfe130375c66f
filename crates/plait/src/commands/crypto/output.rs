//! An output that appears whole or not at all.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

/// The modes of new files, before the umask.
pub const PRIVATE: u32 = 0o600;
pub const ORDINARY: u32 = 0o666;

const DESCRIPTORS: &str = "/proc/self/fd";

pub struct Output {
    file: File,
    /// `None` for standard output, a pipe or a device, which are written directly.
    staged: Option<Staged>,
}

struct Staged {
    target: PathBuf,
    replace: bool,
    /// `None` while the file has no name, so that not even a kill or a crash leaves it behind.
    temporary: Option<TempPath>,
}

impl Output {
    /// Will replace the file at `path`, or the one that a link there leads to, keeping its mode.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let standard = Self::standard()?;
        if is_standard(path) {
            return Ok(standard);
        }
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Self::stage(&follow(path), mode, true),
            old => old?,
        };
        // /dev/stdout leads to whatever the shell opened, perhaps to be appended to.
        if same_file(&old, &standard.file.metadata()?) {
            return Ok(standard);
        }
        if !old.is_file() {
            return Ok(Self { file: File::options().write(true).open(path)?, staged: None });
        }
        let output = Self::stage(&follow(path), PRIVATE, true)?;
        // Under another owner or group, the old mode would admit other people.
        if fchown(&output.file, Some(old.uid()), Some(old.gid())).is_ok() {
            output.file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        }
        Ok(output)
    }

    /// Fails with `AlreadyExists` rather than replace anything.
    pub fn create_new(path: &Path, mode: u32) -> io::Result<Self> {
        if is_standard(path) { Self::standard() } else { Self::stage(path, mode, false) }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_staged(&self) -> bool {
        self.staged.is_some()
    }

    /// Gives the file its name, once it is on the disk. Without this, dropping it leaves no trace.
    pub fn finish(self) -> io::Result<()> {
        let Some(Staged { target, replace, temporary }) = self.staged else {
            // A full disk or a lost server may show only now.
            let kind = self.file.metadata()?.file_type();
            return if kind.is_file() || kind.is_block_device() { sync_if_supported(&self.file) } else { Ok(()) };
        };
        self.file.sync_all()?;
        let temporary = match temporary {
            Some(temporary) => temporary,
            None => {
                let own = format!("{DESCRIPTORS}/{}", self.file.as_raw_fd());
                let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
                namer().make_in(folder_of(&target), link)?.into_temp_path()
            }
        };
        if replace { temporary.persist(&target) } else { temporary.persist_noclobber(&target) }?;
        // A folder that may be written but not read cannot be synced.
        File::open(folder_of(&target)).map_or(Ok(()), |folder| folder.sync_all())
    }

    fn standard() -> io::Result<Self> {
        Ok(Self { file: io::stdout().as_fd().try_clone_to_owned()?.into(), staged: None })
    }

    fn stage(target: &Path, mode: u32, replace: bool) -> io::Result<Self> {
        if target.file_name().is_none() || target.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(ErrorKind::IsADirectory.into());
        }
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let (file, temporary) = match rustix::fs::open(folder_of(target), flags, Mode::from(mode)) {
            Ok(nameless) if Path::new(DESCRIPTORS).exists() => (nameless.into(), None),
            // NFS and FAT have no nameless files. Any other error comes again from here.
            _ => {
                let create = |name: &Path| File::options().write(true).create_new(true).mode(mode).open(name);
                let (file, name) = namer().make_in(folder_of(target), create)?.into_parts();
                (file, Some(name))
            }
        };
        Ok(Self { file, staged: Some(Staged { target: target.to_owned(), replace, temporary }) })
    }
}

/// The file at `path`, or standard input.
pub fn open_input(path: &Path) -> io::Result<File> {
    if is_standard(path) { Ok(io::stdin().as_fd().try_clone_to_owned()?.into()) } else { File::open(path) }
}

pub fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn sync_if_supported(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| if error.kind() == ErrorKind::InvalidInput { Ok(()) } else { Err(error) })
}

/// Where the links at `path` end, whether or not a file is there. The caller has ruled out a loop.
fn follow(path: &Path) -> PathBuf {
    fs::read_link(path).map_or_else(|_| path.to_owned(), |next| follow(&folder_of(path).join(next)))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn namer() -> tempfile::Builder<'static, 'static> {
    let mut namer = tempfile::Builder::new();
    namer.prefix(".plait-");
    namer
}
