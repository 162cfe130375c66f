//! How a failed command ends: status 2 if the user can mend it in the command or the file, and 1 otherwise.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use crate::{api, log::Log};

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

/// Gives status 2 to the errors that the user can mend in the command or the file.
pub fn classify(error: anyhow::Error) -> anyhow::Error {
    use plait_pki::Error::{Conflict, Io, MemberLacksFeatures, Name, NotAuthority, NotEnrolled, UnfitCa};
    match (error.downcast_ref(), error.downcast_ref()) {
        (
            Some(Conflict(_) | MemberLacksFeatures { .. } | Name(_) | NotAuthority(_) | NotEnrolled(_) | UnfitCa(_)),
            _,
        )
        | (_, Some(api::Error::BadConfig(_))) => usage(error),
        (Some(Io { cause, .. }), _) if cause.kind() == io::ErrorKind::PermissionDenied => {
            anyhow::anyhow!("{error:#}; run this as the user who owns the site, or as root")
        }
        _ => error,
    }
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    // A reader that has had enough, such as `head`, needs no message.
    let unread = error.chain().count() == 1
        && error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if !unread && !error.is::<Reported>() {
        _ = Log.write(format!("plait: {error:#}\n").as_bytes());
    }
    ExitCode::from(if error.is::<Usage>() || error.chain().any(|cause| cause.is::<Usage>()) { 2 } else { 1 })
}

#[cfg(test)]
mod tests {
    use plait_core::api::Features;

    use super::*;

    #[test]
    fn a_change_that_a_member_could_not_obey_is_bad_configuration() {
        let (site, missing) = ("office".parse().unwrap(), Features(["teleport".to_owned()].into()));
        assert!(classify(plait_pki::Error::MemberLacksFeatures { site, missing }.into()).is::<Usage>());
    }
}
