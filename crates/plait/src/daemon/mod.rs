//! The running site.

#[allow(dead_code)]
pub mod api;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _global: &crate::Global) -> anyhow::Result<()> {
        match self {}
    }
}
