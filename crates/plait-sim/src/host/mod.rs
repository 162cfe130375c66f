//! The hosts at the two ends of a flow.
//!
//! Site N's LAN is 10.N.0.0/16. Each flow has a client address of its own there, by which its packets are known.

mod cubic;
mod seen;
mod traffic;

use std::{
    collections::VecDeque,
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
    time::{Duration, Instant},
};

use etherparse::{
    TcpHeader,
    TcpOptionElement::{MaximumSegmentSize, Timestamp},
};
use plait_core::wire::virtio;

pub use self::traffic::{Stats, Traffic};
use self::{
    cubic::Cubic,
    seen::{Order, Seen},
};
use crate::{
    agenda::Timer,
    packet::{CE, ECT, Packet, TCP_HEADERS, UDP_HEADERS},
};

/// The ends of a flow.
pub const CLIENT: usize = 0;
pub const SERVICE: usize = 1;
/// The last two bytes of every service's address.
const SERVICE_HOST: u32 = 0xff01;
const SYN_TIMEOUT: Duration = Duration::from_secs(1);
/// A gap counts as loss once this many segments have come after it (RFC 5681 section 3.2).
const DUPLICATE_ACKS: u64 = 3;
static PAYLOAD: [u8; 65_000] = [0x5a; 65_000];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowId(pub(crate) usize);

/// Where a flow's packets enter the network.
#[derive(Clone, Copy)]
pub enum Route {
    /// At these sites, by end.
    Tunnel([usize; 2]),
    /// On a link, past its site: the flow is another host's.
    Beside(usize),
}

pub struct Flow {
    pub traffic: Traffic,
    pub route: Route,
    pub timer: Timer,
    /// Frames for a TUN device, each with the end that sends it.
    pub outbox: VecDeque<(usize, Vec<u8>)>,
    pub stats: Stats,
    pub stopped: bool,
    addresses: [SocketAddrV4; 2],
    started: Instant,
    measured: Instant,
    /// The UDP packets or SYNs that the client has sent, and the ACKs that the receiver has.
    sent: u64,
    acks: u64,
    /// By the end that receives.
    seen: [Seen; 2],
    sender: Option<Cubic>,
    /// The receiver's gaps that may yet fill, and the segments that it has not acknowledged.
    open_gaps: VecDeque<Range<u64>>,
    unacknowledged: u32,
    /// What the ACKs tell the sender, as SACK and ECE would: from which ACK on, and of which byte.
    congestion: VecDeque<(u64, u64)>,
}

impl FlowId {
    /// The flow of a packet, and the end that it is for.
    pub(crate) fn of(packet: &Packet<'_>) -> (Self, usize) {
        let host = |address: SocketAddrV4| address.ip().to_bits() & 0xffff;
        let (client, end) = if host(packet.to) == SERVICE_HOST { (packet.from, SERVICE) } else { (packet.to, CLIENT) };
        (Self(host(client) as usize), end)
    }
}

impl Flow {
    pub fn new(id: FlowId, traffic: Traffic, route: Route, now: Instant) -> Self {
        let [client, service] = match route {
            Route::Tunnel(sites) => sites.map(|site| Ipv4Addr::new(10, site as u8, 0, 0)),
            Route::Beside(_) => [Ipv4Addr::new(172, 16, 0, 0); 2],
        };
        let address = |network: Ipv4Addr, host: u32, port| SocketAddrV4::new((network.to_bits() | host).into(), port);
        Self {
            traffic,
            route,
            timer: Timer::default(),
            outbox: VecDeque::new(),
            stats: Stats::new(now),
            stopped: false,
            addresses: [
                address(traffic.forged.unwrap_or(client), id.0 as u32, traffic.client_port),
                address(service, SERVICE_HOST, traffic.port),
            ],
            started: now,
            measured: now,
            sent: 0,
            acks: 0,
            seen: Default::default(),
            sender: None,
            open_gaps: VecDeque::new(),
            unacknowledged: 0,
            congestion: VecDeque::new(),
        }
    }

    /// Returns what has arrived, and counts from zero again.
    pub fn take_stats(&mut self, now: Instant) -> Stats {
        let stats = std::mem::replace(&mut self.stats, Stats::new(now));
        Stats { span: now - std::mem::replace(&mut self.measured, now), gap: stats.gap.max(now - stats.last), ..stats }
    }

    /// When each UDP packet was sent that has not arrived, or whose echo has not.
    pub fn missing(&self) -> impl Iterator<Item = Instant> {
        self.seen[self.measuring_end()].missing(self.sent).map(|number| self.due(number))
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        (!self.stopped).then(|| self.sender.as_ref().map_or(self.due(self.sent), Cubic::poll_timeout))
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_none_or(|due| now < due) {
            return;
        }
        if let Some(sender) = &mut self.sender {
            sender.handle_timeout(now);
            return self.send_data(now);
        }
        if self.traffic.interval.is_some() {
            let payload = [&self.sent.to_be_bytes(), &PAYLOAD[8..self.traffic.size - UDP_HEADERS]].concat();
            self.send(CLIENT, None, &payload);
        } else {
            self.send(CLIENT, Some(self.syn(false)), &[]);
        }
        self.sent += 1;
    }

    pub fn handle_packet(&mut self, end: usize, packet: &Packet<'_>, now: Instant) {
        let Some(tcp) = &packet.tcp else { return self.handle_udp(end, packet, now) };
        let option = tcp.options_iterator().next().map(Result::unwrap);
        match option {
            Some(MaximumSegmentSize(mss)) => {
                if end == SERVICE {
                    self.send(SERVICE, Some(self.syn(true)), &[]);
                }
                if end == self.sending_end() && self.sender.is_none() {
                    let rtt = (now - self.due(self.sent - 1)).max(Duration::from_millis(1));
                    self.sender = Some(Cubic::new(mss.into(), rtt, now));
                }
            }
            Some(Timestamp(number, _)) => {
                self.seen[end].insert(number.into()..u64::from(number) + 1);
                let sender = self.sender.as_mut().expect("data came before its ACK");
                let acked = unwrap_sequence(tcp.acknowledgment_number, sender.acked);
                while let Some((_, at)) = self.congestion.pop_front_if(|(from, _)| *from <= number.into()) {
                    sender.handle_congestion(at, now);
                }
                sender.handle_ack(acked, now);
            }
            _ => return self.handle_data(end, tcp, packet, now),
        }
        self.send_data(now);
    }

    fn handle_udp(&mut self, end: usize, packet: &Packet<'_>, now: Instant) {
        let number = u64::from_be_bytes(*packet.payload.first_chunk().unwrap());
        assert_eq!(packet.payload.len(), self.traffic.size - UDP_HEADERS);
        let order = self.seen[end].insert(number..number + 1);
        if end == self.measuring_end() {
            self.count(packet, &order, now);
            self.stats.delays.0.push(now - self.due(number));
        } else {
            self.send(SERVICE, None, packet.payload);
        }
    }

    fn handle_data(&mut self, end: usize, tcp: &TcpHeader, packet: &Packet<'_>, now: Instant) {
        let (start, len) = (unwrap_sequence(tcp.sequence_number, self.seen[end].end), packet.payload.len() as u64);
        let order = self.seen[end].insert(start..start + len);
        self.count(packet, &order, now);
        if let Order::Early(gap) = order {
            self.open_gaps.push_back(gap);
        }
        let seen = &self.seen[end];
        while let Some(gap) = self.open_gaps.pop_front_if(|gap| seen.end >= gap.end + DUPLICATE_ACKS * len) {
            self.congestion.extend(seen.lacks_any_of(&gap).then_some((self.acks, gap.end - 1)));
        }
        self.congestion.extend((packet.class & 3 == CE).then_some((self.acks, start)));
        self.unacknowledged += 1;
        if self.unacknowledged >= 2 || tcp.psh || !self.open_gaps.is_empty() {
            let mut ack = TcpHeader { ack: true, acknowledgment_number: seen.end as u32, ..TcpHeader::default() };
            ack.set_options(&[Timestamp(self.acks as u32, 0)]).unwrap();
            (self.acks, self.unacknowledged) = (self.acks + 1, 0);
            self.send(end, Some(ack), &[]);
        }
    }

    fn count(&mut self, packet: &Packet<'_>, order: &Order, now: Instant) {
        let stats = &mut self.stats;
        (stats.packets, stats.bytes) = (stats.packets + 1, stats.bytes + packet.payload.len() as u64);
        stats.reordered += u64::from(*order == Order::Late);
        stats.marked += u64::from(packet.class & 3 == CE);
        (stats.gap, stats.last) = (stats.gap.max(now - stats.last), now);
    }

    fn send_data(&mut self, now: Instant) {
        let Some(sender) = self.sender.as_mut().filter(|_| !self.stopped) else { return };
        let (mss, mut at) = (sender.mss, sender.next);
        let most = if self.traffic.joined { PAYLOAD.len() / mss } else { 1 };
        let mut left = sender.poll_segments(most, now);
        while left > 0 {
            let count = left.min(most);
            left -= count;
            let tcp = TcpHeader { ack: true, psh: left == 0, sequence_number: at as u32, ..TcpHeader::default() };
            let frame = self.send(self.sending_end(), Some(tcp), &PAYLOAD[..count * mss]);
            if count > 1 {
                // VIRTIO_NET_HDR_GSO_TCPV4, and the size of each segment.
                frame[1] = 1;
                frame[4..6].copy_from_slice(&(mss as u16).to_ne_bytes());
            }
            at += (count * mss) as u64;
        }
    }

    fn syn(&self, ack: bool) -> TcpHeader {
        let mut syn = TcpHeader { syn: true, ack, ..TcpHeader::default() };
        syn.set_options(&[MaximumSegmentSize((self.traffic.size - TCP_HEADERS) as u16)]).unwrap();
        syn
    }

    fn send(&mut self, end: usize, tcp: Option<TcpHeader>, payload: &[u8]) -> &mut Vec<u8> {
        let class = if self.traffic.ecn && !payload.is_empty() { ECT } else { 0 };
        let packet = Packet { from: self.addresses[end], to: self.addresses[1 - end], class, tcp, payload };
        &mut self.outbox.push_back_mut((end, packet.write(virtio::LEN))).1
    }

    /// When the client sends a UDP packet or a SYN.
    fn due(&self, number: u64) -> Instant {
        self.started + self.traffic.interval.unwrap_or(SYN_TIMEOUT) * number as u32
    }

    fn sending_end(&self) -> usize {
        if self.traffic.reverse { SERVICE } else { CLIENT }
    }

    fn measuring_end(&self) -> usize {
        if self.traffic.echo { CLIENT } else { SERVICE }
    }
}

fn unwrap_sequence(number: u32, near: u64) -> u64 {
    near.wrapping_add_signed((number.wrapping_sub(near as u32) as i32).into())
}
