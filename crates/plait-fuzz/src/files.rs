//! plait.toml and backups.

use std::path::Path;

use plait::{Backup, Source};

pub fn config(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Err(error) = Source::new(Path::new("/plait.toml"), text.to_owned()).contents() {
        assert!(error.to_string().starts_with("/plait.toml:"), "an error names its place: {error}");
    }
}

pub fn config_seeds() -> Vec<Vec<u8>> {
    let every_key = include_str!("../../plait/src/config/every_key.toml");
    // A short file has its values changed more often than its syntax.
    let tables = every_key.split("\n\n").skip(1).map(|table| format!("[site]\nname = 'cloud'\n{table}"));
    tables.chain([every_key.to_owned()]).map(Vec::from).collect()
}

const BACKUP: &str = include_str!("../../plait/tests/samples/backup-1.txt");
const BACKUP_SUM: &str = "91935d192105a0bba91556917c51e013f9f51b6e6de110547dd5c18de8ba3964";

pub fn backup(input: &[u8]) {
    let Ok(backup) = Backup::decode(input) else { return };
    let written = backup.encode().expect("what was read can be written");
    assert!(Backup::decode(written.as_bytes()).is_ok(), "what was written can be read");
    // The checksum has no key, so a fuzzer learns from its comparison how to make other valid backups.
    if input.trim_ascii_end().ends_with(BACKUP_SUM.as_bytes()) {
        assert!(Backup::decode(BACKUP.as_bytes()) == Ok(backup), "a change under the same checksum is refused");
    }
}

pub fn backup_seeds() -> Vec<Vec<u8>> {
    let changed = BACKUP.replace("created 2026", "created 2025");
    let older = changed.replace(BACKUP_SUM, "bbcd70c67a08b56c6c9f281dd6f876e8e20648e9892edd9808f6c8d3894b3038");
    vec![BACKUP.into(), older.into(), changed.into()]
}
