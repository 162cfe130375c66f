//! Copies and the proxy.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _global: &crate::Global) -> anyhow::Result<()> {
        match self {}
    }
}
