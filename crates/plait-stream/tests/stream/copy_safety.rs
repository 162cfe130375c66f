//! A copy harms nothing that was there, stays in its target, and calls no wrong result a success.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::{Duration, SystemTime};

use plait_stream::copy::Options;

use crate::copy::{MB, chmod, interrupt};
use crate::share::Share;

fn mode(share: &Share, name: &str) -> u32 {
    share.path(name).metadata().unwrap().mode() & 0o7777
}

#[tokio::test]
async fn an_unrelated_folder_is_merged_into_only_on_request_and_keeps_its_mode() {
    for (source, from, to, home) in
        [("share/photos", ":photos", "home", "home"), ("photos", "photos", ":home", "share/home")]
    {
        let share = Share::new();
        share.write(format!("{source}/notes"), 3);
        let mine = share.write(format!("{home}/notes"), 4);
        share.write(format!("{home}/letter"), 5);
        chmod(share.path(home), 0o1777);

        share.cp(from, to).await.fails("--merge");
        assert_eq!(fs::read(share.path(home).join("notes")).unwrap(), mine);
        let merged =
            share.cp_with(&[from], to, Options { recursive: true, merge: true, ..Options::default() }).await.ok();
        assert_eq!((mode(&share, home), merged.progress.not_kept().folder_modes), (0o1777, 1));
        assert_eq!(share.names(home), ["letter", "notes"]);
    }
}

#[tokio::test]
async fn a_copy_under_another_name_can_be_repeated_whatever_has_changed() {
    let share = Share::new();
    share.write("photos/a", 3);
    share.cp("photos", ":backup").await.ok();
    fs::remove_file(share.path("photos/a")).unwrap();
    share.write("photos/b", 4);
    share.cp("photos", ":backup").await.ok();

    // As a release that left no mark made it.
    rustix::fs::removexattr(share.path("share/backup"), "user.plait.source").unwrap();
    share.write("photos/c", 5);
    share.cp("photos", ":backup").await.ok();
    assert_eq!(share.names("share/backup"), ["a", "b", "c"]);
}

#[tokio::test]
async fn a_download_does_not_follow_a_link_that_an_earlier_one_left() {
    let share = Share::new();
    share.write("share/second/reports/planted", 1);
    share.write("outside/kept", 1);
    fs::create_dir(share.path("share/first")).unwrap();
    symlink(share.path("outside"), share.path("share/first/reports")).unwrap();
    share.cp(":first", "copy").await.ok();
    share.cp(":second/reports", "copy/").await.fails("symlink");
    share.cp(":second/reports", "copy/reports").await.fails("symlink");
    share.cp(":second/reports/planted", "copy/reports/").await.fails("symlink");
    assert_eq!(share.names("outside"), ["kept"]);

    symlink(share.path("outside"), share.path("own")).unwrap();
    share.cp(":second/reports/planted", "own/").await.ok();
}

#[tokio::test]
async fn the_sites_own_files_are_no_part_of_a_share() {
    let share = Share::new();
    let key = share.write("share/site/pki/keys/site.key", 9);
    share.write("share/site/plait.toml", 9);
    share.write("share/plain", 1);
    share.write("new", 2);
    symlink("site/pki", share.path("share/link")).unwrap();
    fs::hard_link(share.path("share/site/pki/keys/site.key"), share.path("share/alias")).unwrap();
    for name in [":site/pki/keys/site.key", ":site/plait.toml", ":link/keys/site.key", ":alias"] {
        share.cp(name, "got").await.fails("no such file");
        assert_ne!(share.cp("new", name).await.errors, "", "{name}");
    }
    share.cp(":", "all").await.ok();
    assert_eq!(share.names("all"), ["link", "plain"]);
    assert_eq!(fs::read(share.path("share/alias")).unwrap(), key);
}

#[tokio::test]
async fn no_link_changes_the_mode_of_a_shares_root() {
    let share = Share::new();
    share.write("tree/file", 1);
    chmod(share.path("tree"), 0o500);
    chmod(share.path("share"), 0o750);
    symlink(".", share.path("share/root")).unwrap();
    share.cp_with(&["tree"], ":root", Options { recursive: true, merge: true, ..Options::default() }).await.ok();
    assert_eq!(mode(&share, "share"), 0o750);
    chmod(share.path("tree"), 0o700);
}

#[tokio::test]
async fn a_wrong_result_is_a_failure_that_names_its_cause() {
    let share = Share::new();
    let first = share.write("one/file", 1);
    share.write("other/file", 2);
    share.cp_with(&["one/file", "other/file"], ":/", Options::default()).await.fails("same name");
    assert_eq!(fs::read(share.path("share/file")).unwrap(), first);
    share.cp("/proc/version", ":/").await.fails("/proc");
    assert_eq!(share.names("share"), ["file"]);

    share.write("big", 6 * MB);
    let mut folder = Some(share.path("share/new"));
    share.tap(move |_, total| {
        folder.take_if(|folder| total > MB as u64 && fs::rename(&folder, folder.with_extension("moved")).is_ok());
        true
    });
    share.cp("big", ":new/").await.fails("cloud:backups/new/big: ");
}

#[tokio::test]
async fn a_partial_file_is_one_peers_own_and_goes_once_it_is_abandoned() {
    let mut share = Share::new();
    share.write("big", 5 * MB + 1);
    let partial = share.path("").join(interrupt(&mut share, "big", ":big", "share").await);
    let held = File::open(&partial).unwrap();
    held.lock().unwrap();
    share.peer = "other";
    assert_eq!(share.cp("big", ":big").await.ok().progress.resumed_bytes.get(), 0);

    held.unlock().unwrap();
    share.folder()().sweep();
    assert!(partial.exists());
    held.set_modified(SystemTime::now() - Duration::from_secs(4 * 24 * 3600)).unwrap();
    share.folder()().sweep();
    assert_eq!(share.names("share"), ["big"]);
}
