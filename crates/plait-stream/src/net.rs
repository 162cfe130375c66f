//! Listening sockets, set up alike for every server in this crate.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Finds a vanished peer in about two minutes, and keeps NAT mappings open.
pub const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(6);

/// Listens on `address`. `[::]` takes both families, or IPv4 alone on a host with no IPv6.
///
/// Accepted sockets inherit `TCP_NODELAY` and keepalives, which saves five system calls on each.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return listen(([0, 0, 0, 0], address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// The next client. A lack of descriptors or memory is temporary, so it is waited out.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(%error, "cannot accept connections for now");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
