use std::{fs, os::unix::fs::MetadataExt};

use anyhow::Result;

use super::{events, linked};
use crate::{authority, exits_with, site, text};

#[test]
fn a_restored_authority_serves_its_members_and_no_old_token() -> Result<()> {
    let (cloud, office) = linked()?;
    let (token, good) = (cloud.run("invite north")?, text(&cloud)?);
    cloud.set("channel.data", "priority = 3")?;
    cloud.run("reload --revert-after 1h")?;
    let backup = cloud.run("backup -o -")?;
    exits_with(&office, "backup -o -", 2, "run it on cloud")?;
    let refused = cloud.host.attempt(cloud.command(["restore", "-", "--force"]), &backup)?;
    assert!(refused.status.code() == Some(1) && String::from_utf8(refused.stderr)?.contains("stop it first"));
    cloud.kill()?;

    let mut moved = site("cloud")?;
    for _ in 0..2 {
        moved.host.run_with_input(moved.command(["restore", "-"]), &backup)?;
    }
    assert!(text(&moved)? == good && events(&moved, "restored")?.len() == 1);
    moved.up()?;
    moved.run("status office --wait 20s")?;
    exits_with(&site("north")?, &format!("join {}", token.trim()), 1, "does not know this token")
}

#[test]
fn a_backup_is_private_and_replaces_only_a_backup() -> Result<()> {
    let cloud = authority("")?;
    let file = cloud.folder().join("saved");
    let save = |path: &std::path::Path| format!("backup -o {}", path.display());
    fs::write(&file, "")?;
    for _ in 0..2 {
        cloud.run(&save(&file))?;
        assert_eq!(fs::metadata(&file)?.mode() & 0o777, 0o600);
    }
    exits_with(&cloud, &save(&cloud.file()), 2, "is not a backup")?;
    exits_with(&cloud, &save(cloud.folder()), 2, "is not a backup")?;
    exits_with(&cloud, &save(&cloud.folder().join("pki/saved")), 2, "among the keys")?;

    cloud.run("invite office")?;
    exits_with(&cloud, &format!("restore {}", file.display()), 2, "changed since the backup")?;
    fs::write(&file, &fs::read(&file)?[..100])?;
    exits_with(&cloud, &format!("restore --force {}", file.display()), 2, "saved:3: ")
}
