//! `plait doctor`. It reads this host and asks the running site; it sends no packet and changes nothing.

mod firewall;
mod host;
mod site;

use std::io::{self, Write, stdout};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use serde::Serialize;

use crate::config::Config;
use crate::daemon::api::{self, Client};
use crate::failure::Reported;
use crate::folder::Folder;
use crate::show;

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
    /// What could not be checked, and why.
    skipped: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Finding {
    /// A fixed word, for scripts.
    check: &'static str,
    severity: Severity,
    cause: String,
    fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// It stops traffic, or a path or channel that the file asks for.
    Fault,
    /// It costs speed, or will become a fault.
    Warning,
}

/// What on this host would stop traffic, for `up` to log. Reading the firewall needs the capabilities that `up` drops.
pub fn warnings(config: &Config) -> Vec<String> {
    let mut report = Report::default();
    host::obstacles(&mut report, config, None);
    let faults = report.findings.iter().filter(|finding| finding.severity == Severity::Fault);
    faults.map(|finding| format!("{}; to mend it: {}", finding.cause, finding.fix)).collect()
}

impl Doctor {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let mut report = examine(folder);
        report.findings.sort_by_key(|finding| finding.severity);
        let healthy = report.count(Severity::Fault) == 0;
        if self.json {
            show::json(
                &serde_json::json!({"healthy": healthy, "findings": report.findings, "skipped": report.skipped}),
            )?;
        } else {
            report.print()?;
        }
        if healthy { Ok(()) } else { Err(Reported.into()) }
    }
}

fn examine(folder: &Folder) -> Report {
    let (mut report, now) = (Report::default(), SystemTime::now());
    let credentials = folder.store().load().inspect_err(|error| {
        let fix = match error {
            plait_pki::Error::NotEnrolled(_) => "if the site lives in another folder, name that with --dir",
            plait_pki::Error::Io { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied => "run this as root",
            _ => "restore the folder from a backup, or enrol again with `plait invite --replace` and `plait join`",
        };
        report.fault("keys", error.to_string(), fix);
    });
    let config = match &credentials {
        Ok(credentials) => Config::load_for(&folder.file(), credentials),
        Err(_) => Config::load(&folder.file()),
    };
    let config =
        config.inspect_err(|error| report.fault("file", error.to_string(), "edit it, then run `plait reload`"));
    let status = Client::new(folder.socket()).status().inspect_err(|error| match error {
        api::Error::NotRunning => {
            report.fault("running", "the site is not running", "systemctl start plait, or plait up")
        }
        other => report.fault("running", other.to_string(), "run this as root; if that fails too, restart the site"),
    });
    if let Ok(credentials) = &credentials {
        site::certificates(&mut report, credentials, now);
    }
    if let Ok(config) = &config {
        host::obstacles(&mut report, config, status.as_ref().ok());
        host::counters(&mut report);
    }
    if let Ok(status) = &status {
        let members = folder.store().authority().members(now).unwrap_or_default();
        site::running(&mut report, status, config.as_ref().ok(), &members);
    }
    report
}

impl Report {
    fn add(&mut self, severity: Severity, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding { check, severity, cause: cause.into(), fix: fix.into() });
    }

    fn fault(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Fault, check, cause, fix);
    }

    fn warn(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Warning, check, cause, fix);
    }

    fn skip(&mut self, what: String) {
        if !self.skipped.contains(&what) {
            self.skipped.push(what);
        }
    }

    fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    fn print(&self) -> io::Result<()> {
        let mut out = stdout().lock();
        for Finding { severity, cause, fix, .. } in &self.findings {
            let label = if *severity == Severity::Fault { "FAULT" } else { "warning" };
            let cause: Vec<_> = cause.lines().map(show::plain).collect();
            writeln!(out, "{label:8} {}\n{:8} {}\n", cause.join("\n         "), "  fix", show::plain(fix))?;
        }
        self.skipped.iter().try_for_each(|what| writeln!(out, "Not checked: {what}."))?;
        match (self.count(Severity::Fault), self.count(Severity::Warning)) {
            (0, 0) => writeln!(out, "Nothing is wrong."),
            (faults, warnings) => writeln!(out, "Faults: {faults}. Warnings: {warnings}."),
        }
    }
}

/// What one of the system's tools prints. A tool that is missing gives [`io::ErrorKind::NotFound`].
fn ask(program: &str, arguments: &[&str]) -> io::Result<String> {
    // Most of them live in sbin, which an ordinary user's PATH leaves out.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or("/usr/bin:/bin".into()));
    let output =
        Command::new(program).args(arguments).env("PATH", path).env("LC_ALL", "C").stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(complaint.lines().next().unwrap_or("it failed")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
