//! The authority's store as a backup holds it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

use crate::disk::{Disk, to_json};
use crate::folder::{MEMBERS, REFUSED_PIN, RENEWALS};
use crate::{Error, Store};

impl Store {
    /// Every file, by its path inside the store, as they stood at one moment. No token in them can admit a site.
    pub fn export(&self) -> Result<BTreeMap<PathBuf, Zeroizing<Vec<u8>>>, Error> {
        let disk = Disk::open(&self.folder)?;
        let credentials = disk.credentials()?;
        let Some(mut registry) = credentials.0.registry.clone() else {
            return Err(Error::NotAuthority(credentials.authority().clone()));
        };
        registry.retain_unspent(|_| false);
        let mut files = self.folder.read_all()?;
        files.retain(|path, _| !path.starts_with(RENEWALS) && path.extension().is_none_or(|ending| ending != "draft"));
        files.remove(Path::new(REFUSED_PIN));
        files.insert(MEMBERS.into(), to_json(&registry).into_bytes().into());
        Ok(files)
    }
}
