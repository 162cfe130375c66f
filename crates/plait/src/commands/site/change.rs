//! `plait reload` and `plait set`.

use std::time::SystemTime;

use anyhow::Context;
use plait_core::units::Span;

use super::shared::{apply, authority_config, authority_credentials, warn_of};
use super::vet;
use crate::api;
use crate::config::edit::FileLock;
use crate::daemon::settings;
use crate::folder::Folder;

const UNCHANGED: &str = "nothing was changed";

#[derive(clap::Args)]
pub struct Reload {
    /// Go back to the last good plait.toml after this long, such as 2m, unless `plait confirm` follows
    #[arg(long, value_name = "DURATION")]
    revert_after: Option<Span>,
}

impl Reload {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let client = api::Client::new(folder.socket());
        let reloaded = self.revert_after.map_or_else(|| client.reload(), |span| client.reload_on_trial(span.0))?;
        eprintln!("The running site has applied {}.", folder.file().display());
        warn_of(&reloaded);
        if self.revert_after.is_some() && reloaded.revert_in_s.is_none() {
            eprintln!("It is the same as the last good plait.toml, so there is nothing to take back.");
        }
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  plait set data priority=4 max_rate=200mbit
  plait set data max_rate=                       # back to the default
  plait set voice match=udp/5060,dscp/46 priority=0    # with a match, a new name adds a channel
  plait set pay 'match=tcp/5432 10.20.9.0/24' --before sync
  plait set voice --remove")]
pub struct Set {
    /// The channel's name
    channel: String,
    /// Keys of [[channel]] and their values; lists take commas
    #[arg(value_name = "KEY=VALUE", value_parser = assignment, required_unless_present_any = ["remove", "before"])]
    assignments: Vec<(String, String)>,
    /// Put it just before this channel; the first that matches wins
    #[arg(long, value_name = "CHANNEL", conflicts_with = "remove")]
    before: Option<String>,
    /// Remove the channel; its traffic then takes whichever other matches
    #[arg(long, conflicts_with = "assignments")]
    remove: bool,
}

impl Set {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        authority_credentials(folder)?;
        let lock = FileLock::wait(&folder.file())?;
        let (_, config) = authority_config(folder)?;
        let mut draft = lock.draft()?;
        let before = draft.text();
        let exists = config.channels().iter().any(|channel| channel.name == self.channel);
        if self.remove {
            draft.remove_channel(&self.channel)?;
        } else if !exists && self.assignments.iter().any(|(key, _)| key == "match") {
            draft.add_channel(&self.channel);
        }
        for (key, value) in &self.assignments {
            draft.set_channel(&self.channel, key, value)?;
        }
        if let Some(other) = &self.before {
            draft.move_channel(&self.channel, other)?;
        }
        let after = draft.text();
        let changed = lock.check(&after).context(UNCHANGED)?;
        let status = api::Client::new(folder.socket()).status().ok();
        for unchecked in vet::change(&self.channel, &config, &changed, status.as_ref()).context(UNCHANGED)? {
            eprintln!("warning: {unchecked}");
        }
        // A site that is not running cannot refuse the change, and would then fail to start.
        if let Some(network) = settings::network(&changed) {
            folder.store().authority().check_features(&network.requires, SystemTime::now())?;
        }
        if after != before {
            folder.store().authority().check_keys(SystemTime::now()).context(UNCHANGED)?;
        }
        lock.save(&after)?;
        match apply(folder) {
            Ok(true) => eprintln!("The change is in force here, and on its way to every site."),
            Ok(false) => {
                eprintln!("plait.toml is changed. The site is not running; the network follows when it starts.")
            }
            Err(refused @ api::Error::BadConfig(_)) => return lock.save(&before).and(Err(refused.into())),
            Err(error) => return Err(anyhow::Error::from(error).context("plait.toml is changed, but not applied")),
        }
        Ok(())
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as priority=2")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
