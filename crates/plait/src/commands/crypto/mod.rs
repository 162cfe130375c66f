//! Sealed files and the engine.

mod engine;
mod key_file;
mod output;
mod seal;
mod settings;

use anyhow::Result;

use crate::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a key for `seal` and `open`
    Keygen(key_file::Keygen),
    /// Encrypt a file, on every core
    Seal(seal::Args),
    /// Decrypt a sealed file, and check that it is whole
    Open(seal::Args),
    /// Measure the crypto back ends, and show which serves what
    Engine(engine::Args),
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Keygen(args) => args.run(),
            Self::Seal(args) => args.run(seal::Action::Seal, global),
            Self::Open(args) => args.run(seal::Action::Open, global),
            Self::Engine(args) => args.run(global),
        }
    }
}
