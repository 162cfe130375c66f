use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, UNIX_EPOCH};

use plait_stream::copy::{self, Access, Excludes, Fault, Options, Progress};

use crate::share::Share;

pub const BLOCK: usize = 256 * 1024;
pub const MB: usize = 1 << 20;

#[track_caller]
fn assert_same(a: &Path, b: &Path) {
    let [first, second] = [a, b].map(|path| fs::symlink_metadata(path).unwrap());
    let facts = |found: &fs::Metadata| (found.mode(), found.modified().unwrap());
    assert_eq!(facts(&first), facts(&second), "{a:?}");
    if first.is_dir() {
        assert_eq!(fs::read_dir(a).unwrap().count(), fs::read_dir(b).unwrap().count(), "{a:?}");
        fs::read_dir(a).unwrap().flatten().for_each(|entry| assert_same(&entry.path(), &b.join(entry.file_name())));
    } else if first.is_symlink() {
        assert_eq!(fs::read_link(a).unwrap(), fs::read_link(b).unwrap());
    } else {
        assert!(fs::read(a).unwrap() == fs::read(b).unwrap(), "{a:?}");
    }
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[tokio::test]
async fn a_tree_goes_there_and_back_with_all_that_it_has() {
    let share = Share::new();
    for size in [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK] {
        share.write(format!("tree/deep/er/{size}"), size);
    }
    for name in [&b"-rf"[..], b"new\nline", b"\xff\xfe", b" ", b"a:b\\*?", b".hidden", &[b'n'; 255]] {
        share.write(Path::new("tree").join(OsStr::from_bytes(name)), 10);
    }
    fs::create_dir(share.path("tree/empty")).unwrap();
    symlink("/nowhere", share.path("tree/dangling")).unwrap();
    symlink("deep", share.path("tree/link")).unwrap();
    File::open(share.path("tree/-rf")).unwrap().set_modified(UNIX_EPOCH - Duration::new(5, 7)).unwrap();
    chmod(share.path("tree/-rf"), 0o400);
    chmod(share.path("tree/empty"), 0o1500);

    assert_eq!(share.cp("tree", ":/").await.ok().progress.copied_files.get(), 15);
    share.cp(":tree", "back").await.ok();
    assert_same(&share.path("tree"), &share.path("share/tree"));
    assert_same(&share.path("tree"), &share.path("back"));

    chmod(share.path("tree/.hidden"), 0o600);
    share.write("tree/deep/er/1", 2);
    let again = share.cp("tree", ":/").await.ok();
    assert_eq!((again.names.len(), again.progress.unchanged_files.get()), (1, 14));
    assert!(again.wire_bytes < 10_000);
    assert_same(&share.path("tree"), &share.path("share/tree"));
}

#[tokio::test]
async fn set_id_bits_and_special_files_stay_behind() {
    let share = Share::new();
    share.write("tree/small", 1);
    share.write("tree/large", BLOCK + 1);
    let _socket = std::os::unix::net::UnixListener::bind(share.path("tree/socket")).unwrap();
    let paths = ["tree", "tree/small", "tree/large"];
    paths.iter().for_each(|path| chmod(share.path(path), 0o6755));
    share.cp("tree", ":tree").await.ok();
    assert_eq!(paths.map(|path| share.path("share").join(path).metadata().unwrap().mode() & 0o7777), [0o755; 3]);
    assert_eq!(share.names("share/tree"), ["large", "small"]);
    share.cp(":tree/small", "tree/socket").await.fails("special file");
}

#[tokio::test]
async fn the_destination_names_the_copy_unless_it_ends_in_a_slash() {
    let share = Share::new();
    share.write("tree/a", 1);
    share.write("b", 2);
    for (from, to, made) in [
        ("tree", ":named", "share/named/a"),
        ("tree/", ":new/parents/", "share/new/parents/tree/a"),
        ("tree/.", ":dot/", "share/dot/tree/a"),
        ("b", ":renamed", "share/renamed"),
        ("b", ":named", "share/named/b"),
        ("b", ":", "share/b"),
        (":named", "tree/.", "tree/named/a"),
        (":", "all/", "all/backups/b"),
        (":b", "x/y", "x/y"),
        (":b", ":c", "share/c"),
    ] {
        share.cp(from, to).await.ok();
        assert!(share.path(made).is_file(), "{from} {to}");
    }
    share.cp(":named", ":named/inner").await.fails("into itself");
    share.cp_with(&["b", "missing", "tree", "tree/a"], ":many", Options::default()).await.fails("copy it with -r");
    assert_eq!(share.names("share/many"), ["a", "b"]);
}

#[tokio::test]
async fn a_file_and_a_folder_never_replace_each_other() {
    let share = Share::new();
    for name in ["tree/a/inner", "tree/b", "tree/c", "share/tree/a", "share/tree/b/kept"] {
        share.write(name, 1);
    }
    assert_eq!(share.cp("tree", ":tree").await.progress.failures.get(), 2);
    assert!(["a", "b/kept", "c"].iter().all(|name| share.path("share/tree").join(name).is_file()));
}

#[tokio::test]
async fn a_dry_run_names_what_is_not_excluded_and_changes_nothing() {
    let share = Share::new();
    for name in ["a.tmp", "sub/b.tmp", "cache/c", "sub/cache", "top", "sub/top"] {
        share.write(format!("share/tree/{name}"), 1);
    }
    let excludes = Excludes::new(&["*.tmp", "cache/", "/top"].map(String::from)).unwrap();
    let options = Options { recursive: true, dry_run: true, excludes, ..Options::default() };
    let names = share.cp_with(&[":tree"], "new/tree", options).await.ok().names;
    assert_eq!(names, ["sub", "sub/cache", "sub/top"].map(|name| format!("cloud:backups/tree/{name}")));
    assert_eq!(share.names(""), ["share"]);
}

#[tokio::test]
async fn a_long_folder_is_listed_whole_and_in_order() {
    let share = Share::new();
    let names: Vec<_> = (0..9000).map(|number| format!("{number:04}")).collect();
    share.write("file", 0);
    names.iter().for_each(|name| fs::hard_link(share.path("file"), share.path("share").join(name)).unwrap());
    let (location, mut listed) = (share.locate(":", &Arc::new(Progress::new(|_| {}))), Vec::new());
    let note = |entry: copy::Entry| {
        listed.push(entry.name.to_string());
        Ok::<_, Fault>(())
    };
    copy::list(&location, note).await.unwrap();
    assert!(listed == names);
}

#[tokio::test]
async fn no_symlink_leads_out_of_either_side() {
    let share = Share::new();
    let secret = share.write("outside/secret", 9);
    share.write("tree/out/secret", 5);
    share.write("tree/file", 6);
    symlink(share.path("outside"), share.path("share/out")).unwrap();
    symlink("../outside/secret", share.path("share/file")).unwrap();
    share.cp(":out/secret", "got").await.fails("leads outside");
    share.cp(":file", "got").await.fails("leads outside");
    share.cp("tree/file", ":out/new/").await.fails("leads outside");
    let merge = || Options { recursive: true, merge: true, ..Options::default() };
    share.cp_with(&["tree"], ":", merge()).await.fails("not a folder");

    share.write("share/down/out/secret", 5);
    fs::create_dir(share.path("down")).unwrap();
    symlink("../outside", share.path("down/out")).unwrap();
    share.cp(":down", "down").await.fails("not a folder");
    assert_eq!((share.names("outside").len(), fs::read(share.path("outside/secret")).unwrap()), (1, secret));
    assert!(!share.path("got").exists());
}

#[tokio::test]
async fn reading_and_writing_are_separate_rights() {
    let mut share = Share::new();
    share.write("share/theirs", 1);
    share.write("ours", BLOCK + 1);
    share.access = Access { read: true, write: false };
    share.cp("ours", ":ours").await.fails("`write`");
    share.cp(":theirs", "got").await.ok();
    share.access = Access { read: false, write: true };
    share.cp(":theirs", "again").await.fails("`read`");
    share.cp("ours", ":ours").await.ok();
}

#[tokio::test]
async fn a_copy_outlasts_streams_that_keep_breaking() {
    let share = Share::new();
    (0..40).for_each(|number| drop(share.write(format!("tree/{number}"), number * 10_000)));
    let mut next = 0;
    share.tap(move |_, total| {
        let passes = total < next;
        next += if passes { 0 } else { 3 * MB as u64 };
        passes
    });
    let options = || Options { recursive: true, streams: Some(3), ..Options::default() };
    share.cp_with(&["tree"], ":tree", options()).await.ok();
    share.cp_with(&[":tree"], "back", options()).await.ok();
    assert_same(&share.path("tree"), &share.path("back"));
    assert!(share.wire.streams.load(SeqCst) > 6);
}

/// Ends a copy of `big` with an outage, some 4 MiB into it. Returns the name of what it leaves in `folder`.
pub async fn interrupt(share: &mut Share, from: &str, to: &str, folder: &str) -> String {
    let (wire, limit) = (share.wire.clone(), share.wire.bytes.load(SeqCst) + 4 * MB as u64);
    share.tap(move |_, total| !wire.down.fetch_or(total > limit, SeqCst));
    share.retry_timeout = Duration::ZERO;
    share.cp_with(&[from], to, Options { streams: Some(1), ..Options::default() }).await.fails("big");
    share.tap(|_, _| true);
    share.wire.down.store(false, SeqCst);
    let [partial] = share.names(folder).try_into().unwrap();
    assert!(partial.starts_with(".plait-"));
    format!("{folder}/{partial}")
}

#[tokio::test]
async fn an_interrupted_copy_resumes_and_trusts_nothing_that_it_finds() {
    for (source, from, to, folder) in [("big", "big", ":big", "share"), ("share/big", ":big", "got/big", "got")] {
        let mut share = Share::new();
        share.write(source, 5 * MB + 1);
        let partial = interrupt(&mut share, from, to, folder).await;
        File::options().write(true).open(share.path(partial)).unwrap().write_all_at(b"rot", 7).unwrap();
        File::options().write(true).open(share.path(source)).unwrap().write_all_at(b"new", BLOCK as u64).unwrap();

        let resumed = share.cp(from, to).await.ok();
        assert!(
            resumed.progress.resumed_bytes.get() > 0 && resumed.wire_bytes < 5 * MB as u64,
            "{}",
            resumed.wire_bytes
        );
        assert_same(&share.path(source), &share.path(folder).join("big"));
        assert_eq!(share.names(folder), ["big"]);
    }
}

#[tokio::test]
async fn a_file_that_changes_is_refused_and_the_old_copy_stays() {
    let share = Share::new();
    share.write("big", 6 * MB);
    let (old, file) = (share.write("share/big", 3), File::options().append(true).open(share.path("big")).unwrap());
    share.tap(move |_, total| total < MB as u64 || file.write_at(b"more", 0).is_ok());
    share.cp("big", ":big").await.fails("changed while it was being read");
    assert_eq!((share.names("share").len(), fs::read(share.path("share/big")).unwrap()), (1, old));
}

#[tokio::test]
async fn damaged_data_is_never_installed() {
    let share = Share::new();
    fs::write(share.path("small"), [b'@'; 1000]).unwrap();
    fs::write(share.path("large"), vec![b'@'; 2 * BLOCK]).unwrap();
    share.tap(|data, _| {
        data.iter_mut().filter(|byte| **byte == b'@').take(1).for_each(|byte| *byte = b'!');
        true
    });
    share.cp("small", ":/").await.fails("damaged");
    share.cp("large", ":/").await.fails("damaged");
    assert!(share.names("share").is_empty());
}

#[tokio::test]
async fn a_partial_file_that_is_deleted_is_begun_again() {
    let share = Share::new();
    share.write("big", 6 * MB);
    let mut folder = Some(share.path("share"));
    share.tap(move |_, total| {
        let entries =
            folder.take_if(|_| total > MB as u64).into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
        entries.for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
        true
    });
    share.cp("big", ":big").await.ok();
    assert_same(&share.path("big"), &share.path("share/big"));
}

#[tokio::test]
async fn two_copies_to_one_name_never_mix() {
    let share = Share::new();
    let both = [share.write("a", 3 * MB), share.write("b", 3 * MB + 1)];
    let (first, second) = tokio::join!(share.cp("a", ":same"), share.cp("b", ":same"));
    assert!(first.errors.is_empty() || second.errors.is_empty());
    assert!(both.contains(&fs::read(share.path("share/same")).unwrap()));
    assert_eq!(share.names("share"), ["same"]);
}
