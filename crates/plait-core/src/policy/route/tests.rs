use super::{
    RouteKind::{Learned, Permitted, Stated},
    *,
};
use crate::testing::Sample;

fn config(local: &[&str], routes: &[(&str, u32, u32, RouteKind)]) -> RouteConfig {
    let route = |&(network, peer, preference, kind): &(&str, _, _, _)| Route {
        network: net(network),
        peer: PeerId(peer),
        preference,
        kind,
    };
    let (local, routes) = (local.iter().copied().map(net).collect(), routes.iter().map(route).collect());
    RouteConfig { local, routes, ..RouteConfig::default() }
}

fn build(config: RouteConfig) -> Routes {
    Routes::new(&config, Reached::default())
}

fn routes(transit: bool) -> Routes {
    let peers = [("10.0.0.0/8", 1, 0, Stated), ("10.3.0.0/16", 3, 1, Stated), ("10.3.0.0/16", 2, 0, Stated)];
    build(RouteConfig { transit, ..config(&["10.9.0.0/16"], &peers) })
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn headers(source: &str, destination: &str) -> Headers {
    Headers { source: ip(source), destination: ip(destination), ..Headers::parse(&Sample::udp(1, 2).bytes()).unwrap() }
}

fn admit(routes: &Routes, peer: u32, source: &str, destination: &str) -> Result<(), Dropped> {
    routes.admit(PeerId(peer), &headers(source, destination))
}

fn serves(routes: &Routes, address: &str, up: &[u32]) -> Option<u32> {
    routes.lookup(ip(address), |peer| up.contains(&peer.0)).map(|found| found.1.0)
}

#[test]
fn the_longest_route_and_then_the_preferred_peer_that_is_up() {
    let serves = |address, up: &[u32]| serves(&routes(false), address, up);
    assert_eq!(serves("10.3.0.1", &[1, 2, 3]), Some(2));
    assert_eq!(serves("10.3.0.1", &[1, 3]), Some(3));
    assert_eq!(serves("10.3.0.1", &[1]), Some(2), "never the peer of a wider route");
    assert_eq!(serves("10.4.0.1", &[]), Some(1));
    assert_eq!((serves("10.9.0.1", &[1]), serves("fd00::1", &[1])), (None, None));
}

#[test]
fn a_peer_speaks_only_for_its_own_routes() {
    let admit = |peer, source| admit(&routes(false), peer, source, "10.9.0.1");
    assert_eq!((admit(2, "10.3.0.1"), admit(3, "10.3.0.1"), admit(1, "10.4.0.1")), (Ok(()), Ok(()), Ok(())));
    assert_eq!(admit(2, "10.4.0.1"), Err(Dropped::Source));
    assert_eq!(admit(1, "10.9.0.2"), Err(Dropped::Source), "this site's own network, inside the peer's");
    assert_eq!(admit(1, "10.3.0.1"), Err(Dropped::Source), "another peer's network, inside the peer's");
}

#[test]
fn a_default_route_reaches_nothing_that_is_spared() {
    let peers = [("0.0.0.0/0", 1, 0, Stated), ("10.2.0.0/16", 2, 0, Stated)];
    let spared = vec![net("192.168.1.0/24"), net("10.9.1.0/24")];
    let hub = build(RouteConfig { spared, transit: true, ..config(&["10.9.0.0/16"], &peers) });
    let exit = build(config(&["0.0.0.0/0"], &peers[1..]));
    let to = |site: &Routes, destination| admit(site, 2, "10.2.0.9", destination).is_ok();
    assert!(to(&hub, "203.0.113.9") && to(&hub, "10.9.1.9") && to(&exit, "203.0.113.9"));
    assert!(!to(&hub, "192.168.1.9"));
    for service in ["169.254.169.254", "168.63.129.16", "127.0.0.1"] {
        assert!(!to(&hub, service) && !to(&exit, service), "{service}");
    }
    assert_eq!(admit(&hub, 1, "192.168.1.9", "10.9.0.1"), Err(Dropped::Source));
}

#[test]
fn only_a_transit_site_carries_between_peers() {
    let admit = |transit, destination| admit(&routes(transit), 1, "10.4.0.1", destination);
    assert_eq!((admit(true, "10.3.0.1"), admit(false, "10.3.0.1")), (Ok(()), Err(Dropped::Destination)));
    assert_eq!(admit(true, "10.5.0.1"), Err(Dropped::Destination), "back to the sender");
    assert_eq!(admit(true, "192.0.2.1"), Err(Dropped::Destination));
}

#[test]
fn a_hub_takes_from_another_only_what_it_can_deliver_itself() {
    let peers = [
        ("10.9.0.0/16", 1, 0, Stated),
        ("10.3.0.0/16", 3, 0, Stated),
        ("10.3.0.0/16", 1, 9, Learned),
        ("10.3.0.0/16", 2, 9, Learned),
    ];
    let (hubs, spared) = (vec![PeerId(1), PeerId(2)], vec![net("10.9.0.0/16")]);
    let reached = Reached::default();
    let hub =
        Routes::new(&RouteConfig { transit: true, hubs, spared, ..config(&["10.9.0.0/16"], &peers) }, reached.clone());
    assert_eq!(admit(&hub, 1, "10.9.0.9", "10.3.0.9"), Err(Dropped::NoPath));
    reached.set(PeerId(3), true);
    assert_eq!(admit(&hub, 1, "10.9.0.9", "10.3.0.9"), Ok(()), "from the network that both stand before");
    assert_eq!(serves(&hub, "10.9.0.9", &[1]), None);
}

#[test]
fn the_kernels_next_hop_chooses_among_the_peers_that_permit_a_network() {
    let peers = [
        ("10.213.0.1/32", 1, 0, Stated),
        ("10.213.0.2/32", 2, 0, Stated),
        ("10.213.0.3/32", 3, 0, Stated),
        ("10.0.0.0/8", 1, 9, Permitted),
        ("10.50.0.0/16", 2, 9, Permitted),
        ("10.60.0.0/16", 3, 0, Stated),
    ];
    let hops = [("10.50.1.0/24", "10.213.0.1"), ("10.50.3.0/24", "10.213.0.3"), ("10.60.0.0/24", "10.213.0.1")];
    let next_hops = hops.map(|(network, gateway)| (net(network), ip(gateway))).into();
    let site = build(RouteConfig { next_hops, ..config(&["10.9.0.0/16"], &peers) });
    let chosen = ["10.50.1.9", "10.50.2.9", "10.50.3.9", "10.60.0.9"].map(|address| serves(&site, address, &[1, 2, 3]));
    assert_eq!(chosen, [1, 2, 2, 3].map(Some));
    let sources = ["10.50.2.9", "10.60.0.9", "10.9.0.9", "10.213.0.2"];
    assert_eq!(sources.map(|source| admit(&site, 1, source, "10.9.0.1").is_ok()), [true, false, false, false]);
}

#[test]
fn only_a_peer_with_a_permit_is_heard_on_ospfs_groups() {
    let peers = [("10.213.0.1/32", 1, 0, Stated), ("10.213.0.2/32", 2, 0, Stated), ("10.50.0.0/16", 1, 9, Permitted)];
    let site = build(config(&[], &peers));
    let hears = |peer: u32, group, protocol| {
        site.admit(PeerId(peer), &Headers { protocol, ..headers(&format!("10.213.0.{peer}"), group) }).is_ok()
    };
    assert!(hears(1, "224.0.0.5", 89) && hears(1, "224.0.0.6", 89));
    assert!(!hears(2, "224.0.0.5", 89) && !hears(1, "224.0.0.5", 17) && !hears(1, "224.0.0.18", 89));
}

#[test]
fn no_peer_may_use_a_mapped_networks_real_addresses() {
    let mappings = vec!["10.77.1.0/24=192.168.1.0/24".parse().unwrap()];
    let peers = [("192.168.2.0/24", 1, 0, Stated), ("192.168.1.0/25", 1, 0, Stated)];
    let spared = vec![net("192.168.1.0/24")];
    let site = build(RouteConfig { spared, mappings, ..config(&["10.77.1.0/24", "0.0.0.0/0"], &peers) });
    assert_eq!(admit(&site, 1, "192.168.2.9", "10.77.1.9"), Ok(()));
    assert_eq!(admit(&site, 1, "192.168.1.8", "10.77.1.9"), Err(Dropped::Source));
    assert_eq!(admit(&site, 1, "192.168.2.9", "192.168.1.9"), Err(Dropped::Destination));
}
