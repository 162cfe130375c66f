//! `plait doctor`. It reads this host and asks the running site; it sends no packet and changes nothing.

mod diagnosis;
mod firewall;
mod host;
mod site;
mod tool;

use std::io;
use std::time::SystemTime;

use plait_core::policy::table::Table;

use self::diagnosis::{Diagnosis, Severity};
use crate::api::{self, Client};
use crate::config::Config;
use crate::failure::Reported;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What on this host would stop traffic, for `up` to log. Reading the firewall needs the capabilities that `up` drops.
pub fn warnings(config: &Config) -> Vec<String> {
    let mut diagnosis = Diagnosis::default();
    host::blockers(&mut diagnosis, config, None);
    let faults = diagnosis.findings.iter().filter(|finding| finding.severity == Severity::Fault);
    faults.map(|finding| format!("{}; to mend it: {}", finding.cause, finding.fix)).collect()
}

impl Doctor {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let mut diagnosis = examine(folder);
        diagnosis.findings.sort_by_key(|finding| finding.severity);
        let healthy = diagnosis.count(Severity::Fault) == 0;
        if self.json {
            show::json(
                &serde_json::json!({"healthy": healthy, "findings": diagnosis.findings, "skipped": diagnosis.skipped}),
            )?;
        } else {
            diagnosis.print()?;
        }
        if healthy { Ok(()) } else { Err(Reported.into()) }
    }
}

fn examine(folder: &Folder) -> Diagnosis {
    let (mut diagnosis, now) = (Diagnosis::default(), SystemTime::now());
    let credentials = folder.store().load().inspect_err(|error| {
        let fix = match error {
            plait_pki::Error::NotEnrolled(_) => "if the site lives in another folder, name that with --dir",
            plait_pki::Error::Io { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied => "run this as root",
            _ => "restore the folder from a backup, or enrol again with `plait invite --replace` and `plait join`",
        };
        diagnosis.fault("keys", error.to_string(), fix);
    });
    let config = match &credentials {
        Ok(credentials) => Config::load_for(&folder.file(), credentials),
        Err(_) => Config::load(&folder.file()),
    };
    let config =
        config.inspect_err(|error| diagnosis.fault("file", error.to_string(), "edit it, then run `plait reload`"));
    let status = Client::new(folder.socket()).status().inspect_err(|error| match error {
        api::Error::NotRunning => {
            diagnosis.fault("running", "the site is not running", "systemctl start plait, or plait up")
        }
        other => diagnosis.fault("running", other.to_string(), "run this as root; if that fails too, restart the site"),
    });
    if let Ok(credentials) = &credentials {
        site::certificates(&mut diagnosis, credentials, now);
    }
    if let Ok(config) = &config {
        host::blockers(&mut diagnosis, config, status.as_ref().ok());
        host::counters(&mut diagnosis);
        for dead in config.table.iter().flat_map(Table::shadowed) {
            let fix = format!("plait set {} --before {}", dead.channel.name, dead.by);
            diagnosis.warn("channel", dead.to_string(), fix);
        }
    }
    if let Ok(status) = &status {
        let members = folder.store().authority().members(now).unwrap_or_default();
        site::running(&mut diagnosis, status, config.as_ref().ok(), &members);
    }
    diagnosis
}
