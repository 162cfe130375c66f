//! What the dispatcher and the kernel do around a `Tunnel`.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, SocketAddr, SocketAddrV4},
    time::{Duration, Instant},
};

use plait_core::{
    Tunnel,
    api::Bind,
    io::{Action, Io, SendErrors, Target, Transmit},
    wire::outer::Endpoints,
};

use super::{Event, World};
use crate::{
    packet::{Packet, UDP_HEADERS},
    site::{Gso, Socket},
    tcp::Segment,
};

impl World {
    /// Gives a site's tunnel, if it runs, one input, and does all that follows.
    pub(super) fn with_tunnel(&mut self, site: usize, act: impl FnOnce(&mut Tunnel, Instant)) {
        let (now, _span) = (self.clock(site), tracing::error_span!("tunnel", site).entered());
        let Some(process) = &mut self.sites[site].process else { return };
        act(&mut process.tunnel, now);
        loop {
            let process = self.sites[site].process.as_mut().unwrap();
            if let Some(action) = process.tunnel.poll_action() {
                self.act(site, action).into_iter().for_each(|io| self.process(site).tunnel.handle_io(io, now));
            } else if let Some(mut transmit) = process.tunnel.poll_transmit(now) {
                let errors = self.transmit(site, &mut transmit);
                self.process(site).tunnel.handle_io(Io::Sent(transmit, errors), now);
            } else if process.tunnel.poll_timeout().is_some_and(|due| due <= now) {
                process.spin_guard.check(process.ledger.peers.len(), self.time);
                process.tunnel.handle_timeout(now);
            } else {
                let due = process.tunnel.poll_timeout().into_iter().chain(process.pipeline.poll_timeout()).min();
                let due = due.map(|due| self.rings(site, due));
                let timer = &mut self.sites[site].process.as_mut().unwrap().tunnel_timer;
                return self.agenda.arm(timer, due, Event::Tunnel(site));
            }
        }
    }

    pub(super) fn wake_tunnel(&mut self, site: usize) {
        let (now, mut frames) = (self.clock(site), Vec::new());
        let Some(process) = &mut self.sites[site].process else { return };
        if process.pipeline.poll_timeout().is_some_and(|due| due <= now) {
            process.spin_guard.check(process.ledger.peers.len(), self.time);
        }
        process.pipeline.flush(now, &mut |frame, _| frames.push(frame.to_vec()));
        process.pipeline.poll_notices().for_each(|notice| process.tunnel.handle_notice(notice, now));
        self.with_tunnel(site, |_, _| ());
        frames.into_iter().for_each(|frame| self.deliver(site, &frame, None));
    }

    /// A frame from a site's LAN.
    pub(super) fn write_tun(&mut self, site: usize, frame: &[u8]) {
        let now = self.clock(site);
        let Some(process) = &mut self.sites[site].process else { return };
        process.frame[..frame.len()].copy_from_slice(frame);
        process.tunnel.handle_frame(&mut process.frame, frame.len(), now);
    }

    /// One ESP packet, from there or over TCP.
    pub fn receive(&mut self, site: usize, esp: &[u8], from: Option<Endpoints>, class: u8) {
        let (now, mut frames) = (self.clock(site), Vec::new());
        let Some(process) = &mut self.sites[site].process else { return };
        let (key, write) = (process.ledger.inbound_key(esp), &mut |frame: &[u8], _| frames.push(frame.to_vec()));
        process.pipeline.handle_packets(&mut esp.to_vec(), std::iter::once(0..esp.len()), from, class, now, write);
        process.pipeline.coalescer.flush(write);
        assert!(
            frames.is_empty() || !process.revoked.contains(&key.as_ref().unwrap().peer),
            "a revoked peer was heard"
        );
        process.pipeline.poll_notices().for_each(|notice| process.tunnel.handle_notice(notice, now));
        self.wake_tunnel(site);
        frames.into_iter().for_each(|frame| self.deliver(site, &frame, key.as_ref()));
    }

    pub(super) fn receive_framed(&mut self, site: usize, framed: &[u8]) {
        unframe(framed).for_each(|esp| self.receive(site, esp, None, 0));
    }

    pub(super) fn bound_link(&mut self, site: usize, bind: Option<&Bind>) -> usize {
        let Some(Bind::Interface(name)) = bind else { panic!("a simulated path binds to the name of a link") };
        self.link_index(site, name)
    }

    fn act(&mut self, site: usize, action: Action) -> Option<Io> {
        match action {
            Action::Open { socket, .. } if self.sites[site].out_of_sockets => {
                return Some(Io::OpenFailed { socket, error: "too many open files".into() });
            }
            Action::Open { socket, remote, bind, lane, .. } => {
                let (link, port) = (self.bound_link(site, bind.as_ref()), self.sites[site].last_port + 1);
                self.sites[site].last_port = port;
                let sockets = &mut self.process(site).sockets;
                assert!(sockets.values().filter(|open| open.lane == lane).count() < 2, "a lane leaks sockets");
                sockets.insert(socket.serial, Socket { lane, link, port, remote: v4(remote), packets: 0 });
                return Some(Io::Opened { socket, port });
            }
            Action::QueryMtu { lane, bind, .. } => {
                let link =
                    if bind.is_some() { self.bound_link(site, bind.as_ref()) } else { self.sites[site].links[0] };
                return Some(Io::RouteMtu { lane, mtu: Some(self.links[link].mtu) });
            }
            Action::Close(socket) => match self.process(site).carriers.remove(&socket.serial) {
                Some((connection, end)) => self.hang_up(connection, end, "closed"),
                None => drop(self.process(site).sockets.remove(&socket.serial).expect("a socket is closed once")),
            },
            Action::Event(event) => self.after_on(site, Duration::ZERO, move |world| world.event(site, event)),
            Action::Listen(bind) => {
                let (link, port) = (self.bound_link(site, bind.as_ref()), self.sites[site].last_port + 1);
                (self.sites[site].last_port, self.process(site).listener) = (port, Some((link, port)));
                return Some(Io::Listening(Some(port)));
            }
            Action::SetPriority { .. } => {}
        }
        None
    }

    fn transmit(&mut self, site: usize, transmit: &mut Transmit) -> SendErrors {
        let (count, peer, gso) = (transmit.batch.count(), transmit.lane.peer, self.sites[site].gso);
        let process = self.sites[site].process.as_mut().unwrap();
        self.largest_batch = self.largest_batch.max(count);
        let (link, port, to) = match transmit.target {
            Target::Listener { to, .. } => {
                let (link, port) = process.listener.expect("the site listens");
                (link, port, v4(to.remote))
            }
            Target::Dialled(id) => {
                let Some(socket) = process.sockets.get_mut(&id.serial) else {
                    return SendErrors { failed: count, ..SendErrors::default() };
                };
                socket.packets += count as u64;
                (socket.link, socket.port, socket.remote)
            }
            Target::Carrier(id) => {
                let Some(&(connection, end)) = process.carriers.get(&id.serial) else {
                    return SendErrors { failed: count, ..SendErrors::default() };
                };
                let framed = self.encoder.framed(&mut transmit.batch).to_vec();
                unframe(&framed).for_each(|esp| process.ledger.check_sent(peer, esp));
                self.write(connection, end, Segment::Packets(framed));
                let (change, now) = (self.room_change(connection, end), self.clock(site));
                change.into_iter().for_each(|io| self.process(site).tunnel.handle_io(io, now));
                return SendErrors::default();
            }
        };
        let (mut errors, mut encoder, is_control) =
            (SendErrors::default(), std::mem::take(&mut self.encoder), transmit.batch.is_control());
        for run in encoder.datagrams(&mut transmit.batch) {
            let batched = transmit.gso && run.bytes.len() > run.segment;
            errors.gso_refused |= batched && gso == Gso::Refused;
            let vanishes = batched && (gso == Gso::Vanishes || (gso == Gso::Refused && is_control));
            for esp in run.bytes.chunks(run.segment) {
                self.process(site).ledger.check_sent(peer, esp);
                self.digest =
                    BuildHasherDefault::<DefaultHasher>::new().hash_one((self.digest, self.elapsed(), esp.len()));
                if esp.len() + UDP_HEADERS > self.links[link].mtu {
                    errors.too_big += 1;
                } else if !vanishes {
                    let from = SocketAddrV4::new(self.links[link].address, port);
                    self.send_up(link, Packet { from, to, class: run.class, tcp: None, payload: esp });
                }
            }
        }
        self.encoder = encoder;
        errors
    }

    /// A datagram that has reached a site's port.
    pub(super) fn receive_udp(&mut self, link: usize, port: u16, packet: &Packet<'_>) {
        let site = self.links[link].site;
        let Some(process) = &self.sites[site].process else { return };
        let listens = process.listener == Some((link, port));
        let connected = |socket: &Socket| (socket.link, socket.port, socket.remote) == (link, port, packet.from);
        if listens || process.sockets.values().any(connected) {
            let from = Endpoints { remote: packet.from.into(), local: listens.then_some(IpAddr::V4(*packet.to.ip())) };
            self.receive(site, packet.payload, Some(from), packet.class);
        }
    }
}

fn unframe(mut framed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (len, rest) = framed.split_first_chunk()?;
        let (esp, rest) = rest.split_at(u16::from_be_bytes(*len).into());
        framed = rest;
        Some(esp)
    })
}

fn v4(address: SocketAddr) -> SocketAddrV4 {
    let SocketAddr::V4(address) = address else { panic!("the simulated internet is IPv4") };
    address
}
