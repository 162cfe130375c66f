//! What the daemon does around a `Node`: it dials, carries messages and keeps the store.

use std::{net::SocketAddr, time::Duration};

use plait_control::{
    failure::{
        LinkFailure,
        LinkFailureKind::{Certificate, Refused, Unreachable},
    },
    message::{Message, Text},
    node::{Attempt, Call, Candidate, Node, NotLinked, Now, Output},
};
use plait_core::{
    api::{Bind, Event as PlaneEvent},
    io::Io,
    policy::route::PeerId,
};
use rustls::NamedGroup;

use super::{Event, World};
use crate::{
    site::listen_address,
    tcp::{self, Connection, DIALLER, KEEPALIVE, LISTENER, Outcome, Role, Segment},
};

const SMALL_WORLD: usize = 16;
const DISK: Duration = Duration::from_millis(5);
const RESOLVER: Duration = Duration::from_millis(20);
/// After each SYN, as before Linux 6.5, up to the daemon's limit of five seconds.
const SYN_PAUSES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(2), Duration::from_secs(2)];

type Connected = Box<dyn FnOnce(&mut World, Option<[usize; 2]>)>;

impl World {
    /// Gives a site, if it runs, one input, and acts on its outputs.
    pub fn input<T>(&mut self, site: usize, act: impl FnOnce(&mut Node, Now) -> T) -> Option<T> {
        let (now, _span) = (self.now(site), tracing::error_span!("node", site).entered());
        let outcome = act(&mut self.sites[site].process.as_mut()?.node, now);
        self.drain_node(site);
        Some(outcome)
    }

    /// As if the site's tunnel had sent this event.
    pub fn event(&mut self, site: usize, event: PlaneEvent) {
        match event {
            PlaneEvent::WantCarrier { peer, path, channel } => self.dial_carrier(site, peer, path, channel),
            event => drop(self.input(site, |node, now| node.handle_event(event, now))),
        }
    }

    pub(super) fn wake_node(&mut self, site: usize) {
        let Some(process) = &mut self.sites[site].process else { return };
        process.spin_guard.check(process.ledger.peers.len(), self.time);
        self.input(site, Node::handle_timeout);
    }

    fn drain_node(&mut self, site: usize) {
        let mut has_acted = false;
        while let Some(output) = self.process(site).node.poll_output() {
            has_acted |= matches!(output, Output::Plane(_));
            self.act_on(site, output);
        }
        let (due, is_small) = (self.process(site).node.poll_timeout(), self.sites.len() <= SMALL_WORLD);
        let (due, process) = (self.rings(site, due), self.sites[site].process.as_mut().unwrap());
        // A report visits every peer, which a large hub cannot afford at each input.
        if has_acted || is_small {
            let peers = process.node.report().peers;
            process.revoked = peers.iter().filter(|peer| peer.revoked).map(|peer| peer.id).collect();
        }
        self.agenda.arm(&mut process.node_timer, Some(due), Event::Node(site));
    }

    fn act_on(&mut self, site: usize, output: Output) {
        match output {
            Output::Plane(command) => {
                self.sites[site].process.as_mut().unwrap().ledger.record(&command, &mut self.secrets);
                self.with_tunnel(site, |tunnel, now| tunnel.handle_command(command, now));
            }
            Output::Send(link, message) => {
                let json = json_of(&message);
                tracing::debug!(site, ?link, "sends {json:.160}");
                self.transcript.push((site, json.clone()));
                if let Some((connection, end)) = self.process(site).links.get(&link).copied() {
                    self.write(connection, end, Segment::Message(json));
                }
            }
            Output::Close(link) => {
                if let Some((connection, end)) = self.process(site).links.remove(&link) {
                    self.hang_up(connection, end, "closed");
                }
            }
            Output::Dial(attempt) => {
                self.dials.push(attempt.clone());
                self.process(site).dialling.push(attempt.clone());
                let (bind, address) = (attempt.path.bind.clone(), attempt.address);
                self.connect(site, bind.as_ref(), address, move |world, ends| {
                    world.handle_dialled(site, attempt, ends)
                });
            }
            Output::StopDialling(peer) => self.process(site).dialling.retain(|attempt| attempt.peer != peer),
            Output::Resolve { .. } if self.resolver_hangs => {}
            Output::Resolve { peer, name } => self.after_on(site, RESOLVER, move |world| {
                let found = world.names.get(&name).cloned().ok_or("no such name".to_owned());
                world.input(site, |node, now| node.handle_addresses(peer, &name, found, now));
            }),
            Output::Store(requester, request) => self.after_on(site, DISK, move |world| {
                let now = world.now(site).wall;
                let response = world.sites[site].worker.run(request, now);
                world.input(site, |node, now| node.handle_store_response(requester, response, now));
            }),
            Output::Routing => {}
        }
    }

    /// Calls `done` after the handshakes of TCP and TLS, with the links at the two ends if a site has answered.
    fn connect(
        &mut self,
        site: usize,
        bind: Option<&Bind>,
        to: SocketAddr,
        done: impl FnOnce(&mut Self, Option<[usize; 2]>) + 'static,
    ) {
        let own = self.bound_link(site, bind);
        self.send_syn(site, (own, to), &SYN_PAUSES, Box::new(done));
    }

    fn send_syn(&mut self, site: usize, (own, to): (usize, SocketAddr), pauses: &'static [Duration], done: Connected) {
        let listener = (0..self.sites.len()).find(|site| to.ip() == listen_address(*site));
        let ends = listener.map(|listener| [own, self.sites[listener].links[0]]);
        let passes = |ends: &[usize; 2], world: &Self| (0..2).all(|from| tcp::passes(*ends, from, &world.links));
        // A listener that is down sends a reset, and so does nobody's address on its network.
        let one_way = tcp::delay(ends.unwrap_or([own, self.sites[site].links[0]]), DIALLER, &self.links);
        let answered = !self.black_holes.contains(&to) && ends.is_none_or(|ends| passes(&ends, self));
        self.after_on(site, if answered { 6 * one_way } else { pauses[0] }, move |world| {
            if !answered && pauses.len() > 1 {
                return world.send_syn(site, (own, to), &pauses[1..], done);
            }
            let listens = |ends: &[usize; 2]| world.sites[world.links[ends[LISTENER]].site].is_running();
            done(world, ends.filter(|ends| answered && listens(ends) && passes(ends, world)));
        });
    }

    fn handle_dialled(&mut self, site: usize, attempt: Attempt, ends: Option<[usize; 2]>) {
        let greet = |ends: [usize; 2]| {
            let theirs = self.candidate([ends[LISTENER], ends[DIALLER]], None)?;
            Ok((ends, [self.candidate(ends, Some(attempt.clone()))?, theirs]))
        };
        let greeted = ends.ok_or(LinkFailure::new(Unreachable, "no answer")).and_then(greet);
        self.link_up(site, attempt, greeted);
    }

    fn link_up(&mut self, site: usize, attempt: Attempt, greeted: Result<([usize; 2], [Candidate; 2]), LinkFailure>) {
        let (now, process) = (self.now(site), self.process(site));
        let Some(index) = process.dialling.iter().position(|other| *other == attempt) else { return };
        process.dialling.remove(index);
        let failure = match greeted {
            Err(failure) => Some(failure),
            Ok((ends, [ours, theirs])) => match process.node.handle_link(ours, now) {
                Ok(link) => {
                    let connection = self.add_connection(ends, [Role::Link(link), Role::Accepted(Box::new(theirs))]);
                    self.process(site).links.insert(link, (connection, DIALLER));
                    None
                }
                Err(NotLinked::Refused(why)) => Some(LinkFailure::new(Refused, why)),
                Err(NotLinked::Waiting(ours)) => {
                    process.dialling.push(attempt.clone());
                    let again = move |world: &mut Self| world.link_up(site, attempt, Ok((ends, [*ours, theirs])));
                    self.after_on(site, NotLinked::PAUSE, again);
                    return self.drain_node(site);
                }
            },
        };
        tracing::debug!(site, path = attempt.path.name, "has dialled: {failure:?}");
        if let Some(failure) = failure {
            self.process(site).node.handle_dial_failure(&attempt, failure, now);
        }
        self.drain_node(site);
    }

    /// What the site on the first link makes of the site on the second, in a TLS handshake.
    fn candidate(&mut self, links: [usize; 2], attempt: Option<Attempt>) -> Result<Candidate, LinkFailure> {
        let [site, other] = links.map(|link| self.links[link].site);
        let (ours, theirs) = (self.node(site).credentials().clone(), self.node(other).credentials().clone());
        let caller = ours.identify(Some(theirs.chain()), self.now(site).wall);
        let caller = caller.map_err(|refusal| LinkFailure::new(Certificate, refusal))?;
        let Some(Message::Hello(hello)) = self.input(other, Node::hello) else { unreachable!() };
        let mut secret = [0; 32];
        secret[..8].copy_from_slice(&(self.connections.len() as u64).to_be_bytes());
        let (own, remote) = (ours.certificate().clone(), self.links[links[1]].address.into());
        let classical = (self.sites[site].classical || self.sites[other].classical).then_some(NamedGroup::X25519);
        Ok(Candidate { caller, own, hello, secret: secret.into(), attempt, remote, classical, challenge: None })
    }

    fn dial_carrier(&mut self, site: usize, peer: PeerId, path: String, channel: String) {
        let node = self.node(site);
        let (Ok(_), Ok(Call::Dial { label, path: settings, address })) =
            (node.admit(peer, &channel), node.call(peer, &channel, &path))
        else {
            return;
        };
        self.connect(site, settings.bind.as_ref(), address, move |world, ends| {
            let Some(ends) = ends else { return };
            let listener = world.links[ends[LISTENER]].site;
            let Some(admission) = world.node(listener).admit_label(&label) else { return };
            let connection = world.add_connection(ends, [Role::Closed, Role::Closed]);
            for (end, site, peer) in [(LISTENER, listener, admission.peer), (DIALLER, site, peer)] {
                let (now, process) = (world.clock(site), world.process(site));
                let socket = process.tunnel.handle_carrier(peer, &path, &channel, now);
                process.carriers.insert(socket.serial, (connection, end));
                world.connections[connection].roles[end] = Role::Carrier(socket);
                world.with_tunnel(site, |tunnel, now| tunnel.handle_io(Io::Writable { socket, writable: true }, now));
            }
        });
    }

    fn add_connection(&mut self, ends: [usize; 2], roles: [Role; 2]) -> usize {
        let number = self.connections.len();
        self.connections.push(Connection::new(ends, roles, &self.links));
        self.after(KEEPALIVE, move |world| world.keep_alive(number));
        number
    }

    fn keep_alive(&mut self, connection: usize) {
        let open = self.connections[connection].roles.each_ref().map(|role| !matches!(role, Role::Closed));
        (0..2).filter(|end| open[*end]).for_each(|end| self.write(connection, end, Segment::Keepalive));
        if open.contains(&true) {
            self.after(KEEPALIVE, move |world| world.keep_alive(connection));
        }
    }

    pub(super) fn write(&mut self, number: usize, from: usize, segment: Segment) {
        self.connections[number].write(from, segment, &self.links, self.time);
        self.arm_tcp(number, from);
    }

    /// Closes one end, and tells the other.
    pub(super) fn hang_up(&mut self, connection: usize, end: usize, why: &str) {
        if !matches!(std::mem::replace(&mut self.connections[connection].roles[end], Role::Closed), Role::Closed) {
            self.write(connection, end, Segment::Close(why.to_owned()));
        }
    }

    pub(super) fn wake_tcp(&mut self, number: usize, from: usize) {
        while let Some(outcome) = self.connections[number].poll(from, &self.links, &mut self.random, self.time) {
            match outcome {
                Outcome::Arrived(segment) => self.handle_segment(number, 1 - from, segment),
                Outcome::TimedOut => self.handle_closed(number, from, "timed out"),
            }
        }
        self.arm_tcp(number, from);
        if let Some(change) = self.room_change(number, from) {
            self.with_tunnel(self.connections[number].sites[from], |tunnel, now| tunnel.handle_io(change, now));
        }
    }

    /// What a carrier's tunnel must hear, if the carrier has filled up or has room again.
    pub(super) fn room_change(&mut self, number: usize, from: usize) -> Option<Io> {
        let connection = &mut self.connections[number];
        let Role::Carrier(socket) = connection.roles[from] else { return None };
        let writable = connection.has_room(from, &self.links, self.time);
        let was_blocked = std::mem::replace(&mut connection.directions[from].blocked, !writable);
        (was_blocked == writable).then_some(Io::Writable { socket, writable })
    }

    fn arm_tcp(&mut self, number: usize, from: usize) {
        let connection = &mut self.connections[number];
        let due = connection.poll_timeout(from);
        self.agenda.arm(&mut connection.directions[from].timer, due, Event::Tcp(number, from));
    }

    fn handle_segment(&mut self, number: usize, end: usize, segment: Segment) {
        let site = self.connections[number].sites[end];
        if let Role::Waiting(unread) = &mut self.connections[number].roles[end] {
            return unread.push(segment);
        }
        match (segment, &self.connections[number].roles[end]) {
            (Segment::Close(why), _) => self.handle_closed(number, end, &why),
            (_, Role::Closed) => self.write(number, end, Segment::Close("reset".into())),
            (Segment::Message(json), _) if self.break_at.is_some_and(|kind| tcp::is_of(kind, &json)) => {
                self.break_at = None;
                (0..2).for_each(|end| self.handle_closed(number, end, "reset"));
            }
            (Segment::Message(json), &Role::Link(link)) => {
                let json = self.tamper.iter().fold(json, |json, tamper| tamper(site, json));
                self.input(site, |node, now| node.handle_message(link, Message::decode(json.as_bytes()).unwrap(), now));
            }
            (Segment::Message(_), _) => self.accept(number),
            (Segment::Packets(bytes), _) => self.receive_framed(site, &bytes),
            (Segment::Keepalive, _) => {}
        }
    }

    /// The dialler's hello has come.
    fn accept(&mut self, number: usize) {
        let role = std::mem::replace(&mut self.connections[number].roles[LISTENER], Role::Waiting(Vec::new()));
        let Role::Accepted(candidate) = role else { unreachable!() };
        self.offer(number, *candidate);
    }

    fn offer(&mut self, number: usize, candidate: Candidate) {
        let site = self.connections[number].sites[LISTENER];
        let now = self.now(site);
        let role = match self.process(site).node.handle_link(candidate, now) {
            Ok(link) => {
                self.process(site).links.insert(link, (number, LISTENER));
                Role::Link(link)
            }
            Err(NotLinked::Refused(why)) => {
                let close = Message::Close { reason: Text::from(why), for_good: false };
                self.write(number, LISTENER, Segment::Message(json_of(&close)));
                Role::Closed
            }
            Err(NotLinked::Waiting(candidate)) => {
                self.after_on(site, NotLinked::PAUSE, move |world| world.offer(number, *candidate));
                return self.drain_node(site);
            }
        };
        let waited = std::mem::replace(&mut self.connections[number].roles[LISTENER], role);
        self.drain_node(site);
        match waited {
            Role::Waiting(unread) => {
                unread.into_iter().for_each(|segment| self.handle_segment(number, LISTENER, segment))
            }
            _ => self.handle_closed(number, LISTENER, "timed out"),
        }
    }

    fn handle_closed(&mut self, number: usize, end: usize, why: &str) {
        let site = self.connections[number].sites[end];
        match std::mem::replace(&mut self.connections[number].roles[end], Role::Closed) {
            Role::Link(link) => {
                self.process(site).links.remove(&link);
                self.input(site, |node, now| node.handle_closed(link, why, now));
            }
            Role::Carrier(socket) => self.with_tunnel(site, |tunnel, now| tunnel.handle_io(Io::Closed(socket), now)),
            Role::Accepted(_) | Role::Waiting(_) | Role::Closed => {}
        }
    }
}

fn json_of(message: &Message) -> String {
    String::from_utf8(message.encode().split_off(4)).unwrap()
}
