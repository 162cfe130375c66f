//! How `plait up --takeover` finds what runs the site, and what it does about that.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use plait_control::node::handover::Note;
use rustix::process::{Pid, Signal, kill_process};

use super::{Connection, successors::START_TIMEOUT};
use crate::{api::Client, daemon::Claim, folder::Folder};

/// For a site that is starting or stopping.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

enum Occupant {
    Listens(Connection),
    /// A release that cannot hand over.
    Earlier(Pid),
    Nobody,
}

/// Whether the site runs under systemd, and has now replaced itself there. Call it before dropping privileges.
pub fn is_delegated(folder: &Folder) -> Result<bool> {
    let mut connection = match occupant(folder)? {
        Occupant::Listens(connection) => connection,
        Occupant::Earlier(process) if is_in_another_unit(process) => {
            bail!("the running release cannot hand over, and is a service; restart it with `systemctl restart`")
        }
        Occupant::Earlier(_) | Occupant::Nobody => return Ok(false),
    };
    let answer = connection.say(&Note::Ask).map_err(Into::into).and_then(|()| connection.receive(2 * START_TIMEOUT));
    match answer.context("cannot ask the running site")?.note {
        Note::Proceed => Ok(false),
        Note::Done => Ok(true),
        Note::Abort(reason) => bail!("the running process keeps serving: {reason}"),
        _ => bail!("the running site's answer does not fit the question"),
    }
}

/// Finds the process to take over from, or else takes the site's lock. An earlier release is ended for that.
pub fn claim(folder: &Folder) -> Result<Claim> {
    let (deadline, mut ended) = (Instant::now() + LOCK_TIMEOUT, None);
    while Instant::now() < deadline {
        if let Some(lock) = folder.lock()? {
            return Ok(Claim::Lock(lock));
        }
        match occupant(folder)? {
            Occupant::Listens(connection) => return Ok(Claim::Predecessor(connection)),
            Occupant::Earlier(process) if ended.replace(process) != Some(process) => {
                tracing::warn!("the running release cannot hand over, so this is a plain restart");
                // 0.1.0 lifts its guards when it stops, but not when it is killed.
                kill_process(process, Signal::KILL).context("cannot stop the running site")?;
            }
            Occupant::Earlier(_) | Occupant::Nobody => thread::sleep(POLL),
        }
    }
    bail!("the site has neither answered nor stopped within {} s", LOCK_TIMEOUT.as_secs())
}

fn occupant(folder: &Folder) -> Result<Occupant> {
    let (path, client) = (folder.takeover_socket(), Client::new(folder.socket()));
    // A release that can hand over takes commands only while it takes takeovers, but may be just starting or stopping.
    let before = client.process().ok();
    Ok(match Connection::to(&path).with_context(|| format!("cannot reach the running site at {}", path.display()))? {
        Some(connection) => Occupant::Listens(connection),
        None => before.filter(|it| client.process().ok() == Some(*it)).map_or(Occupant::Nobody, Occupant::Earlier),
    })
}

fn is_in_another_unit(process: Pid) -> bool {
    let [own, other] = ["self".to_owned(), process.as_raw_nonzero().to_string()]
        .map(|name| fs::read_to_string(format!("/proc/{name}/cgroup")).unwrap_or_default());
    own != other && other.lines().any(|group| group.ends_with(".service"))
}
