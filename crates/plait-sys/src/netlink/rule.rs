//! The rules that lead to the tunnel's table, and round it.

use std::{collections::BTreeSet, io, net::IpAddr};

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::{
    IpVersion,
    packet_route::{
        AddressFamily, IpProtocol,
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange, RuleUidRange},
    },
};

use super::{MARK, Netlink, PROTOCOL, to_io, unless};

const MAIN_TABLE: u32 = 254;
const LOCAL_TABLE: u32 = 255;
/// Other programs may add their own bits to the mark.
const MARK_MASK: u32 = 0xff;

/// One of this site's. Sorted in the order to add them in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub action: Action,
    pub family: Family,
    pub priority: u32,
    pub selector: Selector,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Nop,
    Goto(u32),
    LookupLocal,
    /// Takes the main table's route only if its prefix is longer than this.
    LookupMain(u32),
    Unreachable,
    /// In the tunnel's table.
    Lookup,
}

/// All that is set must hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector {
    /// The packet is this host's own, and not forwarded.
    pub is_own: bool,
    /// The mask under which it has [`MARK`].
    pub mark_mask: Option<u32>,
    pub user: Option<u32>,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub transport: Option<Transport>,
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}

/// Another program's rule, which may decide where a packet goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ForeignRule {
    pub family: Family,
    pub priority: u32,
    /// `None` if it does something other than look in a table.
    pub table: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Rules {
    pub own: BTreeSet<Rule>,
    pub foreign: BTreeSet<ForeignRule>,
    /// The priorities at which every packet is looked up in the table of the host's own addresses.
    pub local: BTreeSet<(Family, u32)>,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl Selector {
    /// The outer packets of a process of this user's.
    pub fn marked(user: u32) -> Self {
        Self { is_own: true, mark_mask: Some(MARK_MASK), user: Some(user), ..Self::default() }
    }
}

impl Netlink {
    pub async fn rules(&self) -> io::Result<Rules> {
        let mut rules = Rules::default();
        for version in [IpVersion::V4, IpVersion::V6] {
            let mut request = self.handle.rule().get(version);
            // A strict dump wants nothing in its header but the family.
            let header = &mut request.message_mut().header;
            (header.table, header.action) = (0, RuleAction::Unspec);
            let mut dump = std::pin::pin!(request.execute());
            while let Some(message) = dump.next().await {
                match message.map_err(to_io) {
                    Ok(message) => self.sort_rule(&message, &mut rules),
                    Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => break,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(rules)
    }

    pub async fn add_rule(&self, rule: Rule) -> io::Result<()> {
        let mut request = self.handle.rule().add();
        *request.message_mut() = self.rule_message(rule);
        unless(libc::EEXIST, request.execute().await)
    }

    pub async fn remove_rule(&self, rule: Rule) -> io::Result<()> {
        unless(libc::ENOENT, self.handle.rule().del(self.rule_message(rule)).execute().await)
    }

    fn rule_message(&self, Rule { action, family, priority, selector }: Rule) -> RuleMessage {
        let (kind, table, argument) = match action {
            Action::Nop => (RuleAction::Nop, self.table, None),
            Action::Goto(target) => (RuleAction::Goto, self.table, Some(RuleAttribute::Goto(target))),
            Action::LookupLocal => (RuleAction::ToTable, LOCAL_TABLE, None),
            Action::LookupMain(length) => {
                (RuleAction::ToTable, MAIN_TABLE, Some(RuleAttribute::SuppressPrefixLen(length)))
            }
            Action::Unreachable => (RuleAction::Unreachable, self.table, None),
            Action::Lookup => (RuleAction::ToTable, self.table, None),
        };
        let length = |network: Option<IpNet>| network.map_or(0, |network| network.prefix_len());
        let only = |port| RulePortRange { start: port, end: port };
        let protocol = |transport| if transport == Transport::Tcp { IpProtocol::Tcp } else { IpProtocol::Udp };
        let mut message = RuleMessage::default();
        message.header.family = if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        (message.header.src_len, message.header.dst_len) = (length(selector.from), length(selector.to));
        message.header.action = kind;
        let attributes = [
            Some(RuleAttribute::Priority(priority)),
            Some(RuleAttribute::Table(table)),
            Some(RuleAttribute::Protocol(PROTOCOL.into())),
            // No interface is in a group of that number, so this only says which site the rule belongs to.
            (table != self.table).then_some(RuleAttribute::SuppressIfGroup(self.table)),
            argument,
            selector.is_own.then(|| RuleAttribute::Iifname("lo".into())),
            selector.mark_mask.map(|_| RuleAttribute::FwMark(MARK)),
            selector.mark_mask.map(RuleAttribute::FwMask),
            selector.user.map(|user| RuleAttribute::UidRange(RuleUidRange { start: user, end: user })),
            selector.from.map(|network| RuleAttribute::Source(network.addr())),
            selector.to.map(|network| RuleAttribute::Destination(network.addr())),
            selector.transport.map(protocol).map(RuleAttribute::IpProtocol),
            selector.source_port.map(only).map(RuleAttribute::SourcePortRange),
            selector.destination_port.map(only).map(RuleAttribute::DestinationPortRange),
        ];
        message.attributes = attributes.into_iter().flatten().collect();
        message
    }

    fn sort_rule(&self, message: &RuleMessage, rules: &mut Rules) {
        let (header, mut selector) = (&message.header, Selector::default());
        let (mut priority, mut table, mut argument) = (0, u32::from(header.table), 0);
        let (mut is_plaits, mut group, mut is_plain) = (false, None, true);
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Priority(value) => priority = value,
                RuleAttribute::Table(value) => table = value,
                RuleAttribute::Protocol(protocol) => is_plaits = u8::from(protocol) == PROTOCOL,
                RuleAttribute::SuppressIfGroup(value) => group = Some(value),
                RuleAttribute::SuppressPrefixLen(u32::MAX) => {}
                RuleAttribute::Goto(value) | RuleAttribute::SuppressPrefixLen(value) => argument = value,
                RuleAttribute::Iifname(_) => selector.is_own = true,
                RuleAttribute::FwMask(mask) => selector.mark_mask = Some(mask),
                RuleAttribute::UidRange(users) => selector.user = Some(users.start),
                RuleAttribute::Source(address) => selector.from = IpNet::new(address, header.src_len).ok(),
                RuleAttribute::Destination(address) => selector.to = IpNet::new(address, header.dst_len).ok(),
                RuleAttribute::IpProtocol(IpProtocol::Tcp) => selector.transport = Some(Transport::Tcp),
                RuleAttribute::IpProtocol(IpProtocol::Udp) => selector.transport = Some(Transport::Udp),
                RuleAttribute::SourcePortRange(ports) => selector.source_port = Some(ports.start),
                RuleAttribute::DestinationPortRange(ports) => selector.destination_port = Some(ports.start),
                _ => is_plain = false,
            }
        }
        let family = match header.family {
            AddressFamily::Inet => Family::V4,
            AddressFamily::Inet6 => Family::V6,
            _ => return,
        };
        let action = match (header.action, table) {
            (RuleAction::Nop, _) => Action::Nop,
            (RuleAction::Goto, _) => Action::Goto(argument),
            (RuleAction::ToTable, LOCAL_TABLE) => Action::LookupLocal,
            (RuleAction::ToTable, MAIN_TABLE) => Action::LookupMain(argument),
            (RuleAction::ToTable, _) => Action::Lookup,
            _ => Action::Unreachable,
        };
        match action {
            _ if is_plaits => rules.own.extend((group.unwrap_or(table) == self.table).then_some(Rule {
                action,
                family,
                priority,
                selector,
            })),
            Action::LookupLocal => {
                rules.local.extend((is_plain && selector == Selector::default()).then_some((family, priority)))
            }
            Action::Nop => {}
            _ => {
                let table = (header.action == RuleAction::ToTable && table != 0).then_some(table);
                rules.foreign.insert(ForeignRule { family, priority, table });
            }
        }
    }
}
