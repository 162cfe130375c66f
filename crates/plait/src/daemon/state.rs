//! The parts of a running site, and how they are started.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use plait_control::{Control, Incoming, KeyLog, node::handover::format::Use, store::StoreWorker};
use plait_core::api::Event;
use plait_crypto::Engine;
use plait_data::{Frozen, Plane, auto_workers};
use plait_pki::Name;
use plait_stream::{http, net};
use plait_sys::{netlink, tun::Tun};
use socket2::SockRef;
use tokio::{
    net::TcpListener,
    sync::{Mutex, Notify, mpsc, watch},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    contacts::Tracker,
    inspection::{self, Inspections},
    keeper::Keeper,
    router::{Interface, Router},
    settings,
    streams::Streams,
    takeover::{Holdings, Inherited},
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

/// A daemon, and what only the main task has of it.
pub struct Running {
    pub daemon: Arc<Daemon>,
    pub events: mpsc::Receiver<Event>,
    pub holdings: Holdings,
    pub metrics: Option<AbortOnDropHandle<()>>,
}

/// All that can fail at a start, made and standing still.
pub struct Parts {
    pub control: Control,
    pub holdings: Holdings,
    events: mpsc::Receiver<Event>,
    metrics: Option<TcpListener>,
    authority: Name,
    pub plane: Plane,
    incoming: mpsc::Receiver<Incoming>,
    streams: Streams,
    interface: Option<Interface>,
    learned: Keeper<Learned>,
    told: Vec<String>,
}

impl Parts {
    /// With something `inherited`, another process still serves the site, so the kernel's routes are left alone.
    pub async fn make(
        folder: &Folder,
        config: &Config,
        engine: &Engine,
        key_log: Option<KeyLog>,
        inherited: &mut Inherited,
    ) -> Result<(Self, Frozen)> {
        let (site, settings) = (&config.site, settings::settings(config));
        let worker = StoreWorker::new(folder.store(), settings::network(config));
        let snapshot = worker.maintain(SystemTime::now()).map_err(|error| failure::classify(error.into()))?;
        let authority = snapshot.credentials.authority().clone();
        let workers = site.workers.unwrap_or_else(|| auto_workers(engine.workers()));
        let (learned, mut holdings, mut interface) = (Learned::load(folder), Holdings::default(), None);
        if let Some(name) = &site.interface {
            let files = inherited.take_all(&Use::Interface(name.clone()));
            let addresses = (!files.is_empty()).then(|| inherited.addresses.clone());
            let tun = Arc::new(match addresses {
                Some(_) => Tun::adopt(files, site.offload).with_context(|| format!("cannot take over {name}"))?,
                None => create_tun(name, site.offload, workers)?,
            });
            interface = Some(match inherited.is_takeover {
                true => Interface::open(name, tun.index(), config, addresses, folder).await?,
                false => Interface::set_up(name, tun.index(), config, &learned, folder).await?,
            });
            holdings.tun = Some((name.clone(), tun));
        }
        let tun = holdings.tun.as_ref().map(|(_, tun)| tun.clone());
        let mark = tun.is_some().then_some(netlink::MARK);

        let binds = site.listen.is_some_and(|at| !inherited.has(&Use::Links(at)));
        let mut listen =
            |purpose: fn(SocketAddr) -> Use, at, bind: &dyn Fn(SocketAddr, bool) -> io::Result<TcpListener>| {
                let listener = inherited.listen(purpose, at, bind).with_context(|| format!("cannot listen on {at}"))?;
                holdings.add(purpose(at), &listener)?;
                anyhow::Ok(listener)
            };
        let for_links = |at, shares| plait_control::listen_beside(at, mark, shares);
        let listener = site.listen.map(|at| listen(Use::Links, at, &for_links)).transpose()?;
        let metrics = site.metrics.map(|at| listen(Use::Metrics, at, &net::listen_beside)).transpose()?;
        if let Some((listener, mark)) = listener.as_ref().zip(mark) {
            // The earlier process may have had no interface.
            SockRef::from(listener).set_mark(mark)?;
        }
        let (listen, offload) = (site.listen, site.offload);
        let setup = plait_data::Setup { tun, listen, workers, offload, mark, engine: engine.clone() };
        let (plane, events, frozen) = Plane::start_frozen(setup, binds).context("cannot start the data plane")?;

        let (routes, learned) = (learned.peers.clone(), Keeper::start(folder.clone(), learned));
        let setup = plait_control::Setup {
            settings,
            worker,
            snapshot,
            learned: routes,
            plane: plane.clone(),
            listener,
            mark,
            key_log,
        };
        let (control, incoming) = Control::start_paused(setup);
        let (streams, told) = (Streams::start(control.clone(), config, folder, inherited)?, inherited.up.clone());
        Ok((
            Self { control, holdings, events, metrics, authority, plane, incoming, streams, interface, learned, told },
            frozen,
        ))
    }
}

impl Daemon {
    /// Both planes must be running.
    pub async fn start(folder: Folder, (config, text): (Config, String), engine: Engine, parts: Parts) -> Running {
        let Parts { control, holdings, events, metrics, authority, plane, incoming, streams, interface, learned, told } =
            parts;
        streams.resume();
        let router = Router::start(control.clone(), &config, interface, learned, told).await;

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
        let metrics =
            metrics.map(|listener| AbortOnDropHandle::new(tokio::spawn(http::serve(listener, daemon.clone()))));
        Running { daemon, events, holdings, metrics }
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

fn create_tun(name: &str, offload: bool, queues: usize) -> Result<Tun> {
    Tun::create(name, offload, queues).map_err(|error| {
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
