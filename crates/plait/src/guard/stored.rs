//! The files in which a site's routes outlive it.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use anyhow::Context;
use ipnet::IpNet;
use plait_control::routing::Guards;
use plait_pki::files;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::folder::Folder;

const VERSION: u32 = 1;
/// Readable to the service, whoever wrote it.
const MODE: u32 = 0o644;

/// Write one only while holding the site's lock.
pub trait Stored: Serialize + DeserializeOwned + Default {
    const FILE: &str;

    /// What stands in for a file that cannot be read.
    fn damaged() -> Self;

    fn load(folder: &Folder) -> Self {
        match fs::read(Self::path(folder)).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(stored) => stored,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            Err(error) => {
                tracing::warn!("cannot read {}, so it will be made anew: {error}", Self::path(folder).display());
                Self::damaged()
            }
        }
    }

    fn save(&self, folder: &Folder) -> anyhow::Result<()> {
        let (mut json, path) = (serde_json::to_value(self)?, Self::path(folder));
        json["version"] = VERSION.into();
        files::replace(&path, &serde_json::to_vec(&json)?, MODE)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn path(folder: &Folder) -> PathBuf {
        folder.state().join(Self::FILE)
    }
}

/// The routes that each peer has announced, which serve at the next start until it announces them again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Learned {
    pub peers: BTreeMap<String, Vec<IpNet>>,
}

/// A site that the first release set up has no such file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guarded {
    /// The interface whose table holds the guards.
    pub interface: Option<String>,
    /// Set by `plait down`, until the next start.
    pub lifted: bool,
    pub guards: Guards,
}

impl Stored for Learned {
    const FILE: &str = "learned.json";

    fn damaged() -> Self {
        Self::default()
    }
}

impl Stored for Guarded {
    const FILE: &str = "guards.json";

    /// It inherits nothing, since the uplink's lease of the day could be a hostile one.
    fn damaged() -> Self {
        Self { guards: Guards::new_site(), ..Self::default() }
    }
}

impl Guarded {
    /// Marks a folder as a new site's, and not an upgraded one's.
    pub fn create(folder: &Folder) -> anyhow::Result<()> {
        if Self::path(folder).exists() { Ok(()) } else { Self::damaged().save(folder) }
    }
}

#[cfg(test)]
mod tests {
    use plait_control::routing::Routing;
    use plait_sys::netlink::Host;

    use super::*;

    fn loaded<T: Stored>(json: &str) -> T {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(T::FILE), json).unwrap();
        T::load(&Folder::single(folder.path()))
    }

    #[test]
    fn the_first_releases_learnt_routes_are_read_and_a_damaged_file_is_no_obstacle() {
        let learned: Learned = loaded(r#"{"version":1,"peers":{"cloud":["10.3.0.0/16"]}}"#);
        assert_eq!(learned.peers["cloud"], ["10.3.0.0/16".parse::<IpNet>().unwrap()]);
        assert!(loaded::<Learned>("{").peers.is_empty());
    }

    #[test]
    fn guards_of_version_1_are_read_and_a_damaged_file_is_not_taken_for_an_upgrade() {
        let Guarded { interface, guards, .. } = loaded(
            r#"{"version":1,"interface":"plait0","lifted":false,"guards":{"networks":["10.0.0.0/8"],"local":["10.1.0.0/16"],
            "outside":["10.2.0.0/24"],"settled":true,"inherited":true,"uplinks":["wan0"],"lans":["10.3.0.0/24"]}}"#,
        );
        let plan = guards.plan(&Routing::default(), &Host::default());
        assert_eq!((interface.as_deref(), plan.retired.len(), plan.excluded.len()), (Some("plait0"), 1, 3));
        assert_eq!(guards.inherited().len(), 1);
        assert_eq!(loaded::<Guarded>("{").guards, Guards::new_site());
    }
}
