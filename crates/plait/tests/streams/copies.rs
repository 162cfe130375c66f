use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use plait_lab::{Pair, Process, Shape, Signal, Site, eventually};

use crate::{PLAIT, assert_fails};

const TIMEOUT: Duration = Duration::from_secs(180);

/// Gives `site` a share named `backups`, and returns its folder.
fn share(site: &Site, rights: &str) -> Result<PathBuf> {
    site.append(&format!("[[share]]\nname = 'backups'\ndir = 'backups'\n{rights}\n"))?;
    let folder = site.folder().join("backups");
    fs::create_dir(&folder)?;
    Ok(folder)
}

fn source(site: &Site, size: usize) -> Result<(String, Vec<u8>)> {
    let (file, mut contents) = (site.folder().join("source"), vec![0; size]);
    fastrand::Rng::with_seed(1).fill(&mut contents);
    fs::write(&file, &contents)?;
    Ok((file.display().to_string(), contents))
}

fn start_until_sent(pair: &Pair, file: &str, bytes: u64) -> Result<Process> {
    let copy = pair.office.host.spawn(pair.office.command([
        "cp",
        "--streams=2",
        "--retry-for=5m",
        file,
        "cloud:backups/big",
    ]))?;
    eventually("the copy is under way", || Ok(pair.cloud.peer()?.channel("data")?.rx_bytes > bytes))?;
    Ok(copy)
}

#[test]
#[ignore = "needs root"]
fn the_listener_copies_to_lists_and_fetches_from_the_dialler() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    let folder = share(&pair.office, "read = ['cloud']\nwrite = ['cloud']")?;
    pair.office.append("[[share]]\nname = 'private'\ndir = 'backups'\n")?;
    let (file, contents) = source(&pair.cloud, 3_000_000)?;
    assert_fails(pair.cloud.attempt(&format!("cp {file} office:backups/"))?, 1, "not running");
    pair.up()?;

    assert_eq!(pair.cloud.run(&format!("cp --dry-run {file} office:backups/day/"))?, format!("{file}\n"));
    assert!(!folder.join("day").exists());
    pair.cloud.run(&format!("cp {file} office:backups/day/"))?;
    pair.cloud.run(&format!("cp office:backups/day/source {file}.back"))?;
    assert!(fs::read(format!("{file}.back"))? == contents);
    assert_eq!(pair.cloud.run("ls office:")?, "backups\n");
    assert_eq!(pair.cloud.run("ls office:backups")?, "day\n");
    assert!(pair.cloud.run("ls -l office:backups/day/source")?.contains(" 3000000 "));

    for (line, status, message) in [
        ("ls office:private", 1, "no share \"private\""),
        ("ls office:backups/none", 1, "office:backups/none: no such file"),
        ("ls nobody:backups", 1, "nobody"),
        ("ls office:backups/..", 2, "\"..\""),
        ("cp 12:30.log office:backups/", 1, "./12:30.log"),
        ("cp a b", 2, "SITE:SHARE/PATH"),
        ("cp a office:", 2, "name a share"),
        ("cp --exclude [ a office:backups", 2, "--exclude"),
    ] {
        assert_fails(pair.cloud.attempt(line)?, status, message);
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_running_copy_outlasts_a_restart_of_each_site() -> Result<()> {
    let (mut pair, _link) = Pair::linked(PLAIT, Shape::new().mbit(20))?;
    pair.enrol("", "")?;
    let (folder, (file, contents)) = (share(&pair.cloud, "write = ['office']")?, source(&pair.office, 12_000_000)?);
    pair.up()?;
    let copy = start_until_sent(&pair, &file, 1_000_000)?;
    for site in [&mut pair.cloud, &mut pair.office] {
        site.kill()?;
        site.up()?;
        site.wait()?;
    }
    assert!(copy.wait(TIMEOUT)?.success(), "{}", copy.stderr());
    assert!(fs::read(folder.join("big"))? == contents && fs::read_dir(folder)?.count() == 1);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_killed_copy_resumes() -> Result<()> {
    let (mut pair, link) = Pair::linked(PLAIT, Shape::new().mbit(5))?;
    pair.enrol("", "")?;
    let (folder, (file, contents)) = (share(&pair.cloud, "write = ['office']")?, source(&pair.office, 12_000_000)?);
    pair.up()?;
    start_until_sent(&pair, &file, 2_500_000)?.stop(Signal::KILL)?;
    link.set(|shape| *shape = Shape::new());
    let again = pair.office.attempt(&format!("cp {file} cloud:backups/big"))?;
    assert!(again.status.success() && String::from_utf8(again.stderr)?.contains("resumed"));
    assert!(fs::read(folder.join("big"))? == contents);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_copy_moves_to_the_path_that_is_left() -> Result<()> {
    let (mut pair, main) = Pair::linked(PLAIT, Shape::new().mbit(10))?;
    pair.enrol("", "")?;
    let _spare = pair.add_path("spare", Shape::new())?;
    let (folder, (file, contents)) = (share(&pair.cloud, "write = ['office']")?, source(&pair.office, 8_000_000)?);
    pair.up()?;
    let copy = start_until_sent(&pair, &file, 500_000)?;
    main.cut();
    assert!(copy.wait(TIMEOUT)?.success(), "{}", copy.stderr());
    assert!(fs::read(folder.join("big"))? == contents);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_named_and_left_as_it_was() -> Result<()> {
    let mut pair = Pair::cabled(PLAIT)?;
    pair.enrol("", "")?;
    let (folder, (file, _)) = (share(&pair.cloud, "write = ['office']")?, source(&pair.office, 3_000_000)?);
    pair.office.up()?;
    // The small disk exists only in the daemon's own mount namespace, so no failure can leave it behind.
    let mut up = std::process::Command::new("unshare");
    up.args(["--mount", "sh", "-c", r#"mount -t tmpfs -o size=1m tmpfs "$0" && exec "$1" --dir "$2" up"#]);
    up.args([folder.as_path(), PLAIT.as_ref(), pair.cloud.folder()]);
    pair.cloud.up_with(up)?;
    pair.office.wait()?;
    assert_fails(pair.office.attempt(&format!("cp {file} cloud:backups/"))?, 1, "disk is full");
    let disk = PathBuf::from(format!("/proc/{}/root{}", pair.cloud.daemon()?.id(), folder.display()));
    assert_eq!(fs::read_dir(&disk)?.count(), 0);

    let tree = pair.office.folder().join("tree");
    fs::create_dir(&tree)?;
    (0..20).try_for_each(|number| fs::write(tree.join(number.to_string()), vec![1; 400_000]))?;
    assert_fails(pair.office.attempt(&format!("cp -r {} cloud:backups/", tree.display()))?, 1, "disk is full");
    let left: Vec<_> = fs::read_dir(disk.join("tree"))?.flatten().map(|entry| entry.file_name()).collect();
    assert!(!left.is_empty() && left.iter().all(|name| name.len() <= 2), "{left:?}");
    Ok(())
}
