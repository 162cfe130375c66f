//! IPv4 packets, written and read with none of the code under test.

use std::net::SocketAddrV4;

use etherparse::{IpHeaders, Ipv4Header, NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice, ip_number};

pub const TCP_HEADERS: usize = 40;
pub const UDP_HEADERS: usize = 28;
pub const ECT: u8 = 2;
pub const CE: u8 = 3;

pub struct Packet<'a> {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// DSCP and ECN.
    pub class: u8,
    /// `None` for UDP. Its ports and checksum are ignored.
    pub tcp: Option<TcpHeader>,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// The packet, after `headroom` zeros for an Ethernet or a virtio header.
    pub fn write(self, headroom: usize) -> Vec<u8> {
        let (from, to, mut bytes) = (self.from, self.to, Vec::with_capacity(headroom + 60 + self.payload.len()));
        bytes.resize(headroom, 0);
        let mut ip = Ipv4Header::new(0, 64, ip_number::UDP, from.ip().octets(), to.ip().octets()).unwrap();
        (ip.dscp, ip.ecn) = ((self.class >> 2).try_into().unwrap(), (self.class & 3).try_into().unwrap());
        let builder = PacketBuilder::ip(IpHeaders::Ipv4(ip, Default::default()));
        match self.tcp {
            Some(tcp) => {
                let tcp = TcpHeader { source_port: from.port(), destination_port: to.port(), ..tcp };
                builder.tcp_header(tcp).write(&mut bytes, self.payload).unwrap();
            }
            None => builder.udp(from.port(), to.port()).write(&mut bytes, self.payload).unwrap(),
        }
        bytes
    }

    /// # Panics
    /// If the packet is malformed, or a checksum is wrong: no simulated link damages one.
    pub fn read(bytes: &'a [u8]) -> Self {
        let sliced = SlicedPacket::from_ip(bytes).expect("a well-formed packet");
        let Some(NetSlice::Ipv4(ip)) = sliced.net else { panic!("not IPv4") };
        let ip = ip.header().to_header();
        assert_eq!(ip.header_checksum, ip.calc_header_checksum(), "the IP header's checksum");
        let (ports, tcp, payload) = match sliced.transport {
            Some(TransportSlice::Tcp(tcp)) => {
                assert_eq!(Ok(tcp.checksum()), tcp.calc_checksum_ipv4(ip.source, ip.destination), "TCP's checksum");
                ((tcp.source_port(), tcp.destination_port()), Some(tcp.to_header()), tcp.payload())
            }
            Some(TransportSlice::Udp(udp)) => {
                assert_eq!(
                    Ok(udp.checksum()),
                    udp.to_header().calc_checksum_ipv4(&ip, udp.payload()),
                    "UDP's checksum"
                );
                ((udp.source_port(), udp.destination_port()), None, udp.payload())
            }
            _ => panic!("neither TCP nor UDP"),
        };
        let (from, to) =
            (SocketAddrV4::new(ip.source.into(), ports.0), SocketAddrV4::new(ip.destination.into(), ports.1));
        Self { from, to, class: ip.dscp.value() << 2 | ip.ecn.value(), tcp, payload }
    }
}
