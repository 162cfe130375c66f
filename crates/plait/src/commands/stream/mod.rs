//! Copies, the speed test and the proxy.

mod cp;
mod ls;
mod proxy;
mod remote;
mod runtime;
mod speedtest;

use self::runtime::block_on;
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

#[cfg(test)]
mod tests {
    use clap::{FromArgMatches, Subcommand};

    use super::*;

    #[test]
    fn a_capital_m_is_a_minute_and_retries_may_be_brief_or_none() {
        let parse = |line: &str| {
            let matches =
                Command::augment_subcommands(clap::Command::new("plait")).try_get_matches_from(line.split(' '));
            Command::from_arg_matches(&matches.unwrap()).unwrap()
        };
        for (text, milliseconds) in [("1M", 60_000), ("500ms", 500), ("0s", 0)] {
            let command = parse(&format!("plait cp a b: --retry-for {text}"));
            assert!(matches!(command, Command::Cp(cp) if cp.retry_for.as_millis() == milliseconds), "{text}");
        }
        assert!(
            matches!(parse("plait speedtest b --duration 1M"), Command::Speedtest(it) if it.duration.as_secs() == 60)
        );
    }
}
