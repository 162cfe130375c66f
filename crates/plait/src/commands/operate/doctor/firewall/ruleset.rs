//! A firewall's rules, as far as `doctor` understands them, and a walk through them.
//!
//! The walk takes a class of packets, and gives the firewall the benefit of every doubt: a drop counts only if it
//! holds for all of them, and an accept if it may hold for some.

use std::{
    collections::{BTreeMap, HashMap},
    ops::RangeInclusive,
};

use ipnet::IpNet;

/// The kernel's own limit on jumps.
const MAX_DEPTH: usize = 16;

pub struct Table {
    pub family: String,
    /// `None` for iptables' filter table.
    pub name: Option<String>,
    pub chains: BTreeMap<String, Chain>,
}

#[derive(Default)]
pub struct Chain {
    pub hook: Option<String>,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

pub struct Rule {
    /// Each with whether it is negated.
    pub tests: Vec<(Test, bool)>,
    pub verdict: Verdict,
}

/// Each holds if any of its values does.
#[derive(Clone)]
pub enum Test {
    InInterface(Vec<String>),
    OutInterface(Vec<String>),
    Source(Vec<IpNet>),
    Destination(Vec<IpNet>),
    State(Vec<String>),
    Protocol(Vec<String>),
    DestinationPort(Vec<RangeInclusive<u16>>),
    Other,
}

pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// A class of packets.
#[derive(Clone)]
pub struct Packet {
    pub is_ipv4: bool,
    /// Whether it opens its connection.
    pub is_new: bool,
    pub from: End,
    pub to: End,
    /// Its protocol and destination port, if the class has just one.
    pub port: Option<(&'static str, u16)>,
}

/// An empty list stands for any.
#[derive(Clone, Default)]
pub struct End {
    pub interfaces: Vec<String>,
    pub networks: Vec<IpNet>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Holds {
    Never,
    Sometimes,
    Always,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Accepted,
    Dropped,
    Returned,
}

impl Packet {
    pub fn reversed(&self, is_new: bool) -> Self {
        Self { is_new, from: self.to.clone(), to: self.from.clone(), ..*self }
    }
}

impl Table {
    pub fn hooked<'a>(&'a self, hook: &'a str) -> impl Iterator<Item = &'a str> {
        self.chains.iter().filter(move |(_, chain)| chain.hook.as_deref() == Some(hook)).map(|(name, _)| name.as_str())
    }

    pub fn describe(&self, chain: &str) -> String {
        match &self.name {
            Some(name) => format!("chain {chain} of table {} {name}", self.family),
            None => format!("iptables' {chain} chain"),
        }
    }

    pub fn may_pass(&self, chain: &str, packet: &Packet) -> bool {
        if self.family != "inet" && (self.family == "ip") != packet.is_ipv4 {
            return true;
        }
        match (Walk { table: self, packet, fates: HashMap::new() }).chain(chain, false, 0) {
            Fate::Returned => !self.chains[chain].drops_by_default,
            fate => fate == Fate::Accepted,
        }
    }
}

struct Walk<'a> {
    table: &'a Table,
    packet: &'a Packet,
    /// So that a chain that many rules jump to is walked once.
    fates: HashMap<(&'a str, bool), Fate>,
}

impl<'a> Walk<'a> {
    /// `is_meant` says that a rule on the way here picked this traffic out. Without one, an exception for some other
    /// service or protocol is not taken for an opening.
    fn chain(&mut self, name: &'a str, is_meant: bool, depth: usize) -> Fate {
        if let Some(fate) = self.fates.get(&(name, is_meant)) {
            return *fate;
        }
        let rules = self.table.chains.get(name).filter(|_| depth <= MAX_DEPTH).map_or(&[][..], |chain| &chain.rules);
        let fate = rules.iter().find_map(|rule| self.rule(rule, is_meant, depth)).unwrap_or(Fate::Returned);
        self.fates.insert((name, is_meant), fate);
        fate
    }

    /// `None` if some packets go on to the next rule.
    fn rule(&mut self, rule: &'a Rule, is_meant: bool, depth: usize) -> Option<Fate> {
        let holds =
            rule.tests.iter().map(|(test, negated)| test.holds(self.packet, *negated)).min().unwrap_or(Holds::Always);
        let is_meant = is_meant || rule.tests.iter().any(|(test, _)| test.picks_out(self.packet));
        let fate = match &rule.verdict {
            _ if holds == Holds::Never => return None,
            Verdict::Accept => {
                return (is_meant || holds == Holds::Always || !self.packet.is_new).then_some(Fate::Accepted);
            }
            Verdict::Drop => Fate::Dropped,
            Verdict::Return => Fate::Returned,
            Verdict::Jump(chain) => {
                Some(self.chain(chain, is_meant, depth + 1)).filter(|fate| *fate != Fate::Returned)?
            }
            Verdict::Goto(chain) => self.chain(chain, is_meant, depth + 1),
        };
        (fate == Fate::Accepted || holds == Holds::Always).then_some(fate)
    }
}

impl Test {
    fn holds(&self, packet: &Packet, negated: bool) -> Holds {
        let sure = |holds| if holds { Holds::Always } else { Holds::Never };
        let state = if packet.is_new { "new" } else { "established" };
        let holds = match (self, packet.port) {
            (Self::InInterface(names), _) => packet.from.is_on(names),
            (Self::OutInterface(names), _) => packet.to.is_on(names),
            (Self::Source(networks), _) => packet.from.is_in(networks),
            (Self::Destination(networks), _) => packet.to.is_in(networks),
            (Self::State(states), _) => sure(states.iter().any(|named| named.eq_ignore_ascii_case(state))),
            (Self::Protocol(names), Some((protocol, _))) => sure(names.iter().any(|name| name == protocol)),
            (Self::DestinationPort(ranges), Some((_, port))) => sure(ranges.iter().any(|range| range.contains(&port))),
            _ => Holds::Sometimes,
        };
        if negated && holds != Holds::Sometimes { sure(holds == Holds::Never) } else { holds }
    }

    fn picks_out(&self, packet: &Packet) -> bool {
        match self {
            Self::InInterface(_) | Self::OutInterface(_) | Self::Source(_) | Self::Destination(_) => true,
            Self::DestinationPort(_) => packet.port.is_some(),
            _ => false,
        }
    }
}

impl End {
    fn is_on(&self, patterns: &[String]) -> Holds {
        let fits = |name: &String, pattern: &String| {
            pattern.strip_suffix(['*', '+']).map_or(name == pattern, |start| name.starts_with(start))
        };
        match self.interfaces.iter().filter(|name| patterns.iter().any(|pattern| fits(name, pattern))).count() {
            _ if self.interfaces.is_empty() && patterns != ["lo"] => Holds::Sometimes,
            0 => Holds::Never,
            count if count == self.interfaces.len() => Holds::Always,
            _ => Holds::Sometimes,
        }
    }

    fn is_in(&self, networks: &[IpNet]) -> Holds {
        match &self.networks[..] {
            [] if networks.iter().all(|network| network.addr().is_loopback() || network.addr().is_multicast()) => {
                Holds::Never
            }
            [] => Holds::Sometimes,
            own if own.iter().all(|own| networks.iter().any(|network| network.contains(own))) => Holds::Always,
            own if overlap(own, networks) => Holds::Sometimes,
            _ => Holds::Never,
        }
    }
}

pub fn overlap(some: &[IpNet], others: &[IpNet]) -> bool {
    some.iter().any(|one| others.iter().any(|other| one.contains(other) || other.contains(one)))
}
