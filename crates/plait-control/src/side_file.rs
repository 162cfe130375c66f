//! A file beside the store with what a site has found out for itself, and can do without.

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::PathBuf,
};

use plait_pki::files;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const MAX_SIZE: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

pub(crate) struct SideFile<T> {
    path: PathBuf,
    unsaved: Option<T>,
}

impl<T: Serialize + DeserializeOwned> SideFile<T> {
    pub fn new(path: PathBuf) -> Self {
        Self { path, unsaved: None }
    }

    /// `None` if it cannot be read.
    pub fn load(&self) -> Option<T> {
        let file = BufReader::new(File::open(&self.path).ok()?.take(MAX_SIZE));
        serde_json::from_reader::<_, Versioned<T>>(file).ok().map(|file| file.contents)
    }

    /// Saves `changed`, or else what an earlier call could not. Only the first failure is logged.
    pub fn save(&mut self, changed: Option<T>) {
        let is_retry = self.unsaved.is_some();
        let Some(contents) = changed.or(self.unsaved.take()) else { return };
        let text = serde_json::to_vec_pretty(&Versioned { version: 1, contents: &contents }).map_err(io::Error::from);
        let failure = text.and_then(|text| files::replace(&self.path, &text, 0o600)).err();
        if let Some(error) = failure.as_ref().filter(|_| !is_retry) {
            tracing::warn!("cannot write {} for now: {error}", self.path.display());
        }
        self.unsaved = failure.map(|_| contents);
    }
}
