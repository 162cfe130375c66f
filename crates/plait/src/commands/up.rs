//! `plait up`.

use std::{env, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::Context;

use super::operate::doctor;
use crate::{
    Global,
    daemon::{self, Ending},
    events, log, trial,
};

#[derive(clap::Args)]
pub struct Up {
    /// Append every ESP key to this file, as Wireshark's esp_sa table. Whoever reads it can read the traffic
    #[arg(long, value_name = "FILE")]
    key_log: Option<PathBuf>,
}

impl Up {
    pub fn run(self, global: &Global) -> anyhow::Result<()> {
        let folder = global.folder()?;
        let file = trial::config(&folder, || trial::source(&folder))?;
        // Now, since an upgrade may replace the file that this leads to.
        let program = env::current_exe();
        let warnings = doctor::warnings(&daemon::settings::in_force(file.0.clone(), &folder.credentials()?));
        if daemon::run(folder, file, self.key_log, &warnings)? == Ending::Stopped {
            return Ok(());
        }
        events::finish();
        log::finish();
        // In place, since there may be no service manager to do it.
        program
            .and_then(|program| Err(Command::new(program).args(env::args_os().skip(1)).exec()))
            .context("cannot start again")
    }
}
