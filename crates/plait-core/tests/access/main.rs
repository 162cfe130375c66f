//! Access rules through whole tunnels.

#![allow(clippy::disallowed_methods)]

mod network;

use std::{net::SocketAddr, time::Duration};

use etherparse::{Icmpv4Type, Icmpv6Type, icmpv4::DestUnreachableHeader};
use plait_core::{
    api::{Access, Command, PathConfig, SiteSnapshot},
    drops::Dropped,
    policy::{access::SiteNetworks, route::PeerId},
    wire::headers::{ACK, Headers, SYN, TCP},
};

use self::network::{Network, SEGMENT, ip, lan, rule, tcp};

const HUB: usize = 0;
const NORTH: usize = 1;
const SOUTH: usize = 2;
const ALL: [usize; 3] = [HUB, NORTH, SOUTH];
const DATABASE: &str = "tag:branch site:site2 tcp/5432";
const MOMENT: Duration = Duration::from_millis(1);

/// A client at north and a server at south.
fn pairs() -> [(SocketAddr, SocketAddr); 2] {
    [("10.1.0.9:40000", "10.2.0.9:5432"), ("[fd00:1::9]:40000", "[fd00:2::9]:5432")]
        .map(|(client, server)| (client.parse().unwrap(), server.parse().unwrap()))
}

fn star() -> Network {
    Network::new(3, false).star()
}

impl Network {
    fn allow(&mut self, at: &[usize], rules: &[&str]) {
        let tags = |site| if site == NORTH { vec!["branch".into()] } else { Vec::new() };
        let sites = ALL.map(|site| SiteNetworks { name: format!("site{site}"), tags: tags(site), networks: lan(site) });
        self.enforce(at, &rules.iter().copied().map(rule).collect::<Vec<_>>(), &sites);
    }

    /// What comes out on any LAN. A site's kernel sends what is not for its own back into the tunnel.
    fn arrivals(&mut self) -> Vec<Vec<u8>> {
        let mut arrived = Vec::new();
        for site in (0..3).flat_map(|_| 0..self.sites.len()).collect::<Vec<_>>() {
            self.wait(MOMENT);
            for packet in std::mem::take(&mut self.sites[site].written) {
                let to = Headers::parse(&packet).unwrap().destination;
                match self.sites[site].config.routing.local.iter().any(|network| network.contains(&to)) {
                    true => arrived.push(packet),
                    false => self.queue(site, &packet),
                }
            }
        }
        arrived
    }

    fn send(&mut self, site: usize, packet: &[u8]) -> Vec<Vec<u8>> {
        self.queue(site, packet);
        self.arrivals()
    }

    fn carries(&mut self, site: usize, packet: &[u8]) -> bool {
        self.send(site, packet) == [packet]
    }

    fn connects(&mut self, (near, far): (usize, usize), client: SocketAddr, server: SocketAddr) -> bool {
        self.carries(near, &tcp(client, server, SYN, 0, 0))
            && self.carries(far, &tcp(server, client, SYN | ACK, 0, 0))
            && self.carries(near, &tcp(client, server, ACK, 1, 0))
    }

    /// The server speaks first, and the client answers only what reaches it.
    fn assert_recovers(&mut self, far: usize, client: SocketAddr, server: SocketAddr) {
        let data = tcp(server, client, ACK, 100, 50);
        assert_eq!(self.send(far, &data), [tcp(server, client, ACK, 99, 0)], "a keep-alive, and no data");
        assert!(self.carries(NORTH, &tcp(client, server, ACK, 1, 0)) && self.carries(far, &data));
    }

    fn dropped(&self, site: usize, reason: Dropped) -> u64 {
        let peers = self.sites[site].tunnel.snapshot(SiteSnapshot::default(), self.now).peers;
        peers.values().flat_map(|peer| &peer.channels).filter_map(|channel| channel.drops.get(&reason)).sum()
    }
}

#[test]
fn the_sender_the_hub_and_the_receiver_each_enforce_alone() {
    for (site, (client, server)) in ALL.into_iter().flat_map(|site| pairs().map(|pair| (site, pair))) {
        let mut network = star();
        network.allow(&[site], &[DATABASE]);
        assert!(network.connects((NORTH, SOUTH), client, server));
        let port = |end: SocketAddr, port| SocketAddr::new(end.ip(), port);
        assert!(network.send(NORTH, &tcp(port(client, 5432), port(server, 22), SYN, 0, 0)).is_empty());
        assert!(network.send(SOUTH, &tcp(server, port(client, 5432), SYN, 0, 0)).is_empty());
        assert_eq!(
            (network.dropped(site, Dropped::Access), network.sites[site].tunnel.shared().firewall.flows()),
            (2, 1)
        );
    }
}

#[test]
fn no_rule_refuses_all_and_no_policy_allows_all() {
    let (mut network, [(client, server), _]) = (star(), pairs());
    let explain = |network: &Network| network.sites[NORTH].tunnel.explain(TCP, client.ip(), server).unwrap().access;
    network.allow(&ALL, &["any any udp", DATABASE]);
    let text = "from tag:branch to site:site2 allow tcp/5432".into();
    assert_eq!(explain(&network), Access::Allowed { rule: 2, text });
    network.allow(&ALL, &[]);
    assert!(!network.connects((NORTH, SOUTH), client, server) && explain(&network) == Access::Refused);
    ALL.into_iter().for_each(|site| network.command(site, Command::SetAccess(None)));
    assert!(network.connects((SOUTH, NORTH), server, client) && explain(&network) == Access::NoRules);
}

#[test]
fn a_connection_outlives_the_first_rule_a_restart_of_any_site_and_a_long_silence() {
    for (client, server) in pairs() {
        let mut network = star();
        assert!(network.connects((NORTH, SOUTH), client, server));
        network.allow(&ALL, &[DATABASE]);
        network.assert_recovers(SOUTH, client, server);
        for site in ALL {
            network.restart(site);
            network.allow(&[site], &[DATABASE]);
            for member in [NORTH, SOUTH].into_iter().filter(|member| site == HUB || site == *member) {
                network.command(HUB, Command::RemovePeer(PeerId(member as u32)));
                network.command(member, Command::RemovePeer(PeerId(HUB as u32)));
                network.link(member, HUB);
            }
            network.assert_recovers(SOUTH, client, server);
        }
        let with_flow = network.sites[HUB].tunnel.shared().firewall.footprint();
        network.wait(Duration::from_secs(4 * 60 * 60));
        assert!(with_flow > 0 && network.sites[HUB].tunnel.shared().firewall.footprint() == 0);
        network.assert_recovers(SOUTH, client, server);
    }
}

#[test]
fn a_connection_outlives_a_failover_to_a_standby() {
    let (mut network, [(client, server), _], standby) = (Network::new(3, false), pairs(), HUB);
    network.sites[standby].config.routing.local = lan(SOUTH);
    for (preference, far) in (0..).zip([SOUTH, standby]) {
        network.route(NORTH, far, &lan(SOUTH), preference);
        network.route(far, NORTH, &lan(NORTH), 0);
        network.link(NORTH, far);
    }
    network.allow(&ALL, &[DATABASE]);
    assert!(network.connects((NORTH, SOUTH), client, server));
    network.command(standby, Command::SetAccess(None));
    assert!(network.carries(standby, &tcp(server, client, ACK, 1, 50)), "the flow holds for any peer");
    network.allow(&[standby], &[DATABASE]);
    network.command(NORTH, Command::RemovePeer(PeerId(SOUTH as u32)));
    network.assert_recovers(standby, client, server);
}

#[test]
fn a_flow_ends_with_its_rule_even_in_a_queue_and_with_no_other() {
    let (mut network, [(client, server), (client6, server6)]) = (star(), pairs());
    network.allow(&ALL, &["any any udp", DATABASE]);
    assert!(network.connects((NORTH, SOUTH), client, server) && network.connects((NORTH, SOUTH), client6, server6));
    let (ended, kept) = (tcp(server, client, ACK, 1, 3 * SEGMENT), tcp(server6, client6, ACK, 1, 50));
    network.queue(SOUTH, &ended);
    network.queue(SOUTH, &kept);
    network.allow(&[SOUTH], &["fd00:1::/64 any tcp/5000-6000"]);
    assert_eq!((network.arrivals(), network.dropped(SOUTH, Dropped::Access)), (vec![kept], 3));
    assert!(network.send(SOUTH, &ended).is_empty() && network.send(NORTH, &tcp(client, server, ACK, 1, 9)).is_empty());
    assert_eq!(network.dropped(SOUTH, Dropped::Access), 7);
}

#[test]
fn each_packet_of_a_pack_is_judged_by_itself_on_any_channel() {
    let tables = [
        r#"[{"name": "data"}]"#,
        r#"[{"name": "data", "multipath": "duplicate"}]"#,
        r#"[{"name": "ssh", "match": ["tcp/22", "tcp/5432"], "multipath": "bond"}, {"name": "data"}]"#,
    ];
    for table in tables {
        let (mut network, [(client, server), _]) = (Network::new(3, false), pairs());
        network.table = serde_json::from_str(table).unwrap();
        network.paths.push(PathConfig { name: "radio".into(), ..PathConfig::default() });
        let mut network = network.star();
        network.allow(&[SOUTH], &[DATABASE]);
        let ssh = SocketAddr::new(server.ip(), 22);
        for (sequence, to) in (0..).zip([server, ssh, server, ssh]) {
            network.queue(NORTH, &tcp(client, to, ACK, sequence, 1));
        }
        assert_eq!(network.arrivals(), [0, 2].map(|sequence| tcp(client, server, ACK, sequence, 1)), "{table}");
        assert_eq!(network.dropped(SOUTH, Dropped::Access), 2);
        assert_eq!(network.dropped(SOUTH, Dropped::Duplicate) > 0, table.contains("duplicate"));
    }
}

#[test]
fn a_packet_that_waits_for_a_lost_one_is_judged_when_its_turn_comes() {
    for (rules, arrivals) in [(&[DATABASE][..], 1), (&[], 0)] {
        let (mut network, [(client, server), _]) = (Network::new(3, false), pairs());
        network.table = serde_json::from_str(r#"[{"name": "data", "multipath": "bond"}]"#).unwrap();
        let mut network = network.star();
        network.allow(&[HUB], &[DATABASE]);
        network.lose = 1;
        for sequence in [1, 2] {
            network.queue(NORTH, &tcp(client, server, ACK, sequence, 1));
            network.wait(Duration::ZERO);
        }
        assert_eq!(network.sites[HUB].packets, 0);
        network.allow(&[HUB], rules);
        network.wait(Duration::from_secs(5));
        assert_eq!(network.sites[HUB].packets.min(1), arrivals);
        assert_eq!(network.dropped(HUB, Dropped::Access) > 0, arrivals == 0);
    }
}

#[test]
fn later_fragments_share_the_fate_of_their_first() {
    for site in ALL {
        let (mut network, [(client, server), _]) = (star(), pairs());
        network.allow(&[site], &[DATABASE]);
        for (port, passes) in [(5432, true), (22, false)] {
            let whole = tcp(client, SocketAddr::new(server.ip(), port), SYN, 0, 20);
            for (bytes, bits) in [(20..44, 0x2000_u16), (44..60, 3)] {
                let mut fragment = [&whole[..20], &whole[bytes]].concat();
                fragment[3] = fragment.len() as u8;
                fragment[6..8].copy_from_slice(&bits.to_be_bytes());
                assert_eq!(network.carries(NORTH, &fragment), passes);
            }
        }
        assert_eq!(network.dropped(site, Dropped::Access), 2);
    }
}

#[test]
fn path_mtu_discovery_works_both_ways_with_no_rule_for_icmp() {
    for ((client, server), routers) in pairs().into_iter().zip([["10.2.0.1", "10.1.0.1"], ["fd00:2::1", "fd00:1::1"]]) {
        let mut network = star();
        network.allow(&ALL, &[DATABASE]);
        let errors = [(SOUTH, routers[0], client, server), (NORTH, routers[1], server, client)];
        let errors = errors.map(|(site, router, from, to)| {
            let (start, mut error) = (ip(router.parse().unwrap(), from.ip()), Vec::new());
            let (quote, header) =
                (tcp(from, to, ACK, 1, 0), DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: 1280 });
            match from {
                SocketAddr::V4(_) => start.icmpv4(Icmpv4Type::DestinationUnreachable(header)).write(&mut error, &quote),
                SocketAddr::V6(_) => start.icmpv6(Icmpv6Type::PacketTooBig { mtu: 1280 }).write(&mut error, &quote),
            }
            .unwrap();
            (site, error)
        });
        assert!(errors.iter().all(|(site, error)| network.send(*site, error).is_empty()));
        assert!(network.connects((NORTH, SOUTH), client, server));
        assert!(errors.iter().all(|(site, error)| network.carries(*site, error)));
    }
}
