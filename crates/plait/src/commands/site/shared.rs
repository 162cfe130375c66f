//! The steps that several of these commands have in common.

use crate::api::{self, Client};
use crate::config::{Config, Source};
use crate::folder::Folder;

/// The file of a site that must be the authority.
pub fn authority_config(folder: &Folder) -> anyhow::Result<(plait_pki::Credentials, Config)> {
    let credentials = authority_credentials(folder)?;
    let config = Config::load_for(&folder.file(), &credentials)?;
    Ok((credentials, config))
}

pub fn authority_credentials(folder: &Folder) -> Result<plait_pki::Credentials, plait_pki::Error> {
    let credentials = folder.store().load()?;
    if credentials.is_authority() {
        return Ok(credentials);
    }
    Err(plait_pki::Error::NotAuthority(credentials.authority().clone()))
}

/// What `init` and `join` find in the place of the file.
pub enum ExistingFile {
    Site(Box<Config>),
    /// Text to keep, such as `[[proxy]]` tables; usually none.
    Other(String),
}

impl ExistingFile {
    pub fn read(folder: &Folder) -> anyhow::Result<Self> {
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
pub fn apply(folder: &Folder) -> Result<bool, api::Error> {
    match Client::new(folder.socket()).reload().inspect(warn_of) {
        Ok(_) => Ok(true),
        Err(api::Error::NotRunning) => Ok(false),
        Err(error) => Err(error),
    }
}

pub fn warn_of(reloaded: &api::Reloaded) {
    for key in &reloaded.needs_restart {
        eprintln!("warning: {key} has changed, and takes effect when the site is restarted");
    }
    let on_trial = reloaded.revert_in_s.map(crate::show::on_trial);
    reloaded.warnings.iter().chain(&on_trial).for_each(|warning| eprintln!("warning: {warning}"));
}

/// Has the running site, if there is one, act on a revocation.
pub fn enforce_revocations(folder: &Folder) -> anyhow::Result<()> {
    match Client::new(folder.socket()).refresh() {
        Err(api::Error::NotRunning) => {
            eprintln!("warning: the site is not running, so the other members learn of the revocation when it starts");
            Ok(())
        }
        other => anyhow::Context::context(other, "the revocation is stored, but the running site has not confirmed it"),
    }
}
