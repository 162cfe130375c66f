//! The routes and rules that a plan calls for.
//!
//! ```text
//! 8      iif lo fwmark 0x70/0xff uidrange 0-0      goto 10        and the other bypasses
//! 9                                                lookup 7443
//! 10     ipproto udp                               nop
//! 32764  to 192.168.1.0/24                         lookup main suppress_prefixlength 23
//! 32765  to 192.168.1.0/24                         unreachable
//! ```
//!
//! The last two follow a LAN's `throw` route. They keep it from leading to the uplink once the LAN's interface has gone,
//! with no daemon's help.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use plait_control::routing::Plan;
use plait_sys::netlink::{Action, Family, ForeignRule, Route, Rule, Rules, Selector, Target, Transport};

/// The priority of the lookup, unless another program's rule is earlier. It is not the lowest, because the kernel numbers
/// a rule that states no priority downwards from the first, and programs such as wg-quick rely on that order.
pub const LOOKUP: u32 = 9;
/// One lower is for the bypasses, and 0 is the kernel's.
const EARLIEST_LOOKUP: u32 = 2;
/// Just before the main table, so that the host's own policy for its LANs holds.
const LAN: u32 = 32_764;
/// The user that the reverse-path filter looks up as, and that the kernel's own answers are sent by.
const ROOT: u32 = 0;

pub fn routes(plan: &Plan) -> BTreeSet<Route> {
    let route = |target| move |network: &IpNet| Route { target, network: *network };
    let up = plan.tunnelled.iter().filter(|(_, up)| **up).map(|(network, _)| network);
    let guards = plan.tunnelled.keys().map(route(Target::Unreachable));
    plan.excluded.iter().map(route(Target::Throw)).chain(guards).chain(up.map(route(Target::Tunnel))).collect()
}

/// `user` is the daemon's.
pub fn rules(plan: &Plan, present: &Rules, listen: Option<SocketAddr>, user: u32) -> BTreeSet<Rule> {
    let family_of = |network: &IpNet| Family::of(network.addr());
    let mut rules = BTreeSet::new();
    for family in plan.tunnelled.keys().map(family_of).collect::<BTreeSet<_>>() {
        let others = present.foreign.iter().filter(|rule| rule.family == family && rule.priority > EARLIEST_LOOKUP);
        let lookup = others.map(|rule| rule.priority - 1).fold(LOOKUP, u32::min);
        let mut add = |priority, selector, action| rules.insert(Rule { action, family, priority, selector });
        // The reverse-path filter looks at ports only if some rule without `iif lo` does.
        let transport = (family == Family::V4).then_some(Transport::Udp);
        add(lookup + 1, Selector { transport, ..Selector::default() }, Action::Nop);
        add(lookup, Selector::default(), Action::Lookup);
        for selector in bypasses(plan, family, listen, user) {
            add(lookup - 1, selector, Action::Goto(lookup + 1));
        }
        if !present.local.iter().any(|local| local.0 == family && local.1 < lookup) {
            for network in plan.own.iter().filter(|network| family_of(network) == family) {
                add(lookup - 1, to(*network), Action::LookupLocal);
            }
        }
    }
    for lan in &plan.lans {
        let rule = |priority, action| Rule { action, family: family_of(lan), priority, selector: to(*lan) };
        let shorter = u32::from(lan.prefix_len()).saturating_sub(1);
        rules.extend([rule(LAN, Action::LookupMain(shorter)), rule(LAN + 1, Action::Unreachable)]);
    }
    rules
}

/// The packets of this host's own that skip the tunnel's table.
///
/// The mark is enough to send Plait's. The ports are for the answers, since IPv4's reverse-path filter sees no mark.
fn bypasses(plan: &Plan, family: Family, listen: Option<SocketAddr>, user: u32) -> Vec<Selector> {
    let between = |from: IpAddr, to: IpAddr| Selector {
        is_own: true,
        from: Some(from.into()),
        to: Some(to.into()),
        ..Selector::default()
    };
    let mut bypasses = vec![Selector::marked(ROOT), Selector::marked(user)];
    let gateways = plan.leased_gateways.iter().filter(|(own, _)| Family::of(*own) == family);
    bypasses.extend(gateways.map(|(own, gateway)| between(*own, *gateway)));
    if family == Family::V6 {
        return bypasses;
    }
    let dialled = plan.endpoints.iter().filter(|(own, _)| own.is_ipv4());
    let dialled = dialled
        .map(|(own, endpoint)| Selector { destination_port: Some(endpoint.port()), ..between(*own, endpoint.ip()) });
    let listener = listen.filter(|listen| listen.is_ipv4() || listen.ip().is_unspecified()).map(|listen| {
        let from = Some(listen.ip()).filter(|address| !address.is_unspecified()).map(IpNet::from);
        Selector { is_own: true, from, source_port: Some(listen.port()), ..Selector::default() }
    });
    for selector in dialled.chain(listener) {
        let over = |transport| Selector { transport: Some(transport), user: Some(ROOT), ..selector };
        bypasses.extend([Transport::Tcp, Transport::Udp].map(over));
    }
    bypasses
}

fn to(network: IpNet) -> Selector {
    Selector { to: Some(network), ..Selector::default() }
}

/// Other programs' rules that the kernel may consult before the tunnel's table.
pub fn earlier(rules: &Rules) -> impl Iterator<Item = &ForeignRule> {
    rules.foreign.iter().filter(|rule| lookup_of(rule.family, rules).is_some_and(|lookup| rule.priority <= lookup))
}

/// Those that were, until Plait's own moved ahead of them.
pub fn overtaken(rules: &Rules) -> impl Iterator<Item = &ForeignRule> {
    let is_overtaken = |rule: &&ForeignRule| {
        lookup_of(rule.family, rules).is_some_and(|lookup| (lookup + 1..=LOOKUP).contains(&rule.priority))
    };
    rules.foreign.iter().filter(is_overtaken)
}

fn lookup_of(family: Family, rules: &Rules) -> Option<u32> {
    rules.own.iter().find(|rule| rule.family == family && rule.action == Action::Lookup).map(|rule| rule.priority)
}

pub fn describe(rule: &ForeignRule) -> String {
    let family = if rule.family == Family::V4 { "IPv4" } else { "IPv6" };
    let table = rule.table.map(|table| format!(" (lookup {table})")).unwrap_or_default();
    format!("the {family} routing rule at priority {}{table}", rule.priority)
}

pub fn blame(rule: &ForeignRule) -> String {
    format!("{} comes before Plait's, so what it matches may leave in the clear", describe(rule))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(foreign: &[u32], local: u32) -> Rules {
        let network: IpNet = "10.0.0.0/8".parse().unwrap();
        let plan = Plan {
            tunnelled: [(network, true)].into(),
            own: ["10.1.0.0/24".parse().unwrap()].into(),
            ..Plan::default()
        };
        let foreign =
            foreign.iter().map(|priority| ForeignRule { family: Family::V4, priority: *priority, table: Some(1) });
        let present = Rules { foreign: foreign.collect(), local: [(Family::V4, local)].into(), ..Rules::default() };
        Rules { own: rules(&plan, &present, None, 0), ..present }
    }

    #[test]
    fn the_lookup_comes_before_every_rule_that_leaves_room_and_the_others_are_named() {
        for (foreign, lookup, named) in
            [(&[2001][..], 9, &[][..]), (&[7, 6], 5, &[]), (&[3], 2, &[]), (&[0, 2, 10], 9, &[0, 2])]
        {
            let rules = placed(foreign, 0);
            assert_eq!(lookup_of(Family::V4, &rules), Some(lookup), "{foreign:?}");
            assert_eq!(earlier(&rules).map(|rule| rule.priority).collect::<Vec<_>>(), named);
        }
    }

    #[test]
    fn the_hosts_addresses_get_a_rule_only_if_the_local_table_comes_later() {
        let has_rule = |local| placed(&[], local).own.iter().any(|rule| rule.action == Action::LookupLocal);
        assert_eq!([0, 100, 32_765].map(has_rule), [false, true, true]);
    }
}
