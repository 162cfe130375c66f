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
mod takeover;
mod warnings;

use std::{
    convert::Infallible,
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use plait_control::{KeyLog, node::handover::format::Use};
use plait_crypto::Engine;
use plait_sys::privileges;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::{contacts::Contacts, takeover::is_delegated};
use self::{
    socket::Socket,
    state::{Daemon, Parts, Running},
    takeover::{Connection, Inherited, Successors},
};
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
/// How long an idle thread for blocking work lasts. Such threads take turns at polling the store, so with any longer
/// than two of its intervals, those that a burst started would never end.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(3);

#[derive(PartialEq)]
pub enum Ending {
    Stopped,
    /// The site must be started again: to take back a key that only a start applies, or because the process that it
    /// was taking over from has died.
    Restart,
}

/// What the command line says of a start.
pub struct Launch {
    pub key_log: Option<PathBuf>,
    /// Whether to take over from a site that is running.
    pub takes_over: bool,
    /// Where this program was when it started.
    pub program: Option<PathBuf>,
}

/// How a process comes by the right to run the site.
enum Claim {
    Lock(File),
    Predecessor(Connection),
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

/// Runs the site until it is told to stop. No thread may have started yet. `warnings` are for the log.
pub fn run(folder: Folder, file: (Config, String), launch: Launch, warnings: &[String]) -> Result<Ending> {
    // Other processes' variables cannot be read without the capabilities.
    let by = events::actor();
    privileges::confine().context("cannot drop privileges")?;
    log::detach()?;
    events::detach()?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    privileges::raise_descriptor_limit();
    folder.make()?;
    let running = "this site is running already; `plait reload` applies a changed plait.toml, and `plait up --takeover` replaces the process";
    let lock = (!launch.takes_over).then(|| folder.lock()?.context(running)).transpose()?;
    let key_log = launch.key_log.as_deref().map(open_key_log).transpose()?;
    let settings = plait_crypto::Settings { cache: Some(folder.state().to_owned()), ..file.0.engine.clone() };
    let engine = Engine::new(&settings).map_err(failure::usage)?;

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let threads = engine.workers().clamp(1, MAX_RUNTIME_THREADS);
    runtime.worker_threads(threads).thread_name("control").thread_keep_alive(THREAD_KEEP_ALIVE);
    let runtime = runtime.enable_all().build()?;
    let claim = lock.map_or_else(|| takeover::claim(&folder), |lock| Ok(Claim::Lock(lock)))?;
    let outcome = runtime.block_on(async {
        // Before anything that must be undone.
        let signals =
            Signals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
        let hang_up = signal(SignalKind::hangup())?;
        let Some((parts, sockets)) = start(claim, &folder, &file.0, &engine, key_log).await? else {
            return Ok(Ending::Restart);
        };
        let text = file.1.clone();
        let running = Daemon::start(folder, file, engine, parts).await;
        announce(&running.daemon, &text, &by).await;
        serve(running, sockets, launch.program, signals, hang_up).await
    });
    // A lookup of a name cannot be interrupted, and is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

fn open_key_log(path: &Path) -> Result<KeyLog> {
    tracing::warn!("writing every key to {}; whoever reads it can read the traffic", path.display());
    KeyLog::open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Starts both planes. Also returns the sockets for commands and for takeovers. `None` if the predecessor has died.
async fn start(
    claim: Claim,
    folder: &Folder,
    config: &Config,
    engine: &Engine,
    key_log: Option<KeyLog>,
) -> Result<Option<(Parts, [Socket; 2])>> {
    let (mut parts, sockets) = match claim {
        Claim::Lock(lock) => {
            // In this order: a site that takes commands and no takeover is of an earlier release.
            let takeovers = Socket::bind(folder.takeover_socket())?;
            let sockets = [Socket::bind(folder.socket())?, takeovers];
            let (mut parts, frozen) = Parts::make(folder, config, engine, key_log, &mut Inherited::default()).await?;
            parts.holdings.add(Use::Lock, &lock)?;
            parts.control.resume();
            frozen.thaw();
            (parts, sockets)
        }
        Claim::Predecessor(connection) => match takeover::take_over(connection, folder, config, engine, key_log).await?
        {
            Some(started) => started,
            None => return Ok(None),
        },
    };
    parts.holdings.add(Use::Commands, &sockets[0].listener)?;
    parts.holdings.add(Use::Takeovers, &sockets[1].listener)?;
    Ok(Some((parts, sockets)))
}

async fn announce(daemon: &Daemon, text: &str, by: &Actor) {
    let listening = daemon.first.site.listen.map(|address| format!(", listening on {address}"));
    // A file that is overdue is recorded when it is taken back.
    if daemon.trial.borrow().as_ref().is_none_or(|trial| trial.left(&Uptime::now()) != Some(Duration::ZERO)) {
        daemon.record_change(text, by).await;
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
}

async fn serve(
    Running { daemon, mut events, holdings, metrics }: Running,
    [commands, takeovers]: [Socket; 2],
    program: Option<PathBuf>,
    mut signals: Signals,
    hang_up: Signal,
) -> Result<Ending> {
    let (mut successors, mut upkeep) = (Successors::new(takeovers, program), Box::pin(keep_up(&daemon, hang_up)));
    let outcome = loop {
        let plane_events = async {
            while let Some(event) = events.recv().await {
                daemon.control.handle_event(event);
            }
        };
        let successor = tokio::select! {
            () = signals.stop() => break Ok(Ending::Stopped),
            () = daemon.restart.notified() => break Ok(Ending::Restart),
            () = plane_events => break Err(anyhow!("the data plane has stopped")),
            successor = successors.next() => successor,
            never = commands.serve(&daemon) => match never {},
            never = &mut upkeep => match never {},
        };
        // Signals, commands and events wait: a takeover must not be cut short.
        let handed = tokio::select! {
            handed = successors.hand_over(successor, &daemon, &holdings) => handed,
            never = &mut upkeep => match never {},
        };
        if let Some(retirement) = handed {
            commands.leave();
            successors.leave();
            drop((upkeep, holdings, metrics));
            tokio::select! {
                () = retirement.drain() => {}
                () = signals.stop() => {}
            }
            return Ok(Ending::Stopped);
        }
    };
    if matches!(outcome, Ok(Ending::Restart)) {
        systemd::reloading()
    } else {
        systemd::stopping()
    }
    drop((commands, successors, events, upkeep));
    let lock = holdings.into_lock();
    let last_contacts = daemon.contacts.stop(&daemon.control.report());
    let last_writes = daemon.router.stop().await;
    daemon.control.stop().await;
    tokio::join!(last_writes, last_contacts);
    daemon.plane.stop();
    tracing::info!(event = "stopped", "stopped");
    drop(lock);
    outcome
}

/// The work that goes on for as long as the site is this process's.
async fn keep_up(daemon: &Daemon, mut hang_up: Signal) -> Infallible {
    let reloads = async {
        while hang_up.recv().await.is_some() {
            _ = daemon.reload(None, None).await;
        }
        std::future::pending().await
    };
    let both_planes_answer = || async {
        daemon.plane.sync().await;
        let peers = daemon.control.routing().peers;
        systemd::status(&format!("{} of {} peers up", peers.values().filter(|peer| peer.up).count(), peers.len()));
    };
    tokio::select! {
        never = reloads => never,
        never = daemon.follow_trials() => never,
        never = daemon.contacts.follow(&daemon.control) => never,
        never = systemd::watchdog(both_planes_answer) => never,
    }
}

impl Signals {
    async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
