//! The flows that the rules have allowed, within limits.
//!
//! One table serves all peers, so a reply may come back through a standby. Each flow is charged to the peer that it
//! was first seen with, and there to the far end's site, since behind a hub one peer is many sites.

use std::{collections::BTreeMap, hash::BuildHasher};

use indexmap::IndexMap;
use siphasher::sip::SipHasher13;

use super::{lookup::SiteKey, packet::Connection, shares::Shares};
use crate::policy::route::PeerId;

/// The most flows with one peer, and with all.
pub const MAX_PEER_FLOWS: usize = 131_072;
pub const MAX_SITE_FLOWS: usize = 4 * MAX_PEER_FLOWS;

/// A holder is assured of one part in so many of a peer's limit, and a stage of as much of an account.
const ASSURED_PART: usize = 16;
const NONE: u32 = u32::MAX;

/// Since the firewall was made.
pub(super) type Seconds = u32;

/// In the order in which they give way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Unanswered, closed, or an echo.
    Transient,
    Datagram,
    Established,
}

impl Stage {
    /// RFC 4787 section 4.3 asks for the first two, and RFC 5382 section 5 for more than two hours.
    fn lifetime(self) -> Seconds {
        match self {
            Self::Transient => 2 * 60,
            Self::Datagram => 5 * 60,
            Self::Established => 3 * 60 * 60,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Account {
    pub peer: PeerId,
    pub site: SiteKey,
}

/// What the firewall knows of a flow.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct State {
    /// Of the policy that it was last checked against.
    pub generation: u32,
    /// Whether a policy has refused it since it was opened.
    pub revoked: bool,
    /// The TCP flags that the opener and the responder have sent.
    pub flags: [u8; 2],
    pub answered: bool,
    /// Whether a SYN showed who opened it. If not, the first to be heard was taken for the opener.
    pub from_syn: bool,
}

struct Flow {
    state: State,
    account: Account,
    stage: Stage,
    seen: Seconds,
    /// Its neighbours among its account's flows of that stage.
    older: u32,
    newer: u32,
}

#[derive(Clone, Copy)]
struct List {
    oldest: u32,
    newest: u32,
    len: usize,
}

/// A flow is named by its index, which holds until one is inserted or removed.
pub(super) struct Flows {
    table: IndexMap<Connection, Flow, Keyed>,
    lists: BTreeMap<Account, [List; 3]>,
    peers: Shares<PeerId>,
    sites: BTreeMap<PeerId, Shares<SiteKey>>,
    peer_limit: usize,
    site_limit: usize,
}

/// Peers choose the table's keys, so they must not be able to tell which ones collide.
struct Keyed(u64);

impl BuildHasher for Keyed {
    type Hasher = SipHasher13;

    fn build_hasher(&self) -> SipHasher13 {
        SipHasher13::new_with_keys(self.0, !self.0)
    }
}

impl Flows {
    pub fn new(seed: u64) -> Self {
        Self::with_limits(seed, MAX_PEER_FLOWS, MAX_SITE_FLOWS)
    }

    fn with_limits(seed: u64, peer_limit: usize, site_limit: usize) -> Self {
        let (lists, peers, sites) = Default::default();
        Self { table: IndexMap::with_hasher(Keyed(seed)), lists, peers, sites, peer_limit, site_limit }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn find(&self, connection: &Connection) -> Option<usize> {
        self.table.get_index_of(connection)
    }

    pub fn is_expired(&self, index: usize, now: Seconds) -> bool {
        now.saturating_sub(self.table[index].seen) >= self.table[index].stage.lifetime()
    }

    pub fn get_mut(&mut self, index: usize) -> (&Connection, &mut State) {
        let (connection, flow) = self.table.get_index_mut(index).expect("the index is of a flow");
        (connection, &mut flow.state)
    }

    /// Each with when it was last seen.
    pub fn iter(&self) -> impl Iterator<Item = (&Connection, State, Stage, Account, Seconds)> {
        self.table.iter().map(|(connection, flow)| (connection, flow.state, flow.stage, flow.account, flow.seen))
    }

    /// Adds a flow that is not there yet. At a limit, another gives way.
    pub fn insert(&mut self, connection: Connection, state: State, account: Account, now: Seconds) -> usize {
        if let Some(index) = self.victim(account) {
            self.remove(index);
        }
        let flow = Flow { state, account, stage: Stage::Transient, seen: now, older: NONE, newer: NONE };
        let (index, _) = self.table.insert_full(connection, flow);
        self.peers.add(account.peer, 1);
        self.sites.entry(account.peer).or_default().add(account.site, 1);
        self.link(index);
        index
    }

    /// Starts a flow's lifetime again.
    pub fn touch(&mut self, index: usize, stage: Stage, now: Seconds) {
        if self.table[index].stage != stage || self.table[index].seen < now {
            self.unlink(index);
            (self.table[index].stage, self.table[index].seen) = (stage, now);
            self.link(index);
        }
    }

    /// The last flow takes its index.
    pub fn remove(&mut self, index: usize) {
        let account = self.table[index].account;
        self.unlink(index);
        self.table.swap_remove_index(index);
        if let Some((_, &Flow { older, newer, .. })) = self.table.get_index(index) {
            self.join(index, older, index as u32);
            self.join(index, index as u32, newer);
        }
        if self.lists[&account].iter().all(|list| list.len == 0) {
            self.lists.remove(&account);
        }
        self.peers.add(account.peer, -1);
        let sites = self.sites.entry(account.peer).or_default();
        sites.add(account.site, -1);
        if sites.total() == 0 {
            self.sites.remove(&account.peer);
        }
    }

    /// Gives memory back if most of it is unused.
    pub fn trim(&mut self) {
        if self.table.capacity() > 4 * self.table.len() {
            self.table.shrink_to(2 * self.table.len());
        }
    }

    pub fn footprint(&self) -> usize {
        // Beside each flow are its hash, and its slot in the index.
        let flow = size_of::<(Connection, Flow)>() + 2 * size_of::<usize>();
        self.table.capacity() * flow + self.lists.len() * size_of::<(Account, [List; 3])>()
    }

    fn victim(&self, newcomer: Account) -> Option<usize> {
        let assured = self.peer_limit / ASSURED_PART;
        let peer = match self.sites.get(&newcomer.peer) {
            Some(sites) if sites.total() >= self.peer_limit => newcomer.peer,
            _ if self.len() >= self.site_limit => self.peers.victim(Some(newcomer.peer), assured)?,
            _ => return None,
        };
        let site = self.sites[&peer].victim((peer == newcomer.peer).then_some(newcomer.site), assured)?;
        let lists = &self.lists[&Account { peer, site }];
        // If the few transient flows always gave way, each handshake would push out the one before it.
        let total: usize = lists.iter().map(|list| list.len).sum();
        lists.iter().find(|list| list.len > total / ASSURED_PART).map(|list| list.oldest as usize)
    }

    fn link(&mut self, index: usize) {
        let list = self.list_of(index);
        list.len += 1;
        let newest = list.newest;
        self.join(index, newest, index as u32);
        self.join(index, index as u32, NONE);
    }

    fn unlink(&mut self, index: usize) {
        self.list_of(index).len -= 1;
        self.join(index, self.table[index].older, self.table[index].newer);
    }

    /// Makes two flows neighbours in the list of the one at `index`.
    fn join(&mut self, index: usize, older: u32, newer: u32) {
        match older {
            NONE => self.list_of(index).oldest = newer,
            _ => self.table[older as usize].newer = newer,
        }
        match newer {
            NONE => self.list_of(index).newest = older,
            _ => self.table[newer as usize].older = older,
        }
    }

    fn list_of(&mut self, index: usize) -> &mut List {
        let Flow { account, stage, .. } = self.table[index];
        &mut self.lists.entry(account).or_insert([List { oldest: NONE, newest: NONE, len: 0 }; 3])[stage as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, ops::Range};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const PEER_LIMIT: usize = 64;
    const SITE_LIMIT: usize = 160;

    fn connection(number: u32) -> Connection {
        let address = Ipv4Addr::from(number).into();
        Connection { source: address, destination: address, protocol: 17, ports: (0, 0) }
    }

    fn open(flows: &mut Flows, (peer, site): (u32, u32), numbers: Range<u32>, stage: Stage) {
        for number in numbers {
            let account = Account { peer: PeerId(peer), site: SiteKey(site) };
            let index = flows.insert(connection(number), State::default(), account, 0);
            flows.touch(index, stage, 0);
        }
    }

    fn left(flows: &Flows, numbers: Range<u32>) -> usize {
        numbers.filter(|number| flows.find(&connection(*number)).is_some()).count()
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_site_s_transient_flows() {
        let mut flows = Flows::with_limits(1, PEER_LIMIT, SITE_LIMIT);
        open(&mut flows, (1, 0), 0..64, Stage::Transient);
        open(&mut flows, (2, 0), 100..140, Stage::Transient);
        open(&mut flows, (2, 1), 200..210, Stage::Established);
        open(&mut flows, (2, 1), 1000..2000, Stage::Transient);
        assert_eq!([0..64, 100..140, 200..210, 1986..2000].map(|range| left(&flows, range)), [64, 40, 10, 14]);
        open(&mut flows, (3, 0), 2000..3000, Stage::Established);
        assert_eq!((flows.len(), left(&flows, 2000..3000)), (SITE_LIMIT, SITE_LIMIT - 2 * PEER_LIMIT));
    }

    #[test]
    fn a_full_table_shuts_no_newcomer_out() {
        let mut flows = Flows::with_limits(1, PEER_LIMIT, SITE_LIMIT);
        for (peer, numbers) in [(1, 0..64), (2, 100..150), (3, 200..246), (4, 1000..2000)] {
            open(&mut flows, (peer, 0), numbers, Stage::Established);
        }
        assert_eq!([0..64, 100..150, 200..246, 1000..2000].map(|range| left(&flows, range)), [60, 50, 46, 4]);
        open(&mut flows, (2, 0), 300..304, Stage::Transient);
        assert_eq!(left(&flows, 300..304), 4, "handshakes that overlap, among established flows");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_lists_keep_each_flow_in_the_order_of_use(steps in prop::collection::vec((0..60_u32, 0..4_usize), 0..300)) {
            let (mut flows, mut naive) = (Flows::new(1), Vec::new());
            let stages = [Stage::Transient, Stage::Datagram, Stage::Established];
            for (now, (number, step)) in (1..).zip(steps) {
                let account = Account { peer: PeerId(number % 2), site: SiteKey(number % 3) };
                let found = flows.find(&connection(number));
                let index = found.unwrap_or_else(|| flows.insert(connection(number), State::default(), account, now));
                naive.retain(|(_, _, other)| *other != connection(number));
                match stages.get(step) {
                    Some(stage) => {
                        flows.touch(index, *stage, now);
                        naive.push((account, step, connection(number)));
                    }
                    None => flows.remove(index),
                }
            }
            let mut listed = Vec::new();
            for (account, lists) in &flows.lists {
                for (stage, list) in lists.iter().enumerate() {
                    let at = |index: u32| flows.table.get_index(index as usize);
                    let walk = std::iter::successors(at(list.oldest), |(_, flow)| at(flow.newer));
                    listed.extend(walk.take(list.len).map(|(connection, _)| (*account, stage, *connection)));
                }
            }
            naive.sort_by_key(|(account, stage, _)| (*account, *stage));
            prop_assert_eq!((flows.peers.total(), listed), (naive.len(), naive));
        }
    }
}
