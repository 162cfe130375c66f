//! `plait doctor`. It reads this host and asks the running site, or has a member do so; it changes nothing.

mod diagnosis;
pub mod firewall;
mod host;
mod site;
mod tool;
mod traffic;

use std::io;
use std::time::SystemTime;

use plait_core::policy::table::Table;

use self::diagnosis::{Diagnosis, Severity};
use crate::api::{self, Client, Status, Topic};
use crate::config::Config;
use crate::daemon::settings;
use crate::failure::Reported;
use crate::folder::Folder;
use crate::{secrets, show, trial};

#[derive(clap::Args)]
pub struct Doctor {
    /// On the authority: have this member examine itself
    #[arg(long)]
    site: Option<String>,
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

/// The running site's examination of itself, for the authority. It blocks.
pub fn for_authority(folder: &Folder, status: Status) -> impl serde::Serialize + use<> {
    let mut diagnosis = examine(folder, Ok(status));
    for finding in &mut diagnosis.findings {
        finding.cause = secrets::summary(&finding.cause);
    }
    diagnosis
        .skip("what only root may read there, such as iptables-legacy's rules, or the service's sandbox hides".into());
    diagnosis
}

impl Doctor {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let client = Client::new(folder.socket());
        let mut diagnosis = match folder.other_site(self.site.as_deref()) {
            Some(site) => client.inspect(site, Topic::Doctor)?.unwrap_or_else(|why| unanswered(site, why)),
            None => examine(folder, client.status()),
        };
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

fn unanswered(site: &str, why: String) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    diagnosis.fault("peer", why, format!("`plait doctor` shows this end of the link; else run it on {site}"));
    diagnosis.skip(format!("everything on {site}"));
    diagnosis
}

fn examine(folder: &Folder, status: Result<Status, api::Error>) -> Diagnosis {
    let (mut diagnosis, now) = (Diagnosis::default(), SystemTime::now());
    let credentials = folder.store().load().inspect_err(|error| {
        let fix = match error {
            plait_pki::Error::NotEnrolled(_) => "if the site lives in another folder, name that with --dir",
            plait_pki::Error::Io { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied => "run this as root",
            _ => "restore the folder from a backup, or enrol again with `plait invite --replace` and `plait join`",
        };
        diagnosis.fault("keys", error.to_string(), fix);
    });
    let config = trial::source(folder).and_then(|source| match &credentials {
        Ok(credentials) => source.vetted_for(credentials).map(|config| settings::in_force(config, credentials)),
        Err(_) => source.config(),
    });
    let config =
        config.inspect_err(|error| diagnosis.fault("file", error.to_string(), "edit it, then run `plait reload`"));
    let status = status.inspect_err(|error| match error {
        api::Error::NotRunning => {
            diagnosis.fault("running", "the site is not running", "systemctl start plait, or plait up")
        }
        other => diagnosis.fault("running", other.to_string(), "run this as root; if that fails too, restart the site"),
    });
    if let Ok(credentials) = &credentials {
        site::certificates(&mut diagnosis, credentials, now);
    }
    // A running site answers for itself: it may have other rights than this command.
    if status.is_err()
        && let Err(error @ plait_pki::Error::CaKey(_)) = folder.store().authority().check_keys(now)
    {
        diagnosis.fault("ca_key", error.to_string(), site::REACH_TOKEN);
    }
    if let (Ok(config), Ok(credentials)) = (&config, &credentials) {
        for idle in config.idle_selectors(credentials) {
            diagnosis.warn("access", idle, "correct the rule, or give a site that tag with `plait tag add`");
        }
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
