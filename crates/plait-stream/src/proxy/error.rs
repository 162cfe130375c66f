//! Why the proxy cannot start or reload.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}", file.display())]
    File { file: PathBuf, problem: String },
    #[error("the key in {} does not match the certificate in {}", key.display(), cert.display())]
    KeyMismatch { key: PathBuf, cert: PathBuf },
    #[error("the key of {} cannot sign: {cause}", cert.display())]
    Token { cert: PathBuf, cause: plait_pkcs11::Error },
    #[error("{0}")]
    State(io::Error),
    #[error("the proxy on {listen}: {problem}")]
    Settings { listen: SocketAddr, problem: String },
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
}

impl Error {
    pub(super) fn file(file: &Path, problem: impl ToString) -> Self {
        Self::File { file: file.to_owned(), problem: problem.to_string() }
    }

    /// Whether the mistake is in the settings or the files that they name, rather than in the state of the host.
    pub fn is_configuration(&self) -> bool {
        !matches!(self, Self::Listen { .. } | Self::State(_))
    }
}
