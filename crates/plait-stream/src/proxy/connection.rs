//! One client, from its handshake to its last byte.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use plait_crypto::pool;
use rustls::HandshakeKind;
use rustls_pki_types::UnixTime;
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::either::Either;

use super::certificates::{Certificates, Expiry};
use super::limit::{Limiter, Permit, Refused};
use super::metrics::{Counters, Failure, Metrics};
use super::pem::Reader;
use super::records::RecordStream;
use super::tls_config::Acceptor;
use super::upstream::Upstream;
use super::{Access, Error, Services, Settings, header};
use crate::backend::{self, Backend, LastAck};
use crate::net::SharedThrottle;
use crate::relay::{Idle, relay};

/// How long /healthz waits for a back end that has failed.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);

/// One table, with its files read.
pub struct Frontend {
    pub settings: Settings,
    pub certificates: Arc<Certificates>,
    acceptor: Acceptor,
    pub(super) services: Arc<Services>,
    access: Access,
    /// Whether the last attempt to reach the back end failed.
    backend_down: AtomicBool,
    counters: Counters,
    warnings: SharedThrottle,
}

/// The limits that one listener's clients count against. They outlive reloads.
pub struct Limits {
    pub listener: Limiter,
    /// Shared by all listeners, as the descriptors are.
    pub process: Limiter,
    pub process_limit: usize,
}

impl Frontend {
    pub fn new(
        settings: Settings,
        metrics: &Metrics,
        services: &Arc<Services>,
        reader: &mut Reader<'_>,
    ) -> Result<Self, Error> {
        let certificates = Arc::new(Certificates::load(&settings, services, reader)?);
        let frontend = Self {
            acceptor: Acceptor::new(&settings, &certificates, reader)?,
            certificates,
            services: services.clone(),
            access: reader.access.clone(),
            backend_down: AtomicBool::new(false),
            counters: metrics.listener(settings.listen),
            warnings: SharedThrottle::new(),
            settings,
        };
        if let Err(problem) = frontend.check_crl() {
            tracing::warn!("{problem}");
        }
        Ok(frontend)
    }

    /// Takes a place under the connection limits, if there is one for this client.
    pub fn admit(self: Arc<Self>, from: SocketAddr, limits: &Limits) -> Option<ConnectionPermit> {
        self.counters.accepted.inc();
        let acquire = |limiter: &Limiter, limit, name| {
            let refuse = |refused: &Refused| match refused {
                Refused::Full => {
                    self.counters.failed(Failure::Limit);
                    self.warn(format_args!("refusing clients: {name} allows {limit} connections"));
                }
                Refused::SourceOverShare => {
                    self.counters.failed(Failure::SourceLimit);
                    let source = from.ip().to_canonical();
                    self.warn(format_args!(
                        "refusing {source}: the last tenth of what {name} allows is kept for others"
                    ));
                }
            };
            limiter.acquire(from.ip(), limit).inspect_err(refuse).ok()
        };
        let _permits = [
            acquire(&limits.listener, self.settings.max_connections.get(), "max_connections")?,
            acquire(&limits.process, limits.process_limit, "the limit on open files")?,
        ];
        self.counters.open.inc();
        Some(ConnectionPermit { frontend: self, _permits })
    }

    /// A load balancer sends no clients to an unhealthy proxy, so this itself finds out when the back end has returned.
    pub async fn health(&self) -> Result<(), String> {
        self.check_crl()?;
        self.certificates.health()?;
        if self.backend_down.load(Relaxed) {
            self.connect(HEALTH_TIMEOUT).await.map_err(|error| self.unreachable(&error))?;
        }
        Ok(())
    }

    pub fn crl_expiry(&self) -> Option<&Expiry> {
        self.acceptor.crl_expiry.as_ref()
    }

    fn check_crl(&self) -> Result<(), String> {
        match self.crl_expiry().filter(|expiry| expiry.unix_time <= UnixTime::now().as_secs() as i64) {
            Some(Expiry { file, .. }) => Err(format!(
                "a revocation list in {} has expired, so its issuer's clients are refused; renew it, and reload",
                file.display()
            )),
            None => Ok(()),
        }
    }

    async fn connect(&self, within: Duration) -> io::Result<backend::Connection> {
        let connected = match (self.settings.to.connect(within, LastAck::Held).await, &self.settings.to) {
            (Err(denied), Backend::Unix(path)) if denied.kind() == io::ErrorKind::PermissionDenied => {
                let brokered = timeout(within, self.access.connect(path, denied)).await;
                brokered.unwrap_or_else(|elapsed| Err(elapsed.into())).map(Either::Right)
            }
            (connected, _) => connected,
        };
        self.backend_down.store(connected.is_err(), Relaxed);
        connected
    }

    fn unreachable(&self, error: &io::Error) -> String {
        format!("cannot reach the back end {}: {error}", self.settings.to)
    }

    async fn set_up(
        &self,
        client: TcpStream,
        from: SocketAddr,
    ) -> Option<(RecordStream<TcpStream>, backend::Connection)> {
        let client = match timeout(self.settings.handshake_timeout, self.acceptor.accept(client, &self.services)).await
        {
            Ok(Ok(client)) => client?,
            Ok(Err(error)) if error.get_ref().is_some_and(|cause| cause.is::<pool::Error>()) => {
                self.counters.failed(Failure::Limit);
                self.warn(format_args!("refusing clients: {error}"));
                return None;
            }
            Ok(Err(error)) => {
                tracing::debug!(%from, %error, "a handshake failed");
                self.counters.failed(Failure::Handshake);
                if let Err(problem) = self.check_crl() {
                    self.warn(format_args!("{problem}"));
                }
                return None;
            }
            Err(_) => {
                self.counters.failed(Failure::HandshakeTimeout);
                return None;
            }
        };
        match client.tls().handshake_kind() {
            Some(HandshakeKind::Resumed) => self.counters.resumed_handshakes.inc(),
            _ => self.counters.full_handshakes.inc(),
        };
        let connect = async {
            let mut server = self.connect(self.settings.connect_timeout).await?;
            // Whatever cuts the connection short, even a kill, the back end sees a reset and the client no close_notify.
            if let Either::Left(server) = &server {
                server.set_zero_linger()?;
            }
            if let Some(version) = self.settings.proxy_protocol {
                server.write_all(&header::encode(version, from, client.socket.local_addr()?, &client)).await?;
            }
            io::Result::Ok(server)
        };
        match connect.await {
            Ok(server) => {
                let stream = client.into_stream(&self.services.crypto.engine);
                Some((stream.inspect_err(|error| self.warn(format_args!("{error}"))).ok()?, server))
            }
            Err(error) => {
                self.counters.failed(Failure::Backend);
                self.warn(format_args!("{}", self.unreachable(&error)));
                None
            }
        }
    }

    fn warn(&self, message: std::fmt::Arguments<'_>) {
        if self.warnings.allow() {
            tracing::warn!(listen = %self.settings.listen, "{message}");
        }
    }
}

/// A place under the connection limits.
pub struct ConnectionPermit {
    frontend: Arc<Frontend>,
    _permits: [Permit; 2],
}

impl ConnectionPermit {
    pub async fn serve(self, client: TcpStream, from: SocketAddr) {
        let Frontend { settings, counters, .. } = &*self.frontend;
        // Boxed, so that an idle connection does not keep the memory that its handshake needed.
        let Some((mut client, server)) = Box::pin(self.frontend.set_up(client, from)).await else { return };
        let mut server = Upstream::new(server, self.frontend.services.crypto.open_connection());
        let count = |received, sent| {
            counters.received.inc_by(received);
            counters.sent.inc_by(sent);
        };
        match relay(&mut client, &mut server, Some(settings.idle_timeout), count).await {
            Ok(()) => {
                if let Either::Left(server) = &server.connection {
                    let _ = SockRef::from(server).set_linger(None);
                }
            }
            Err(error) => {
                tracing::debug!(%from, %error, "a connection ended early");
                let idle = error.get_ref().is_some_and(|cause| cause.is::<Idle>());
                counters.failed(if idle { Failure::IdleTimeout } else { Failure::Reset });
            }
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.frontend.counters.open.dec();
    }
}
