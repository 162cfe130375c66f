//! The addresses that endpoints' names last had, kept on disk so that a site can link while its resolver is out of reach.

use std::{
    fs::File,
    io::{self, BufReader, Read},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use plait_pki::files;
use serde::{Deserialize, Serialize};

const FILE: &str = "endpoints.json";
const MAX_SIZE: u64 = 64 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownEndpoint {
    pub peer: String,
    pub path: String,
    /// The path's first hop, as `HOST:PORT`.
    pub name: String,
    /// The last good one first.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    endpoints: Vec<KnownEndpoint>,
}

pub(crate) struct EndpointFile {
    path: PathBuf,
    unsaved: Option<Contents>,
}

impl EndpointFile {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(FILE), unsaved: None }
    }

    /// Names are looked up in any case, so a file that cannot be read is no obstacle.
    pub fn load(&self) -> Vec<KnownEndpoint> {
        let file = File::open(&self.path).ok().map(|file| BufReader::new(file.take(MAX_SIZE)));
        let contents = file.and_then(|file| serde_json::from_reader::<_, Contents>(file).ok());
        contents.map(|contents| contents.endpoints).unwrap_or_default()
    }

    /// Saves `changed`, or else what an earlier call could not. Only the first failure is an error.
    pub fn save(&mut self, changed: Option<Vec<KnownEndpoint>>) -> io::Result<()> {
        let is_retry = self.unsaved.is_some();
        let changed = changed.map(|endpoints| Contents { version: 1, endpoints });
        let Some(contents) = changed.or(self.unsaved.take()) else { return Ok(()) };
        let saved = files::replace(&self.path, &serde_json::to_vec_pretty(&contents)?, 0o600);
        self.unsaved = saved.is_err().then_some(contents);
        if is_retry { Ok(()) } else { saved }
    }
}
