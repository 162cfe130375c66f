//! Sockets for which `[::]` means both families, or IPv4 alone on a host without IPv6.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// Accepted sockets inherit the options that `configure` sets. Needs a tokio runtime.
pub fn listen_tcp(address: SocketAddr, configure: impl FnOnce(&Socket) -> io::Result<()>) -> io::Result<TcpListener> {
    let address = bindable(address);
    let socket = open(address, Type::STREAM)?;
    configure(&socket)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Lets a socket be bound beside another that allows it too, if it `shares`.
pub fn share_port(socket: &Socket, shares: bool) -> io::Result<()> {
    if shares { socket.set_reuse_port(true) } else { Ok(()) }
}

/// A non-blocking socket of the address's family. One for IPv6 takes IPv4 too.
pub fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

pub(crate) fn bindable(address: SocketAddr) -> SocketAddr {
    let lacks_ipv6 = address.ip() == Ipv6Addr::UNSPECIFIED && open(address, Type::DGRAM).is_err();
    if lacks_ipv6 { (Ipv4Addr::UNSPECIFIED, address.port()).into() } else { address }
}

/// About how many bytes a TCP connection has sent a second time.
#[allow(unsafe_code)]
pub fn retransmitted(socket: impl AsFd) -> io::Result<u64> {
    // SAFETY: tcp_info is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and both pointers outlive the call.
    match unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) } {
        0 => Ok(u64::from(info.tcpi_total_retrans) * u64::from(info.tcpi_snd_mss)),
        _ => Err(io::Error::last_os_error()),
    }
}
