//! What `doctor` has found.

use std::io::{self, Write, stdout};

use serde::{Deserialize, Serialize};

use plait_core::text::printable;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub skipped: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    /// A fixed word, for scripts.
    pub check: String,
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It stops traffic, or a path or channel that the file asks for.
    Fault,
    /// It costs speed, or will become a fault.
    #[serde(other)]
    Warning,
}

impl Diagnosis {
    pub fn add(&mut self, severity: Severity, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding { check: check.into(), severity, cause: cause.into(), fix: fix.into() });
    }

    pub fn fault(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Fault, check, cause, fix);
    }

    pub fn warn(&mut self, check: &'static str, cause: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Warning, check, cause, fix);
    }

    pub fn skip(&mut self, what: String) {
        if !self.skipped.contains(&what) {
            self.skipped.push(what);
        }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    pub fn print(&self) -> io::Result<()> {
        let mut out = stdout().lock();
        for Finding { severity, cause, fix, .. } in &self.findings {
            let label = if *severity == Severity::Fault { "FAULT" } else { "warning" };
            let cause: Vec<_> = cause.lines().map(printable).collect();
            writeln!(out, "{label:8} {}\n{:8} {}\n", cause.join("\n         "), "  fix", printable(fix))?;
        }
        self.skipped.iter().try_for_each(|what| writeln!(out, "Not checked: {what}."))?;
        match (self.count(Severity::Fault), self.count(Severity::Warning)) {
            (0, 0) => writeln!(out, "Nothing is wrong."),
            (faults, warnings) => writeln!(out, "Faults: {faults}. Warnings: {warnings}."),
        }
    }
}
