use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use plait_acme::{Folder, State, Store};

use crate::{client, settings};

/// Frozen: every later release must read it. Its keys guard nothing.
const SAMPLE: &str = include_str!("samples/acme-v1.json");
const DIRECTORY: &str = "https://ca.test/directory";

fn holding(contents: &str) -> (tempfile::TempDir, Folder) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("acme.json"), contents).unwrap();
    let store = Folder(folder.path().into());
    (folder, store)
}

#[tokio::test]
async fn the_first_version_is_served_with_no_order_and_written_back_as_it_was() {
    let (folder, store) = holding(SAMPLE);
    let client = client(store.clone());
    let managed = client.certificate(&settings(DIRECTORY, &["b.test", "a.test"]), Some(Vec::new())).unwrap();
    client.run([&managed]);
    let report = managed.report();
    assert!(report.expires == Some(4_952_325_213) && report.next_order > 3_000_000_000, "{report:?}");
    store.save(&State::default()).unwrap();
    assert_eq!(fs::read_to_string(folder.path().join("acme.json")).unwrap(), SAMPLE);
}

#[tokio::test]
async fn a_certificate_for_other_names_or_another_ca_only_stands_in() {
    let (_folder, store) = holding(SAMPLE);
    let client = client(store);
    for (directory, names, is_served) in [
        (DIRECTORY, &["a.test", "b.test", "c.test"][..], true),
        (DIRECTORY, &["a.test"], true),
        ("https://other.test/directory", &["a.test", "b.test"], true),
        (DIRECTORY, &["c.test"], false),
    ] {
        let managed = client.certificate(&settings(directory, names), Some(Vec::new())).unwrap();
        client.run([&managed]);
        assert_eq!((managed.key().is_some(), managed.report().next_order), (is_served, 0), "{names:?}");
    }
}

#[test]
fn the_file_and_its_folder_are_private() {
    let parent = tempfile::tempdir().unwrap();
    let store = Folder(parent.path().join("new"));
    store.save(&State::read(SAMPLE.as_bytes()).unwrap()).unwrap();
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().mode() & 0o777;
    let files: Vec<_> = fs::read_dir(&store.0).unwrap().map(|file| mode(&file.unwrap().path())).collect();
    assert_eq!((mode(&store.0), files), (0o700, vec![0o600; 2]));
}

#[test]
fn a_damaged_file_is_replaced_and_a_later_versions_is_left_alone() {
    let sample = State::read(SAMPLE.as_bytes()).unwrap();
    let (_folder, store) = holding(&SAMPLE[..200]);
    assert!(store.load().unwrap() == State::default() && store.save(&sample).unwrap() == sample);

    let later = SAMPLE.replace("\"version\": 1", "\"version\": 2");
    let (folder, store) = holding(&later);
    assert!(store.load().err().unwrap().to_string().contains("version 2") && store.save(&sample).is_err());
    assert_eq!(fs::read_to_string(folder.path().join("acme.json")).unwrap(), later);
}

#[test]
fn a_link_is_not_followed() {
    let ((other, _), folder) = (holding(SAMPLE), tempfile::tempdir().unwrap());
    symlink(other.path().join("acme.json"), folder.path().join("acme.json")).unwrap();
    let store = Folder(folder.path().into());
    assert!(store.load().is_err() && store.save(&State::default()).is_err());
}
