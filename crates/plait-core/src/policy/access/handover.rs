//! The flows, for a process that takes over. There can be half a million, so each is a record and not JSON:
//!
//! ```text
//! source(16) | destination(16) | ports(2, 2) | peer(4) | idle seconds(4) | protocol(1) | stage(1) | TCP flags(1, 1) | bits(1)
//! ```
//! Numbers are big-endian, and a later release may add bytes at the end.

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv6Addr},
    time::{Duration, Instant},
};

use super::{
    firewall::{Firewall, NO_RULES},
    flows::{Account, Seconds, Stage, State},
    packet::Connection,
};
use crate::{
    api::handover::{self, FirstFragment, Writer},
    policy::route::PeerId,
};

const RECORD_LEN: usize = 49;
const IS_V4: u8 = 1;
const REVOKED: u8 = 2;
const ANSWERED: u8 = 4;
const FROM_SYN: u8 = 8;
const IS_INBOUND: u8 = 16;
/// Longer than any flow may be idle.
const HISTORY: Seconds = 24 * 60 * 60;

type Fragments = [Vec<(FirstFragment, handover::Connection)>; 2];

struct Record {
    connection: Connection,
    state: State,
    stage: Stage,
    /// A place in the list of peers.
    peer: u32,
    /// Whether it is charged to its source's site, and not its destination's.
    is_inbound: bool,
    idle: Seconds,
}

impl Firewall {
    /// `peers` are those that are handed over, sorted.
    pub(crate) fn export_flows(&self, peers: &[PeerId], writer: &mut Writer) {
        let Some(rules) = &self.lock().rules else { return };
        let now = rules.seconds(writer.now);
        for (&connection, state, stage, account, seen) in rules.flows.iter() {
            let peer = peers.binary_search(&account.peer).map_or(u32::MAX, |place| place as u32);
            let (is_inbound, idle) =
                (account.site == rules.policy.site_of(connection.source), now.saturating_sub(seen));
            Record { connection, state, stage, peer, is_inbound, idle }.write(writer.record(RECORD_LEN));
        }
    }

    /// `peers` has the id of each that was handed over, if it has one here. Each flow is judged again by these rules.
    pub(crate) fn import_flows(&self, records: &[u8], peers: &[Option<PeerId>], now: Instant) {
        let Some(rules) = &mut self.lock().rules else { return };
        rules.origin = now.checked_sub(Duration::from_secs(HISTORY.into())).unwrap_or(now);
        let (now, mut flows) =
            (rules.seconds(now), Vec::from_iter(handover::records(records).filter_map(Record::read)));
        // At a limit, the flows give way in the order in which they were added.
        flows.sort_by_key(|flow| Reverse(flow.idle));
        for Record { connection, state, stage, peer, is_inbound, idle } in flows {
            // A flow outlives its peer, since another may carry it on.
            let Some(peer) = peers.get(peer as usize).copied().flatten().or_else(|| peers.iter().find_map(|id| *id))
            else {
                return;
            };
            let far_end = if is_inbound { connection.source } else { connection.destination };
            if rules.flows.find(&connection).is_none() {
                let (account, seen) = (Account { peer, site: rules.policy.site_of(far_end) }, now.saturating_sub(idle));
                let index = rules.flows.insert(connection, state, account, seen);
                rules.flows.touch(index, stage, seen);
            }
        }
    }

    pub(crate) fn export_fragments(&self, peer: PeerId, now: Instant) -> Fragments {
        let allowed = |(first, connection): (FirstFragment, Option<Connection>)| {
            connection.map(|it| (first, (it.source, it.destination, it.protocol, it.ports)))
        };
        let inner = self.lock();
        let Some(peer) = inner.peers.get(&peer) else { return Fragments::default() };
        peer.fragments.each_ref().map(|fragments| fragments.export(now).filter_map(allowed).collect())
    }

    pub(crate) fn import_fragments(&self, peer: PeerId, state: &Fragments, now: Instant) {
        let mut inner = self.lock();
        for (fragments, state) in inner.peers.get_mut(&peer).into_iter().flat_map(|it| &mut it.fragments).zip(state) {
            for &(ref first, (source, destination, protocol, ports)) in state {
                fragments.import(first, Some(Connection { source, destination, protocol, ports }), now);
            }
        }
    }
}

impl Record {
    fn write(&self, out: &mut [u8]) {
        let (Connection { source, destination, protocol, ports }, state) = (self.connection, self.state);
        let wide = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let bits = [
            (source.is_ipv4(), IS_V4),
            (state.revoked, REVOKED),
            (state.answered, ANSWERED),
            (state.from_syn, FROM_SYN),
            (self.is_inbound, IS_INBOUND),
        ];
        let bits = bits.into_iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum();
        out[..16].copy_from_slice(&wide(source));
        out[16..32].copy_from_slice(&wide(destination));
        let words = [u32::from(ports.0) << 16 | u32::from(ports.1), self.peer, self.idle];
        out[32..44].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
        out[44..].copy_from_slice(&[protocol, self.stage as u8, state.flags[0], state.flags[1], bits]);
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (source, rest) = bytes.split_first_chunk::<16>()?;
        let (destination, rest) = rest.split_first_chunk::<16>()?;
        let word = |at: usize| Some(u32::from_be_bytes(*rest.get(at..)?.first_chunk()?));
        let (ports, &[protocol, stage, opener, responder, bits]) = (word(0)?, rest.get(12..)?.first_chunk()?);
        let [source, destination] = [source, destination].map(|octets| match Ipv6Addr::from(*octets) {
            address if bits & IS_V4 != 0 => address.to_canonical(),
            address => address.into(),
        });
        let [revoked, answered, from_syn] = [REVOKED, ANSWERED, FROM_SYN].map(|bit| bits & bit != 0);
        Some(Self {
            connection: Connection { source, destination, protocol, ports: ((ports >> 16) as u16, ports as u16) },
            state: State { generation: NO_RULES, revoked, flags: [opener, responder], answered, from_syn },
            stage: *[Stage::Transient, Stage::Datagram, Stage::Established].get(usize::from(stage))?,
            peer: word(4)?,
            is_inbound: bits & IS_INBOUND != 0,
            idle: word(8)?,
        })
    }
}
