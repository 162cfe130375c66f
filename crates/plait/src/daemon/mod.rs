//! The running site: `plait up` wires the control plane, the data plane, the kernel's routes and the streams together.

mod contacts;
mod hook;
mod inspection;
mod keeper;
mod reload;
mod revert;
mod router;
pub mod settings;
mod socket;
mod state;
mod status;
mod streams;
mod warnings;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use plait_control::KeyLog;
use plait_crypto::Engine;
use plait_stream::{http, net};
use plait_sys::privileges;
use tokio::signal::unix::{SignalKind, signal};

pub use self::contacts::Contacts;
use self::state::Daemon;
use crate::{
    config::Config,
    events::{self, Actor},
    failure,
    folder::Folder,
    log, systemd,
    trial::Uptime,
};

/// Streams encrypt on the runtime's threads; the control plane alone would need one.
const MAX_RUNTIME_THREADS: usize = 8;

#[derive(PartialEq)]
pub enum Ending {
    Stopped,
    /// The site must be started again, to take back a key that only a start applies.
    Restart,
}

/// Runs the site until it is told to stop. No thread may have started yet. `warnings` are for the log.
pub fn run(folder: Folder, file: (Config, String), key_log: Option<PathBuf>, warnings: &[String]) -> Result<Ending> {
    // Other processes' variables cannot be read without the capabilities.
    let by = events::actor();
    privileges::confine().context("cannot drop privileges")?;
    log::detach()?;
    events::detach()?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    privileges::raise_descriptor_limit();
    folder.make()?;
    let _lock = folder.lock()?.context("this site is running already; `plait reload` applies a changed file")?;
    let key_log = key_log.as_deref().map(open_key_log).transpose()?;
    let settings = plait_crypto::Settings { cache: Some(folder.state().to_owned()), ..file.0.engine.clone() };
    let engine = Engine::new(&settings).map_err(failure::usage)?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let threads = engine.workers().clamp(1, MAX_RUNTIME_THREADS);
    let runtime = runtime.worker_threads(threads).thread_name("control").enable_all().build()?;
    let outcome = runtime.block_on(serve(folder, file, by, engine, key_log));
    // A lookup of a name cannot be interrupted, and is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

fn open_key_log(path: &Path) -> Result<KeyLog> {
    tracing::warn!("writing every key to {}; whoever reads it can read the traffic", path.display());
    KeyLog::open(path).with_context(|| format!("cannot open {}", path.display()))
}

async fn serve(
    folder: Folder,
    file: (Config, String),
    by: Actor,
    engine: Engine,
    key_log: Option<KeyLog>,
) -> Result<Ending> {
    // Before anything that must be undone.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let socket = socket::Socket::bind(folder.socket())?;
    let (metrics, text) = (file.0.site.metrics, file.1.clone());
    let (daemon, mut events) = Daemon::start(folder, file, engine, key_log).await?;
    if let Some(at) = metrics {
        let listener = net::listen(at).with_context(|| format!("cannot listen on {at}"))?;
        tokio::spawn(http::serve(listener, daemon.clone()));
    }
    let listening = daemon.first.site.listen.map(|address| format!(", listening on {address}"));
    // A file that is overdue is recorded when it is taken back.
    if daemon.trial.borrow().as_ref().is_none_or(|trial| trial.left(&Uptime::now()) != Some(Duration::ZERO)) {
        daemon.record_change(&text, &by).await;
    }
    let release = env!("CARGO_PKG_VERSION");
    tracing::info!(
        event = "started",
        release,
        "site {} is up{}",
        daemon.first.site.name,
        listening.unwrap_or_default()
    );
    systemd::ready();

    let reloads = async {
        while hang_up.recv().await.is_some() {
            _ = daemon.reload(None, None).await;
        }
    };
    let plane_events = async {
        while let Some(event) = events.recv().await {
            daemon.control.handle_event(event);
        }
    };
    let both_planes_answer = || async {
        daemon.plane.sync().await;
        let peers = daemon.control.routing().peers;
        systemd::status(&format!("{} of {} peers up", peers.values().filter(|peer| peer.up).count(), peers.len()));
    };
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(Ending::Stopped),
        _ = interrupt.recv() => Ok(Ending::Stopped),
        () = reloads => Ok(Ending::Stopped),
        () = daemon.restart.notified() => Ok(Ending::Restart),
        () = plane_events => Err(anyhow!("the data plane has stopped")),
        never = daemon.follow_trials() => match never {},
        never = daemon.contacts.follow(&daemon.control) => match never {},
        never = socket.serve(&daemon) => match never {},
        never = systemd::watchdog(both_planes_answer) => match never {},
    };
    if matches!(outcome, Ok(Ending::Restart)) {
        systemd::reloading()
    } else {
        systemd::stopping()
    }
    drop((socket, events));
    let last_contacts = daemon.contacts.stop(&daemon.control.report());
    let last_writes = daemon.router.stop().await;
    daemon.control.stop().await;
    tokio::join!(last_writes, last_contacts);
    daemon.plane.stop();
    tracing::info!(event = "stopped", "stopped");
    outcome
}
