//! What the demo prints. Each row appears as soon as it is measured, so the columns have fixed widths.

use std::fmt;
use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::DecimalBytes;
use plait_lab::Times;
use plait_lab::status::Peer;

use super::workload::{CLASSES, Measurement};

const LABEL: usize = 24;
const BAR: usize = 22;

/// Unlike `println!`, this ends the demo in good order when its reader has gone.
pub fn say(line: fmt::Arguments) -> Result<()> {
    Ok(writeln!(stdout(), "{line}")?)
}

pub struct Chart {
    full_bar_ms: f64,
}

impl Chart {
    pub fn begin(full_bar_ms: u64) -> Result<Self> {
        say(format_args!("\nHow long does the office wait for an answer from the cloud? (95th percentile)\n"))?;
        row("", "database", "", "monitoring", "backup")?;
        Ok(Self { full_bar_ms: full_bar_ms as f64 })
    }

    pub fn add(&self, label: &str, measurement: &Measurement) -> Result<()> {
        let milliseconds = |times: &Times| times.percentile(95).map(|time| time.as_secs_f64() * 1e3);
        let (database, monitoring) = (milliseconds(&measurement.database)?, milliseconds(&measurement.monitoring)?);
        let bar = "█".repeat(((database / self.full_bar_ms * BAR as f64).round() as usize).clamp(1, BAR));
        let backup = measurement.backup.map_or_else(String::new, |backup| format!("{:.0} Mbit/s", backup.mbit()));
        row(label, &format!("{database:.1} ms"), &bar, &format!("{monitoring:.1} ms"), &backup)
    }
}

fn row(label: &str, database: &str, bar: &str, monitoring: &str, backup: &str) -> Result<()> {
    let line = format!("  {label:LABEL$}{database:>9} {bar:BAR$} {monitoring:>10} {backup:>10}");
    say(format_args!("{}", line.trim_end()))
}

/// The channels, as the office's own `status` counts them.
pub fn channels(cloud: &Peer) -> Result<()> {
    say(format_args!("\nEach channel has its own certificates and keys. Every byte was checked on arrival.\n"))?;
    let row = |channel: &str, traffic: &str, priority: &str, cipher: &str, sent: &str| {
        say(format_args!("  {channel:9}{traffic:12}{priority:10}{cipher:13}{sent:>10}"))
    };
    row("channel", "traffic", "priority", "cipher", "sent")?;
    for class in CLASSES {
        let channel = cloud.channel(class.channel)?;
        let sent = DecimalBytes(channel.tx_bytes).to_string();
        row(class.channel, class.name, &channel.priority.to_string(), &channel.cipher, &sent)?;
    }
    Ok(())
}
