//! Makes TCP connections that get through: from the right interface, round the tunnel, through a proxy.

use std::{
    error::Error,
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use plait_core::{api::Bind, text::excerpt};
use socket2::{Socket, TcpKeepalive, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use crate::{
    failure::{LinkFailureKind, Unavailable},
    settings::{PathSettings, Proxy},
};

/// Segments this small fit any path of 1280 bytes, so a handshake survives a black hole, whenever it opens.
const MSS: u32 = 1200;
/// Keeps a NAT's mapping open and finds a vanished peer in a minute, for about 10 MB a month.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5)).with_retries(6);
/// Keeps a stream's queue in the scheduler, not in the kernel.
const NOTSENT_LOWAT: u32 = 128 << 10;
/// Short, because the kernel's pauses between SYNs grow long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For everything from the first byte to the first message.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_PROXY_ANSWER: usize = 16 << 10;

pub(super) type Connection = tokio_rustls::TlsStream<TcpStream>;

/// Sets the options that every connection between sites has.
pub(super) fn configure(socket: &Socket, mark: Option<u32>) -> io::Result<()> {
    socket.set_tcp_mss(MSS)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_tcp_notsent_lowat(NOTSENT_LOWAT)?;
    mark.map_or(Ok(()), |mark| socket.set_mark(mark))
}

/// Connects to the path's endpoint. `address` is that of its first hop.
pub(super) async fn connect(path: &PathSettings, address: SocketAddr, mark: Option<u32>) -> io::Result<TcpStream> {
    let about = |what: String| move |error: io::Error| io::Error::new(error.kind(), format!("{what}: {error}"));
    if let SocketAddr::V6(v6) = address
        && (v6.ip().is_unicast_link_local() && v6.scope_id() == 0 && !matches!(path.bind, Some(Bind::Interface(_))))
    {
        let example = format!("[{}%eth0]:{}", v6.ip(), v6.port());
        return Err(io::Error::other(format!("{address} is link-local, so name its interface, as in {example}")));
    }
    let socket = plait_sys::socket::open(address, Type::STREAM).map_err(about(address.to_string()))?;
    configure(&socket, mark).map_err(about(address.to_string()))?;
    match &path.bind {
        Some(Bind::Interface(name)) => {
            socket.bind_device(Some(name.as_bytes())).map_err(about(format!("bind {name}")))?
        }
        Some(Bind::Address(ip)) => socket.bind(&SocketAddr::new(*ip, 0).into()).map_err(about(format!("bind {ip}")))?,
        None => {}
    }
    let connected = within(CONNECT_TIMEOUT, TcpSocket::from_std_stream(socket.into()).connect(address)).await;
    let mut stream = connected.map_err(about(address.to_string()))?;
    // Dialling a port of this host on which nobody listens can, by chance, reach the dialling socket itself.
    if stream.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    if let Some(proxy) = &path.proxy {
        tunnel(&mut stream, proxy, &path.endpoint).await.map_err(about(format!("the proxy {}", proxy.address)))?;
    }
    Ok(stream)
}

/// HTTP CONNECT (RFC 9110, section 9.3.6). A TLS server never speaks first, so nothing can follow the answer.
async fn tunnel(stream: &mut TcpStream, proxy: &Proxy, endpoint: &str) -> io::Result<()> {
    if !endpoint.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(io::Error::other("the endpoint is not a plain HOST:PORT"));
    }
    let login = proxy.credentials.as_ref().map(|basic| format!("Proxy-Authorization: Basic {basic}\r\n"));
    let request = format!("CONNECT {endpoint} HTTP/1.1\r\nHost: {endpoint}\r\n{}\r\n", login.unwrap_or_default());
    stream.write_all(request.as_bytes()).await?;
    let mut answer = Vec::with_capacity(512);
    loop {
        if stream.read_buf(&mut answer).await? == 0 {
            return Err(io::Error::other("it closed the connection"));
        }
        if let Some(verdict) = proxy_answer(&answer) {
            return verdict.map_err(|why| io::Error::new(ErrorKind::PermissionDenied, why));
        }
    }
}

/// Reads a proxy's answer to CONNECT; `None` while it is incomplete.
pub fn proxy_answer(answer: &[u8]) -> Option<Result<(), String>> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    Some(match (response.parse(answer), response.code) {
        (Ok(httparse::Status::Partial), _) if answer.len() <= MAX_PROXY_ANSWER => return None,
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(()),
        (Ok(httparse::Status::Complete(_)), Some(407)) => {
            Err("it answered 407: give its credentials as http://USER:PASSWORD@HOST:PORT".into())
        }
        (Ok(httparse::Status::Complete(_)), Some(code)) => {
            Err(excerpt(&format!("it answered {code} {}", response.reason.unwrap_or_default())))
        }
        _ => Err("its answer is not HTTP".into()),
    })
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::Error::new(ErrorKind::TimedOut, "no answer")))
}

/// An error in words that an operator can act on.
pub(super) fn describe(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(tls) => plait_pki::explain(tls),
        None if error.kind() == ErrorKind::UnexpectedEof => "the peer closed the connection".into(),
        None => error.to_string(),
    }
}

pub(super) fn classify(error: &io::Error) -> LinkFailureKind {
    let about_certificate = |inner: &(dyn Error + Send + Sync + 'static)| {
        inner.is::<plait_pki::Refusal>() || inner.downcast_ref().is_some_and(plait_pki::is_about_certificate)
    };
    match error.kind() {
        _ if error.get_ref().is_some_and(about_certificate) => LinkFailureKind::Certificate,
        ErrorKind::InvalidData | ErrorKind::PermissionDenied => LinkFailureKind::Refused,
        _ => LinkFailureKind::Unreachable,
    }
}

impl From<io::Error> for Unavailable {
    fn from(error: io::Error) -> Self {
        Self::Temporary(describe(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxys_answer_is_read_once_it_is_whole() {
        let good = b"HTTP/1.0 200 Connection established\r\nProxy-agent: x\r\n\r\n";
        assert!((0..good.len()).all(|length| proxy_answer(&good[..length]).is_none()));
        assert_eq!(proxy_answer(good), Some(Ok(())));
        assert_eq!(proxy_answer(b"HTTP/1.1 403 No\r\n\r\n"), Some(Err("it answered 403 No".into())));
        assert!(proxy_answer(b"HTTP/1.1 407 \r\n\r\n").unwrap().unwrap_err().contains("credentials"));
        assert!(proxy_answer(b"SSH-2.0-OpenSSH\r\n").unwrap().is_err());
        assert!(
            proxy_answer(&[b"HTTP/1.1 200 OK\r\nX: ".as_slice(), &[b'x'; MAX_PROXY_ANSWER]].concat()).unwrap().is_err()
        );

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let mut answer = *good;
            answer[random.usize(..good.len())] = random.u8(..);
            assert!(proxy_answer(&answer) != Some(Ok(())) || answer[9] == b'2');
        }
    }
}
