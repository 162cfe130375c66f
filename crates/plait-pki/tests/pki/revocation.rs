use plait_core::api::Features;
use plait_pki::{Error, MemberState, Refusal};

use crate::network::{DAY, Network, SECOND, copy, name, refusal};

#[test]
fn a_revocation_travels_through_any_peer_and_covers_every_earlier_certificate() {
    let mut network = Network::new();
    let [office, north, south] = ["office", "north", "south"].map(|site| network.admit(site));
    let (stolen, old_list) = (network.store("stolen"), north.load().unwrap().revocations());
    copy(office.folder(), stolen.folder());
    network.pass(DAY);
    network.renew(&office).unwrap();
    network.revoke("office", None);

    network.link(&office, "south", &south).unwrap();
    assert!(network.gossip(&network.cloud, &north) && network.gossip(&north, &south));
    assert!(!network.gossip(&south, &north) && !network.gossip(&south, &network.cloud), "gossip comes to rest");
    assert!(!south.accept_revocations(&old_list, network.now).unwrap());
    for revoked in [&office, &stolen] {
        assert!(network.link(revoked, "south", &south).unwrap_err().by_server);
        assert!(!network.link(&south, "office", revoked).unwrap_err().by_server);
        let channel = revoked.load().unwrap().channel_certificate("ops").unwrap().clone();
        assert_eq!(south.load().unwrap().recheck(&channel, network.now), Err(Refusal::Revoked(name("office"))));
    }
    assert!(matches!(network.invite("office", false), Err(Error::Conflict(_))));
}

#[test]
fn revoking_an_invited_site_withdraws_its_token() {
    let network = Network::new();
    let token = network.invite("office", false).unwrap();
    network.revoke("office", None);
    assert_eq!(refusal(network.enrol(&network.store("office"), &token)), Refusal::UnknownToken);
    assert_eq!(network.cloud.authority().members(network.now).unwrap()[0].state, MemberState::Revoked);
}

#[test]
fn a_revoked_channel_is_not_issued_again_even_to_a_replacement() {
    let mut network = Network::new();
    let (office, north) = (network.admit("office"), network.admit("north"));
    network.revoke("office", Some("data"));
    network.gossip(&network.cloud, &north);
    let (own, peer) = (office.load().unwrap(), north.load().unwrap());
    let good = |channel| peer.recheck(own.channel_certificate(channel).unwrap(), network.now).is_ok();
    assert_eq!([good("ops"), good("data")], [true, false]);
    assert_eq!(["ops", "data"].map(|channel| peer.is_revoked(own.certificate(), channel)), [false, true]);

    network.pass(91 * DAY);
    let renewed = network.renew(&office).unwrap();
    assert!(renewed.channel_certificate("data").is_none());
    assert!(renewed.renew_at(["ops", "data"], network.now) >= network.now + DAY / 8, "it does not keep asking");

    let spare = network.replace("office", "spare").load().unwrap();
    assert!(spare.channel_certificate("data").is_none() && spare.is_revoked(spare.certificate(), "data"));
    network.revoke("office", None);
    assert!(network.replace("office", "fresh").load().unwrap().channel_certificate("data").is_some());
}

#[test]
fn a_replacement_in_the_same_second_is_in_and_the_old_gateway_is_out() {
    let network = Network::new();
    let (old, north) = (network.admit("office"), network.admit("north"));
    let new = network.replace("office", "spare");
    network.gossip(&new, &north);
    for listener in [&network.cloud, &north] {
        assert!(network.identify(listener, &new).is_ok());
        assert_eq!(network.identify(listener, &old).unwrap_err(), Refusal::Revoked(name("office")));
    }
}

#[test]
fn a_stale_list_warns_and_serves() {
    let mut network = Network::new();
    let (office, north) = (network.admit("office"), network.admit("north"));
    network.pass(8 * DAY);
    assert!(north.load().unwrap().revocations_stale_at() < network.now);
    network.link(&office, "north", &north).unwrap();
    network.gossip(&network.cloud, &north);
    assert!(north.load().unwrap().revocations_stale_at() > network.now);
}

#[test]
fn a_restored_authority_takes_no_revocation_back_and_learns_what_it_missed() {
    let mut network = Network::new();
    let [office, north, south] = ["office", "north", "south"].map(|site| network.admit(site));
    network.back_up();
    network.revoke("office", None);
    network.revoke("south", Some("data"));
    network.gossip(&network.cloud, &north);
    network.restore();

    // Before it hears from anyone it signs a list that has a higher number, and no entries.
    network.pass(2 * DAY);
    network.gossip(&network.cloud, &north);
    assert!(network.identify(&north, &office).is_err());
    assert!(network.identify(&network.cloud, &office).is_ok());

    assert!(network.gossip(&north, &network.cloud));
    assert_eq!(refusal(network.renew(&office)), Refusal::Revoked(name("office")));
    assert_eq!(network.renew(&south).unwrap().channel_certificate("data").unwrap().issued(), network.now - 2 * DAY);
    network.gossip(&network.cloud, &north);
    assert_eq!(north.load().unwrap().revocations().len(), 1);
}

#[test]
fn a_restored_authority_takes_back_sites_that_joined_or_were_replaced_since() {
    let mut network = Network::new();
    let old = network.admit("office");
    network.back_up();
    let (new, north) = (network.replace("office", "spare"), network.admit("north"));
    network.restore();
    network.pass(DAY);
    network.renew(&north).unwrap();
    assert_eq!(refusal(network.renew(&new)), Refusal::OtherKey(name("office")));
    network.gossip(&new, &network.cloud);
    network.renew(&new).unwrap();
    assert!(network.renew(&old).is_err());
}

#[test]
fn a_restored_authority_refuses_by_name_a_key_that_it_never_saw() {
    for replace in [false, true] {
        let mut network = Network::new();
        network.back_up();
        let office = network.admit("office");
        network.restore();
        network.pass(SECOND);
        match replace {
            true => drop(network.replace("office", "spare")),
            false => network.revoke("office", None),
        }
        assert_eq!(refusal(network.renew(&office)), Refusal::Revoked(name("office")));
    }
}

#[test]
fn the_table_never_rolls_back_and_a_restored_authority_outbids_it() {
    let mut network = Network::new();
    let office = network.admit("office");
    let table = |store: &plait_pki::Store| store.load().unwrap().table().unwrap().clone();
    let first = table(&office);
    network.back_up();
    network.now += DAY;
    network.maintain(b"second");
    assert!(office.accept_table(table(&network.cloud).document(), network.now).unwrap());
    assert!(!office.accept_table(first.document(), network.now).unwrap());

    network.restore();
    network.now -= DAY / 2;
    assert!(network.cloud.accept_table(table(&office).document(), network.now).unwrap());
    assert!(office.accept_table(table(&network.cloud).document(), network.now).unwrap());
    assert_eq!(table(&office).body(&Features::default()).unwrap(), b"first");
    assert!(!network.cloud.accept_table(table(&office).document(), network.now).unwrap());
}

#[test]
fn a_document_of_another_network_or_kind_is_refused() {
    let (network, other) = (Network::new(), Network::new());
    let (office, cloud, foreign) =
        (network.admit("office"), network.cloud.load().unwrap(), other.cloud.load().unwrap());
    for table in [foreign.table().unwrap().document(), &cloud.revocations()[0]] {
        assert_eq!(refusal(office.accept_table(table, network.now)), Refusal::BadSignature);
    }
    for list in [foreign.revocations(), vec![cloud.table().unwrap().document().clone()]] {
        assert_eq!(refusal(office.accept_revocations(&list, network.now)), Refusal::BadSignature);
    }
}

#[test]
fn a_channels_revocation_is_undone_and_done_again_in_whatever_order_the_lists_arrive() {
    let mut network = Network::new();
    let [office, north] = ["office", "north"].map(|site| network.admit(site));
    let certificate = office.load().unwrap().channel_certificate("data").unwrap().clone();
    let mut lists = Vec::new();
    for revoked in [true, false, true, false] {
        network.pass(SECOND);
        match revoked {
            true => network.revoke("office", Some("data")),
            false => assert!(network.cloud.authority().unrevoke("office", "data", network.now).unwrap()),
        }
        lists.insert(0, network.cloud.load().unwrap().revocations());
        for store in [&north, &network.cloud] {
            lists.iter().for_each(|list| _ = store.accept_revocations(list, network.now).unwrap());
            assert_eq!(store.load().unwrap().recheck(&certificate, network.now).is_err(), revoked);
            assert_eq!(store.load().unwrap().revocations(), lists[0]);
        }
    }
    assert!(!network.cloud.authority().unrevoke("office", "data", network.now).unwrap(), "it is done already");
    assert_eq!(network.renew(&office).unwrap().channel_certificate("data").unwrap().issued(), network.now);
}

#[test]
fn an_undo_is_refused_while_a_member_could_not_follow_and_for_a_revoked_site() {
    let network = Network::new();
    let (authority, _) = (network.cloud.authority(), ["office", "north"].map(|site| network.admit(site)));
    network.revoke("office", Some("data"));
    authority.record_features("north", Features::default(), network.now).unwrap();
    let undo = || authority.unrevoke("office", "data", network.now);
    assert!(matches!(undo(), Err(Error::MemberLacksFeatures { site, .. }) if site == *"north"));
    network.revoke("office", None);
    assert!(matches!(undo(), Err(Error::Conflict(_))));
}

#[test]
fn a_revocation_under_a_clock_that_was_ahead_does_not_shut_the_replacement_out() {
    let mut network = Network::new();
    let (old, north, now) = (network.admit("office"), network.admit("north"), network.now);
    network.now += 1000 * DAY;
    network.revoke("office", None);
    network.now = now;
    let new = network.replace("office", "spare");
    network.gossip(&network.cloud, &north);
    assert!(network.identify(&north, &new).is_ok() && network.identify(&north, &old).is_err());
}
