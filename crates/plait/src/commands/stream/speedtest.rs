//! `plait speedtest`.

use std::io::{Write, stdout};
use std::time::Duration;

use indicatif::ProgressBar;
use plait_core::units::Span;
use plait_stream::open::{LocalRequest, Purpose};
use plait_stream::speedtest::{self, Results};

use super::remote::Daemon;
use crate::Global;

#[derive(clap::Args)]
pub struct Args {
    /// The site to measure against
    peer: String,
    /// The channel to load; by default the one that takes unmatched traffic
    #[arg(long, value_name = "NAME")]
    channel: Option<String>,
    /// How long to measure each direction
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration)]
    pub(super) duration: Duration,
    /// How many streams carry the load
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=64))]
    streams: u8,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().map(|Span(time)| time);
    time.filter(|time| *time <= speedtest::MAX_DURATION).ok_or("give a time from 1s to 60s")
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let (daemon, Args { peer, channel, .. }) = (Daemon::new(global)?, &args);
    let open = async |role| {
        daemon
            .ask(&LocalRequest::Stream {
                peer: peer.clone(),
                purpose: Purpose::Speedtest(role),
                channel: channel.clone(),
            })
            .await
    };
    let spinner = ProgressBar::new_spinner().with_message(format!("measuring the link to {peer}"));
    spinner.enable_steady_tick(Duration::from_millis(100));
    let measured = speedtest::measure(open, args.streams.into(), args.duration).await;
    spinner.finish_and_clear();

    let Results { up, down, idle_delay } = measured?;
    let milliseconds = |delay: Duration| delay.as_micros() as f64 / 1e3;
    let mut out = stdout();
    if args.json {
        let found = serde_json::json!({
            "peer": peer,
            "up_bps": up.bits_per_second as u64,
            "down_bps": down.bits_per_second as u64,
            "idle_rtt_ms": milliseconds(idle_delay),
            "up_rtt_ms": milliseconds(up.delay),
            "down_rtt_ms": milliseconds(down.delay),
        });
        return Ok(writeln!(out, "{found:#}")?);
    }
    writeln!(out, "{:4} {:>16} {:>11}", "", "rate", "round trip")?;
    writeln!(out, "idle {:16} {:8.1} ms", "", milliseconds(idle_delay))?;
    for (name, loaded) in [("up", up), ("down", down)] {
        writeln!(out, "{name:4} {:9.1} Mbit/s {:8.1} ms", loaded.bits_per_second / 1e6, milliseconds(loaded.delay))?;
    }
    Ok(())
}
