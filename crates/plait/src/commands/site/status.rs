//! `plait status`.

use std::fmt::{self, Write as _};
use std::io::{ErrorKind, Write, stdout};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use plait_core::text::printable;
use plait_core::units::Span;

use crate::api::{self, ChannelStatus, Client, PeerStatus, Topic};
use crate::folder::Folder;
use crate::show;

const POLL: Duration = Duration::from_millis(50);
const REMOTE_POLL: Duration = Duration::from_millis(500);
/// With more peers than this, each gets one line.
const MAX_DETAILED: usize = 4;

#[derive(clap::Args)]
pub struct Status {
    /// Show only this peer, and wait only for it
    peer: Option<String>,
    /// On the authority: ask this member for its own status
    #[arg(long)]
    site: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Wait up to this long for the site to run and every peer and channel to be up, and fail if one is not
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
}

impl Status {
    pub fn run(self, folder: &Folder) -> anyhow::Result<()> {
        let status = self.ask(&Client::new(folder.socket()), folder.other_site(self.site.as_deref()))?;
        if self.json {
            show::json(&status)?;
        } else {
            write!(stdout(), "{}", describe(&status, show::unix(SystemTime::now()))?)?;
        }
        match (self.wait, &status.faults()[..]) {
            (Some(wait), down @ [_, ..]) => {
                bail!("still down after {wait}: {}; try `plait doctor`", printable(&show::some(down)))
            }
            _ => Ok(()),
        }
    }

    fn ask(&self, client: &Client, site: Option<&str>) -> anyhow::Result<api::Status> {
        let deadline = Instant::now() + self.wait.map_or(Duration::ZERO, |wait| wait.0);
        loop {
            let last = Instant::now() >= deadline;
            match site.map_or_else(|| client.status().map(Ok), |site| client.inspect(site, Topic::Status)) {
                Ok(Err(unanswered)) if last => bail!(unanswered),
                Ok(Err(_)) => {}
                Ok(Ok(mut status)) => {
                    if let Some(name) = &self.peer {
                        let hint = crate::config::no_such("peer", name, status.peers.iter().map(|peer| &*peer.name));
                        status.peers.retain(|peer| peer.name == *name);
                        anyhow::ensure!(!status.peers.is_empty(), crate::failure::Usage(hint));
                    }
                    if last || status.faults().is_empty() {
                        return Ok(status);
                    }
                }
                Err(api::Error::NotRunning) if !last => {}
                // A site that is stopping, or failing to start, drops the connection.
                Err(api::Error::Socket(_, error)) if !last && error.kind() != ErrorKind::PermissionDenied => {}
                Err(error) => return Err(error.into()),
            }
            thread::sleep(if site.is_some() { REMOTE_POLL } else { POLL });
        }
    }
}

fn describe(status: &api::Status, now: i64) -> Result<String, fmt::Error> {
    let mut text = String::new();
    let role = if status.site == status.authority {
        "the authority".into()
    } else {
        format!("member of {}", status.authority)
    };
    let up = status.peers.iter().filter(|peer| peer.up).count();
    writeln!(text, "{}: {role}, running for {}", status.site, show::span(status.uptime_s))?;
    let expiry = show::from_now(status.cert_expiry.saturating_sub(now));
    writeln!(text, "{up} of {} peers up; certificate expiry {expiry}", status.peers.len())?;
    for warning in &status.warnings {
        writeln!(text, "warning: {}", printable(&warning.message))?;
    }
    if !status.guarded.is_empty() {
        writeln!(text, "note: {}", show::retired(&status.guarded))?;
    }
    if !status.inherited_outside.is_empty() {
        writeln!(text, "note: {}", show::inherited(&status.inherited_outside))?;
    }
    for api::Indirect { site, reason, .. } in &status.indirect {
        writeln!(text, "note: no direct link with {}: {}", printable(site), printable(reason))?;
    }
    if status.peers.len() <= MAX_DETAILED {
        status.peers.iter().try_for_each(|peer| detail(&mut text, peer))?;
        return Ok(text);
    }
    let mut table = show::table(["PEER", "STATE", "PATHS", "RTT", "SENT", "RECEIVED", "NOTE"]);
    for peer in &status.peers {
        let paths = || peer.paths.iter().filter(|path| path.up);
        let total =
            |of: fn(&ChannelStatus) -> u64| show::bytes(peer.channels.iter().map(of).fold(0, u64::saturating_add));
        table.add_row([
            peer.name.clone(),
            show::peer_state(peer).into(),
            show::list(paths().map(|path| format!("{} ({})", printable(&path.name), path.transport))),
            show::delay(paths().find_map(|path| path.rtt_ms)),
            total(|channel| channel.state.tx_bytes),
            total(|channel| channel.state.rx_bytes),
            printable(peer.last_error.as_deref().filter(|_| !peer.up).unwrap_or_default()),
        ]);
    }
    writeln!(text, "\n{}\n\n`plait status PEER` shows a peer's paths and channels.", table.trim_fmt())?;
    Ok(text)
}

fn detail(text: &mut String, peer: &PeerStatus) -> fmt::Result {
    writeln!(text, "\n{}: {}", peer.name, show::peer_state(peer))?;
    if !peer.direct {
        writeln!(text, "  routes: {}", show::list(&peer.routes))?;
    }
    if !peer.learned.is_empty() {
        writeln!(text, "  learned: {}", show::list(&peer.learned))?;
    }
    if let Some(error) = peer.last_error.as_ref().filter(|_| !peer.linked) {
        writeln!(text, "  last error: {}", printable(error))?;
    }
    let mut paths = show::table(["PATH", "STATE", "REMOTE", "RTT", "LOSS", "MTU", "PACE"]);
    for path in &peer.paths {
        paths.add_row([
            printable(&path.name),
            path.degraded.map_or(show::up(path.up).into(), |why| format!("degraded ({why})")),
            path.remote.map_or(show::NONE.into(), |remote| format!("{} {remote}", path.transport)),
            show::delay(path.rtt_ms),
            show::loss(path),
            path.mtu.to_string(),
            show::pace(path.rate_bps, path.pacing),
        ]);
    }
    let mut channels =
        show::table(["CHANNEL", "STATE", "CIPHER", "PRIORITY", "PATHS", "SENT", "RECEIVED", "QUEUE", "DROPS"]);
    for ChannelStatus { state, refused, .. } in &peer.channels {
        let drops = state.drops.iter().filter(|(_, count)| **count > 0);
        channels.add_row([
            state.name.clone(),
            if refused.is_some() { "refused" } else { show::up(state.up) }.into(),
            state.cipher.to_string(),
            state.priority.to_string(),
            printable(&show::list(&state.active_paths)),
            show::bytes(state.tx_bytes),
            show::bytes(state.rx_bytes),
            show::queue(state),
            show::list(drops.map(|(reason, count)| format!("{count} {reason}"))),
        ]);
    }
    for table in [paths, channels].iter().filter(|table| !table.is_empty()) {
        writeln!(text, "\n  {}", table.trim_fmt().replace('\n', "\n  "))?;
    }
    for (path, far) in peer.paths.iter().filter_map(|path| Some((path, show::far_side(path)?))) {
        writeln!(text, "  {}'s pace on {}: {far}", peer.name, printable(&path.name))?;
    }
    let paths = peer.paths.iter().filter_map(|path| Some(("path", &path.name, path.last_error.as_ref()?)));
    let channels = peer.channels.iter().filter_map(|one| Some(("channel", &one.state.name, one.refused.as_ref()?)));
    for (kind, name, why) in paths.chain(channels) {
        writeln!(text, "  {kind} {}: {}", printable(name), printable(why))?;
    }
    Ok(())
}
