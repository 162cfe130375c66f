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
