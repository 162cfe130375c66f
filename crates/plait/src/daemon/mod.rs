//! The running site: `plait up` wires the control plane, the data plane, the kernel's routes and the streams together.

pub mod api;
mod hook;
mod kernel;
mod router;
mod settings;
mod socket;
mod status;
mod streams;
mod systemd;

use std::{
    fs::{File, TryLockError},
    io::{self, ErrorKind},
    path::PathBuf,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow, bail};
use plait_control::{Control, Incoming, KeyLog, store::StoreWorker};
use plait_core::api::Event;
use plait_crypto::Engine;
use plait_data::{Plane, auto_workers};
use plait_stream::http;
use plait_sys::{netlink, privileges, tun::Tun};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Mutex, mpsc, watch},
    task::spawn_blocking,
};

use self::{api::Reloaded, router::Router, streams::Streams};
use crate::{
    Global,
    commands::{operate::doctor, site::blame},
    config::Config,
    failure,
    folder::Folder,
};

/// Streams encrypt on the runtime's threads; the control plane alone would need one.
const MAX_RUNTIME_THREADS: usize = 8;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the site in the foreground
    Up {
        /// Append every ESP key to this file, as Wireshark's esp_sa table. Whoever reads it can read the traffic
        #[arg(long, value_name = "FILE")]
        key_log: Option<PathBuf>,
    },
}

struct Daemon {
    folder: Folder,
    control: Control,
    plane: Plane,
    engine: Engine,
    router: Router,
    streams: Streams,
    started: Instant,
    /// The file as it was at the start, which rules the keys that need a restart.
    first: Config,
    /// The file in force. Locked for the whole of a reload.
    config: Mutex<Config>,
    needs_restart: watch::Sender<Vec<String>>,
}

impl Command {
    pub fn run(self, global: &Global) -> Result<()> {
        let (Self::Up { key_log }, folder) = (self, global.folder()?);
        let config = load(&folder)?;
        doctor::warnings(&config).iter().for_each(|warning| tracing::warn!("{warning}"));
        privileges::confine().context("cannot drop privileges")?;
        privileges::raise_descriptor_limit().context("cannot raise the limit on open files")?;
        folder.make()?;
        let _lock = lock(&folder)?;
        let key_log = key_log.map(|path| {
            tracing::warn!("writing every key to {}; whoever reads it can read the traffic", path.display());
            KeyLog::open(&path).with_context(|| format!("cannot open {}", path.display()))
        });
        let key_log = key_log.transpose()?;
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
}

fn load(folder: &Folder) -> Result<Config> {
    let credentials = folder.store().load().map_err(|error| blame(error.into()))?;
    Ok(Config::load_for(&folder.file(), &credentials)?)
}

/// Held until the process ends, however it ends.
fn lock(folder: &Folder) -> Result<File> {
    let path = folder.state().join("daemon.lock");
    let file = File::create(&path).with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("this site is running already; `plait reload` applies a changed file"),
        locked => locked.map(|()| file).with_context(|| format!("cannot lock {}", path.display())),
    }
}

async fn serve(folder: Folder, config: Config, engine: Engine, key_log: Option<KeyLog>) -> Result<()> {
    // Before anything that must be undone.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let socket = socket::Socket::bind(folder.socket())?;
    let (daemon, mut events) = Daemon::start(folder, config, engine, key_log).await?;
    let listening = daemon.first.site.listen.map(|address| format!(", listening on {address}"));
    tracing::info!("site {} is up{}", daemon.first.site.name, listening.unwrap_or_default());
    systemd::ready();

    let reloads = async {
        while hang_up.recv().await.is_some() {
            _ = daemon.reload().await;
        }
    };
    let reports = async {
        while let Some(event) = events.recv().await {
            daemon.control.handle_event(event);
        }
    };
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        () = reloads => Ok(()),
        () = reports => Err(anyhow!("the data plane has stopped")),
        never = socket.serve(&daemon) => match never {},
        never = systemd::watchdog(&daemon) => match never {},
    };
    systemd::stopping();
    drop((socket, events));
    daemon.control.stop().await;
    // After a failure the site should be back soon, and its `unreachable` routes keep traffic in until then.
    daemon.router.stop(outcome.is_ok()).await;
    daemon.plane.stop();
    tracing::info!("stopped");
    outcome
}

impl Daemon {
    async fn start(
        folder: Folder,
        config: Config,
        engine: Engine,
        key_log: Option<KeyLog>,
    ) -> Result<(Arc<Self>, mpsc::Receiver<Event>)> {
        let (site, settings) = (&config.site, settings::settings(&config)?);
        let worker = StoreWorker::new(folder.store(), settings::network(&config));
        let snapshot = worker.maintain(SystemTime::now())?;
        let tun = site.interface.as_deref().map(|name| create_tun(name, site.offload)).transpose()?;
        let mark = tun.is_some().then_some(netlink::MARK);

        let cannot_listen = |address| move |error: io::Error| anyhow!("cannot listen on {address}: {error}");
        let listener = site.listen.map(|at| plait_control::listen(at, mark).map_err(cannot_listen(at))).transpose()?;
        let metrics = site.metrics.map(|at| plait_stream::net::listen(at).map_err(cannot_listen(at))).transpose()?;
        let workers = site.workers.unwrap_or_else(|| auto_workers(engine.workers()));
        let (listen, offload, index) = (site.listen, site.offload, tun.as_deref().map(Tun::index));
        let setup = plait_data::Setup { tun, listen, workers, offload, mark, engine: engine.clone() };
        let (plane, events) = Plane::start(setup).context("cannot start the data plane")?;

        let learned = router::recall(folder.state());
        let setup =
            plait_control::Setup { settings, worker, snapshot, learned, plane: plane.clone(), listener, mark, key_log };
        let (control, incoming) = Control::start(setup);
        let streams = Streams::start(control.clone(), &config)?;
        tokio::spawn(hand_over(incoming, streams.clone()));
        // Last, so that a start that fails leaves no routes behind.
        let router = Router::start(control.clone(), &config, index, folder.state()).await?;

        let daemon = Arc::new(Self {
            folder,
            control,
            plane,
            engine,
            router,
            streams,
            started: Instant::now(),
            first: config.clone(),
            config: Mutex::new(config),
            needs_restart: watch::Sender::default(),
        });
        metrics.map(|listener| tokio::spawn(http::serve(listener, daemon.clone())));
        Ok((daemon, events))
    }

    async fn reload(&self) -> Result<Reloaded> {
        let mut config = self.config.lock().await;
        systemd::reloading();
        let outcome = self.apply(&mut config).await;
        systemd::ready();
        match &outcome {
            Ok(Reloaded { needs_restart }) if needs_restart.is_empty() => tracing::info!("the file is applied"),
            Ok(Reloaded { needs_restart }) => tracing::warn!("{}", status::restart_warning(needs_restart)),
            Err(error) => tracing::error!("the file is refused, and the old one keeps serving: {error:#}"),
        }
        outcome
    }

    /// Whatever can fail comes first, or is undone.
    async fn apply(&self, config: &mut Config) -> Result<Reloaded> {
        let folder = self.folder.clone();
        let new = spawn_blocking(move || load(&folder)).await??;
        let settings = settings::settings(&new)?;
        self.streams.reload(&new).map_err(failure::usage)?;
        if let Err(error) = self.control.reload(settings, settings::network(&new)).await {
            self.streams.reload(config)?;
            return Err(error.into());
        }
        self.router.reload(&new).await;
        let needs_restart = settings::needs_restart(&self.first, &new);
        self.needs_restart.send_replace(needs_restart.clone());
        *config = new;
        Ok(Reloaded { needs_restart })
    }
}

fn create_tun(name: &str, offload: bool) -> Result<Arc<Tun>> {
    Tun::create(name, offload).map(Arc::new).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => {
                "; run as root or with CAP_NET_ADMIN, or set `interface = false` for forwards and copies alone"
            }
            ErrorKind::NotFound => "; load the tun module, or give the container /dev/net/tun",
            ErrorKind::ResourceBusy => "; another site uses it, so give this one an `interface` of its own",
            _ => "",
        };
        anyhow!("cannot make the interface {name}: {error}{remedy}")
    })
}

async fn hand_over(mut incoming: mpsc::Receiver<Incoming>, streams: Streams) {
    while let Some(next) = incoming.recv().await {
        let streams = streams.clone();
        match next {
            Incoming::Stream(stream) => drop(tokio::spawn(async move { streams.serve(*stream).await })),
            Incoming::Request { peer, body, reply } => drop(reply.send(streams.answer(&peer, body))),
        }
    }
}
