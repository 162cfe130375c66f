//! Where the state outlives the process.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use plait_pki::files;
use rustix::fs::{Mode, OFlags};

use crate::State;

const FILE: &str = "acme.json";
/// Not the folder itself, which anyone who can list it could lock.
const LOCK: &str = "acme.lock";

/// Its calls may block.
pub trait Store: Send + Sync {
    fn load(&self) -> io::Result<State>;

    /// Merges `newer` into what is stored, and returns the whole. It writes even if nothing is new, to show that it can.
    fn save(&self, newer: &State) -> io::Result<State>;
}

/// Keeps the state in a file that only its owner can read. Processes may share one.
#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Store for Folder {
    fn load(&self) -> io::Result<State> {
        self.read().map_err(|error| self.explain("read", &error))
    }

    fn save(&self, newer: &State) -> io::Result<State> {
        self.write(newer).map_err(|error| self.explain("write", &error))
    }
}

impl Folder {
    fn read(&self) -> io::Result<State> {
        match self.open(FILE, OFlags::empty()).and_then(State::read) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Ok(State::default())
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                tracing::error!("{}: {error}, so it will be written anew", self.0.join(FILE).display());
                Ok(State::default())
            }
            read => read,
        }
    }

    fn write(&self, newer: &State) -> io::Result<State> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let lock = self.open(LOCK, OFlags::CREATE)?;
        lock.lock()?;
        let mut state = self.read()?;
        state.merge(newer);
        files::replace(&self.0.join(FILE), &state.encode()?, 0o600)?;
        Ok(state)
    }

    /// The folder's owner may have fewer rights than this process, and must not borrow them through a link.
    fn open(&self, name: &str, more: OFlags) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC | more;
        Ok(rustix::fs::open(self.0.join(name), flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn explain(&self, verb: &str, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", self.0.join(FILE).display()))
    }
}
