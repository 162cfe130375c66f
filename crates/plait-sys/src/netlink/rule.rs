//! The rules that lead to the tunnel's table, and round it.

use std::{collections::BTreeSet, io, net::SocketAddr};

use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::{
    IpVersion,
    packet_route::{
        AddressFamily, IpProtocol,
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use super::{MARK, Netlink, PROTOCOL, to_io, unless};

/// Just before the main table's rule, so that the user's own policy applies as it would to a route there.
const BYPASS: u32 = 32_700;
const LOOKUP: u32 = BYPASS + 1;
const GOTO_TARGET: u32 = BYPASS + 2;

/// Sorted in the order to add them in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// Where the bypasses jump to.
    GotoTarget(Family),
    Bypass(Family, Bypass),
    Lookup(Family),
}

/// Packets of this host's own that skip the tunnel's table.
///
/// The mark is enough to send them. The others are for the answers, because the reverse-path filter sees ports but no mark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bypass {
    Marked,
    FromPort(Transport, u16),
    ToPort(Transport, u16),
    To(Transport, SocketAddr),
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

impl Family {
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl Netlink {
    pub async fn rules(&self) -> io::Result<BTreeSet<Rule>> {
        let mut rules = BTreeSet::new();
        for version in [IpVersion::V4, IpVersion::V6] {
            let mut request = self.handle.rule().get(version);
            // A strict dump wants nothing in its header but the family.
            let header = &mut request.message_mut().header;
            (header.table, header.action) = (0, RuleAction::Unspec);
            let mut dump = std::pin::pin!(request.execute());
            while let Some(message) = dump.next().await {
                match message.map_err(to_io) {
                    Ok(message) => rules.extend(self.parse_rule(&message)),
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

    fn rule_message(&self, rule: Rule) -> RuleMessage {
        let (family, action, priority) = match rule {
            Rule::Bypass(family, _) => (family, RuleAction::Goto, BYPASS),
            Rule::Lookup(family) => (family, RuleAction::ToTable, LOOKUP),
            Rule::GotoTarget(family) => (family, RuleAction::Nop, GOTO_TARGET),
        };
        let mut message = RuleMessage::default();
        message.header.family = if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
        message.header.action = action;
        let attributes = &mut message.attributes;
        attributes.extend([
            RuleAttribute::Priority(priority),
            RuleAttribute::Table(self.table),
            RuleAttribute::Protocol(PROTOCOL.into()),
        ]);
        // The reverse-path filter looks at ports only if some rule without `iif lo` does. This one does nothing else.
        attributes.extend((rule == Rule::GotoTarget(Family::V4)).then_some(RuleAttribute::IpProtocol(IpProtocol::Udp)));
        let Rule::Bypass(_, bypass) = rule else { return message };
        attributes.push(RuleAttribute::Goto(GOTO_TARGET));
        let only = |port| RulePortRange { start: port, end: port };
        let (transport, port) = match bypass {
            Bypass::Marked => {
                attributes.push(RuleAttribute::FwMark(MARK));
                return message;
            }
            Bypass::FromPort(transport, port) => (transport, RuleAttribute::SourcePortRange(only(port))),
            Bypass::ToPort(transport, port) => (transport, RuleAttribute::DestinationPortRange(only(port))),
            Bypass::To(transport, endpoint) => {
                message.header.dst_len = IpNet::from(endpoint.ip()).prefix_len();
                attributes.push(RuleAttribute::Destination(endpoint.ip()));
                (transport, RuleAttribute::DestinationPortRange(only(endpoint.port())))
            }
        };
        let protocol = if transport == Transport::Tcp { IpProtocol::Tcp } else { IpProtocol::Udp };
        attributes.extend([RuleAttribute::Iifname("lo".into()), RuleAttribute::IpProtocol(protocol), port]);
        message
    }

    fn parse_rule(&self, message: &RuleMessage) -> Option<Rule> {
        let has = |attribute| message.attributes.contains(&attribute);
        if !has(RuleAttribute::Table(self.table)) || !has(RuleAttribute::Protocol(PROTOCOL.into())) {
            return None;
        }
        let family = if message.header.family == AddressFamily::Inet { Family::V4 } else { Family::V6 };
        let transport = if has(RuleAttribute::IpProtocol(IpProtocol::Tcp)) { Transport::Tcp } else { Transport::Udp };
        let (mut address, mut bypass) = (None, Bypass::Marked);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Destination(destination) => address = Some(*destination),
                RuleAttribute::SourcePortRange(ports) => bypass = Bypass::FromPort(transport, ports.start),
                RuleAttribute::DestinationPortRange(ports) => bypass = Bypass::ToPort(transport, ports.start),
                _ => {}
            }
        }
        if let (Some(address), Bypass::ToPort(_, port)) = (address, bypass) {
            bypass = Bypass::To(transport, SocketAddr::new(address, port));
        }
        match message.header.action {
            RuleAction::Goto => Some(Rule::Bypass(family, bypass)),
            RuleAction::ToTable => Some(Rule::Lookup(family)),
            RuleAction::Nop => Some(Rule::GotoTarget(family)),
            _ => None,
        }
    }
}
