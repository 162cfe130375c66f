//! UDP sockets that send and receive in batches, with GSO and GRO.

#![allow(unsafe_code)]

mod message;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

pub use message::{Datagram, RecvBatch};
use rustix::net::sockopt;
use socket2::{Socket, Type};

use crate::socket;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub mark: Option<u32>,
    pub gro: bool,
    /// The size to ask for each of the two buffers.
    pub buffer: usize,
}

/// A non-blocking socket. It sets DF, and ignores what ICMP says of the path's MTU.
#[derive(Debug)]
pub struct Udp {
    socket: Socket,
    is_v6: bool,
}

impl Udp {
    /// Binds `count` sockets to one address. Each datagram goes to the socket whose index is its fourth byte modulo
    /// `count`. `[::]` takes both families, or IPv4 alone where there is no IPv6.
    pub fn listen(address: SocketAddr, device: Option<&str>, count: usize, options: &Options) -> io::Result<Vec<Self>> {
        Self::join(socket::bindable(address), device, 0..count, options)
    }

    /// Binds more sockets beside this one, so that its group of `present` has `count`.
    pub fn grow(&self, present: usize, count: usize, options: &Options) -> io::Result<Vec<Self>> {
        let device = self.socket.device()?.map(|name| String::from_utf8_lossy(&name).into_owned());
        Self::join(self.local_address()?, device.as_deref(), present..count, options)
    }

    fn join(
        mut address: SocketAddr,
        device: Option<&str>,
        places: Range<usize>,
        options: &Options,
    ) -> io::Result<Vec<Self>> {
        let (count, mut group) = (places.end, Vec::new());
        for _ in places {
            let udp = Self::new(address, options)?;
            if let Some(device) = device {
                udp.socket.bind_device(Some(device.as_bytes()))?;
            }
            // Asked for any port, the kernel would otherwise also offer those of other groups.
            udp.socket.set_reuse_port(address.port() != 0)?;
            match udp.is_v6 {
                true => udp.set(libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, &1)?,
                false => udp.set(libc::IPPROTO_IP, libc::IP_PKTINFO, &1)?,
            }
            udp.socket.bind(&address.into())?;
            udp.socket.set_reuse_port(true)?;
            address.set_port(udp.local_address()?.port());
            group.push(udp);
        }
        // Without it the kernel steers by address and port, which is as correct.
        if let Some(Err(error)) = group.first().map(|first| first.steer(count as u32)) {
            tracing::debug!("UDP sockets are not steered by priority: {error}");
        }
        Ok(group)
    }

    /// A socket with a port of its own, connected to `remote`.
    pub fn dial(
        remote: SocketAddr,
        device: Option<&str>,
        local: Option<IpAddr>,
        options: &Options,
    ) -> io::Result<Self> {
        let udp = Self::new(remote, options)?;
        if let Some(device) = device {
            udp.socket.bind_device(Some(device.as_bytes()))?;
        }
        if let Some(local) = local {
            udp.socket.bind(&SocketAddr::new(local, 0).into())?;
        }
        udp.socket.connect(&remote.into())?;
        Ok(udp)
    }

    /// Takes a socket that another process has set up. GRO stays on, since joined datagrams may be waiting.
    pub fn adopt(file: OwnedFd, options: &Options) -> io::Result<Self> {
        let socket = Socket::from(file);
        let udp = Self { is_v6: socket.local_addr()?.is_ipv6(), socket };
        if let Some(mark) = options.mark {
            udp.socket.set_mark(mark)?;
        }
        if options.gro {
            udp.set_gro(true);
        }
        Ok(udp)
    }

    /// Once it is off, joined datagrams that are waiting can no longer be told apart.
    pub fn set_gro(&self, on: bool) {
        if let Err(error) = self.set(libc::SOL_UDP, libc::UDP_GRO, &libc::c_int::from(on)) {
            tracing::debug!("no UDP GRO: {error}");
        }
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into())
    }

    /// The MTU of the interface that a connected socket sends on. It sends nothing.
    ///
    /// The route's own figure is only a start, since any ICMP message can lower that.
    pub fn route_mtu(&self) -> io::Result<usize> {
        static ZEROS: [u8; u16::MAX as usize] = [0; _];
        let believed = if self.is_v6 { sockopt::ipv6_mtu(self)? } else { sockopt::ip_mtu(self)? } as usize;
        let headers = if self.socket.peer_addr()?.as_socket().is_some_and(|peer| peer.ip().to_canonical().is_ipv6()) {
            48
        } else {
            28
        };
        // The kernel checks a datagram's size before it holds it back for more, and drops it when that is too much.
        let hold = |len: usize| self.socket.send_with_flags(&ZEROS[..len], libc::MSG_MORE).is_ok();
        let fits = |mtu: usize| hold(mtu.saturating_sub(headers)) && !hold(ZEROS.len());
        let (mut fitting, mut too_large) = (believed, ZEROS.len());
        let mut trial = believed + 1;
        while trial < too_large && trial > fitting {
            *(if fits(trial) { &mut fitting } else { &mut too_large }) = trial;
            trial = fitting.midpoint(too_large);
        }
        Ok(fitting)
    }

    /// What the kernel granted of [`Options::buffer`], which it reports doubled.
    pub fn receive_buffer(&self) -> io::Result<usize> {
        Ok(self.socket.recv_buffer_size()? / 2)
    }

    fn new(address: SocketAddr, options: &Options) -> io::Result<Self> {
        let udp = Self { socket: socket::open(address, Type::DGRAM)?, is_v6: address.is_ipv6() };
        if udp.is_v6 {
            udp.socket.set_recv_tclass_v6(true)?;
            udp.set(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_PROBE)?;
            udp.set(libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, &1)?;
        }
        udp.socket.set_recv_tos_v4(true)?;
        udp.set(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_PROBE)?;
        if let Some(mark) = options.mark {
            udp.socket.set_mark(mark)?;
        }
        // Forcing passes the system's limit, and needs NET_ADMIN.
        if sockopt::set_socket_recv_buffer_size_force(&udp, options.buffer).is_err() {
            udp.socket.set_recv_buffer_size(options.buffer)?;
        }
        if sockopt::set_socket_send_buffer_size_force(&udp, options.buffer).is_err() {
            udp.socket.set_send_buffer_size(options.buffer)?;
        }
        if options.gro {
            udp.set_gro(true);
        }
        Ok(udp)
    }

    fn steer(&self, count: u32) -> io::Result<()> {
        let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let mut program = [
            step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, 3),
            step(libc::BPF_ALU | libc::BPF_MOD | libc::BPF_K, count),
            step(libc::BPF_RET | libc::BPF_A, 0),
        ];
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        self.set(libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)
    }

    fn set<T>(&self, level: libc::c_int, name: libc::c_int, value: &T) -> io::Result<()> {
        let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel reads `len` bytes from `value`, which has that many, and checks any pointer among them.
        let result = unsafe { libc::setsockopt(self.socket.as_raw_fd(), level, name, value, len) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    /// Each segment's bytes, and what came with them.
    fn receive(socket: &Udp, segments: usize) -> Vec<(Vec<u8>, SocketAddr, Option<IpAddr>, u8)> {
        let (mut batch, mut all) = (RecvBatch::default(), Vec::new());
        while all.len() < segments {
            assert_eq!(
                poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&rustix::fs::Timespec { tv_sec: 30, tv_nsec: 0 })),
                Ok(1)
            );
            for index in 0..socket.receive(&mut batch, 4).unwrap() {
                let Datagram { bytes, segment, remote, local, class } = batch.get(index).unwrap();
                all.extend(bytes.chunks(segment).map(|bytes| (bytes.to_vec(), remote, local, class)));
            }
        }
        all
    }

    #[test]
    fn a_batch_is_steered_and_is_answered_from_the_address_that_was_dialled() {
        let options = Options { mark: None, gro: true, buffer: 1 << 20 };
        for listen in ["[::]:0", "0.0.0.0:0"] {
            let group = Udp::listen(listen.parse().unwrap(), None, 4, &options).unwrap();
            let remote = SocketAddr::from(([127, 0, 0, 9], group[0].local_address().unwrap().port()));
            let dialler = Udp::dial(remote, None, None, &options).unwrap();
            dialler.send(&[6; 250], 100, 0xba, None, None).unwrap();
            let heard = receive(&group[2], 3);
            let (from, local) = (dialler.local_address().unwrap(), Some(remote.ip()));
            assert_eq!(heard, [100, 100, 50].map(|len| (vec![6; len], from, local, 0xba)));
            group[0].send(b"back", 4, 0, Some(from), local).unwrap();
            assert_eq!(receive(&dialler, 1)[0].0, b"back");
        }
    }
}
