//! What the shares need of the site's folder, and their upkeep.

use std::fs;
use std::path::Path;
use std::time::Duration;

use plait_pki::files;
use plait_stream::copy::{Hidden, PartialKey, Shares};
use tokio::time::sleep;

use super::Streams;
use crate::folder::Folder;

/// Soon enough for a site that restarts daily, and late enough to keep out of a start's way.
const FIRST_SWEEP: Duration = Duration::from_secs(600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(24 * 3600);

pub fn open(folder: &Folder) -> Shares {
    let hidden = Hidden::new(folder.all().map(Path::to_owned).into(), vec![folder.store().folder().to_owned()]);
    Shares::new(hidden, partial_key(&folder.state().join("partial.key")))
}

/// The key only lets copies resume, so a site runs without a stored one.
fn partial_key(file: &Path) -> PartialKey {
    fs::read(file).ok().and_then(|stored| stored.try_into().ok()).map(PartialKey).unwrap_or_else(|| {
        let key = PartialKey::random();
        if let Err(error) = files::replace(file, &key.0, 0o600) {
            tracing::warn!("cannot write {}: {error}; copies will not resume across a restart", file.display());
        }
        key
    })
}

impl Streams {
    pub(super) async fn sweep_shares(self) {
        sleep(FIRST_SWEEP).await;
        loop {
            let shares = self.0.offers.borrow().shares.clone();
            for share in shares.into_iter().filter(|share| !share.write.is_empty()) {
                let folder = self.0.shares.folder(share.dir, "");
                _ = tokio::task::spawn_blocking(move || folder.sweep()).await;
            }
            sleep(SWEEP_INTERVAL).await;
        }
    }
}
