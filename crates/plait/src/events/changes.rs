//! The event `changed`. The journal keeps the last version of the file that it has told of, and tells only what differs
//! from that, so a change is recorded once however many processes see it.

use std::{
    fs::File,
    io::{self, ErrorKind},
    sync::{Once, OnceLock},
    time::{Duration, SystemTime},
};

use rustix::fs::OFlags;

use super::{Actor, Event, Journal, diff, warn_unrecorded};
use crate::{
    config::Source,
    folder::{Folder, lock_within},
};

const RECORDED: &str = "recorded.toml";
const MAX_RECORDED: u64 = 16 << 20;
/// The most keys in one event.
const MAX_CHANGES: usize = 200;
/// After this a command goes ahead, at the risk of being named for another's change.
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

static EDIT: OnceLock<Edit> = OnceLock::new();

/// A command that may edit the file.
struct Edit {
    folder: Folder,
    before: String,
    hand_edit: Once,
    _turn: Option<File>,
}

/// Notes the file as a command finds it. Such commands take turns, so that each change has one author.
pub fn begin_edit(folder: &Folder) {
    let journal = Journal::new(folder).open().ok().flatten();
    let turn = journal.and_then(|journal| journal.file("turn.lock", OFlags::empty()).ok());
    let turn = turn.inspect(|turn| lock_within(turn, TURN_TIMEOUT));
    _ = EDIT.set(Edit { folder: folder.clone(), before: text(folder), hand_edit: Once::new(), _turn: turn });
}

/// Call before the running site reads the command's edit: an earlier one by hand is not the command's.
pub fn record_hand_edit() {
    let Some(Edit { folder, before, hand_edit, .. }) = EDIT.get() else { return };
    let after = text(folder);
    let is_recorded = || {
        let journal = Journal::new(folder).open().ok().flatten();
        journal.is_some_and(|journal| journal.read(RECORDED, MAX_RECORDED).is_ok_and(|recorded| recorded == after))
    };
    if after != *before && !is_recorded() {
        let owner = Actor::owner_of(&folder.file(), "edit");
        hand_edit.call_once(|| record(folder, before, &owner).unwrap_or_else(warn_unrecorded));
    }
}

/// Records the command's edit, unless the running site has.
pub fn finish_edit() {
    record_hand_edit();
    let Some(Edit { folder, before, .. }) = EDIT.get() else { return };
    let after = text(folder);
    if after != *before {
        record(folder, &after, &super::actor()).unwrap_or_else(warn_unrecorded);
    }
}

/// Records how `text` differs from the version recorded last. It blocks.
pub fn record(folder: &Folder, text: &str, actor: &Actor) -> io::Result<()> {
    let Some(journal) = Journal::new(folder).lock()? else { return Ok(()) };
    let recorded = match journal.read(RECORDED, MAX_RECORDED) {
        Ok(recorded) if recorded == text => return Ok(()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => text.to_owned(),
        recorded => recorded?,
    };
    let Some(mut changes) = diff::changes(&recorded, text) else { return Ok(()) };
    if !changes.is_empty() {
        let mut event = Event::new("changed", "plait.toml has changed", SystemTime::now());
        if changes.len() > MAX_CHANGES {
            event = event.with("omitted", changes.drain(MAX_CHANGES..).count());
        }
        // First, so that a change that a full disk kept out is recorded with the next.
        journal
            .append(&[Event { actor: Some(actor.clone()), ..event.with("changes", serde_json::to_value(changes)?) }])?;
    }
    journal.replace(RECORDED, text)
}

fn text(folder: &Folder) -> String {
    Source::read(&folder.file()).map(|source| source.text().to_owned()).unwrap_or_default()
}
