use super::*;

fn nets(text: &str) -> Vec<IpNet> {
    text.split_whitespace().map(|network| network.parse().unwrap()).collect()
}

fn file(local: &str, peers: &[(&str, &str)]) -> Settings {
    let peer = |(name, routes): &(&str, &str)| PeerSettings {
        name: name.to_string(),
        routes: nets(routes),
        ..Default::default()
    };
    Settings { managed: true, local: nets(local), peers: peers.iter().map(peer).collect(), ..Settings::default() }
}

fn directory(sites: &[(&str, &str)]) -> Directory {
    let site =
        |(name, routes): &(&str, &str)| (name.parse().unwrap(), Site { routes: nets(routes), ..Site::default() });
    Directory(sites.iter().map(site).collect())
}

#[test]
fn the_file_wins_where_the_two_cannot_both_hold() {
    let file = file("192.168.0.0/16", &[("hub", "10.0.0.0/8"), ("south", "172.16.0.0/24")]);
    let directory = directory(&[
        ("north", "10.5.0.0/24 172.16.0.0/24"),
        ("hub", "192.168.7.0/24 172.16.0.0/24 172.17.0.0/24"),
        ("west", "172.18.0.0/24"),
    ]);
    let followed = file.follow(&directory, "north");
    assert_eq!(followed.local, nets("192.168.0.0/16 10.5.0.0/24"));
    let routes: Vec<_> = followed.peers.iter().map(|peer| peer.routes.clone()).collect();
    assert_eq!(routes, [nets("10.0.0.0/8 172.17.0.0/24"), nets("172.16.0.0/24")]);
    assert_eq!(followed.follow(&directory, "north"), followed, "nothing is listed twice");
}

#[test]
fn two_paths_keep_to_their_own_endpoints_until_one_is_withdrawn() {
    let mut file = file("", &[("hub", "")]);
    let path = |endpoint: &str| PathSettings { name: endpoint.into(), endpoint: endpoint.into(), ..Default::default() };
    file.peers[0].paths = ["a", "b"].map(path).into();
    let follow = |listed: &[&str], former: &[&str]| {
        let [endpoints, former_endpoints] = [listed, former].map(|all| all.iter().map(ToString::to_string).collect());
        let directory =
            Directory([("hub".parse().unwrap(), Site { endpoints, former_endpoints, ..Site::default() })].into());
        let describe =
            |path: &PathSettings| format!("{}{}/{}", path.endpoint, path.alternates.concat(), path.fallbacks.concat());
        Vec::from_iter(file.follow(&directory, "north").peers[0].paths.iter().map(describe))
    };
    assert_eq!(follow(&["a", "b"], &[]), ["a/", "b/"]);
    assert_eq!(follow(&["b", "c"], &["a"]), ["c/a", "bc/"]);
    assert_eq!(follow(&["b"], &["a"]), ["b/a", "b/"]);
    assert_eq!(follow(&[], &["a", "b"]), ["a/", "b/"]);
}

fn with_hub(sites: &[(&str, &str)]) -> Directory {
    let mut directory = directory(sites);
    directory.0.values_mut().for_each(|site| site.features = plait_core::api::Features::supported());
    let cloud = directory.0.get_mut("cloud").unwrap();
    (cloud.role, cloud.transit) = (plait_pki::Role::Authority, true);
    let spare = directory.0.get_mut("spare").unwrap();
    (spare.role, spare.preference, spare.endpoints) = (plait_pki::Role::Hub, 1, vec!["spare:7443".into()]);
    directory
}

#[test]
fn a_member_reaches_a_further_hub_over_the_uplinks_that_it_has_for_the_authority() {
    let mut file = file("10.1.0.0/16", &[("cloud", "10.20.0.0/16")]);
    let path = |name: &str, metered| PathSettings {
        name: name.into(),
        endpoint: "cloud:7443".into(),
        metered,
        ..Default::default()
    };
    file.peers[0].paths = vec![path("dsl", false), path("lte", true)];
    let sites =
        [("cloud", "10.20.0.0/16"), ("spare", "10.20.0.0/16"), ("north", "10.1.0.0/16"), ("south", "10.2.0.0/16")];
    let followed = file.follow(&with_hub(&sites), "north");
    let [_, spare] = &followed.peers[..] else { panic!("{followed:?}") };
    assert_eq!((&spare.routes, spare.preference, followed.transit), (&nets("10.20.0.0/16"), 1, false));
    let paths: Vec<_> = spare.paths.iter().map(|path| (&*path.name, &*path.endpoint, path.metered)).collect();
    assert_eq!(paths, [("dsl", "spare:7443", false), ("lte", "spare:7443", true)]);
}

#[test]
fn a_network_that_a_hub_comes_to_stand_by_for_is_its_own_whatever_its_file_says() {
    let directory = with_hub(&[("cloud", "10.20.0.0/16"), ("spare", "10.20.0.0/16"), ("north", "10.1.0.0/16")]);
    let followed = file("", &[("cloud", "10.20.0.0/16")]).follow(&directory, "spare");
    let routes: Vec<_> = followed.peers.iter().map(|peer| (peer.routes.clone(), peer.shared.clone())).collect();
    assert_eq!(routes, [(Vec::new(), nets("10.20.0.0/16")), (nets("10.1.0.0/16"), Vec::new())]);
    assert!(followed.local == nets("10.20.0.0/16") && followed.transit);
}

#[test]
fn a_mapping_follows_the_directory_though_the_file_still_has_the_old_one() {
    let [old, new] = ["10.77.1.0/24=192.168.1.0/24", "10.77.1.0/24=192.168.2.0/24"].map(|text| text.parse().unwrap());
    let file = Settings { mappings: vec![old], ..file("10.77.1.0/24", &[]) };
    let mut directory = directory(&[("north", "10.77.1.0/24")]);
    directory.0.get_mut("north").unwrap().mappings = vec![new];
    assert_eq!(file.follow(&directory, "north").mappings, [old], "the operator's own");
    directory.0.get_mut("north").unwrap().former_mappings = vec![old];
    assert_eq!(file.follow(&directory, "north").mappings, [new]);
}
