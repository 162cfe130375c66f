//! The plain server at the far end of a proxy or a service.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio_util::either::Either;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    Address(SocketAddr),
    /// Resolved for each connection.
    Name(String, u16),
    Unix(PathBuf),
}

pub(crate) type Connection = Either<TcpStream, UnixStream>;

/// The packet that ends TCP's handshake, and wakes the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastAck {
    Sent,
    /// Until the first data, `TCP_QUICKACK` or 200 ms, so that the server wakes once. Only an address's is held.
    Held,
}

impl Backend {
    pub(crate) async fn connect(&self, timeout: Duration, last_ack: LastAck) -> io::Result<Connection> {
        let connect = async {
            let tcp = match self {
                Self::Address(address) => {
                    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                    if last_ack == LastAck::Held {
                        SockRef::from(&socket).set_tcp_quickack(false)?;
                    }
                    socket.connect(*address).await?
                }
                Self::Name(host, port) => Box::pin(plait_sys::happy_eyeballs::connect(host, *port)).await?,
                Self::Unix(path) => return UnixStream::connect(path).await.map(Either::Right),
            };
            tcp.set_nodelay(true)?;
            Ok(Either::Left(tcp))
        };
        tokio::time::timeout(timeout, connect).await?
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        let is_name = |host: &str| rustls_pki_types::DnsName::try_from(host).is_ok();
        match text.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port))) if is_name(host) => Ok(Self::Name(host.to_owned(), port)),
            _ => Err(format!("{text:?} is neither HOST:PORT nor unix:PATH")),
        }
    }
}

plait_core::deserialize_from_str!(Backend);

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_back_end_is_an_address_a_name_or_a_socket() {
        for text in ["[::1]:80", "web.internal:8080", "unix:/run/web.sock"] {
            assert_eq!(text.parse::<Backend>().unwrap().to_string(), text);
        }
        for text in ["web", ":80", "http://web:80", "web:99999", "unix:"] {
            assert!(text.parse::<Backend>().is_err(), "{text}");
        }
    }
}
