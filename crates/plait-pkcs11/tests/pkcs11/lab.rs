//! A SoftHSM token in a folder of its own.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use plait_pkcs11::{Error, Key, Uri};
use tempfile::TempDir;

pub const PIN: &str = "hunter2";
pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
const MODULE: &str = "/usr/lib/softhsm/libsofthsm2.so";

pub struct Lab {
    folder: TempDir,
    pub launches: Arc<AtomicUsize>,
}

/// The tests run their own program as the helper, with this test alone.
#[test]
fn serving_needs_a_launch() {
    assert_eq!(plait_pkcs11::serve().is_ok(), env::var_os("PLAIT_PKCS11_URI").is_some());
}

impl Lab {
    pub fn new() -> Self {
        let lab = Self { folder: TempDir::new().unwrap(), launches: Arc::default() };
        fs::create_dir(lab.path("tokens")).unwrap();
        fs::write(lab.path("conf"), format!("directories.tokendir = {}\n", lab.path("tokens").display())).unwrap();
        fs::write(lab.path("pin"), format!("{PIN}\n")).unwrap();
        lab.add_token("lab");
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn run(&self, line: &str) -> String {
        let words: Vec<_> = line.split(' ').collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.folder).env("SOFTHSM2_CONF", self.path("conf"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn add_token(&self, label: &str) {
        self.run(&format!("softhsm2-util --init-token --free --label {label} --pin {PIN} --so-pin 5678"));
    }

    /// Returns its certificate. The token gets no public object.
    pub fn add_key(&self, label: &str, id: &str, kind: &str) -> Vec<u8> {
        self.run(&format!(
            "openssl req -x509 -nodes -subj /CN=a -newkey {kind} -keyout key -outform der -out {label}.der"
        ));
        self.run(&format!(
            "softhsm2-util --import key --token lab --label {label} --id {id} --pin {PIN} --no-public-key"
        ));
        fs::read(self.path(&format!("{label}.der"))).unwrap()
    }

    pub fn key(&self, path: &str, certificate: &[u8]) -> Key {
        let pin = self.path("pin");
        self.key_at(&format!("pkcs11:{path}?module-path={MODULE}&pin-source=file:{}", pin.display()), certificate)
    }

    pub fn key_at(&self, uri: &str, certificate: &[u8]) -> Key {
        let (conf, launches) = (self.path("conf"), self.launches.clone());
        let launch = move |uri: &Uri| {
            launches.fetch_add(1, Ordering::Relaxed);
            let mut command = Command::new(env::current_exe()?);
            command.args(["--exact", "lab::serving_needs_a_launch"]).env("SOFTHSM2_CONF", &conf);
            plait_pkcs11::launch_as(command, uri)
        };
        Key::new(uri.parse().unwrap(), certificate, launch).unwrap()
    }

    /// The processes that serve this lab's keys.
    pub fn helpers(&self) -> Vec<i32> {
        let conf = self.path("conf").display().to_string();
        let is_ours = |id: &i32| {
            fs::read(format!("/proc/{id}/environ")).is_ok_and(|all| String::from_utf8_lossy(&all).contains(&conf))
        };
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let children: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
        children.split_whitespace().flat_map(str::parse).filter(is_ours).collect()
    }
}

/// A failure stands for a while before the token is asked again.
pub fn recovers(key: &Key) -> Result<(), Error> {
    eventually(|| key.check().is_ok());
    key.check()
}

pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    (0..600).any(|_| {
        holds() || {
            thread::sleep(Duration::from_millis(100));
            false
        }
    })
}
