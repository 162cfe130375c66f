//! Making and changing a site.

mod change;
mod check;
mod init;
mod invite;
mod join;
mod members;
mod status;
mod template;

use std::io;

use crate::config::{Config, Source};
use crate::daemon::api::{self, Client};
use crate::failure::usage;
use crate::folder::Folder;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a network, with this site as its authority
    Init(init::Init),
    /// Admit a site, and print the token that it joins with
    Invite(invite::Invite),
    /// Enrol this site in a network
    Join(join::Join),
    /// Validate the file and the keys
    Check(check::Check),
    /// Show the peers, their paths and their channels
    Status(status::Status),
    /// Apply the file to the running site
    Reload,
    /// Change a channel for the whole network
    Set(change::Set),
    /// List the network's members
    Sites(members::Sites),
    /// Shut a site out, wholly or from one channel
    Revoke(members::Revoke),
}

impl Command {
    pub fn run(self, global: &crate::Global) -> anyhow::Result<()> {
        let folder = global.folder();
        let outcome = match self {
            Self::Init(init) => init.run(&folder?),
            Self::Invite(invite) => invite.run(&folder?),
            Self::Join(join) => join.run(&folder?),
            Self::Check(check) => check.run(folder),
            Self::Status(status) => status.run(&folder?),
            Self::Reload => change::reload(&folder?),
            Self::Set(set) => set.run(&folder?),
            Self::Sites(sites) => sites.run(&folder?),
            Self::Revoke(revoke) => revoke.run(&folder?),
        };
        outcome.map_err(blame)
    }
}

/// Gives status 2 to the errors that the user can mend in the command or the file.
pub fn blame(error: anyhow::Error) -> anyhow::Error {
    use plait_pki::Error::{Conflict, Io, Name, NotAuthority, NotEnrolled};
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Conflict(_) | Name(_) | NotAuthority(_) | NotEnrolled(_)), _) | (_, Some(api::Error::BadConfig(_))) => {
            usage(error)
        }
        (Some(Io { cause, .. }), _) if cause.kind() == io::ErrorKind::PermissionDenied => {
            anyhow::anyhow!("{error:#}; run this as the user who owns the site, or as root")
        }
        _ => error,
    }
}

/// The file of a site that must be the authority.
fn authority_config(folder: &Folder) -> anyhow::Result<(plait_pki::Credentials, Config)> {
    let credentials = authority_credentials(folder)?;
    let config = Config::load_for(&folder.file(), &credentials)?;
    Ok((credentials, config))
}

fn authority_credentials(folder: &Folder) -> Result<plait_pki::Credentials, plait_pki::Error> {
    let credentials = folder.store().load()?;
    if credentials.is_authority() {
        return Ok(credentials);
    }
    Err(plait_pki::Error::NotAuthority(credentials.authority().clone()))
}

/// What `init` and `join` find in the place of the file.
enum Present {
    Site(Box<Config>),
    /// Text to keep, such as `[[proxy]]` tables; usually none.
    Other(String),
}

impl Present {
    fn read(folder: &Folder) -> anyhow::Result<Self> {
        if !folder.file().exists() {
            return Ok(Self::Other(String::new()));
        }
        let source = Source::read(&folder.file())?;
        let blank = source.text().parse::<toml::Table>().is_ok_and(|table| table.is_empty());
        let config = if blank { None } else { source.contents()?.config };
        Ok(config.map_or_else(|| Self::Other(format!("{}\n", source.text())), |config| Self::Site(Box::new(config))))
    }
}

/// Has the running site apply the file, and says whether there is one.
fn apply(folder: &Folder) -> Result<bool, api::Error> {
    match Client::new(folder.socket()).reload() {
        Ok(reloaded) => {
            for key in reloaded.needs_restart {
                eprintln!("warning: {key} has changed, and takes effect when the site is restarted");
            }
            Ok(true)
        }
        Err(api::Error::NotRunning) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Has the running site, if there is one, act on a revocation.
fn enforce_revocations(folder: &Folder) -> anyhow::Result<()> {
    match Client::new(folder.socket()).refresh() {
        Err(api::Error::NotRunning) => {
            eprintln!("warning: the site is not running, so the other members learn of the revocation when it starts");
            Ok(())
        }
        other => anyhow::Context::context(other, "the revocation is stored, but the running site has not confirmed it"),
    }
}
