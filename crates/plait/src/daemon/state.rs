//! The parts of a running site, and how they are started.

use std::{
    io::ErrorKind,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use plait_control::{Control, Incoming, KeyLog, store::StoreWorker};
use plait_core::api::Event;
use plait_crypto::Engine;
use plait_data::{Plane, auto_workers};
use plait_pki::Name;
use plait_sys::{netlink, tun::Tun};
use tokio::sync::{Mutex, Notify, mpsc, watch};

use super::{
    contacts::Tracker,
    inspection::{self, Inspections},
    keeper::Keeper,
    router::{Interface, Router},
    settings,
    streams::Streams,
};
use crate::{
    config::{Config, Source},
    failure,
    folder::Folder,
    guard::stored::{Learned, Stored},
    trial::{Stage, Trial, Uptime},
};

pub struct Daemon {
    pub folder: Folder,
    pub authority: Name,
    pub control: Control,
    pub plane: Plane,
    pub engine: Engine,
    pub router: Router,
    pub streams: Streams,
    pub started: Instant,
    /// The file as it was at the start, which rules the keys that need a restart.
    pub first: Config,
    /// Locked for the whole of a reload.
    pub in_force: Mutex<InForce>,
    /// Changed only under the lock on `in_force`.
    pub trial: watch::Sender<Option<Trial>>,
    /// Rung when only a new start can take a file back.
    pub restart: Notify,
    pub contacts: Tracker,
    pub inspections: Inspections,
    pub needs_restart: watch::Sender<Vec<String>>,
    /// The file in force, for whoever cannot wait for a reload to end.
    pub config: watch::Sender<Config>,
}

pub struct InForce {
    pub config: Config,
    pub text: String,
    /// Whether `first` is a file that is still on trial.
    pub started_on_trial: bool,
}

impl Daemon {
    pub async fn start(
        folder: Folder,
        (config, text): (Config, String),
        engine: Engine,
        key_log: Option<KeyLog>,
    ) -> Result<(Arc<Self>, mpsc::Receiver<Event>)> {
        let (site, settings) = (&config.site, settings::settings(&config));
        let worker = StoreWorker::new(folder.store(), settings::network(&config));
        let snapshot = worker.maintain(SystemTime::now()).map_err(|error| failure::classify(error.into()))?;
        let authority = snapshot.credentials.authority().clone();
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
        let router = Router::start(control.clone(), &config, interface, keeper).await;

        let trial = resume_trial(&folder, &text);
        let started_on_trial =
            trial.as_ref().is_some_and(|trial| trial.good != text && trial.left(&Uptime::now()).is_some());
        let daemon = Arc::new(Self {
            contacts: Tracker::start(&folder),
            inspections: Inspections::default(),
            trial: watch::Sender::new(trial),
            restart: Notify::new(),
            folder,
            authority,
            control,
            plane,
            engine,
            router,
            streams,
            started: Instant::now(),
            first: config.clone(),
            config: watch::Sender::new(config.clone()),
            in_force: Mutex::new(InForce { config, text, started_on_trial }),
            needs_restart: watch::Sender::default(),
        });
        tokio::spawn(dispatch_incoming(incoming, daemon.clone()));
        Ok((daemon, events))
    }

    pub fn is_authority(&self) -> bool {
        self.authority == self.first.site.name
    }
}

/// A rejected file that has been corrected or replaced since needs no standing in for.
fn resume_trial(folder: &Folder, text: &str) -> Option<Trial> {
    let trial = Trial::load(folder)?;
    let is_rejected =
        || Source::read(&folder.file()).map_or(trial.good == text, |file| trial.has_rejected(file.text()));
    if matches!(trial.stage, Stage::Overriding { .. }) && !is_rejected() {
        _ = Trial::store(None, folder).inspect_err(|error| tracing::warn!("{error:#}"));
        return None;
    }
    Some(trial)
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

async fn dispatch_incoming(mut incoming: mpsc::Receiver<Incoming>, daemon: Arc<Daemon>) {
    while let Some(next) = incoming.recv().await {
        let daemon = daemon.clone();
        match next {
            Incoming::Stream(stream) => drop(tokio::spawn(async move { daemon.streams.serve(*stream).await })),
            Incoming::Request { peer, body, reply } => match inspection::topic(&body) {
                Some(topic) => {
                    drop(tokio::spawn(async move { reply.send(daemon.answer_inspection(&peer, topic).await) }))
                }
                None => drop(reply.send(daemon.streams.answer(&peer, body))),
            },
        }
    }
}
