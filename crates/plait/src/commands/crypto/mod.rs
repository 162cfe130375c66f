//! Sealed files and the engine.

mod engine;
mod key_file;
mod output;
mod seal;

use std::fs::File;

use anyhow::Result;
use plait_crypto::{Engine, Settings, Tuning};

use crate::Global;
use crate::config::{Contents, Source};
use crate::failure::usage;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key for `seal` and `open`
    Keygen(key_file::Keygen),
    /// Encrypt a file, on every core
    Seal(seal::Arguments),
    /// Decrypt a sealed file, and check that it is whole
    Open(seal::Arguments),
    /// Measure the crypto back ends, and show which serves what
    Engine(engine::Arguments),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Keygen(arguments) => arguments.run(),
            Self::Seal(arguments) => arguments.run(seal::Action::Seal, global),
            Self::Open(arguments) => arguments.run(seal::Action::Open, global),
            Self::Engine(arguments) => arguments.run(global),
        }
    }
}

/// Flags that override the site's `[engine]` table.
#[derive(clap::Args)]
struct Overrides {
    /// Use this back end alone: aws-lc, ring, ipsec-mb or provider:NAME; or auto
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Share the work with a crypto card, through this OpenSSL 3 provider
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
}

impl Overrides {
    /// Either flag replaces both of the file's keys, so that `--backend ring` also rules out a card.
    fn apply(self, global: &Global) -> Settings {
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

fn start_engine(settings: &Settings, tuning: &Tuning) -> Result<Engine> {
    Engine::with_tuning(settings, tuning).map_err(usage)
}
