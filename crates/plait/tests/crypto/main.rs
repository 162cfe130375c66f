//! `keygen`, `seal`, `open` and `engine`, as users run them.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;

use serde_json::Value;
use tempfile::TempDir;

/// A folder with `key`, `plain` and `sealed` in it.
struct Folder {
    root: TempDir,
    plain: Vec<u8>,
}

impl Folder {
    fn new() -> Self {
        let mut plain = vec![0; 1_300_000];
        fastrand::Rng::with_seed(1).fill(&mut plain);
        let folder = Self { root: TempDir::new().unwrap(), plain };
        fs::write(folder.path("plain"), &folder.plain).unwrap();
        folder.run("keygen -o key");
        folder.run("seal --key key plain -o sealed");
        folder
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plait"));
        command.args(line.split(' ')).current_dir(&self.root).env("PLAIT_DIR", self.path("site"));
        command
    }

    /// Standard output, of a command that succeeds and says nothing else.
    fn run(&self, line: &str) -> Vec<u8> {
        let done = self.command(line).output().unwrap();
        assert!(done.status.success() && done.stderr.is_empty(), "{line}: {}", String::from_utf8_lossy(&done.stderr));
        done.stdout
    }

    /// Runs a command that fails with `status` and `message`, and changes no file.
    fn refuses(&self, line: &str, status: i32, message: &str) {
        let before = self.contents();
        let done = self.command(line).output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        assert!(done.status.code() == Some(status) && said.contains(message), "{line}: {}: {said}", done.status);
        assert!(self.contents() == before, "{line} changed the folder");
    }

    fn contents(&self) -> Vec<(PathBuf, Option<Vec<u8>>)> {
        let paths = fs::read_dir(&self.root).unwrap().map(|entry| entry.unwrap().path());
        let mut contents: Vec<_> = paths.map(|path| (path.clone(), fs::read(path).ok())).collect();
        contents.sort();
        contents
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }
}

#[test]
fn a_file_comes_back_under_each_cipher_and_only_its_owner_can_read_it() {
    let folder = Folder::new();
    for bits in [128, 192, 256] {
        folder.run(&format!("keygen -o {bits}.key --cipher AES-{bits}-GCM"));
        let line = String::from_utf8(folder.read(&format!("{bits}.key"))).unwrap();
        assert!(line.starts_with(&format!("aes-{bits}-gcm:")) && line.len() == 13 + bits / 4);
        folder.run(&format!("seal --key {bits}.key --backend ring --workers 3 plain -o sealed"));
        folder.run(&format!("open --key {bits}.key --backend aws-lc sealed -o {bits}"));
        assert!(folder.read(&bits.to_string()) == folder.plain);
        assert_eq!([folder.mode(&format!("{bits}.key")), folder.mode(&bits.to_string())], [0o600; 2]);
    }
}

#[test]
fn seal_pipes_into_open() {
    let folder = Folder::new();
    let plain = File::open(folder.path("plain")).unwrap();
    let mut seal = folder.command("seal --key key - -o -").stdin(plain).stdout(Stdio::piped()).spawn().unwrap();
    let opened = folder.command("open --key key - -o -").stdin(seal.stdout.take().unwrap()).output().unwrap();
    assert!(seal.wait().unwrap().success() && opened.status.success() && opened.stdout == folder.plain);
}

#[test]
fn a_wrong_key_and_a_damaged_file_are_told_apart_and_leave_nothing() {
    let folder = Folder::new();
    folder.run("keygen -o other");
    fs::write(folder.path("cut"), &folder.read("sealed")[..1_000_000]).unwrap();
    for output in ["new", "plain"] {
        folder.refuses(&format!("open --key other sealed -o {output}"), 1, "cannot open sealed: wrong key");
        folder.refuses(&format!("open --key key cut -o {output}"), 1, "cannot open cut: the file is damaged");
    }
}

#[test]
#[ignore = "needs a temporary folder with O_TMPFILE"]
fn a_killed_open_leaves_nothing() {
    let folder = Folder::new();
    let before = folder.contents();
    let mut open = folder.command("open --key key - -o new").stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so it is at work; and the pipe stays open, so it cannot finish.
    open.stdin.as_ref().unwrap().write_all(&folder.read("sealed")).unwrap();
    open.kill().unwrap();
    open.wait().unwrap();
    assert!(folder.contents() == before);
}

#[test]
fn no_command_overwrites_a_key() {
    let folder = Folder::new();
    folder.run("keygen -o other");
    symlink("nowhere", folder.path("link")).unwrap();
    folder.refuses("keygen -o key", 2, "key exists already");
    folder.refuses("keygen -o link", 2, "link exists already");
    folder.refuses("seal --key key plain -o key", 2, "key is a key");
    folder.refuses("open --key key sealed -o other", 2, "other is a key");
}

#[test]
fn a_key_opens_its_files_and_is_kept_however_it_was_saved() {
    let folder = Folder::new();
    let line = String::from_utf8(folder.read("key")).unwrap();
    let windows = format!("\u{feff}{}", line.replace('\n', "\r\n"));
    let utf16 = [u16::to_le_bytes, u16::to_be_bytes].map(|order| windows.encode_utf16().flat_map(order).collect());
    let spaced = format!("\n \u{a0}{}\n\t{} \n\n", line[..40].replace(':', " : "), &line[40..]);
    for saved in [windows.clone(), spaced, line.to_uppercase()].map(String::into_bytes).into_iter().chain(utf16) {
        fs::write(folder.path("key"), saved).unwrap();
        assert!(folder.run("open --key key sealed -o -") == folder.plain);
        folder.refuses("seal --key key plain -o key", 2, "key is a key");
    }
    let unmarked_utf16 = line.chars().flat_map(|letter| [letter, '\0']).collect();
    for damaged in [line[..70].to_owned(), format!("# For the backups\n\"{}\"", line.trim()), unmarked_utf16] {
        fs::write(folder.path("damaged"), damaged).unwrap();
        folder.refuses("seal --key damaged plain -o new", 2, "damaged is not a key");
        folder.refuses("seal --key key plain -o damaged", 2, "damaged is a key");
    }
    for line in ["seal --key key plain -o -", "keygen -o -"] {
        let (before, end) = (folder.read("key"), File::options().append(true).open(folder.path("key")).unwrap());
        assert_eq!(folder.command(line).stdout(end).output().unwrap().status.code(), Some(2));
        assert_eq!(folder.read("key"), before);
    }
}

#[test]
fn a_file_that_shrinks_meanwhile_fails_with_the_cause() {
    let folder = Folder::new();
    // More than a pipe holds, so that `seal` cannot finish before its output is read.
    fs::write(folder.path("plain"), folder.plain.repeat(4)).unwrap();
    let mut command = folder.command("seal --key key plain -o -");
    let mut seal = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    seal.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fs::write(folder.path("plain"), "").unwrap();
    let done = seal.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    assert!(done.status.code() == Some(1) && said.contains("plain: it shrank from 5200000 to 0 bytes"), "{said}");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs cc and libipsec-mb1"]
fn ipsec_mb_is_found_under_either_soname_and_an_unknown_major_is_refused() {
    let folder = Folder::new();
    // A library that gives its own version, and takes all else from the installed one.
    let library = |soname: &str, version: &str, linked: &[&str]| {
        fs::write(folder.path("shim.c"), format!("unsigned imb_get_version(void) {{ return {version}; }}")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "shim.c", "-o", soname]).args(linked).current_dir(&folder.root);
        assert!(cc.status().unwrap().success());
    };
    let engine = || {
        let mut command = folder.command("engine --json --backend ipsec-mb --cipher aes-128-gcm --size 64");
        let done = command.env("LD_LIBRARY_PATH", folder.root.path()).output().unwrap();
        (done.status.code(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    };
    library("libIPSec_MB.so.2", "0x020001", &["-Wl,--no-as-needed", "-l:libIPSec_MB.so.1"]);
    let (status, said) = engine();
    assert!(status == Some(0) && said.contains("\"2.0.1\""), "{said}");
    for soname in ["libIPSec_MB.so.1", "libIPSec_MB.so.2"] {
        library(soname, "0x030000", &[]);
    }
    let (status, said) = engine();
    assert!(status == Some(2) && said.contains("it is version 3.0.0"), "{said}");
}

#[test]
fn bad_arguments_are_named() {
    let folder = Folder::new();
    fs::create_dir(folder.path("folder")).unwrap();
    for (line, status, message) in [
        ("keygen -o new --cipher chacha20-poly1305", 2, "does not seal files"),
        ("keygen -o missing/new", 1, "cannot write missing/new"),
        ("seal --key missing plain -o new", 2, "cannot read the key missing"),
        ("seal --key plain plain -o new", 2, "plain is not a key"),
        ("seal --key - - -o new", 2, "both"),
        ("seal --key key missing -o new", 1, "cannot read missing"),
        ("seal --key key folder -o new", 1, "cannot read folder"),
        ("seal --key key plain -o folder", 1, "cannot write folder"),
        ("seal --key key plain -o new/", 1, "cannot write new/"),
        ("seal --key key plain -o /dev/full", 1, "No space left"),
        ("seal --key key plain -o new --workers 0", 2, "--workers"),
        ("seal --key key plain -o new --backend fastest", 2, "unknown back end \"fastest\""),
        ("engine --provider no-such-card", 2, "no-such-card"),
        ("engine --size 0", 2, "--size"),
    ] {
        folder.refuses(line, status, message);
    }
}

#[test]
fn a_file_is_replaced_in_place_through_a_link_and_keeps_its_mode() {
    let folder = Folder::new();
    fs::set_permissions(folder.path("plain"), Permissions::from_mode(0o640)).unwrap();
    symlink("plain", folder.path("link")).unwrap();
    folder.run("seal --key key plain -o link");
    assert!(folder.read("plain") != folder.plain && folder.path("link").is_symlink());
    folder.run("open --key key plain -o plain");
    assert!(folder.read("plain") == folder.plain && folder.mode("plain") == 0o640);
}

#[test]
fn a_named_pipe_is_written_and_not_replaced() {
    let folder = Folder::new();
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.path("pipe"), rustix::fs::Mode::RWXU).unwrap();
    let pipe = folder.path("pipe");
    let reader = thread::spawn(move || fs::read(pipe).unwrap());
    folder.run("open --key key sealed -o pipe");
    assert!(fs::metadata(folder.path("pipe")).unwrap().file_type().is_fifo());
    assert!(reader.join().unwrap() == folder.plain);
}

#[test]
fn a_file_is_not_sealed_onto_its_own_end() {
    let folder = Folder::new();
    let end = File::options().append(true).open(folder.path("plain")).unwrap();
    let done = folder.command("seal --key key plain -o /dev/stdout").stdout(end).output().unwrap();
    assert!(done.status.code() == Some(2) && folder.read("plain") == folder.plain);
}

#[test]
fn the_sites_engine_settings_are_followed_unless_a_flag_or_a_mistake_says_otherwise() {
    let folder = Folder::new();
    let chosen = |flags: &str| {
        let report = folder.run(&format!("engine --json --cipher aes-128-gcm --size 64{flags}"));
        serde_json::from_slice::<Value>(&report).unwrap()["rows"][0]["chosen"].clone()
    };
    let site = "[site]\nname = \"office\"\ninterface = false\n";
    fs::create_dir(folder.path("site")).unwrap();
    fs::write(folder.path("site/plait.toml"), format!("{site}[engine]\nbackend = \"aws-lc\"\n")).unwrap();
    assert_eq!([chosen(""), chosen(" --backend ring")], ["aws-lc", "ring"]);

    fs::write(folder.path("site/plait.toml"), "[engine").unwrap();
    let done = folder.command("open --key key sealed -o -").output().unwrap();
    assert!(done.stdout == folder.plain && String::from_utf8_lossy(&done.stderr).contains("plait.toml:1"));
}

#[test]
fn engine_gives_a_row_for_each_cipher_and_size() {
    let folder = Folder::new();
    let report: Value = serde_json::from_slice(&folder.run("engine --json --size 64,1408")).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 10);
    for row in rows {
        for name in ["auto", "aws-lc", row["chosen"].as_str().unwrap()] {
            assert!(row["mb_per_s"][name].as_u64().unwrap() > 0, "{row}");
        }
    }
    let table = String::from_utf8(folder.run("engine --cipher aes-192-gcm --size 576 --backend ring")).unwrap();
    let row: Vec<_> = table.lines().find(|line| line.starts_with("aes-192")).unwrap().split_whitespace().collect();
    assert_eq!((row[1], row[4], row[row.len() - 1]), ("576", "-", "aws-lc"), "{table}");
}
