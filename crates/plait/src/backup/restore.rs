//! Whether a backup may replace what a folder holds, and what of that is carried over.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, SHA256};
use plait_pki::{
    Credentials, Document, Store,
    files::{self, Lock},
};
use serde::Deserialize;

use super::{
    Backup, FILE, STATE, STORE,
    steps::{self, REPLACED, Step},
};
use crate::{
    config::edit::FileLock,
    daemon::settings,
    failure::usage,
    folder::Folder,
    guard::stored::{Guarded, Stored},
};

/// A digest of the last backup that was restored and of the site that it made, by which a repeat is known.
const RECEIPT: &str = "restored.sha256";
/// Files are dated by a coarser clock than backups are.
const FILE_TIME_SLACK: Duration = Duration::from_millis(20);

#[derive(Debug, PartialEq)]
pub enum Restored {
    Already,
    /// With the place of what the folder held before, if it held anything.
    Now(Option<PathBuf>),
}

pub fn restore(folder: &Folder, backup: &Backup, force: bool, now: SystemTime) -> Result<Restored> {
    folder.make_for_service()?;
    let _site = folder.lock()?.context("the site is running: stop it first")?;
    let file = FileLock::wait(&folder.file())?;
    steps::run(steps::remaining(folder))?;
    let store = folder.store();
    let receipt = receipt(backup, &store, &fs::read(folder.file()).unwrap_or_default()).ok();
    if receipt.is_some() && receipt == fs::read_to_string(folder.state().join(RECEIPT)).ok() {
        return Ok(Restored::Already);
    }
    let (revision, had_site) = (store.revision(), has_anything(folder));
    let commit = || {
        steps::run(unpack(folder, backup))?;
        steps::run(prepare(folder, backup, force, now)?)?;
        // `revoke` waits for no other lock.
        let lock = Lock::wait(store.folder()).ok();
        ensure!(store.revision() == revision, "another command has changed the site meanwhile: try again");
        steps::run([Step::Rename(steps::draft(folder), steps::ready(folder))])?;
        file.save(str::from_utf8(backup.text())?).map(|()| lock)
    };
    let committed = commit();
    let ended = steps::run(steps::remaining(folder));
    committed.and(ended).map(|()| Restored::Now(had_site.then(|| folder.state().join(REPLACED))))
}

pub(super) fn unpack(folder: &Folder, backup: &Backup) -> Vec<Step> {
    backup.files.iter().map(|(path, bytes)| Step::Create(steps::draft(folder).join(path), bytes.clone())).collect()
}

/// Checks the unpacked site, and adds what the folder must not forget.
pub(super) fn prepare(folder: &Folder, backup: &Backup, force: bool, now: SystemTime) -> Result<Vec<Step>> {
    let draft = steps::draft(folder);
    let store = Folder::single(&draft).store();
    let new = check(&draft).map_err(|error| {
        let cause = format!("{error:#}").replace(&format!("{}/", draft.display()), "");
        usage(format!("the backup holds no authority that would start: {cause}"))
    })?;
    let present = folder.store().load();
    if let Some(what) = obstacle(folder, &present, backup, &new).filter(|_| !force) {
        return Err(usage(format!("{} holds {what}; --force replaces it", folder.state().display())));
    }
    match present {
        Ok(present) if present.network() == new.network() => {
            let forgets = "the folder has revocations that this backup cannot take over: restore a later one";
            store.accept_revocations(&present.revocations(), now).context(forgets).map_err(usage)?;
        }
        Ok(_) => {}
        Err(_) => salvage_revocations(&folder.store(), &store, now),
    }
    // The guards of a site that was here stay in the kernel, and only the operator lifts them.
    let unpacked = Folder::single(&draft.join(STATE));
    files::make_subfolder(unpacked.state(), 0o700)?;
    Guarded::create(&unpacked)?;
    let (mut guarded, before) = (Guarded::load(&unpacked), Guarded::load(folder));
    guarded.guards.adopt(before.guards.guarded().iter());
    Guarded { interface: before.interface.or(guarded.interface), lifted: false, ..guarded }.save(&unpacked)?;

    let receipt = receipt(backup, &store, backup.text())?;
    let mut steps = vec![Step::Create(unpacked.state().join(RECEIPT), receipt.into_bytes().into())];
    let replaced = || Step::Create(draft.join(REPLACED).join(FILE), fs::read(folder.file()).unwrap_or_default().into());
    steps.extend(has_anything(folder).then(replaced));
    Ok(steps)
}

fn check(draft: &Path) -> Result<Credentials> {
    let folder = Folder::single(draft);
    settings::load(&folder)?;
    // Only this reads the CA's key.
    folder.store().authority().members(SystemTime::UNIX_EPOCH)?;
    Ok(folder.store().load()?)
}

fn has_anything(folder: &Folder) -> bool {
    folder.file().exists() || steps::has_files(folder.store().folder())
}

/// What the folder holds that the backup may lack.
fn obstacle(
    folder: &Folder,
    present: &Result<Credentials, plait_pki::Error>,
    backup: &Backup,
    new: &Credentials,
) -> Option<String> {
    let store = folder.store();
    let has_other_file = fs::read(folder.file()).is_ok_and(|text| text != backup.text());
    let present = match present {
        Ok(present) if (present.network(), present.site()) == (new.network(), new.site()) => present,
        Ok(other) => return Some(format!("another site, {} of network {}", other.site(), other.network())),
        Err(error) if steps::has_files(store.folder()) => return Some(format!("a site that cannot be read ({error})")),
        Err(_) => return has_other_file.then(|| format!("no keys, but another {FILE}")),
    };
    let is_later = |path: &Path| {
        let written = fs::metadata(path).and_then(|file| file.modified());
        written.map_or(true, |written| written + FILE_TIME_SLACK > backup.created)
    };
    let has_later_store = store.export().map_or(true, |files| {
        let differs = |path: &Path, bytes| backup.files.get(&Path::new(STORE).join(path)) != Some(bytes);
        files.iter().any(|(path, bytes)| differs(path, bytes) && is_later(&store.folder().join(path)))
    });
    let table = |credentials: &Credentials| credentials.table().map(|table| table.number());
    (has_other_file && is_later(&folder.file()) || has_later_store || table(present) > table(new))
        .then(|| format!("{} as it has changed since the backup", present.site()))
}

/// A damaged store is the usual reason for a restore, and its list is signed, so it is good whatever else is lost.
fn salvage_revocations(damaged: &Store, store: &Store, now: SystemTime) {
    #[derive(Deserialize)]
    struct List {
        documents: Vec<Document>,
    }
    let Ok(json) = fs::read(damaged.folder().join("revoked.json")) else { return };
    let list = serde_json::from_slice::<List>(&json).map_err(anyhow::Error::from);
    if let Err(error) = list.and_then(|list| Ok(store.accept_revocations(&list.documents, now)?)) {
        tracing::warn!("cannot keep the revocations that the folder had, but members will bring them back: {error}");
    }
}

fn receipt(backup: &Backup, store: &Store, text: &[u8]) -> Result<String> {
    let (mut sum, stored) = (digest::Context::new(&SHA256), store.export()?);
    let files =
        backup.files.iter().chain(&stored).flat_map(|(path, bytes)| [path.as_os_str().as_encoded_bytes(), bytes]);
    files.chain([text]).for_each(|part| sum.update(digest::digest(&SHA256, part).as_ref()));
    Ok(hex::encode(sum.finish()))
}
