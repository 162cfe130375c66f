//! `plait ls`.

use std::ffi::OsString;
use std::io::{BufWriter, Write, stdout};
use std::sync::Arc;
use std::time::Duration;

use plait_stream::copy::{self, Entry, Kind, Progress};
use plait_stream::frame;
use plait_stream::open::{self, LocalRequest, ShareInfo};
use serde_json::json;
use time::OffsetDateTime;
use time::macros::format_description;

use super::remote::{Address, Daemon};
use crate::Global;
use crate::failure::usage;

const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// What to list; SITE: alone lists the shares that this site may use
    #[arg(value_name = "SITE:SHARE/PATH")]
    address: OsString,
    /// Show modes, sizes and times (UTC) too
    #[arg(short, long)]
    long: bool,
    /// Print one JSON object a line
    #[arg(long, conflicts_with = "long")]
    json: bool,
}

pub async fn run(args: Args, global: &Global) -> anyhow::Result<()> {
    let address = Address::parse(&args.address)?;
    let address = address.ok_or_else(|| usage("name a peer's files as SITE:SHARE/PATH, or its shares as SITE:"))?;
    let (daemon, mut out) = (Daemon::new(global)?, BufWriter::new(stdout()));
    if address.share.is_empty() {
        let mut socket = daemon.ask(&LocalRequest::Shares { peer: address.site }).await?;
        for share in frame::receive::<Vec<ShareInfo>>(&mut socket, open::TIMEOUT).await? {
            writeln!(out, "{}", args.show_share(&share))?;
        }
    } else {
        let location = daemon.locate(address, &[], RETRY_TIMEOUT, &Arc::new(Progress::new(|_| {})));
        copy::list(&location, |entry| anyhow::Ok(writeln!(out, "{}", args.show_entry(&entry))?)).await?;
    }
    Ok(out.flush()?)
}

impl Args {
    fn show_share(&self, share: &ShareInfo) -> String {
        let flag = |set, letter| if set { letter } else { '-' };
        match self {
            Self { json: true, .. } => json!(share).to_string(),
            Self { long: true, .. } => format!("{}{}  {}", flag(share.read, 'r'), flag(share.write, 'w'), share.name),
            _ => share.name.to_string(),
        }
    }

    fn show_entry(&self, entry: &Entry) -> String {
        let Entry { name, kind, mode, size, modified, target, .. } = entry;
        if self.json {
            return json!({"name": name, "kind": kind, "mode": mode, "size": size, "modified": modified.0, "target": target})
                .to_string();
        }
        if !self.long {
            return name.to_string();
        }
        let kind = match kind {
            Kind::File => '-',
            Kind::Folder => 'd',
            Kind::Link => 'l',
            Kind::Special => '?',
        };
        let bits = "rwxrwxrwx".char_indices().map(|(at, letter)| if mode & (0o400 >> at) != 0 { letter } else { '-' });
        let time = OffsetDateTime::from_unix_timestamp(modified.0).ok();
        let time = time.and_then(|time| time.format(format_description!("[year]-[month]-[day] [hour]:[minute]")).ok());
        let target = target.as_ref().map(|target| format!(" -> {target}")).unwrap_or_default();
        format!("{kind}{} {size:>13} {:16} {name}{target}", String::from_iter(bits), time.unwrap_or_default())
    }
}
