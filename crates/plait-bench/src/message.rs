//! What every layer may tell the user: a result, a usage error, or why a case is skipped.

use std::io::Write;

use anyhow::Result;

/// A fault of the command line or the plan: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// Why a case cannot run here. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(Skip(reason.into()).into())
}

/// Prints a result. A reader that has gone, such as `head`, is no fault; a plan's text cannot steer the terminal.
pub fn say(text: &str) {
    _ = writeln!(std::io::stdout(), "{}", text.replace(|c: char| c.is_control() && !"\n\t".contains(c), ""));
}
