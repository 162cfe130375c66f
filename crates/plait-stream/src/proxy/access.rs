//! How the proxy reaches files, Unix sockets, tokens and its ACME state: by its own rights, or through the broker.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use plait_acme::{Folder, State, Store};
use plait_pkcs11::Uri;
use tokio::net::UnixStream;

use super::broker::Broker;

/// The default uses this process's own rights, and has no place for ACME state.
#[derive(Clone, Default)]
pub struct Access {
    broker: Option<Arc<Broker>>,
    store: Option<Arc<dyn Store>>,
}

impl Access {
    /// With this process's own rights, and the folder for ACME state.
    pub fn direct(state: Option<PathBuf>) -> Self {
        Self { broker: None, store: state.map(|folder| Arc::new(Folder(folder)) as _) }
    }

    /// Runs `broker`, which must call [`super::broker::serve`] on its standard output. It ends when this process does.
    pub fn through(broker: Command) -> io::Result<Self> {
        let broker = Arc::new(Broker::start(broker)?);
        Ok(Self { broker: Some(broker.clone()), store: Some(broker) })
    }

    pub fn is_brokered(&self) -> bool {
        self.broker.is_some()
    }

    pub fn open(&self, file: &Path) -> io::Result<File> {
        self.broker.as_ref().map_or_else(|| File::open(file), |broker| broker.open(file))
    }

    /// Connects to a Unix socket for which this process was `denied` permission.
    pub(super) async fn connect(&self, socket: &Path, denied: io::Error) -> io::Result<UnixStream> {
        let (broker, socket) = (self.broker.clone().ok_or(denied)?, socket.to_owned());
        let connected = tokio::task::spawn_blocking(move || broker.connect(&socket)).await??;
        UnixStream::from_std(connected.into())
    }

    /// A socket to a new helper, which alone loads the module and reads the PIN.
    pub(super) fn token(&self, uri: &Uri) -> io::Result<OwnedFd> {
        self.broker.as_ref().map_or_else(|| plait_pkcs11::launch(uri), |broker| broker.token(uri))
    }
}

impl Store for Access {
    fn load(&self) -> io::Result<State> {
        self.store.as_ref().map_or_else(|| Ok(State::default()), |store| store.load())
    }

    fn save(&self, newer: &State) -> io::Result<State> {
        let nowhere = || io::Error::other("there is no folder for the ACME state; give --state-dir");
        self.store.as_ref().ok_or_else(nowhere)?.save(newer)
    }
}
