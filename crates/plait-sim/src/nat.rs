//! A NAT for UDP, of each kind that RFC 4787 describes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddrV4},
    time::{Duration, Instant},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NatKind {
    /// One public port for each private one, through which anybody may send.
    FullCone,
    /// The same, but only addresses that were sent to may answer.
    RestrictedCone,
    /// The same, but only from the port that was sent to.
    PortRestrictedCone,
    /// A public port for each destination, which alone may answer.
    Symmetric,
}

impl NatKind {
    pub const ALL: [Self; 4] = [Self::FullCone, Self::RestrictedCone, Self::PortRestrictedCone, Self::Symmetric];
}

pub struct Nat {
    kind: NatKind,
    /// A mapping lapses this long after its last packet outwards.
    pub timeout: Duration,
    /// By private port and, if it matters, destination.
    public_ports: BTreeMap<(u16, Option<SocketAddrV4>), u16>,
    mappings: BTreeMap<u16, Mapping>,
    last_port: u16,
}

struct Mapping {
    private_port: u16,
    sent_to: BTreeSet<SocketAddrV4>,
    used: Instant,
}

impl Nat {
    pub fn new(kind: NatKind) -> Self {
        let timeout = Duration::from_secs(30);
        Self { kind, timeout, public_ports: BTreeMap::new(), mappings: BTreeMap::new(), last_port: 20_000 }
    }

    pub(crate) fn forget(&mut self) {
        self.mappings.clear();
    }

    /// The public port of a packet on its way out.
    pub(crate) fn outward(&mut self, private_port: u16, to: SocketAddrV4, now: Instant) -> u16 {
        let port =
            self.public_ports.entry((private_port, (self.kind == NatKind::Symmetric).then_some(to))).or_default();
        if self.mappings.get(port).is_none_or(|mapping| now >= mapping.used + self.timeout) {
            self.last_port += 1;
            *port = self.last_port;
        }
        let mapping =
            self.mappings.entry(*port).or_insert(Mapping { private_port, sent_to: BTreeSet::new(), used: now });
        mapping.sent_to.insert(to);
        mapping.used = now;
        *port
    }

    /// The private port of a packet on its way in, if it may pass.
    pub(crate) fn inward(&self, public_port: u16, from: SocketAddrV4, now: Instant) -> Option<u16> {
        let mapping = self.mappings.get(&public_port).filter(|mapping| now < mapping.used + self.timeout)?;
        let knows = |address: &Ipv4Addr| mapping.sent_to.iter().any(|to| to.ip() == address);
        let passes = match self.kind {
            NatKind::FullCone => true,
            NatKind::RestrictedCone => knows(from.ip()),
            NatKind::PortRestrictedCone | NatKind::Symmetric => mapping.sent_to.contains(&from),
        };
        passes.then_some(mapping.private_port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_maps_and_filters_as_it_should() {
        let [known, other_port, stranger] = ["1.1.1.1:1", "1.1.1.1:2", "2.2.2.2:1"].map(|text| text.parse().unwrap());
        let behaviour = NatKind::ALL.map(|kind| {
            let (mut nat, now) = (Nat::new(kind), Instant::now());
            let port = nat.outward(5, known, now);
            assert_eq!([now, now + nat.timeout].map(|at| nat.inward(port, known, at)), [Some(5), None]);
            let passes = [stranger, other_port].map(|from| nat.inward(port, from, now).is_some());
            [passes[0], passes[1], nat.outward(5, stranger, now) == port].map(u8::from)
        });
        assert_eq!(behaviour, [[1, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]);
    }
}
