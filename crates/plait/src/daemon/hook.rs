//! Runs `on_change` when a peer goes up or down.
//!
//! Runs never overlap, and the last one for a peer always gives its present state. A peer that goes down and comes back
//! while the hook is busy is not reported, so a slow hook builds no backlog.

use std::{collections::BTreeSet, io, process::Stdio, time::Duration};

use tokio::{process::Command, sync::watch, task::JoinHandle, time::timeout};

const RUN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last runs may delay a stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Hook {
    wanted: watch::Sender<Wanted>,
    task: JoinHandle<()>,
}

#[derive(Clone, Default, PartialEq)]
struct Wanted {
    /// A program and its arguments; empty for none.
    command: Vec<String>,
    up: BTreeSet<String>,
}

impl Hook {
    /// `told` are the peers that an earlier process has reported up.
    pub fn start(site: String, told: BTreeSet<String>) -> Self {
        let (wanted, changes) = watch::channel(Wanted::default());
        Self { wanted, task: tokio::spawn(follow(site, told, changes)) }
    }

    /// `up` names the peers that are up.
    pub fn update(&self, command: &[String], up: BTreeSet<String>) {
        self.wanted.send_replace(Wanted { command: command.to_vec(), up });
    }

    /// Reports every peer down.
    pub async fn stop(self) {
        self.wanted.send_modify(|wanted| wanted.up.clear());
        self.finish().await;
    }

    /// The peers that it has reported up, or is about to.
    pub fn up(&self) -> Vec<String> {
        self.wanted.borrow().up.iter().cloned().collect()
    }

    /// Ends the runs that are due, and reports nothing more.
    pub async fn finish(self) {
        drop(self.wanted);
        _ = timeout(STOP_TIMEOUT, self.task).await;
    }
}

async fn follow(site: String, mut told: BTreeSet<String>, mut changes: watch::Receiver<Wanted>) {
    let mut last_fault = None;
    while changes.changed().await.is_ok() {
        let Wanted { command, up } = changes.borrow_and_update().clone();
        let gone = told.difference(&up).map(|peer| (peer, "down"));
        for (peer, state) in gone.chain(up.difference(&told).map(|peer| (peer, "up"))) {
            let Some((program, arguments)) = command.split_first() else { break };
            let mut command = Command::new(program);
            command.args(arguments).envs([("PLAIT_SITE", site.as_str()), ("PLAIT_PEER", peer), ("PLAIT_STATE", state)]);
            let fault = run(command).await.err().map(|error| error.to_string());
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                tracing::warn!(peer, state, "on_change, {program}, failed: {fault}");
            }
            last_fault = fault;
        }
        told = up;
    }
}

async fn run(mut command: Command) -> io::Result<()> {
    command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).stdout(io::stderr()).kill_on_drop(true);
    match timeout(RUN_TIMEOUT, command.status()).await {
        Ok(status) => {
            status.and_then(|status| status.success().then_some(()).ok_or(io::Error::other(status.to_string())))
        }
        Err(_) => Err(io::Error::other(format!("it was killed after {} s", RUN_TIMEOUT.as_secs()))),
    }
}
