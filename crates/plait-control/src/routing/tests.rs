use plait_sys::netlink::{Address, Host, Interface};

use super::*;

fn nets<T: FromIterator<IpNet>>(text: &str) -> T {
    text.split_whitespace().map(|network| network.parse().unwrap()).collect()
}

fn routing(routes: &str, learned: &str) -> Routing {
    let peer = PeerRouting { up: true, routes: nets(routes), learned: nets(learned), ..PeerRouting::default() };
    let endpoints = ["203.0.113.1:7443".parse().unwrap()].into();
    Routing { local: nets("10.9.0.0/16"), peers: [("hub".to_owned(), peer)].into(), endpoints, ..Routing::default() }
}

fn interface(name: &str, address: &str) -> Interface {
    let address: IpNet = address.parse().unwrap();
    let addresses = vec![Address { own: address.addr(), network: address.trunc(), is_leased: false }];
    Interface { name: name.into(), is_up: true, addresses, ..Interface::default() }
}

fn uplink(address: &str, gateway: &str) -> Interface {
    Interface { has_default_route: true, gateways: [gateway.parse().unwrap()].into(), ..interface("wan0", address) }
}

fn leased(mut interface: Interface) -> Interface {
    interface.addresses[0].is_leased = true;
    interface
}

fn plan(guards: &mut Guards, routing: &Routing, interfaces: &[Interface]) -> Plan {
    let host = Host { interfaces: interfaces.to_vec(), ..Host::default() };
    guards.update(routing, &host);
    guards.update_lans(routing, &host);
    guards.plan(routing, &host)
}

/// Whether the kernel would keep the address from every table but the tunnel's.
fn holds(plan: &Plan, address: &str) -> bool {
    let all: Networks = plan.tunnelled.keys().chain(&plan.excluded).copied().collect();
    all.narrowest_over(address.parse::<std::net::IpAddr>().unwrap())
        .is_some_and(|found| !plan.excluded.contains(&found))
}

#[test]
fn a_route_to_everything_spares_the_sites_networks_the_lan_the_gateway_and_the_clouds_services() {
    let interfaces = [interface("lan0", "192.168.1.1/24"), uplink("172.16.0.2/24", "172.16.0.1")];
    let plan = plan(&mut Guards::new_site(), &routing("0.0.0.0/0", ""), &interfaces);
    for spared in
        ["10.9.0.9", "192.168.1.9", "172.16.0.1", "169.254.169.254", "168.63.129.16", "fd00:ec2::254", "fe80::1"]
    {
        assert!(!holds(&plan, spared), "{spared}");
    }
    assert!(holds(&plan, "172.16.0.9") && holds(&plan, "203.0.113.1") && holds(&plan, "2001:db8::1"));
    assert_eq!(plan.lans, nets("192.168.1.0/24"));
    assert_eq!(plan.endpoints, [("172.16.0.2".parse().unwrap(), "203.0.113.1:7443".parse().unwrap())].into());
    assert!(matches!(&plan.warnings[..], [warning] if warning.starts_with("172.16.0.0/24, on the uplink wan0")));
}

#[test]
fn no_address_that_a_stranger_could_choose_takes_a_network_out() {
    let (routing, hostile) = (routing("10.20.0.0/16", ""), "10.20.0.77/24");
    let bound = Routing { binds: vec![Bind::Interface("eth1".into())], ..routing.clone() };
    let dialled = Routing { endpoints: ["10.20.0.1:7443".parse().unwrap()].into(), ..routing.clone() };
    for (routing, interface) in [
        (&routing, uplink(hostile, "10.20.0.1")),
        (&routing, leased(uplink(hostile, "10.20.0.9"))),
        (&routing, leased(interface("eth1", hostile))),
        (&routing, Interface { is_up: false, ..interface("eth1", hostile) }),
        (&bound, interface("eth1", hostile)),
        (&dialled, interface("eth1", hostile)),
    ] {
        assert!(
            holds(&plan(&mut Guards::new_site(), routing, std::slice::from_ref(&interface)), "10.20.0.9"),
            "{interface:?}"
        );
    }
    let mut guards = Guards::new_site();
    plan(&mut guards, &routing, &[uplink("172.16.0.2/24", "172.16.0.1")]);
    assert!(holds(&plan(&mut guards, &routing, &[interface("wan0", hostile)]), "10.20.0.9"), "it was an uplink");
    assert!(!holds(&plan(&mut guards, &routing, &[interface("eth1", hostile)]), "10.20.0.9"), "it is a LAN");
}

#[test]
fn a_network_stays_guarded_until_the_operator_takes_it_out() {
    let (mut guards, mut now) = (Guards::new_site(), routing("", ""));
    plan(&mut guards, &routing("10.1.0.0/16 10.2.0.0/16 10.3.0.0/16 10.9.4.0/24", "10.5.0.0/16 10.6.1.0/24"), &[]);
    now.peers.get_mut("hub").unwrap().routes = nets("10.6.0.0/16");
    let retired = |guards: &mut Guards, now: &Routing| plan(guards, now, &[]).retired;
    assert_eq!(
        retired(&mut guards, &now),
        nets::<Vec<_>>("10.1.0.0/16 10.2.0.0/16 10.3.0.0/16 10.5.0.0/16 10.9.4.0/24")
    );

    let stored: Guards = serde_json::from_str(&serde_json::to_string(&guards).unwrap()).unwrap();
    let at_boot = stored.plan(&Routing::default(), &Host::default());
    assert!(holds(&at_boot, "10.5.0.9") && holds(&at_boot, "10.6.0.9") && !holds(&at_boot, "10.9.0.9"));

    now.outside = Some(nets("10.1.0.0/16"));
    now.local.extend(nets::<Vec<_>>("10.2.0.0/15"));
    assert_eq!(guards.lift("10.4.0.0/14".parse().unwrap(), &now), nets::<Vec<_>>("10.5.0.0/16"));
    assert_eq!(retired(&mut guards, &now), nets::<Vec<_>>("10.9.4.0/24"));
    now.outside = None;
    assert_eq!(retired(&mut guards, &now), nets::<Vec<_>>("10.9.4.0/24"));
}

#[test]
fn outside_wins_over_any_route_and_a_default_in_it_only_opens_its_family() {
    let routing =
        Routing { outside: Some(nets("192.168.0.0/16 ::/0")), ..routing("0.0.0.0/0 192.168.7.0/24 fd00::/64", "") };
    let plan = plan(&mut Guards::new_site(), &routing, &[]);
    assert!(!holds(&plan, "192.168.7.9") && !holds(&plan, "2001:db8::1") && holds(&plan, "fd00::9"));
    assert!(plan.spared.contains(&"192.168.7.0/24".parse().unwrap()));
    assert!(matches!(&plan.warnings[..], [warning] if warning.contains("lies in `outside`")));
}

#[test]
fn an_upgrade_leaves_the_uplinks_network_outside_once() {
    let (mut guards, mut routing) = (Guards::default(), routing("10.0.0.0/8 10.20.0.128/25", ""));
    plan(&mut guards, &routing, &[]);
    let first = plan(&mut guards, &routing, &[leased(uplink("10.20.0.7/24", "10.20.0.1"))]);
    assert!(!holds(&first, "10.20.0.9") && holds(&first, "10.20.0.200") && first.warnings.is_empty());
    assert_eq!(guards.inherited(), nets::<Vec<_>>("10.20.0.0/25"));
    assert!(holds(&plan(&mut guards, &routing, &[leased(uplink("10.30.0.7/24", "10.30.0.1"))]), "10.30.0.9"));
    routing.outside = Some(Vec::new());
    assert!(holds(&plan(&mut guards, &routing, &[]), "10.20.0.9") && guards.inherited().is_empty());
}

#[test]
fn no_route_captures_the_part_of_a_lan_that_this_host_is_in() {
    let routing = routing("192.168.1.0/24 192.168.1.0/25 192.168.1.128/26 192.168.1.7/32", "192.168.1.192/26");
    let plan = plan(&mut Guards::new_site(), &routing, &[interface("lan0", "192.168.1.1/24")]);
    assert_eq!(plan.tunnelled.into_keys().collect::<Vec<_>>(), nets::<Vec<_>>("192.168.1.7/32 192.168.1.128/26"));
    let refusals: Vec<_> = plan.warnings.iter().map(|warning| warning.contains("not installed")).collect();
    assert_eq!(refusals, [true, true, false, true]);
}

#[test]
fn a_hub_that_keeps_changing_its_routes_fills_no_memory() {
    let (mut guards, mut now) = (Guards::new_site(), routing("", ""));
    guards.adopt(nets::<Vec<_>>("192.168.1.0/24 fd00::/64"));
    for third in 0..=70 {
        let host = |fourth| IpNet::from(std::net::IpAddr::from([10, 0, third, fourth]));
        now.peers.get_mut("hub").unwrap().learned = (0..=255).map(host).collect();
        guards.update(&now, &Host::default());
    }
    let plan = guards.plan(&now, &Host::default());
    assert_eq!((plan.retired.len(), plan.warnings.len()), (guards::MAX_RETIRED, 1));
    assert!(["192.168.1.9", "fd00::9", "10.0.0.0", "10.0.69.255"].into_iter().all(|address| holds(&plan, address)));
    assert!(!holds(&plan, "10.0.71.0"));
}

#[test]
fn a_change_that_is_taken_back_lifts_only_the_guards_that_it_added() {
    let added = "10.30.0.0/16 10.40.0.0/16";
    let step = |guards: &mut Guards, routes, networks, withdrawn| {
        let unconfirmed = Unconfirmed { networks: nets(networks), withdrawn };
        let plan = plan(guards, &Routing { unconfirmed, ..routing(routes, "") }, &[]);
        ["10.30.1.9", "10.30.2.9", "10.40.0.9"].map(|address| holds(&plan, address))
    };
    let mut guards = Guards::new_site();
    step(&mut guards, "10.30.1.0/24 10.40.0.0/16", "", false);
    assert_eq!(step(&mut guards, added, added, false), [true; 3]);
    assert_eq!(step(&mut guards.clone(), "", "", false), [true; 3], "removed on the authority meanwhile");
    assert_eq!(step(&mut guards, "", added, false), [true; 3], "stopped meanwhile");
    assert_eq!(step(&mut guards, "", added, true), [true, false, true]);
    assert_eq!(step(&mut guards, "", added, false), [true, false, true], "stopped afterwards");
}

#[test]
fn an_announcement_takes_nothing_that_is_anothers() {
    let hub = PeerSettings { name: "hub".into(), learn: nets("10.0.0.0/8"), ..PeerSettings::default() };
    let direct = PeerSettings { name: "south".into(), routes: nets("10.2.0.0/16"), ..PeerSettings::default() };
    let settings = Settings { local: nets("10.1.0.0/16"), peers: vec![hub.clone(), direct], ..Settings::default() };
    let announced: Vec<_> = nets("10.1.0.0/16 10.1.2.0/24 10.2.0.0/16 10.2.3.0/24 10.3.0.1/16 8.0.0.0/6 0.0.0.0/0");
    assert_eq!(learn(&announced, &hub, &settings), nets::<Vec<_>>("10.2.0.0/16 10.3.0.0/16"));
}

#[test]
fn a_hub_takes_from_another_only_the_routes_of_its_own_peers() {
    let spare = PeerSettings { name: "spare".into(), is_hub: true, ..PeerSettings::default() };
    let north = PeerSettings { name: "north".into(), routes: nets("10.2.0.0/16"), ..PeerSettings::default() };
    let settings = Settings {
        is_hub: true,
        local: nets("0.0.0.0/0"),
        listed: nets("10.2.0.0/16"),
        peers: vec![spare.clone(), north],
        ..Settings::default()
    };
    let announced: Vec<_> = nets("10.2.0.0/16 10.2.3.0/24 10.3.0.0/16 0.0.0.0/1");
    assert_eq!(learn(&announced, &spare, &settings), nets::<Vec<_>>("10.2.0.0/16"));
    assert_eq!(learn(&announced, &spare, &Settings { is_hub: false, ..settings }), []);
}

#[test]
fn only_a_permit_for_the_very_network_lifts_its_guard() {
    let mut guards = Guards::new_site();
    plan(&mut guards, &routing("10.50.0.0/16 10.60.0.0/16", ""), &[]);
    let permitting = Routing { permitted: nets("10.0.0.0/8 10.50.0.0/16"), ..routing("", "") };
    let plan = plan(&mut guards, &permitting, &[]);
    assert!(!holds(&plan, "10.50.0.9") && holds(&plan, "10.60.0.9"));
}

#[test]
fn every_hub_is_a_way_to_a_listed_network_and_none_to_a_part_of_one_or_of_a_mapped_lan() {
    let hub = |name: &str, routes, learn| PeerSettings {
        name: name.into(),
        is_hub: true,
        routes: nets(routes),
        learn: nets(learn),
        ..PeerSettings::default()
    };
    let settings = Settings {
        mesh: Some(true),
        mappings: vec!["10.77.0.0/16=192.168.0.0/16".parse().unwrap()],
        listed: nets("10.2.0.0/16 172.16.0.0/24 192.168.5.0/24"),
        peers: vec![hub("cloud", "10.0.0.0/8", ""), hub("spare", "", "0.0.0.0/0")],
        ..Settings::default()
    };
    let announced: Vec<_> = nets("10.2.0.0/16 10.3.0.0/16 172.16.0.0/25 172.17.0.0/24 192.168.5.0/24");
    let learned = settings.peers.iter().map(|hub| learn(&announced, hub, &settings));
    assert!(learned.eq(["10.2.0.0/16", "10.2.0.0/16 172.17.0.0/24"].map(nets::<Vec<_>>)));
}
