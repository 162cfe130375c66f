//! The parts of a running site: how they are started, and how a changed file reaches them.

use std::{
    io::ErrorKind,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use ipnet::IpNet;
use plait_control::{Control, Incoming, KeyLog, store::StoreWorker};
use plait_core::api::Event;
use plait_crypto::Engine;
use plait_data::{Plane, auto_workers};
use plait_sys::{netlink, tun::Tun};
use tokio::{
    sync::{Mutex, mpsc, watch},
    task::spawn_blocking,
};

use super::{
    keeper::Keeper,
    router::{Interface, Router},
    settings,
    streams::Streams,
};
use crate::{
    api::Reloaded,
    config::Config,
    failure,
    folder::Folder,
    forwarding,
    guard::stored::{Learned, Stored},
    systemd,
};

pub struct Daemon {
    folder: Folder,
    pub control: Control,
    pub plane: Plane,
    pub engine: Engine,
    pub router: Router,
    pub streams: Streams,
    pub started: Instant,
    /// The file as it was at the start, which rules the keys that need a restart.
    pub first: Config,
    /// The file in force. Locked for the whole of a reload.
    config: Mutex<Config>,
    pub needs_restart: watch::Sender<Vec<String>>,
    /// The networks that the file in force has this host forward to.
    pub forwarded: watch::Sender<Vec<IpNet>>,
}

impl Daemon {
    pub async fn start(
        folder: Folder,
        config: Config,
        engine: Engine,
        key_log: Option<KeyLog>,
    ) -> Result<(Arc<Self>, mpsc::Receiver<Event>)> {
        let (site, settings) = (&config.site, settings::settings(&config));
        let worker = StoreWorker::new(folder.store(), settings::network(&config));
        let snapshot = worker.maintain(SystemTime::now()).map_err(|error| failure::classify(error.into()))?;
        let workers = site.workers.unwrap_or_else(|| auto_workers(engine.workers()));
        let tun = site.interface.as_deref().map(|name| create_tun(name, site.offload, workers)).transpose()?;
        let mark = tun.is_some().then_some(netlink::MARK);
        let (learned, mut interface) = (Learned::load(&folder), None);
        if let Some((name, tun)) = site.interface.as_deref().zip(tun.as_deref()) {
            interface = Some(Interface::set_up(name, tun.index(), &config, &learned, &folder).await?);
        }

        let listen = |at| plait_control::listen(at, mark).with_context(|| format!("cannot listen on {at}"));
        let listener = site.listen.map(listen).transpose()?;
        let (listen, offload) = (site.listen, site.offload);
        let setup = plait_data::Setup { tun, listen, workers, offload, mark, engine: engine.clone() };
        let (plane, events) = Plane::start(setup).context("cannot start the data plane")?;

        let (keeper, learned) = (Keeper::start(folder.clone(), learned.clone()), learned.peers);
        let setup =
            plait_control::Setup { settings, worker, snapshot, learned, plane: plane.clone(), listener, mark, key_log };
        let (control, incoming) = Control::start(setup);
        let streams = Streams::start(control.clone(), &config, &folder)?;
        tokio::spawn(dispatch_incoming(incoming, streams.clone()));
        let router = Router::start(control.clone(), &config, interface, keeper).await;

        let daemon = Arc::new(Self {
            folder,
            control,
            plane,
            engine,
            router,
            streams,
            started: Instant::now(),
            first: config.clone(),
            forwarded: watch::Sender::new(forwarding::networks(&config)),
            config: Mutex::new(config),
            needs_restart: watch::Sender::default(),
        });

        Ok((daemon, events))
    }

    pub async fn reload(&self) -> Result<Reloaded> {
        let mut config = self.config.lock().await;
        systemd::reloading();
        let outcome = self.apply(&mut config).await;
        systemd::reloaded(outcome.is_ok());
        match &outcome {
            Ok(Reloaded { needs_restart, .. }) if needs_restart.is_empty() => tracing::info!("the file is applied"),
            Ok(Reloaded { needs_restart, .. }) => tracing::warn!("{}", settings::restart_warning(needs_restart)),
            Err(error) => tracing::error!("the file is refused, and the old one keeps serving: {error:#}"),
        }
        outcome
    }

    /// Whatever can fail comes first, or is undone.
    async fn apply(&self, config: &mut Config) -> Result<Reloaded> {
        let folder = self.folder.clone();
        let new = spawn_blocking(move || settings::load(&folder)).await??;
        // A forward may listen on one of the new addresses.
        let before = self.router.add_addresses(&new.site.address).await;
        if let Err(error) = self.apply_to_planes(config, &new).await {
            self.router.reload(config).await;
            return Err(error);
        }
        let warnings = self.router.reload(&new).await.news(&before);
        let needs_restart = settings::needs_restart(&self.first, &new);
        self.needs_restart.send_replace(needs_restart.clone());
        self.forwarded.send_replace(forwarding::networks(&new));
        *config = new;
        Ok(Reloaded { needs_restart, warnings })
    }

    async fn apply_to_planes(&self, old: &Config, new: &Config) -> Result<()> {
        self.streams.reload(new).map_err(failure::usage)?;
        if let Err(error) = self.control.reload(settings::settings(new), settings::network(new)).await {
            self.streams.reload(old)?;
            return Err(failure::classify(error.into()));
        }
        Ok(())
    }
}

fn create_tun(name: &str, offload: bool, queues: usize) -> Result<Arc<Tun>> {
    Tun::create(name, offload, queues).map(Arc::new).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::PermissionDenied => {
                "; run as root or with CAP_NET_ADMIN, or set `interface = false` for forwards and copies alone"
            }
            ErrorKind::NotFound => "; load the tun module, or give the container /dev/net/tun",
            ErrorKind::ResourceBusy => "; another site uses it, so give this one an `interface` of its own",
            ErrorKind::InvalidInput => "; if something else has that name, give this site an `interface` of its own",
            _ => "",
        };
        anyhow!("cannot make the interface {name}: {error}{remedy}")
    })
}

async fn dispatch_incoming(mut incoming: mpsc::Receiver<Incoming>, streams: Streams) {
    while let Some(next) = incoming.recv().await {
        let streams = streams.clone();
        match next {
            Incoming::Stream(stream) => drop(tokio::spawn(async move { streams.serve(*stream).await })),
            Incoming::Request { peer, body, reply } => drop(reply.send(streams.answer(&peer, body))),
        }
    }
}
