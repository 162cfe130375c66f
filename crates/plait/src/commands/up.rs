//! `plait up`.

use std::path::PathBuf;

use super::operate::doctor;
use crate::{Global, daemon};

#[derive(clap::Args)]
pub struct Up {
    /// Append every ESP key to this file, as Wireshark's esp_sa table. Whoever reads it can read the traffic
    #[arg(long, value_name = "FILE")]
    key_log: Option<PathBuf>,
}

impl Up {
    pub fn run(self, global: &Global) -> anyhow::Result<()> {
        let folder = global.folder()?;
        let config = daemon::settings::load(&folder)?;
        let warnings = doctor::warnings(&config);
        daemon::run(folder, config, self.key_log, &warnings)
    }
}
