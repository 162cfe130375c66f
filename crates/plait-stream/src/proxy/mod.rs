//! The TLS proxy: `accept -> handshake -> connect -> PROXY header -> relay`.
//!
//! A connection keeps the settings that it was accepted under, so a reload disturbs none.

mod access;
pub mod broker;
mod certificates;
mod connection;
mod error;
mod handshake;
mod header;
mod limit;
mod metrics;
pub mod pem;
pub mod records;
mod revocation;
mod settings;
mod status;
mod tls_config;
mod token;
mod upstream;
mod usage;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use plait_acme as acme;
use plait_crypto::Engine;
use plait_sys::privileges::raise_descriptor_limit;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub use self::access::Access;
use self::connection::{Frontend, Limits};
pub use self::error::Error;
use self::handshake::Crypto;
pub use self::handshake::Handshake;
use self::limit::Limiter;
use self::metrics::Metrics;
use self::pem::Reader;
pub use self::revocation::RevocationVerifier;
pub use self::settings::{CertificateFiles, KeySource, ProxyProtocol, Settings, TlsVersion};
use self::status::Status;
use self::token::Tokens;
pub use crate::Backend;
use crate::{http, net};

/// The descriptors that are kept for listeners, /metrics and reloads.
const SPARE_DESCRIPTORS: u64 = 128;

/// Reads every file that `tables` name, and tries their tokens, as starting would, but does not listen or contact a CA.
pub fn check(tables: &[Settings]) -> Result<(), Error> {
    let (engine, access) = (Engine::software(), Access::default());
    let metrics = Metrics::new(&engine);
    prepare_whole(tables, &metrics, &Services::new(engine, &access, &metrics), &access).map(drop)
}

/// What all tables share, across reloads.
struct Services {
    crypto: Crypto,
    /// Any listener answers its challenges, since a CA dials only port 443.
    acme: acme::Client,
    tokens: Tokens,
}

impl Services {
    fn new(engine: Engine, access: &Access, metrics: &Metrics) -> Arc<Self> {
        let crypto = Crypto::new(engine.clone());
        let load_key: acme::KeyLoader = Box::new(move |key| engine.signing_key(key).map_err(|error| error.to_string()));
        let acme = acme::Client::new(Box::new(access.clone()), load_key);
        Arc::new(Self { crypto, acme, tokens: Tokens::new(metrics.token_signatures.clone()) })
    }
}

/// Running listeners. Dropping this closes them, and leaves open connections to run on.
pub struct Proxy {
    listeners: HashMap<SocketAddr, Listener>,
    monitors: HashMap<SocketAddr, AbortOnDropHandle<()>>,
    connections: TaskTracker,
    status: Arc<Status>,
    access: Access,
    services: Arc<Services>,
    limiter: Limiter,
    /// The connections for which there are descriptors.
    capacity: usize,
}

struct Listener {
    bound: SocketAddr,
    frontend: watch::Sender<Arc<Frontend>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Must be called on a tokio runtime.
    pub fn start(tables: &[Settings], access: Access, engine: Engine) -> Result<Self, Error> {
        let wanted = tables.iter().fold(0, |sum: usize, table| sum.saturating_add(table.max_connections.get()));
        let capacity = raise_descriptor_limit()
            .map_or(usize::MAX, |files| ((files - SPARE_DESCRIPTORS.min(files / 2)) / 2) as usize);
        if capacity < wanted {
            tracing::warn!("the limit on open files allows {capacity} connections, fewer than max_connections");
        }
        let status = Arc::new(Status::new(&engine));
        let mut proxy = Self {
            listeners: HashMap::new(),
            monitors: HashMap::new(),
            connections: TaskTracker::new(),
            services: Services::new(engine, &access, &status.metrics),
            status,
            access,
            limiter: Limiter::default(),
            capacity,
        };
        let mut reader = Reader::new(&proxy.access);
        let frontends = prepare(tables, &proxy.status.metrics, &proxy.services, &mut reader)?;
        for skipped in reader.skipped {
            tracing::error!("{skipped}; serving without it");
        }
        proxy.apply(frontends)?;
        Ok(proxy)
    }

    /// Takes up all of `tables` and the files that they name, or nothing. It blocks while a new token is tried.
    pub fn reload(&mut self, tables: &[Settings]) -> Result<(), Error> {
        let frontends = prepare_whole(tables, &self.status.metrics, &self.services, &self.access);
        frontends.and_then(|frontends| self.apply(frontends)).inspect_err(|_| self.reload_failed())
    }

    /// Counts a reload that failed before there were any tables to take up.
    pub fn reload_failed(&self) {
        self.status.metrics.reload_ok.set(0);
    }

    fn apply(&mut self, frontends: Vec<Arc<Frontend>>) -> Result<(), Error> {
        let listen: HashSet<_> = frontends.iter().map(|frontend| frontend.settings.listen).collect();
        let monitor: HashSet<_> = frontends.iter().filter_map(|frontend| frontend.settings.metrics).collect();
        let mut new_listeners = bind(listen.iter().filter(|address| !self.listeners.contains_key(address)))?;
        let new_monitors = bind(monitor.iter().filter(|address| !self.monitors.contains_key(address)))?;

        self.listeners.retain(|address, _| listen.contains(address));
        self.monitors.retain(|address, _| monitor.contains(address));
        self.status.loaded(&frontends);
        self.services.acme.run(frontends.iter().filter_map(|frontend| frontend.certificates.ordered()));
        for frontend in frontends {
            let address = frontend.settings.listen;
            if let Some(socket) = new_listeners.remove(&address) {
                let bound = socket.local_addr().unwrap_or(address);
                tracing::info!(listen = %bound, to = %frontend.settings.to, "the proxy is listening");
                let (frontend, current) = watch::channel(frontend);
                let limits = Limits {
                    listener: Limiter::default(),
                    process: self.limiter.clone(),
                    process_limit: self.capacity,
                };
                let task = tokio::spawn(accept(socket, current, limits, self.connections.clone()));
                self.listeners.insert(address, Listener { bound, frontend, _accepting: AbortOnDropHandle::new(task) });
            } else {
                self.listeners[&address].frontend.send_replace(frontend);
            }
        }
        for (address, socket) in new_monitors {
            let task = tokio::spawn(http::serve(socket, self.status.clone()));
            self.monitors.insert(address, AbortOnDropHandle::new(task));
        }
        Ok(())
    }

    /// The address that a table's `listen` was bound to, which differs where that named port 0.
    pub fn bound(&self, listen: SocketAddr) -> Option<SocketAddr> {
        self.listeners.get(&listen).map(|listener| listener.bound)
    }

    pub fn monitored(&self) -> Arc<impl http::Monitored + use<>> {
        self.status.clone()
    }

    /// Stops listening and waits for open connections, up to `drain_timeout`. Returns how many are left.
    pub async fn drain(mut self) -> usize {
        let timeouts = self.listeners.drain().map(|(_, listener)| listener.frontend.borrow().settings.drain_timeout);
        let timeout = timeouts.max().unwrap_or(Duration::ZERO);
        self.status.metrics.draining.set(1);
        // No challenge could be answered now.
        self.services.acme.run([]);
        self.connections.close();
        tracing::info!(connections = self.connections.len(), ?timeout, "draining");
        let _ = tokio::time::timeout(timeout, self.connections.wait()).await;
        self.connections.len()
    }
}

/// Fails if any block of a file had to be left out, or a new token is away.
fn prepare_whole(
    tables: &[Settings],
    metrics: &Metrics,
    services: &Arc<Services>,
    access: &Access,
) -> Result<Vec<Arc<Frontend>>, Error> {
    let mut reader = Reader::new(access);
    let frontends = prepare(tables, metrics, services, &mut reader)?;
    reader.skipped.into_iter().next().map_or(Ok(frontends), Err)
}

fn prepare(
    tables: &[Settings],
    metrics: &Metrics,
    services: &Arc<Services>,
    reader: &mut Reader<'_>,
) -> Result<Vec<Arc<Frontend>>, Error> {
    if let Some(table) = tables.iter().filter(|table| table.acme.is_some()).nth(acme::MAX_CERTIFICATES) {
        let problem = format!("at most {} tables may have `acme`", acme::MAX_CERTIFICATES);
        return Err(Error::Settings { listen: table.listen, problem });
    }
    let mut frontends: Vec<Arc<Frontend>> = Vec::new();
    for table in tables {
        if frontends.iter().any(|earlier| earlier.settings.listen == table.listen) {
            return Err(Error::Settings { listen: table.listen, problem: "two tables have this address".into() });
        }
        frontends.push(Arc::new(Frontend::new(table.clone(), metrics, services, reader)?));
    }
    Ok(frontends)
}

fn bind<'a>(addresses: impl Iterator<Item = &'a SocketAddr>) -> Result<HashMap<SocketAddr, TcpListener>, Error> {
    let mut listeners = HashMap::new();
    for &address in addresses {
        listeners.insert(address, net::listen(address).map_err(|cause| Error::Listen { address, cause })?);
    }
    Ok(listeners)
}

async fn accept(
    socket: TcpListener,
    frontend: watch::Receiver<Arc<Frontend>>,
    limits: Limits,
    connections: TaskTracker,
) {
    loop {
        let (client, from) = net::accept(|| socket.accept()).await;
        let frontend = frontend.borrow().clone();
        if let Some(permit) = frontend.admit(from, &limits) {
            connections.spawn(permit.serve(client, from));
        }
    }
}
