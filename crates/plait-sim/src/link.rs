//! A site's connection to the internet, with any NAT and firewall on it.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use plait_lab::{Shape, Wire};

use crate::{agenda::Timer, nat::Nat};

/// The directions of a link: from its site, and to it.
pub const UP: usize = 0;
pub const DOWN: usize = 1;

pub struct Link {
    pub(crate) site: usize,
    pub(crate) name: String,
    /// What the internet sees, and how many times that has changed.
    pub(crate) address: Ipv4Addr,
    pub(crate) renumbered: u8,
    /// For [`UP`] and [`DOWN`].
    pub shapes: [Shape; 2],
    /// Loses everything in that direction, with no signal to either end.
    pub cut: [bool; 2],
    pub nat: Option<Nat>,
    pub blocks_udp: bool,
    pub blocks_tcp: bool,
    /// The sites from which nothing arrives.
    pub blocked_sites: BTreeSet<usize>,
    /// The site's own UDP ports that pass nothing in that direction.
    pub blocked_ports: [BTreeSet<u16>; 2],
    /// The largest IP packet that the site's interface takes.
    pub mtu: usize,
    /// The Ethernet bytes of the site's UDP that have come out at the far end.
    pub carried: [u64; 2],
    pub(crate) wires: [Wire; 2],
    pub(crate) timers: [Timer; 2],
}

impl Link {
    pub(crate) fn new(site: usize, name: &str, address: Ipv4Addr, shape: Shape, random: &mut fastrand::Rng) -> Self {
        Self {
            site,
            name: name.to_owned(),
            address,
            renumbered: 0,
            shapes: [shape; 2],
            cut: [false; 2],
            nat: None,
            blocks_udp: false,
            blocks_tcp: false,
            blocked_sites: BTreeSet::new(),
            blocked_ports: Default::default(),
            mtu: 1500,
            carried: [0; 2],
            wires: [Wire::new(random.u64(..)), Wire::new(random.u64(..))],
            timers: Default::default(),
        }
    }

    /// Changes both directions. What is already on its way is not affected.
    pub fn set(&mut self, change: impl FnMut(&mut Shape)) {
        self.shapes.iter_mut().for_each(change);
    }

    pub fn cut(&mut self) {
        self.cut = [true; 2];
    }

    pub fn mend(&mut self) {
        self.cut = [false; 2];
    }

    /// The NAT gets a new public address, and so loses its mappings and its TCP connections.
    pub fn renumber(&mut self) {
        self.renumbered += 1;
        self.address = Ipv4Addr::from_bits(self.address.to_bits() + (1 << 16));
        self.forget_mappings();
    }

    pub fn forget_mappings(&mut self) {
        self.nat.as_mut().expect("the link has a NAT").forget();
    }

    /// How long a packet from the site would wait in the link's queue.
    pub fn backlog(&self, now: Instant) -> Duration {
        self.wires[UP].backlog(now)
    }

    /// Nothing leaves the site for a while.
    pub fn stall(&mut self, length: Duration, now: Instant) {
        self.wires[UP].stall(length, now);
    }

    pub(crate) fn passes_udp(&self, direction: usize, own_port: u16) -> bool {
        !self.cut[direction] && !self.blocks_udp && !self.blocked_ports[direction].contains(&own_port)
    }
}
