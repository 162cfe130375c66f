//! How a failed command ends: status 2 if the user can mend it in the command or the file, and 1 otherwise.

use std::{fmt::Display, io, process::ExitCode};

/// Bad usage or bad configuration. Anywhere in an error's chain, it makes the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// A failure that the command's own output has already explained.
#[derive(Debug, thiserror::Error)]
#[error("failed")]
pub struct Reported;

/// An error that exits with status 2.
pub fn usage(message: impl Display) -> anyhow::Error {
    Usage(format!("{message:#}")).into()
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    // A reader that has had enough, such as `head`, needs no message.
    let unread = error.chain().count() == 1
        && error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if !unread && !error.is::<Reported>() {
        eprintln!("plait: {error:#}");
    }
    ExitCode::from(if error.is::<Usage>() || error.chain().any(|cause| cause.is::<Usage>()) { 2 } else { 1 })
}
