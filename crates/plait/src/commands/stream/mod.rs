//! Copies, the speed test and the proxy.

mod cp;
mod ls;
mod proxy;
mod remote;
mod speedtest;

use tokio::runtime::Builder;

use crate::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy files to or from a peer's share, through the running site
    Cp(cp::Args),
    /// List a peer's shares, or the files in one
    Ls(ls::Args),
    /// Measure the rate to a peer, and the delay under load
    Speedtest(speedtest::Args),
    /// Terminate TLS in front of a plain server
    Proxy(Box<proxy::Args>),
}

impl Command {
    pub fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Cp(args) => block_on(1, cp::run(args, global)),
            Self::Ls(args) => block_on(1, ls::run(args, global)),
            Self::Speedtest(args) => block_on(1, speedtest::run(args, global)),
            Self::Proxy(args) => proxy::run(&args, global),
        }
    }
}

fn block_on(threads: usize, command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut builder = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(threads).enable_all().build()?;
    let result = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    result
}
