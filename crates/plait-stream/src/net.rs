//! Listening sockets, set up alike for every server in this crate.

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use plait_core::throttle::Throttle;
use socket2::TcpKeepalive;
use tokio::net::TcpListener;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Finds a vanished peer in about two minutes, and keeps NAT mappings open.
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(6);

/// Listens on `address`. `[::]` takes both families, or IPv4 alone on a host with no IPv6.
///
/// Accepted sockets inherit `TCP_NODELAY` and keepalives, which saves five system calls on each.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    listen_beside(address, false)
}

/// The same. If it `shares`, the port may be that of another socket with `SO_REUSEPORT`.
pub fn listen_beside(address: SocketAddr, shares: bool) -> io::Result<TcpListener> {
    match bind(address, false, shares) {
        // The tunnel's own address, or a floating one, may come after the server that listens on it.
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => bind(address, true, shares).inspect(|_| {
            tracing::warn!(
                "this host does not have {} yet; port {} is served once it does",
                address.ip(),
                address.port()
            );
        }),
        bound => bound,
    }
}

fn bind(address: SocketAddr, freebind: bool, shares: bool) -> io::Result<TcpListener> {
    plait_sys::socket::listen_tcp(address, |socket| {
        // IP_FREEBIND holds for IPv6 sockets too.
        socket.set_freebind_v4(freebind)?;
        plait_sys::socket::share_port(socket, shares)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)
    })
}

/// The next client of a TCP or Unix listener. A lack of descriptors or memory is temporary, so it is waited out.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(try_accept: impl Fn() -> F) -> T {
    static WARNINGS: SharedThrottle = SharedThrottle::new();
    loop {
        match try_accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if WARNINGS.allow() {
                    tracing::warn!(%error, "cannot accept connections for now");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// For a fault that hits every client of a server, where one warning says as much as thousands.
pub struct SharedThrottle(Mutex<Throttle>);

impl SharedThrottle {
    #[expect(clippy::new_without_default, reason = "a static needs it to be const")]
    pub const fn new() -> Self {
        Self(Mutex::new(Throttle::new(1, WARNING_INTERVAL)))
    }

    pub fn allow(&self) -> bool {
        self.0.try_lock().is_ok_and(|mut throttle| throttle.allow(Instant::now()).is_some())
    }
}
