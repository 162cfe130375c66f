//! The TLS proxy: `accept -> handshake -> connect -> PROXY header -> relay`.
//!
//! A connection keeps the settings that it was accepted under, so a reload disturbs none.

mod certificates;
mod connection;
mod error;
mod header;
mod metrics;
mod settings;
mod tls_config;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use plait_sys::privileges::raise_descriptor_limit;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::connection::Frontend;
pub use self::error::Error;
use self::metrics::Metrics;
pub use self::settings::{CertificateFiles, ProxyProtocol, Settings, TlsVersion};
pub use crate::Backend;
use crate::{http, net};

/// Reads every file that `tables` name, as starting would, but opens no socket.
pub fn check(tables: &[Settings]) -> Result<(), Error> {
    prepare(tables, &Metrics::new()).map(drop)
}

/// Running listeners. Dropping this closes them, and leaves open connections to run on.
pub struct Proxy {
    listeners: HashMap<SocketAddr, Listener>,
    monitors: HashMap<SocketAddr, AbortOnDropHandle<()>>,
    connections: TaskTracker,
    metrics: Arc<Metrics>,
}

struct Listener {
    bound: SocketAddr,
    frontend: watch::Sender<Arc<Frontend>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Must be called on a tokio runtime.
    pub fn start(tables: &[Settings]) -> Result<Self, Error> {
        let wanted = tables.iter().fold(0, |sum: u64, table| sum.saturating_add(table.max_connections.get() as u64));
        if let Some(most) = raise_descriptor_limit().map(|files| files / 2).filter(|most| *most < wanted) {
            tracing::warn!("the limit on open files allows about {most} connections, fewer than max_connections");
        }
        let mut proxy = Self {
            listeners: HashMap::new(),
            monitors: HashMap::new(),
            connections: TaskTracker::new(),
            metrics: Arc::new(Metrics::new()),
        };
        proxy.apply(tables)?;
        Ok(proxy)
    }

    /// Takes up all of `tables` and the files that they name, or nothing.
    pub fn reload(&mut self, tables: &[Settings]) -> Result<(), Error> {
        self.apply(tables).inspect_err(|_| self.reload_failed())
    }

    /// Counts a reload that failed before there were any tables to take up.
    pub fn reload_failed(&self) {
        self.metrics.reload_ok.set(0);
    }

    fn apply(&mut self, tables: &[Settings]) -> Result<(), Error> {
        let frontends = prepare(tables, &self.metrics)?;
        let listen: HashSet<_> = tables.iter().map(|table| table.listen).collect();
        let monitor: HashSet<_> = tables.iter().filter_map(|table| table.metrics).collect();
        let mut new_listeners = bind(listen.iter().filter(|address| !self.listeners.contains_key(address)))?;
        let new_monitors = bind(monitor.iter().filter(|address| !self.monitors.contains_key(address)))?;

        self.listeners.retain(|address, _| listen.contains(address));
        self.monitors.retain(|address, _| monitor.contains(address));
        self.metrics.loaded(frontends.iter().flat_map(|frontend| &frontend.expiries));
        for frontend in frontends.into_iter().map(Arc::new) {
            let address = frontend.settings.listen;
            if let Some(socket) = new_listeners.remove(&address) {
                let bound = socket.local_addr().unwrap_or(address);
                tracing::info!(listen = %bound, to = %frontend.settings.to, "the proxy is listening");
                let (frontend, current) = watch::channel(frontend);
                let task = tokio::spawn(accept(socket, current, self.connections.clone()));
                self.listeners.insert(address, Listener { bound, frontend, _accepting: AbortOnDropHandle::new(task) });
            } else {
                self.listeners[&address].frontend.send_replace(frontend);
            }
        }
        for (address, socket) in new_monitors {
            let task = tokio::spawn(http::serve(socket, self.metrics.clone()));
            self.monitors.insert(address, AbortOnDropHandle::new(task));
        }
        Ok(())
    }

    /// The address that a table's `listen` was bound to, which differs where that named port 0.
    pub fn bound(&self, listen: SocketAddr) -> Option<SocketAddr> {
        self.listeners.get(&listen).map(|listener| listener.bound)
    }

    pub fn monitored(&self) -> Arc<impl http::Monitored + use<>> {
        self.metrics.clone()
    }

    /// Stops listening and waits for open connections, up to `drain_timeout`. Returns how many are left.
    pub async fn drain(mut self) -> usize {
        let timeouts = self.listeners.drain().map(|(_, listener)| listener.frontend.borrow().settings.drain_timeout);
        let timeout = timeouts.max().unwrap_or(Duration::ZERO);
        self.metrics.draining.set(1);
        self.connections.close();
        tracing::info!(connections = self.connections.len(), ?timeout, "draining");
        let _ = tokio::time::timeout(timeout, self.connections.wait()).await;
        self.connections.len()
    }
}

fn prepare(tables: &[Settings], metrics: &Metrics) -> Result<Vec<Frontend>, Error> {
    let mut frontends: Vec<Frontend> = Vec::new();
    for table in tables {
        if frontends.iter().any(|earlier| earlier.settings.listen == table.listen) {
            return Err(Error::Settings { listen: table.listen, problem: "two tables have this address".into() });
        }
        frontends.push(Frontend::new(table.clone(), metrics)?);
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

async fn accept(socket: TcpListener, frontend: watch::Receiver<Arc<Frontend>>, connections: TaskTracker) {
    loop {
        let (client, from) = net::accept(|| socket.accept()).await;
        let frontend = frontend.borrow().clone();
        if let Some(permit) = frontend.admit() {
            connections.spawn(permit.serve(client, from));
        }
    }
}
