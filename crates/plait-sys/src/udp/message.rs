//! `sendmsg` and `recvmmsg`, with their control messages.

use std::{
    io, mem,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::fd::AsRawFd,
    ptr,
};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP, c_int};
use socket2::SockAddr;

use super::Udp;

const SLOT: usize = 65_536;

/// Room for every control message that is asked for or sent, aligned for their headers.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Control([u8; 160]);

/// Buffers for one [`Udp::receive`]. Their pages cost nothing until datagrams reach them.
pub struct RecvBatch {
    bytes: Vec<u8>,
    /// Each datagram's length and that of its control messages, unless it was cut short.
    received: Vec<Option<(usize, usize)>>,
    names: [libc::sockaddr_in6; Self::SLOTS],
    controls: [Control; Self::SLOTS],
}

/// One datagram, or several from one sender that GRO has joined.
pub struct Datagram<'a> {
    pub bytes: &'a mut [u8],
    /// The length of each but the last; never zero.
    pub segment: usize,
    /// IPv4 addresses are never in their IPv6 form.
    pub remote: SocketAddr,
    /// Known on a listening socket.
    pub local: Option<IpAddr>,
    /// DSCP and ECN.
    pub class: u8,
}

impl Default for RecvBatch {
    fn default() -> Self {
        // SAFETY: a socket address of zeros is valid.
        let names = unsafe { mem::zeroed() };
        Self {
            bytes: vec![0; Self::SLOTS * SLOT],
            received: Vec::new(),
            names,
            controls: [Control([0; 160]); Self::SLOTS],
        }
    }
}

impl RecvBatch {
    pub const SLOTS: usize = 16;

    pub fn get(&mut self, index: usize) -> Option<Datagram<'_>> {
        let (len, control_len) = (*self.received.get(index)?)?;
        let (bytes, remote) = (&mut self.bytes[index * SLOT..][..len], address(&self.names[index]));
        let mut datagram = Datagram { bytes, segment: len.max(1), remote, local: None, class: 0 };
        self.controls[index].read(control_len, &mut datagram);
        Some(datagram)
    }
}

impl Udp {
    /// Sends `bytes` as datagrams of `segment` bytes each, but for the last. A connected socket needs no `to`.
    pub fn send(
        &self,
        bytes: &[u8],
        segment: usize,
        class: u8,
        to: Option<SocketAddr>,
        from: Option<IpAddr>,
    ) -> io::Result<()> {
        let (mut control, mut used) = (Control([0; 160]), 0);
        if segment < bytes.len() {
            control.put(&mut used, SOL_UDP, libc::UDP_SEGMENT, segment as u16);
        }
        if class != 0 && to.map_or(self.is_v6, |to| to.is_ipv6()) {
            control.put(&mut used, IPPROTO_IPV6, libc::IPV6_TCLASS, c_int::from(class));
        } else if class != 0 {
            control.put(&mut used, IPPROTO_IP, libc::IP_TOS, c_int::from(class));
        }
        match from {
            Some(IpAddr::V4(local)) => {
                let (ipi_spec_dst, ipi_addr) =
                    (libc::in_addr { s_addr: local.to_bits().to_be() }, libc::in_addr { s_addr: 0 });
                control.put(
                    &mut used,
                    IPPROTO_IP,
                    libc::IP_PKTINFO,
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr },
                );
            }
            Some(IpAddr::V6(local)) => {
                let info = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: local.octets() }, ipi6_ifindex: 0 };
                control.put(&mut used, IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
            }
            None => {}
        }
        // Linux takes an IPv4 address on a socket of both families.
        let name = to.map(SockAddr::from);
        let mut vector = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: a header of zeros is valid.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        if let Some(name) = &name {
            (header.msg_name, header.msg_namelen) = (name.as_ptr().cast_mut().cast(), name.len());
        }
        (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
        (header.msg_control, header.msg_controllen) = (control.0.as_mut_ptr().cast(), used as _);
        // SAFETY: the header points to the name, the bytes and the control messages, which outlive the call.
        let sent = unsafe { libc::sendmsg(self.socket.as_raw_fd(), &header, 0) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Fills the first slots of `batch`, at most `most`, and returns how many.
    pub fn receive(&self, batch: &mut RecvBatch, most: usize) -> io::Result<usize> {
        // SAFETY: headers and vectors of zeros are valid.
        let (mut headers, mut vectors): ([libc::mmsghdr; RecvBatch::SLOTS], [libc::iovec; RecvBatch::SLOTS]) =
            unsafe { mem::zeroed() };
        let buffers = batch.bytes.chunks_exact_mut(SLOT).zip(&mut batch.names).zip(&mut batch.controls);
        for ((header, vector), ((bytes, name), control)) in headers.iter_mut().zip(&mut vectors).zip(buffers).take(most)
        {
            let header = &mut header.msg_hdr;
            *vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: SLOT };
            (header.msg_name, header.msg_namelen) = (ptr::from_mut(name).cast(), size_of::<libc::sockaddr_in6>() as _);
            (header.msg_iov, header.msg_iovlen) = (vector, 1);
            (header.msg_control, header.msg_controllen) = (control.0.as_mut_ptr().cast(), size_of::<Control>() as _);
        }
        let most = most.min(RecvBatch::SLOTS) as _;
        // SAFETY: the first `most` headers point to buffers of the stated sizes, which outlive the call.
        let count = unsafe { libc::recvmmsg(self.socket.as_raw_fd(), headers.as_mut_ptr(), most, 0, ptr::null_mut()) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        batch.received.clear();
        for header in &headers[..count] {
            let whole = header.msg_hdr.msg_flags & libc::MSG_TRUNC == 0;
            batch.received.push(whole.then_some((header.msg_len as usize, header.msg_hdr.msg_controllen as _)));
        }
        Ok(count)
    }
}

const HEADER: usize = size_of::<libc::cmsghdr>();

impl Control {
    fn put<T: Copy>(&mut self, used: &mut usize, level: c_int, kind: c_int, value: T) {
        let room = &mut self.0[*used..][..HEADER + size_of::<T>()];
        // SAFETY: a header of zeros is valid, and `room` has the size of a header and a `T`.
        unsafe {
            let mut header: libc::cmsghdr = mem::zeroed();
            (header.cmsg_len, header.cmsg_level, header.cmsg_type) = (room.len() as _, level, kind);
            room.as_mut_ptr().cast::<libc::cmsghdr>().write_unaligned(header);
            room[HEADER..].as_mut_ptr().cast::<T>().write_unaligned(value);
        }
        *used += room.len().next_multiple_of(size_of::<usize>());
    }

    /// Fills in the segment length, the local address and the traffic class.
    fn read(&self, used: usize, Datagram { segment, local, class, .. }: &mut Datagram<'_>) {
        let mut rest = &self.0[..used.min(self.0.len())];
        while rest.len() >= HEADER {
            // SAFETY: `rest` has a header's size, and any bytes make a valid one.
            let header = unsafe { rest.as_ptr().cast::<libc::cmsghdr>().read_unaligned() };
            let len: usize = header.cmsg_len as _;
            let Some(data) = rest.get(HEADER..len) else { break };
            let number = data.first_chunk().map(|bytes| c_int::from_ne_bytes(*bytes));
            match (header.cmsg_level, header.cmsg_type) {
                (SOL_UDP, libc::UDP_GRO) => *segment = number.map_or(*segment, |number| (number as usize).max(1)),
                (IPPROTO_IP, libc::IP_TOS) => *class = data.first().copied().unwrap_or(0),
                (IPPROTO_IPV6, libc::IPV6_TCLASS) => *class = number.unwrap_or(0) as u8,
                (IPPROTO_IP, libc::IP_PKTINFO) => *local = data.last_chunk::<4>().map(|bytes| IpAddr::from(*bytes)),
                (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    *local = data.first_chunk::<16>().map(|bytes| IpAddr::from(*bytes).to_canonical())
                }
                _ => {}
            }
            rest = rest.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
    }
}

fn address(name: &libc::sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(name.sin6_port);
    // An IPv4 socket address has its address where IPv6 has the flow label.
    if c_int::from(name.sin6_family) == libc::AF_INET {
        return (Ipv4Addr::from(name.sin6_flowinfo.to_ne_bytes()), port).into();
    }
    let ip = Ipv6Addr::from(name.sin6_addr.s6_addr);
    ip.to_ipv4_mapped().map_or(SocketAddrV6::new(ip, port, 0, name.sin6_scope_id).into(), |ip| (ip, port).into())
}
