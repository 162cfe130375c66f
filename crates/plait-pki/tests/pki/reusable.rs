//! Tokens for a group, and sites that are removed.

use plait_core::api::Features;
use plait_pki::{Caller, Error, MemberState, Refusal, Site, Store, Terms, Token};

use crate::network::{DAY, Network, SECOND, name, net, refusal};

/// From a machine of its own.
fn join(network: &Network, token: &Token, site: &str, routes: &[&str]) -> Result<Site, Error> {
    let token = token.clone().claiming(name(site), routes.iter().map(|route| net(route)).collect());
    let folder = tempfile::tempdir().unwrap();
    Ok(network.claim(&Store::new(folder.path()), &token)?.directory().get(site).unwrap().clone())
}

#[test]
fn its_holder_takes_nothing_that_is_in_use_or_out_of_bounds() {
    let mut network = Network::new();
    let office = Site { address: vec![net("10.213.0.2/16")], routes: vec![net("10.30.0.0/16")], ..Site::default() };
    network.declared.sites.0.insert(name("office"), office);
    network.declared.reserved.insert(name("payroll"));
    network.admit("revoked");
    network.revoke("revoked", None);
    let bounds = vec![net("10.0.0.0/8"), net("::/0")];
    let token = network.invite_group(Terms {
        uses: Some(2),
        routes_within: bounds,
        tags: [name("worker")].into(),
        ephemeral: None,
    });
    let first = join(&network, &token, "one", &["10.40.0.0/24"]).unwrap();
    assert_eq!((first.address, first.tags), (vec![net("10.213.0.3/16")], [name("worker")].into()));

    for taken in ["cloud", "office", "Office", "payroll", "revoked", "one"] {
        assert_eq!(refusal(join(&network, &token, taken, &[])), Refusal::NameTaken(name(taken)));
    }
    for taken in ["10.20.5.0/24", "10.30.0.0/15", "10.40.0.0/24", "10.213.9.9/32", "10.0.0.0/8", "::/0"] {
        assert_eq!(refusal(join(&network, &token, "two", &[taken])), Refusal::RouteTaken(net(taken)));
    }
    for outside in ["192.168.1.0/24", "10.0.0.0/7", "0.0.0.0/0", "10.50.0.1/8"] {
        assert_eq!(refusal(join(&network, &token, "two", &[outside])), Refusal::RouteOutOfBounds(net(outside)));
    }
    assert_eq!(join(&network, &token, "two", &[]).unwrap().address, [net("10.213.0.4/16")], "a refusal spends nothing");
    assert_eq!(refusal(join(&network, &token, "three", &[])), Refusal::TokenUsedUp);
    for replace in [false, true] {
        assert!(matches!(network.invite("one", replace), Err(Error::Conflict(_))), "what is meant for a named site");
    }
    let padding = Features((0..256).map(|number| format!("{number:063}")).collect());
    network.cloud.authority().record_features("one", padding, network.now).unwrap();
    network.pass(SECOND);
    assert_eq!(network.cloud.load().unwrap().directory().get("one").unwrap().features, Features::default());
}

#[test]
fn a_site_may_ask_again_after_the_token_has_ended_but_no_other_may() {
    let mut network = Network::new();
    let (token, store) = (network.invite_group(Terms::default()), network.store("one"));
    let own = token.clone().claiming(name("one"), Vec::new());
    network.claim(&store, &own).unwrap();
    network.claim(&store, &own).unwrap();
    let mut again = store.join_request(&own, &[]).unwrap();
    again.features = Features::default();
    network
        .cloud
        .authority()
        .enrol_claim(&again, again.claim.as_ref().unwrap(), &network.declared, network.now)
        .unwrap();
    assert_eq!(network.cloud.load().unwrap().directory().get("one").unwrap().features, Features::supported());
    let open = network.cloud.authority().tokens(network.now).unwrap();
    assert_eq!(Vec::from_iter(open.iter().map(|open| (open.id.clone(), open.used))), [(token.id(), 1)]);
    assert_eq!(refusal(join(&network, &token, "two", &["10.1.0.0/24"])), Refusal::RouteOutOfBounds(net("10.1.0.0/24")));

    let revoke = |id: &str| network.cloud.authority().revoke_token(id, network.now).unwrap();
    assert_eq!([revoke(&token.id()), revoke(&token.id()), revoke("0")], [Some(true), Some(false), None]);
    assert_eq!(refusal(join(&network, &token, "two", &[])), Refusal::UnknownToken);
    network.claim(&store, &own).unwrap();

    let token = network.invite_group(Terms::default());
    network.pass(91 * DAY);
    assert!(matches!(refusal(join(&network, &token, "two", &[])), Refusal::TokenExpired(_)));
    assert!(network.cloud.authority().tokens(network.now).unwrap().is_empty());
    network.pass(30 * DAY);
    assert!(matches!(refusal(network.claim(&store, &own)), Refusal::Expired(_)), "past `renew_grace`");
}

#[test]
fn neither_a_backup_nor_a_copy_holds_one() {
    let network = Network::new();
    let token = network.invite_group(Terms::default());
    let exported = network.cloud.export().unwrap();
    assert!(!exported.values().any(|file| String::from_utf8_lossy(file).contains(&token.id())));
    network.back_up();
    let (store, own) = (network.store("one"), token.clone().claiming(name("one"), Vec::new()));
    network.claim(&store, &own).unwrap();
    network.restore();
    assert_eq!(refusal(join(&network, &token, "two", &[])), Refusal::UnknownToken);

    // The site that joined since gets its place back, with its keys, from a new token.
    network.cloud.authority().record_key(&network.proof(&store).unwrap(), network.now).unwrap();
    let again =
        network.invite_group(Terms::default()).claiming(name("one"), Vec::new()).with_keys_of(&store.load().unwrap());
    assert!(network.claim(&store, &again).unwrap().directory().get("one").is_some());
}

#[test]
fn a_removed_site_stays_out_though_its_name_is_given_again() {
    let network = Network::new();
    let (old, north) = (network.admit("office"), network.admit("north"));
    assert!(network.cloud.authority().remove(&name("office"), network.now).unwrap());
    let new = network.store("new");
    network.enrol(&new, &network.invite("office", false).unwrap()).unwrap();
    network.gossip(&network.cloud, &north);
    for judge in [&network.cloud, &north] {
        assert_eq!(network.identify(judge, &old).unwrap_err(), Refusal::Revoked(name("office")));
        assert!(matches!(network.identify(judge, &new), Ok(Caller::Member(_))));
    }
    assert!(matches!(network.cloud.authority().remove(&name("cloud"), network.now), Err(Error::Conflict(_))));
}

#[test]
fn an_ephemeral_site_has_brief_certificates_and_no_grace_once_it_is_removed() {
    let mut network = Network::new();
    let token = network.invite_group(Terms { ephemeral: Some(600), ..Terms::default() });
    let [gone, kept] = ["gone", "kept"].map(|site| {
        let store = network.store(site);
        let joined = network.claim(&store, &token.clone().claiming(name(site), Vec::new())).unwrap();
        assert_eq!(joined.certificate().lifetime(), DAY);
        store
    });
    network.admit("office");
    network.back_up();
    let removed = network.cloud.authority().remove_ephemeral(&[name("gone"), name("office")], network.now).unwrap();
    assert_eq!(removed, [name("gone")]);
    assert_eq!(network.identify(&network.cloud, &gone).unwrap_err(), Refusal::Revoked(name("gone")));

    // As if its entry had been pruned from the list.
    let list = |store: &Store| store.folder().join("revoked.json");
    std::fs::copy(list(&network.store("backup")), list(&network.cloud)).unwrap();
    network.pass(DAY + SECOND);
    assert!(matches!(network.identify(&network.cloud, &gone), Err(Refusal::Expired(_))));
    assert_eq!(network.renew(&kept).unwrap().certificate().lifetime(), DAY);
    let states = network.cloud.authority().members(network.now).unwrap();
    assert_eq!(Vec::from_iter(states.iter().map(|member| member.state)), [MemberState::Active; 2]);
}

#[test]
fn inviting_a_site_that_has_joined_changes_nothing_and_admits_nobody() {
    let network = Network::new();
    let office = network.admit("office");
    let before = network.cloud.revision();
    let receipt: Token = network.invite("office", false).unwrap().reveal().parse().unwrap();
    assert!(receipt.is_receipt() && office.load().unwrap().shares_network_with(&receipt));
    assert_eq!(refusal(network.enrol(&network.store("thief"), &receipt)), Refusal::UnknownToken);
    assert_eq!(network.cloud.revision(), before);
}

#[test]
fn its_holder_takes_nothing_that_a_peer_may_announce_unless_the_token_was_cut_out_of_that() {
    let mut network = Network::new();
    network.declared.reserved_networks = vec![net("10.50.0.0/16"), net("0.0.0.0/0")];
    let within = |bound| network.invite_group(Terms { routes_within: vec![net(bound)], ..Terms::default() });
    for (bound, taken) in
        [("10.0.0.0/8", "10.50.1.0/24"), ("10.0.0.0/8", "10.50.0.0/15"), ("10.50.0.0/16", "10.50.1.0/24")]
    {
        assert_eq!(refusal(join(&network, &within(bound), "one", &[taken])), Refusal::RouteTaken(net(taken)));
    }
    join(&network, &within("10.0.0.0/8"), "one", &["10.60.1.0/24"]).unwrap();
    join(&network, &within("10.50.128.0/17"), "two", &["10.50.128.0/24"]).unwrap();
}

#[test]
fn a_stranger_is_refused_before_its_request_or_the_revocations_are_read() {
    let (network, other) = (Network::new(), Network::new());
    let token = other.invite_group(Terms::default()).claiming(name("one"), Vec::new());
    let join = other.store("one").join_request(&token, &[]).unwrap();
    std::fs::write(network.cloud.folder().join("revoked.json"), "").unwrap();
    let (authority, claim) = (network.cloud.authority(), join.claim.as_ref().unwrap());
    assert_eq!(refusal(authority.enrol(&join, network.now)), Refusal::UnknownToken);
    assert_eq!(refusal(authority.enrol_claim(&join, claim, &network.declared, network.now)), Refusal::UnknownToken);
}

/// Records ephemeral members, far sooner than they could join. Each name is a letter and digits.
fn crowd(network: &Network, names: impl Iterator<Item = String>) -> Vec<plait_pki::Name> {
    let file = network.cloud.folder().join("members.json");
    let mut registry: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let names = Vec::from_iter(names.map(|site| name(&site)));
    for site in &names {
        let key = format!("{:0>64}", &site[1..]);
        registry["members"][site.as_str()] = serde_json::json!({"key": key, "site": {"ephemeral": 600}});
    }
    plait_pki::files::replace(&file, registry.to_string().as_bytes(), 0o600).unwrap();
    names
}

#[test]
fn no_site_is_admitted_that_would_leave_no_room_to_revoke_the_others() {
    let mut network = Network::new();
    network.admit("north");
    let token = network.invite_group(Terms { ephemeral: Some(600), ..Terms::default() });
    let refused = (0..).find_map(|round| {
        let names = crowd(&network, (0..1500).map(|number| format!("s{round:02}{number:060}")));
        let refused = join(&network, &token, &format!("one{round}"), &[]).err();
        assert_eq!(network.cloud.authority().remove_ephemeral(&names, network.now).unwrap().len(), names.len());
        refused
    });
    assert!(matches!(refused, Some(Error::Refused(Refusal::RevocationsFull))), "{refused:?}");
    network.admit("south");
    network.revoke("north", None);
    (0..3).for_each(|_| network.pass(DAY));
    join(&network, &token, "two", &[]).unwrap();
}

#[test]
fn a_full_network_refuses_a_new_site_and_still_replaces_a_member() {
    let network = Network::new();
    network.admit("north");
    crowd(&network, (1..10_000).map(|number| format!("s{number}")));
    let refused = refusal(network.invite("south", false));
    assert_eq!(refused, Refusal::TooMany { what: "sites", limit: 10_000 });
    network.invite("north", true).unwrap();
}
