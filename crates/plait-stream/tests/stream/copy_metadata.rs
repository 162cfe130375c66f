//! What a copy keeps beside a file's contents.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, lchown, symlink};

use plait_stream::copy::{NotKept, Options};
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::copy::{BLOCK, MB, chmod};
use crate::share::Share;

#[tokio::test]
async fn holes_hard_links_and_extended_attributes_go_there_and_back() {
    let share = Share::new();
    let contents = share.write("tree/first", BLOCK + 1);
    share.write("tree/inner/tagged", 1);
    fs::hard_link(share.path("tree/first"), share.path("tree/inner/second")).unwrap();
    setxattr(share.path("tree/inner/tagged"), "user.tag", b"\0red", XattrFlags::empty()).unwrap();
    chmod(share.path("tree/inner/tagged"), 0o400);
    for (name, size) in [("tree/disk", 64 * MB), ("tree/small-disk", BLOCK)] {
        let file = File::create(share.path(name)).unwrap();
        file.set_len(size as u64).unwrap();
        file.write_all_at(b"middle", size as u64 / 2).unwrap();
    }

    for (from, to, copy) in [("tree", ":tree", "share/tree"), (":tree", "back", "back")] {
        let (copied, copy) = (share.cp(from, to).await.ok(), share.path(copy));
        assert_eq!(copied.progress.not_kept(), NotKept::default());
        assert!(copied.wire_bytes < MB as u64, "{}", copied.wire_bytes);
        let stat = |name: &str| copy.join(name).metadata().unwrap();
        assert_eq!(stat("first").ino(), stat("inner/second").ino());
        assert!(fs::read(copy.join("inner/second")).unwrap() == contents);
        for name in ["disk", "small-disk"] {
            assert!(stat(name).blocks() < 128, "{name}");
            assert!(fs::read(copy.join(name)).unwrap() == fs::read(share.path("tree").join(name)).unwrap());
        }
        let mut value = [0; 4];
        getxattr(copy.join("inner/tagged"), "user.tag", &mut value).unwrap();
        assert_eq!(&value, b"\0red");
        assert_eq!(share.cp(from, to).await.ok().progress.copied_files.get(), 0);
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_download_keeps_owners_and_an_upload_counts_what_it_loses() {
    let share = Share::new();
    share.write("share/tree/file", 1);
    symlink("file", share.path("share/tree/link")).unwrap();
    let names = ["", "file", "link"];
    names.iter().for_each(|name| lchown(share.path("share/tree").join(name), Some(1234), Some(99)).unwrap());
    chmod(share.path("share/tree/file"), 0o4755);
    let options = || Options { recursive: true, owners: true, ..Options::default() };

    let down = share.cp_with(&[":tree"], "tree", options()).await.ok();
    assert_eq!(down.progress.not_kept(), NotKept { set_id_bits: 1, ..NotKept::default() });
    let owner = |name| fs::symlink_metadata(share.path("tree").join(name)).map(|it| (it.uid(), it.gid())).unwrap();
    assert_eq!(names.map(owner), [(1234, 99); 3]);

    let up = share.cp_with(&["tree"], ":again", options()).await.ok();
    assert_eq!(up.progress.not_kept(), NotKept { owners: 3, ..NotKept::default() });
    assert_eq!(share.path("share/again/file").metadata().unwrap().uid(), 0);
}

#[tokio::test]
async fn checksum_finds_a_change_that_kept_the_size_and_the_time() {
    let share = Share::new();
    let files = [("tree/small", 9), ("tree/large", 2 * BLOCK), ("tree/sound", 5)];
    files.iter().for_each(|(name, size)| drop(share.write(name, *size)));
    share.cp("tree", ":tree").await.ok();
    for (name, size) in &files[..2] {
        let copy = File::options().write(true).open(share.path("share").join(name)).unwrap();
        let modified = copy.metadata().unwrap().modified().unwrap();
        copy.write_all_at(b"rot", *size as u64 - 3).unwrap();
        copy.set_modified(modified).unwrap();
    }
    assert_eq!(share.cp("tree", ":tree").await.ok().names.len(), 0);
    let options = Options { recursive: true, checksum: true, ..Options::default() };
    assert_eq!(share.cp_with(&["tree"], ":tree", options).await.ok().names.len(), 2);
    for (name, _) in files {
        assert!(fs::read(share.path(name)).unwrap() == fs::read(share.path("share").join(name)).unwrap());
    }
}
