//! The running site: `plait up` wires the control plane, the data plane, the kernel's routes and the streams together.

mod hook;
mod keeper;
mod router;
pub mod settings;
mod socket;
mod state;
mod status;
mod streams;
mod warnings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use plait_control::KeyLog;
use plait_crypto::Engine;
use plait_stream::{http, net};
use plait_sys::privileges;
use tokio::signal::unix::{SignalKind, signal};

use self::state::Daemon;
use crate::{config::Config, failure, folder::Folder, log, systemd};

/// Streams encrypt on the runtime's threads; the control plane alone would need one.
const MAX_RUNTIME_THREADS: usize = 8;

/// Runs the site until it is told to stop. No thread may have started yet. `warnings` are for the log.
pub fn run(folder: Folder, config: Config, key_log: Option<PathBuf>, warnings: &[String]) -> Result<()> {
    privileges::confine().context("cannot drop privileges")?;
    log::detach()?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    privileges::raise_descriptor_limit();
    folder.make()?;
    let _lock = folder.lock()?.context("this site is running already; `plait reload` applies a changed file")?;
    let key_log = key_log.as_deref().map(open_key_log).transpose()?;
    let settings = plait_crypto::Settings { cache: Some(folder.state().to_owned()), ..config.engine.clone() };
    let engine = Engine::new(&settings).map_err(failure::usage)?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let threads = engine.workers().clamp(1, MAX_RUNTIME_THREADS);
    let runtime = runtime.worker_threads(threads).thread_name("control").enable_all().build()?;
    let outcome = runtime.block_on(serve(folder, config, engine, key_log));
    // A lookup of a name cannot be interrupted, and is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

fn open_key_log(path: &Path) -> Result<KeyLog> {
    tracing::warn!("writing every key to {}; whoever reads it can read the traffic", path.display());
    KeyLog::open(path).with_context(|| format!("cannot open {}", path.display()))
}

async fn serve(folder: Folder, config: Config, engine: Engine, key_log: Option<KeyLog>) -> Result<()> {
    // Before anything that must be undone.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let socket = socket::Socket::bind(folder.socket())?;
    let metrics = config.site.metrics;
    let (daemon, mut events) = Daemon::start(folder, config, engine, key_log).await?;
    if let Some(at) = metrics {
        let listener = net::listen(at).with_context(|| format!("cannot listen on {at}"))?;
        tokio::spawn(http::serve(listener, daemon.clone()));
    }
    let listening = daemon.first.site.listen.map(|address| format!(", listening on {address}"));
    tracing::info!("site {} is up{}", daemon.first.site.name, listening.unwrap_or_default());
    systemd::ready();

    let reloads = async {
        while hang_up.recv().await.is_some() {
            _ = daemon.reload().await;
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
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = reloads => Ok(()),
        () = plane_events => Err(anyhow!("the data plane has stopped")),
        never = socket.serve(&daemon) => match never {},
        never = systemd::watchdog(both_planes_answer) => match never {},
    };
    systemd::stopping();
    drop((socket, events));
    let last_writes = daemon.router.stop().await;
    daemon.control.stop().await;
    last_writes.await;
    daemon.plane.stop();
    tracing::info!("stopped");
    outcome
}
