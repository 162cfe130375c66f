//! The engine's settings, from the site's file and the flags.

use std::fs::File;

use plait_crypto::Settings;

use crate::Global;
use crate::config::{Contents, Source};

/// Flags that override the site's `[engine]` table.
#[derive(clap::Args)]
pub struct Overrides {
    /// Use this back end alone: aws-lc, ring, ipsec-mb or provider:NAME; or auto
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Share the work with a crypto card, through this OpenSSL 3 provider
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
}

impl Overrides {
    /// Either flag replaces both of the file's keys, so that `--backend ring` also rules out a card.
    pub fn apply(self, global: &Global) -> Settings {
        let site = site_settings(global);
        match self {
            Self { backend: None, provider: None } => site,
            Self { backend, provider } => Settings { backend, provider, cache: None, ..site },
        }
    }
}

/// These commands need no site, and a mistake in a site's file must not keep a backup shut.
fn site_settings(global: &Global) -> Settings {
    let Some(folder) = global.folder().ok().filter(|folder| File::open(folder.file()).is_ok()) else {
        return Settings::default();
    };
    match Source::read(&folder.file()).and_then(|source| source.contents()) {
        Ok(Contents { config: Some(config), .. }) => Settings { cache: Some(folder.state().into()), ..config.engine },
        Ok(_) => Settings::default(),
        Err(error) => {
            tracing::warn!("the site's [engine] settings are not used: {error}");
            Settings::default()
        }
    }
}
