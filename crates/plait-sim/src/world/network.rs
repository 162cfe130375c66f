//! What the wires and the LANs do: they move packets between hosts, sites and links.

use std::net::SocketAddrV4;

use etherparse::Ipv4Header;
use plait_core::wire::virtio;
use plait_lab::{ETHERNET_HEADER, Shape};

use super::{Event, World};
use crate::{
    host::{CLIENT, FlowId, Route},
    invariants::{self, InboundKey},
    link::{DOWN, UP},
    packet::Packet,
};

impl World {
    /// Puts a site's UDP packet on its link.
    pub(super) fn send_up(&mut self, number: usize, mut packet: Packet<'_>) {
        let link = &mut self.links[number];
        if !link.passes_udp(UP, packet.from.port()) {
            return;
        }
        if let Some(nat) = &mut link.nat {
            packet.from = SocketAddrV4::new(link.address, nat.outward(packet.from.port(), packet.to, self.time));
        }
        let frame = packet.write(ETHERNET_HEADER);
        if link.shapes[UP] == Shape::new() {
            link.carried[UP] += frame.len() as u64;
            self.cross_internet(number, &frame);
        } else {
            self.enter_wire(number, UP, &frame);
        }
    }

    fn cross_internet(&mut self, from: usize, frame: &[u8]) {
        let (sender, to) = (self.links[from].site, packet_destination(frame));
        let link = self.links.iter().position(|link| link.address.octets() == to);
        if let Some(link) = link.filter(|link| !self.links[*link].blocked_sites.contains(&sender)) {
            self.enter_wire(link, DOWN, frame);
        }
    }

    fn enter_wire(&mut self, number: usize, direction: usize, frame: &[u8]) {
        let link = &mut self.links[number];
        if !link.cut[direction] {
            link.wires[direction].handle_frame(frame, &link.shapes[direction], self.time);
            self.arm_wire(number, direction);
        }
    }

    fn arm_wire(&mut self, number: usize, direction: usize) {
        let link = &mut self.links[number];
        self.agenda.arm(
            &mut link.timers[direction],
            link.wires[direction].poll_timeout(),
            Event::Wire(number, direction),
        );
    }

    pub(super) fn wake_wire(&mut self, number: usize, direction: usize) {
        while let Some(frame) = self.links[number].wires[direction].poll_frame(self.time).map(<[u8]>::to_vec) {
            let (link, to) = (&mut self.links[number], packet_destination(&frame));
            if to[0] == 172 {
                self.hand_to_host(&Packet::read(&frame[ETHERNET_HEADER..]));
                continue;
            }
            link.carried[direction] += frame.len() as u64;
            if direction == UP {
                self.cross_internet(number, &frame);
                continue;
            }
            let packet = Packet::read(&frame[ETHERNET_HEADER..]);
            let port = link
                .nat
                .as_ref()
                .map_or(Some(packet.to.port()), |nat| nat.inward(packet.to.port(), packet.from, self.time));
            if let Some(port) = port.filter(|port| link.passes_udp(DOWN, *port)) {
                self.receive_udp(number, port, &packet);
            }
        }
        self.arm_wire(number, direction);
    }

    /// A frame that a site has written to its TUN device, and the key that it came under, if that is known.
    pub(super) fn deliver(&mut self, site: usize, frame: &[u8], key: Option<&InboundKey>) {
        let packet = Packet::read(&frame[virtio::LEN..]);
        let flow = &mut self.flows[FlowId::of(&packet).0.0];
        assert!(flow.traffic.forged.is_none(), "a forged source was let in");
        if let Some(key) = key {
            invariants::check_channel(&packet, &flow.traffic, key);
            let name = &key.table.channels()[key.channel].name;
            if !flow.stats.channels.contains(name) {
                flow.stats.channels.insert(name.clone());
            }
        }
        if usize::from(packet.to.ip().octets()[1]) == site {
            return self.hand_to_host(&packet);
        }
        assert!(self.ledger(site).site.routing.transit, "a packet for another site was let in");
        self.write_tun(site, &forwarded(frame));
        self.with_tunnel(site, |_, _| ());
    }

    fn hand_to_host(&mut self, packet: &Packet<'_>) {
        let (flow, end) = FlowId::of(packet);
        self.flows[flow.0].handle_packet(end, packet, self.time);
        self.drain_flow(flow.0);
    }

    pub(super) fn wake_flow(&mut self, flow: usize) {
        self.flows[flow].handle_timeout(self.time);
        self.drain_flow(flow);
    }

    fn drain_flow(&mut self, number: usize) {
        let (route, mut written) = (self.flows[number].route, [false; 2]);
        while let Some((end, frame)) = self.flows[number].outbox.pop_front() {
            written[end] = true;
            match route {
                Route::Tunnel(sites) => self.write_tun(sites[end], &frame),
                Route::Beside(link) => {
                    let frame = [&[0; ETHERNET_HEADER], &frame[virtio::LEN..]].concat();
                    self.enter_wire(link, if end == CLIENT { UP } else { DOWN }, &frame);
                }
            }
        }
        if let Route::Tunnel(sites) = route {
            (0..2).filter(|end| written[*end]).for_each(|end| self.with_tunnel(sites[end], |_, _| ()));
        }
        let flow = &mut self.flows[number];
        let due = flow.poll_timeout();
        self.agenda.arm(&mut flow.timer, due, Event::Flow(number));
    }
}

/// As a hub's kernel passes it on.
fn forwarded(frame: &[u8]) -> Vec<u8> {
    let (mut header, payload) = Ipv4Header::from_slice(&frame[virtio::LEN..]).unwrap();
    header.time_to_live -= 1;
    assert!(header.time_to_live >= 64 - 2, "a packet has crossed three hubs");
    header.header_checksum = header.calc_header_checksum();
    [&frame[..virtio::LEN], &header.to_bytes(), payload].concat()
}

fn packet_destination(frame: &[u8]) -> [u8; 4] {
    *frame[ETHERNET_HEADER + 16..].first_chunk().unwrap()
}
