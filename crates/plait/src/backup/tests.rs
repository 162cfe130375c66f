use std::{fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use plait_pki::MemberState;
use tempfile::TempDir;

use super::{steps::Step, *};
use crate::{daemon::settings, failure::Usage};

/// An authority named cloud, with office invited and north revoked.
const SAMPLE: &str = include_str!("../../tests/samples/backup-1.txt");

fn sample() -> Backup {
    Backup::decode(SAMPLE.as_bytes()).unwrap()
}

fn empty() -> (TempDir, Folder) {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::single(dir.path());
    (dir, folder)
}

fn put(folder: &Folder, backup: &Backup, force: bool) -> Result<Restored> {
    restore(folder, backup, force, backup.created)
}

fn restored() -> (TempDir, Folder) {
    let (dir, folder) = empty();
    assert_eq!(put(&folder, &sample(), false).unwrap(), Restored::Now(None));
    (dir, folder)
}

fn another_site() -> (TempDir, Folder) {
    let (dir, folder) = empty();
    fs::write(folder.file(), "[site]\nname = 'other'\n[[channel]]\nname = 'data'").unwrap();
    let policy = crate::config::Config::load(&folder.file()).unwrap().policy();
    folder.store().init(&"other".parse().unwrap(), &policy, sample().created).unwrap();
    (dir, folder)
}

fn revoked(folder: &Folder) -> Vec<String> {
    let members = folder.store().authority().members(sample().created).unwrap().into_iter();
    members.filter(|member| member.state == MemberState::Revoked).map(|member| member.name.to_string()).collect()
}

fn refusal(outcome: Result<Restored>) -> String {
    outcome.unwrap_err().downcast::<Usage>().unwrap().0
}

#[test]
fn a_backup_of_format_1_is_restored_and_written_as_it_was() {
    let (_dir, folder) = restored();
    assert_eq!(settings::load(&folder).unwrap().peers.len(), 2);
    assert_eq!(revoked(&folder), ["north"]);
    assert_eq!(*sample().encode().unwrap(), SAMPLE);
    assert!(Backup::decode(format!("\u{feff}{}\n", SAMPLE.replace('\n', "\r\n")).as_bytes()).unwrap() == sample());
}

#[test]
fn a_bad_backup_is_refused_with_its_line_and_cause() {
    let lines: Vec<_> = SAMPLE.lines().collect();
    let with = |at: usize, line: &[&str]| [&lines[..at - 1], line, &lines[at..]].concat().join("\n");
    let (last, flipped) = (lines.len(), lines[4].replacen("LS0t", "LS1t", 1));
    let mut cases = vec![
        (String::new(), 1, "not a backup"),
        (with(1, &["plait-backup 2"]), 1, "later release"),
        (with(2, &["created yesterday"]), 2, "a time"),
        (with(5, &[&flipped]), 5, "damaged"),
        (with(5, &[]), last - 1, "checksum"),
        (with(5, &[lines[3]]), 5, "twice"),
        (with(last, &[]), last - 1, "cut short"),
        (format!("{SAMPLE}{}", lines[3]), last + 1, "after the end"),
    ];
    for path in ["pki/../x", "/etc/x", "pki//x", "pki/.", "pki", "state/trial.json", "state/../x", "pki/\u{1b}"] {
        cases.push((with(3, &[&format!("file {path} e3b0c442")]), 3, "not one inside"));
    }
    for (text, line, cause) in cases {
        let fault = Backup::decode(text.as_bytes()).err().unwrap();
        assert!(fault.line == line && fault.cause.contains(cause), "{fault}, and not {line}: {cause}");
    }
}

#[test]
fn no_mutation_is_taken_for_another_backup() {
    for seed in 0..1000 {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), SAMPLE.as_bytes().to_vec());
        for _ in 0..random.usize(1..4) {
            // Most of the structure is at the starts of lines.
            let starts: Vec<_> = (0..bytes.len()).filter(|at| *at == 0 || bytes[at - 1] == b'\n').collect();
            let at = (random.choice(starts).unwrap_or(0) + random.usize(..60)).min(bytes.len());
            let end = (at + [0, 1, 9, 999][random.usize(..4)]).min(bytes.len());
            let byte = [b' ', b'\n', b'/', b'.', random.u8(..)][random.usize(..5)];
            bytes.splice(at..end, vec![byte; random.usize(..3)]);
        }
        assert!(Backup::decode(&bytes).ok().is_none_or(|backup| backup == sample()), "seed {seed}");
    }
}

#[test]
fn a_backup_that_would_not_start_leaves_the_folder_as_it_was() {
    let (dir, folder) = another_site();
    for (path, cause) in [("plait.toml", "plait.toml:1:"), ("pki/keys/ca.key", "ca.key is damaged")] {
        let mut backup = sample();
        backup.files.insert(path.into(), b"?".to_vec().into());
        let said = refusal(put(&folder, &backup, true));
        assert!(said.contains(cause), "{said}");
        assert!(settings::load(&folder).unwrap().site.name == *"other" && !dir.path().join("restore.new").exists());
    }
}

#[test]
fn another_site_is_replaced_only_by_force_and_is_kept_through_a_repeat() {
    let (dir, folder) = another_site();
    assert!(refusal(put(&folder, &sample(), false)).contains("another site, other"));
    let replaced = dir.path().join("replaced");
    assert_eq!(put(&folder, &sample(), true).unwrap(), Restored::Now(Some(replaced.clone())));
    assert_eq!(
        [false, true].map(|force| put(&folder, &sample(), force).unwrap()),
        [Restored::Already, Restored::Already]
    );
    assert!(settings::load(&Folder::single(&replaced)).unwrap().site.name == *"other");
}

#[test]
fn a_later_backup_needs_no_force_and_every_file_is_made_anew() {
    let ((_dir, folder), (_other, primary)) = (restored(), restored());
    primary.store().authority().revoke("office", None, sample().created).unwrap();
    let key = || fs::metadata(folder.store().folder().join("keys/ca.key")).unwrap().ino();
    let (before, later) = (key(), Backup::of(&primary, SystemTime::now() + Duration::from_secs(60)).unwrap());
    put(&folder, &later, false).unwrap();
    assert!(revoked(&folder).len() == 2 && key() != before);
}

#[test]
fn revocations_and_guards_outlive_a_restore_even_of_a_damaged_store() {
    let network: ipnet::IpNet = "10.99.0.0/16".parse().unwrap();
    for (is_damaged, obstacle) in [(false, "changed since"), (true, "cannot be read")] {
        let ((_dir, folder), mut backup) = (restored(), sample());
        backup.created = SystemTime::now() - Duration::from_secs(60);
        folder.store().authority().revoke("office", None, SystemTime::now().max(sample().created)).unwrap();
        let (known, mut guarded) = (folder.store().load().unwrap().revocations(), Guarded::load(&folder));
        guarded.guards.adopt([network]);
        guarded.save(&folder).unwrap();
        if is_damaged {
            fs::write(folder.store().folder().join("members.json"), "{").unwrap();
        }
        assert!(refusal(put(&folder, &backup, false)).contains(obstacle));
        put(&folder, &backup, true).unwrap();
        assert!(folder.store().load().unwrap().revocations()[0].number() > known[0].number());
        assert!(!folder.store().accept_revocations(&known, backup.created).unwrap(), "the old list has no news");
        assert!(Guarded::load(&folder).guards.guarded().covers(network));
    }
}

/// Takes the first `count` steps of a restore, and says whether those were all.
fn interrupt(folder: &Folder, backup: &Backup, mut count: usize) -> bool {
    let mut take = |steps: Vec<Step>| {
        let (all, taken) = (steps.len(), steps.len().min(count));
        steps::run(steps.into_iter().take(taken)).unwrap();
        count -= taken;
        taken == all
    };
    let commit = || {
        // As `FileLock::save` does it, in one step.
        let draft = folder.state().join("plait.toml.draft");
        vec![Step::Create(draft.clone(), backup.text().to_vec().into()), Step::Rename(draft, folder.file())]
    };
    take(restore::unpack(folder, backup))
        && take(restore::prepare(folder, backup, true, backup.created).unwrap())
        && take(vec![Step::Rename(steps::draft(folder), steps::ready(folder))])
        && take(commit())
        && take(steps::remaining(folder))
}

#[test]
fn a_crash_at_any_step_leaves_the_old_site_or_the_new_and_can_be_repeated() {
    let (backup, mut names) = (sample(), Vec::new());
    for count in 0.. {
        let [(dir, folder), (_other, repeated)] = [another_site(), another_site()];
        let is_whole = interrupt(&folder, &backup, count);
        resume(&folder).unwrap();
        names.push(settings::load(&folder).unwrap().site.name.to_string());
        let old = if names[count] == "other" { dir.path() } else { &dir.path().join("replaced") };
        assert!(settings::load(&Folder::single(old)).unwrap().site.name == *"other", "step {count}");
        assert!(!steps::ready(&folder).exists() && !steps::draft(&folder).exists(), "step {count}");

        interrupt(&repeated, &backup, count);
        put(&repeated, &backup, true).unwrap();
        assert!(revoked(&repeated) == ["north"] && repeated.state().join(Path::new("init.json")).exists());
        if is_whole {
            break;
        }
    }
    names.dedup();
    assert_eq!(names, ["other", "cloud"]);
}
