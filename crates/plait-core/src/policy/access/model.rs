//! The firewall against a naive one, which reads every rule and every flow for each packet.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::select};

use super::{testing::*, *};
use crate::{
    drops::Dropped,
    testing::{Sample, seeded},
    wire::headers::{ACK, FIN, ICMP, RST, SYN, TCP, UDP},
};

const GRE: u8 = 47;
const REFUSED: Verdict = Verdict::Drop(Dropped::Access);

/// A packet's ends. An echo has its identifier for both ports.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Ends {
    v6: bool,
    protocol: u8,
    hosts: (u8, u8),
    ports: (u16, u16),
}

#[derive(Debug, Clone, Copy)]
struct Packet {
    ends: Ends,
    /// For ICMP, `SYN` makes it a request and all else a reply.
    flags: u8,
}

#[derive(Debug, Clone)]
enum Step {
    Send(Packet),
    First(Packet, u16),
    Later(Ends, u16),
    /// About a packet, between two hosts.
    Error(Packet, (u8, u8)),
    Rules(Option<Vec<AccessRule>>),
    Sites(Vec<SiteNetworks>),
    Wait(u64),
    Sweep,
}

#[derive(Default)]
struct Naive {
    rules: Option<Vec<AccessRule>>,
    sites: Vec<SiteNetworks>,
    flows: Vec<Flow>,
    /// With its id, the flow that let it pass, and when.
    firsts: Vec<(Ends, u16, Option<Ends>, u64)>,
    now: u64,
}

struct Flow {
    ends: Ends,
    /// The flags of each packet, and whether the opener sent it.
    packets: Vec<(u8, bool)>,
    seen: u64,
    revoked: bool,
}

impl Naive {
    fn holds(&self, selector: &Selector, address: IpAddr) -> bool {
        let longest = |site: &SiteNetworks| {
            site.networks.iter().filter(|network| network.contains(&address)).map(IpNet::prefix_len).max()
        };
        let best = self.sites.iter().filter_map(longest).max();
        let mut owners = self.sites.iter().filter(|site| best.is_some() && longest(site) == best);
        match selector {
            Selector::Any => true,
            Selector::Network(network) => network.contains(&address),
            Selector::Site(name) => owners.any(|site| site.name == *name),
            Selector::Tag(tag) => owners.any(|site| site.tags.contains(tag)),
        }
    }

    fn rule_for(&self, ends: Ends) -> Option<usize> {
        self.rules.iter().flatten().position(|rule| {
            rule.from.iter().any(|selector| self.holds(selector, ends.address(ends.hosts.0)))
                && rule.to.iter().any(|selector| self.holds(selector, ends.address(ends.hosts.1)))
                && rule.allow.iter().any(|service| {
                    service.protocol.is_none_or(|protocol| protocol == ends.protocol)
                        && service.ports.clone().is_none_or(|ports| ports.contains(&ends.ports.1))
                })
        })
    }

    fn handle_change(&mut self) {
        for mut flow in std::mem::take(&mut self.flows) {
            flow.revoked |= self.rule_for(flow.ends).is_none();
            let saw_syn = flow.ends.protocol == TCP && flow.packets[0].0 == SYN;
            if self.rules.is_some() && (!flow.revoked || saw_syn) {
                self.flows.push(flow);
            }
        }
        self.firsts.retain(|_| self.rules.is_some());
    }

    fn wait(&mut self, seconds: u64) {
        self.now += seconds;
        self.firsts.retain(|(.., at)| self.now < at + 30);
        self.flows.retain(|flow| {
            let sent = |flag, opener| flow.packets.iter().any(|(flags, by)| flags & flag != 0 && *by == opener);
            let both = |flag| sent(flag, true) && sent(flag, false);
            let lifetime = match flow.ends.protocol {
                TCP if both(ACK) && !both(FIN) && !sent(RST, true) && !sent(RST, false) => 10_800,
                UDP | GRE if flow.packets.iter().any(|(_, by_opener)| !by_opener) => 300,
                _ => 120,
            };
            self.now < flow.seen + lifetime
        });
    }

    /// The live flow that a packet is of.
    fn flow_of(&self, Packet { ends, flags }: Packet) -> Option<usize> {
        let find = |ends| self.flows.iter().position(|flow| flow.ends == ends && !flow.revoked);
        match ends.protocol {
            ICMP => find(if flags == SYN { ends } else { ends.reversed() }),
            _ => find(ends).or(find(ends.reversed())),
        }
    }

    fn send(&mut self, packet: Packet) -> Result<Ends, Verdict> {
        let Packet { ends, flags } = packet;
        let (is_tcp, allowed) = (ends.protocol == TCP, self.rule_for(ends).is_some());
        let midstream = is_tcp && flags != SYN;
        if let Some(index) = self.flow_of(packet).filter(|_| midstream || !is_tcp) {
            let flow = &mut self.flows[index];
            flow.packets.push((flags, flow.ends == ends));
            flow.seen = self.now;
            return Ok(flow.ends);
        }
        let revoked = |ends| self.flows.iter().any(|flow| flow.ends == ends && flow.revoked);
        let forward = allowed && !revoked(ends.reversed());
        let backward = self.rule_for(ends.reversed()).is_some() && !revoked(ends);
        match flags {
            _ if ends.protocol == ICMP && flags != SYN => return if allowed { Ok(ends) } else { Err(REFUSED) },
            _ if !midstream && allowed => {}
            _ if !midstream => return Err(REFUSED),
            _ if flags & RST != 0 => return if forward && backward { Ok(ends) } else { Err(REFUSED) },
            _ if forward => {}
            _ if backward && flags & SYN == 0 => return Err(Verdict::KeepAlive),
            _ => return Err(REFUSED),
        }
        self.flows.retain(|flow| !is_tcp || (flow.ends != ends && flow.ends != ends.reversed()));
        self.flows.push(Flow { ends, packets: vec![(flags, true)], seen: self.now, revoked: false });
        Ok(ends)
    }

    fn first(&mut self, packet: Packet, id: u16) -> Verdict {
        let passed = self.send(packet).ok();
        self.firsts.push((packet.ends, id, passed, self.now));
        if passed.is_some() { Verdict::Pass } else { REFUSED }
    }

    fn later(&self, ends: Ends, id: u16) -> Verdict {
        let key = |ends: Ends, id| (ends.hosts, (!ends.v6).then_some(ends.protocol), id);
        match self.firsts.iter().rfind(|first| key(first.0, first.1) == key(ends, id)) {
            Some((_, _, Some(flow), _)) if self.rule_for(*flow).is_some() => Verdict::Pass,
            Some(_) => REFUSED,
            None => Verdict::Drop(Dropped::Fragment),
        }
    }
}

impl Ends {
    fn reversed(self) -> Self {
        Self { hosts: (self.hosts.1, self.hosts.0), ports: (self.ports.1, self.ports.0), ..self }
    }

    fn address(self, host: u8) -> IpAddr {
        format!("{}{host}", if self.v6 { "fd00::" } else { "10.0.0." }).parse().unwrap()
    }

    fn number(self) -> u8 {
        if self.protocol == ICMP && self.v6 { 58 } else { self.protocol }
    }

    fn sample(self) -> Sample<'static> {
        Sample { protocol: self.protocol, hosts: self.hosts, v6: self.v6, ..Sample::tcp(self.ports.0, self.ports.1) }
    }
}

impl Packet {
    fn bytes(self) -> Vec<u8> {
        let sample = self.ends.sample();
        match self.ends.protocol {
            ICMP => icmp(sample, if self.flags == SYN { REQUEST } else { REPLY }, self.ends.ports.0, &[]),
            GRE => sample.wrap(GRE, &[self.flags; 8], None),
            _ => sample.flags(self.flags).bytes(),
        }
    }
}

fn networks() -> impl Strategy<Value = IpNet> {
    let network = |(v6, host, bits): (bool, u8, u8)| {
        let address = Ends { v6, protocol: 0, hosts: (0, 0), ports: (0, 0) }.address(host);
        IpNet::new_assert(address, if v6 { 128_u8 } else { 32 }.saturating_sub(bits)).trunc()
    };
    (any::<bool>(), 1..5_u8, select(&[0, 0, 1, 2, 128][..])).prop_map(network)
}

fn sites() -> impl Strategy<Value = Vec<SiteNetworks>> {
    let site = |(name, tags, networks)| SiteNetworks { name, tags, networks };
    vec(("[a-c]", vec("[a-c]", 0..3), vec(networks(), 0..4)).prop_map(site), 0..5)
}

fn rules(most: usize) -> impl Strategy<Value = Vec<AccessRule>> {
    let selectors = || {
        let (site, tag) = ("[a-d]".prop_map(Selector::Site), "[a-d]".prop_map(Selector::Tag));
        vec(prop_oneof![Just(Selector::Any), site, tag, networks().prop_map(Selector::Network)], 1..3)
    };
    let services = &["any", "tcp", "tcp/1", "tcp/2", "tcp/2-3", "udp", "udp/1", "udp/1-2", "icmp", "proto/47"][..];
    let services = vec(select(services).prop_map(|text| text.parse().unwrap()), 1..4);
    vec((selectors(), selectors(), services).prop_map(|(from, to, allow)| AccessRule { from, to, allow }), 0..most)
}

fn ends() -> impl Strategy<Value = Ends> {
    let ends = |(v6, protocol, far, outbound, ports): (bool, u8, u8, bool, (u16, u16))| {
        let ports = match protocol {
            ICMP => (ports.0, ports.0),
            GRE => (0, 0),
            _ => ports,
        };
        Ends { v6, protocol, hosts: if outbound { (1, far) } else { (far, 1) }, ports }
    };
    (any::<bool>(), select(&[TCP, TCP, TCP, UDP, ICMP, GRE][..]), 2..5_u8, any::<bool>(), (1..4_u16, 1..4_u16))
        .prop_map(ends)
}

/// They keep to a few connections, so that most packets meet a flow.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    vec(ends(), 1..4).prop_flat_map(|few| {
        let flags = &[SYN, SYN, SYN | ACK, ACK, ACK, ACK, ACK, FIN | ACK, RST][..];
        let packet = (select(few), any::<bool>(), select(flags))
            .prop_map(|(ends, back, flags)| Packet { ends: if back { ends.reversed() } else { ends }, flags });
        let error = |(packet, from, astray): (Packet, u8, bool)| {
            Step::Error(packet, (from, if astray { packet.ends.hosts.1 } else { packet.ends.hosts.0 }))
        };
        let step = prop_oneof![
            30 => packet.clone().prop_map(Step::Send),
            4 => (packet.clone(), 0..2_u16).prop_map(|(packet, id)| Step::First(packet, id)),
            4 => (packet.clone(), 0..2_u16).prop_map(|(packet, id)| Step::Later(packet.ends, id)),
            6 => (packet, 1..6_u8, prop::bool::weighted(0.2)).prop_map(error),
            4 => prop::option::weighted(0.9, rules(6)).prop_map(Step::Rules),
            1 => sites().prop_map(Step::Sites),
            4 => select(&[1, 29, 90, 119, 180, 299, 10_700][..]).prop_map(Step::Wait),
            1 => Just(Step::Sweep),
        ];
        vec(step, 200)
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_deciding_rule_agrees(
        (others, rules) in (0..200_usize, rules(12)), sites in sites(), connections in vec(ends(), 50),
    ) {
        let rules = [vec![rule("any 192.0.2.1 any"); others], rules].concat();
        let policy = AccessPolicy::new(&rules, &sites);
        let naive = Naive { rules: Some(rules.clone()), sites, ..Naive::default() };
        for ends in connections {
            let (from, to) = (ends.address(ends.hosts.0), ends.address(ends.hosts.1));
            let allowed = |index: usize| Access::Allowed { rule: index + 1, text: rules[index].to_string() };
            let expected = naive.rule_for(ends).map_or(Access::Refused, allowed);
            prop_assert_eq!(policy.explain(ends.number(), from, to, ends.ports.1), expected);
        }
    }

    #[test]
    fn every_verdict_agrees(rules in rules(6), sites in sites(), steps in steps()) {
        let (mut bench, mut naive) = (Bench::new(&[]), Naive { sites, ..Naive::default() });
        for step in [Step::Rules(Some(rules))].into_iter().chain(steps) {
            let fragment = |ends: Ends, id, bytes: &[u8], offset| {
                Sample { id, ..ends.sample() }.wrap(ends.number(), bytes, Some((offset, offset == 0)))
            };
            let (bytes, expected) = match step.clone() {
                Step::Send(packet) => (packet.bytes(), naive.send(packet).err().unwrap_or(Verdict::Pass)),
                Step::First(packet, id) => (fragment(packet.ends, id, body(&packet.bytes()), 0), naive.first(packet, id)),
                Step::Later(ends, id) => (fragment(ends, id, &[0; 8], 24), naive.later(ends, id)),
                Step::Error(packet, hosts) => {
                    let passes = naive.flow_of(packet).is_some() && hosts.1 == packet.ends.hosts.0;
                    let error = icmp(Sample { hosts, ..packet.ends.sample() }, TOO_BIG, 0, &packet.bytes());
                    (error, if passes { Verdict::Pass } else { REFUSED })
                }
                Step::Wait(seconds) => {
                    bench.wait(seconds);
naive.wait(seconds);
                    continue;
                }
                Step::Sweep => {
                    bench.firewall.sweep(bench.now);
                    prop_assert_eq!(bench.firewall.flows(), naive.flows.len());
                    continue;
                }
                change => {
                    match change {
                        Step::Rules(rules) => naive.rules = rules,
                        Step::Sites(sites) => naive.sites = sites,
                        _ => {}
                    }
                    naive.handle_change();
                    let policy = naive.rules.as_ref().map(|rules| Arc::new(AccessPolicy::new(rules, &naive.sites)));
                    bench.firewall.set_policy(policy, bench.now);
                    continue;
                }
            };
            if naive.rules.is_none() {
                naive.firsts.clear();
            }
            prop_assert_eq!(bench.check(&bytes), naive.rules.as_ref().map_or(Verdict::Pass, |_| expected), "{:?}", step);
            // For up to a second, a gate passes the old connection's packets without telling the new one's flow.
            if let Step::Send(Packet { flags: SYN, .. }) | Step::First(Packet { flags: SYN, .. }, _) = step {
                bench.wait(1);
naive.wait(1);
            }
        }
    }
}
