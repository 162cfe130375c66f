//! The package's folders and its user, in a mount namespace: root runs the commands, and the site cannot write its file.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    process::Command,
};

use anyhow::Result;
use plait_lab::{Host, Process, Signal, eventually};
use tempfile::TempDir;

use crate::PLAIT;

const SERVICE: u32 = 990;

struct Machine {
    host: Host,
    root: TempDir,
}

impl Machine {
    fn new() -> Result<Self> {
        let root = tempfile::tempdir()?;
        for folder in ["etc", "lib", "run", "run/plait"].map(|name| root.path().join(name)) {
            fs::create_dir(&folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        chown(root.path().join("run/plait"), Some(SERVICE), Some(SERVICE))?;
        fs::write(root.path().join("etc/passwd"), format!("root:x:0:0:::\nplait:x:{SERVICE}:{SERVICE}:::\n"))?;
        fs::write(root.path().join("run/program"), "")?;
        Ok(Self { host: Host::new("cloud")?, root })
    }

    fn shell(&self, script: &str) -> Command {
        let mounts = r#"mount --bind "$1" "$0/run/program"; mount --rbind "$0/run" /run
            mount --bind "$0/lib" /var/lib; mount --bind "$0/etc" /etc"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &format!("{mounts}; {script}")]).arg(self.root.path()).arg(PLAIT);
        command
    }

    fn plait(&self, arguments: &str) -> Result<String> {
        self.host.run(self.shell(&format!("/run/program {arguments}")))
    }

    fn up(&self) -> Result<Process> {
        let user = format!("setpriv --reuid {SERVICE} --regid {SERVICE} --clear-groups");
        let daemon = self.host.spawn(self.shell(&format!("exec {user} /run/program --system up")))?;
        eventually("it answers", || Ok(self.plait("status").is_ok()))?;
        Ok(daemon)
    }

    fn is_back(&self) -> Result<bool> {
        let status: serde_json::Value = serde_json::from_str(&self.plait("status --json")?)?;
        Ok(status["peers"][0]["channels"][2]["priority"] == 5
            && status["warnings"].to_string().contains("not confirmed"))
    }
}

#[test]
#[ignore = "needs root, unshare and setpriv"]
fn the_service_runs_a_restored_site_and_stays_on_the_good_file_that_it_cannot_write() -> Result<()> {
    let (machine, cloud) = (Machine::new()?, crate::authority("")?);
    cloud.run("invite office")?;
    machine.host.run_with_input(machine.shell("/run/program restore -"), &cloud.run("backup -o -")?)?;
    let daemon = machine.up()?;
    machine.host.run(machine.shell("sed -i 's/^priority = 5/priority = 3/' /etc/plait/plait.toml"))?;
    machine.plait("reload --revert-after 1s")?;
    eventually("it is back", || machine.is_back())?;
    daemon.stop(Signal::KILL)?;
    let _daemon = machine.up()?;
    assert!(machine.is_back()?);
    for command in ["reload", "set data weight=2"] {
        assert!(format!("{:#}", machine.plait(command).unwrap_err()).contains("cp /var/lib/plait/plait.toml.good"));
    }
    machine.plait("revoke office")?;

    machine.host.run(machine.shell("cp /var/lib/plait/plait.toml.good /etc/plait/plait.toml"))?;
    machine.plait("reload")?;
    assert!(!machine.plait("status")?.contains("confirmed"));
    assert!(fs::read_to_string(machine.root.path().join("lib/plait/plait.toml.rejected"))?.contains("priority = 3"));
    let events = machine.plait("events")?;
    let counts = ["restored  ", "reverted  ", "revoked  ", "priority: 3 -> 5"].map(|kind| events.matches(kind).count());
    assert_eq!(counts, [1; 4], "{events}");
    Ok(())
}
