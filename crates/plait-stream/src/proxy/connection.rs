//! One client, from its handshake to its last byte.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::HandshakeKind;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::either::Either;

use super::certificates::{Certificates, Expiry};
use super::metrics::{Counters, Failure, Metrics};
use super::tls_config::Acceptor;
use super::{Error, Settings, header};
use crate::backend;
use crate::net::SharedThrottle;
use crate::relay::{Idle, relay};
use crate::tls::TlsStream;

/// One table, with its files read.
pub struct Frontend {
    pub settings: Settings,
    pub expiries: Vec<Expiry>,
    acceptor: Acceptor,
    counters: Counters,
    warnings: SharedThrottle,
}

impl Frontend {
    pub fn new(settings: Settings, metrics: &Metrics) -> Result<Self, Error> {
        let (certificates, expiries) = Certificates::load(&settings.certs)?;
        let acceptor = Acceptor::new(&settings, certificates)?;
        let counters = metrics.listener(settings.listen);
        Ok(Self { settings, expiries, acceptor, counters, warnings: SharedThrottle::new() })
    }

    /// Takes a place under the connection limit, if there is one.
    pub fn admit(self: Arc<Self>) -> Option<ConnectionPermit> {
        self.counters.accepted.inc();
        if self.counters.open.get() as usize >= self.settings.max_connections.get() {
            self.counters.failed(Failure::Limit);
            self.warn(format_args!("refusing clients: max_connections is {}", self.settings.max_connections));
            return None;
        }
        self.counters.open.inc();
        Some(ConnectionPermit(self))
    }

    async fn set_up(&self, client: TcpStream, from: SocketAddr) -> Option<(TlsStream<TcpStream>, backend::Connection)> {
        let client = match timeout(self.settings.handshake_timeout, self.acceptor.accept(client)).await {
            Ok(Ok(client)) => client,
            Ok(Err(error)) => {
                tracing::debug!(%from, %error, "a handshake failed");
                self.counters.failed(Failure::Handshake);
                return None;
            }
            Err(_) => {
                self.counters.failed(Failure::HandshakeTimeout);
                return None;
            }
        };
        let (socket, tls) = client.get_ref();
        match tls.handshake_kind() {
            Some(HandshakeKind::Resumed) => self.counters.resumed_handshakes.inc(),
            _ => self.counters.full_handshakes.inc(),
        };
        let connect = async {
            let mut server = self.settings.to.connect(self.settings.connect_timeout).await?;
            if let Some(version) = self.settings.proxy_protocol {
                server.write_all(&header::encode(version, from, socket.local_addr()?, tls)).await?;
            }
            io::Result::Ok(server)
        };
        match connect.await {
            Ok(server) => Some((TlsStream::from(tokio_rustls::TlsStream::from(client)).accepting_bare_close(), server)),
            Err(error) => {
                self.counters.failed(Failure::Backend);
                self.warn(format_args!("cannot reach the back end {}: {error}", self.settings.to));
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

/// A place under the connection limit.
pub struct ConnectionPermit(Arc<Frontend>);

impl ConnectionPermit {
    pub async fn serve(self, client: TcpStream, from: SocketAddr) {
        let Frontend { settings, counters, .. } = &*self.0;
        // Boxed, so that an idle connection does not keep the memory that its handshake needed.
        let Some((mut client, mut server)) = Box::pin(self.0.set_up(client, from)).await else { return };
        let count = |received, sent| {
            counters.received.inc_by(received);
            counters.sent.inc_by(sent);
        };
        let Err(error) = relay(&mut client, &mut server, Some(settings.idle_timeout), count).await else { return };
        tracing::debug!(%from, %error, "a connection ended early");
        let idle = error.get_ref().is_some_and(|cause| cause.is::<Idle>());
        counters.failed(if idle { Failure::IdleTimeout } else { Failure::Reset });
        // The client sees the failure in the missing close_notify, and the back end in a reset.
        if let Either::Left(server) = &server {
            let _ = server.set_zero_linger();
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.counters.open.dec();
    }
}
