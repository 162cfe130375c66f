use std::fs;
use std::time::SystemTime;

use plait_core::api::Features;
use plait_pki::{Caller, Error, Refusal, Store};

use crate::admission::files;
use crate::network::{DAY, Network, SECOND, name, refusal, start};

#[test]
fn renewal_is_due_within_a_day_or_a_third_of_the_lifetime() {
    let mut network = Network::new();
    for (lifetime, due) in [(90 * DAY, DAY), (9 * SECOND, 3 * SECOND), (SECOND, SECOND)] {
        network.policy.cert_lifetime = lifetime;
        network.pass(DAY);
        let member = network.admit(&format!("site{}", lifetime.as_secs())).load().unwrap();
        for site in [member, network.cloud.load().unwrap()] {
            let after = site.renew_at(&network.policy.channels, network.now).duration_since(network.now).unwrap();
            assert!(((due / 8).max(SECOND)..=due).contains(&after), "{after:?} of {due:?}");
        }
        assert!(!network.maintain(b"first"), "nothing is due");
    }
}

#[test]
fn sites_that_joined_together_renew_apart() {
    let network = Network::new();
    let mut by_quarter = [0; 4];
    for number in 0..60 {
        let member = network.admit(&format!("branch{number}")).load().unwrap();
        let after = member.renew_at(&network.policy.channels, network.now).duration_since(network.now).unwrap();
        by_quarter[((after - DAY / 8).div_duration_f64(DAY * 7 / 8 + SECOND) * 4.0) as usize] += 1;
    }
    assert!(by_quarter.iter().all(|count| (8..=22).contains(count)), "{by_quarter:?}");
}

#[test]
fn a_renewal_leaves_the_registry_alone_until_the_upkeep_and_is_on_record_throughout() {
    let mut network = Network::new();
    let office = network.admit("office");
    network.admit("north");
    let on_record = |network: &Network| {
        let fresh = Store::new(network.cloud.folder());
        fresh.authority().members(network.now).unwrap().pop().unwrap().renewed
    };
    for _ in 0..2 {
        let before = network.cloud.revision();
        for _ in 0..2 {
            network.now += 60 * SECOND;
            network.renew(&office).unwrap();
            assert_eq!((on_record(&network), &network.cloud.revision()), (Some(network.now), &before));
        }
        network.maintain(b"first");
        assert_eq!(fs::read_dir(network.cloud.folder().join("renewals")).unwrap().count(), 0);
        assert_eq!(on_record(&network), Some(network.now));
    }

    // What another process writes is not hidden by the parsed copy that renewals use.
    network.renew(&office).unwrap();
    network.policy.cert_lifetime = 9 * DAY;
    let other = Store::new(network.cloud.folder());
    other.authority().maintain(&network.policy, b"first", &Features::default(), network.now).unwrap();
    assert_eq!(network.renew(&office).unwrap().certificate().lifetime(), 9 * DAY);
}

#[test]
fn the_authority_reissues_its_own_when_they_outlast_the_lifetime() {
    let mut network = Network::new();
    network.policy.cert_lifetime = 6 * SECOND;
    assert!(network.maintain(b"first"));
    assert!(network.cloud.load().unwrap().certificates().all(|own| own.expires() == network.now + 6 * SECOND));
}

#[test]
fn a_new_channel_makes_renewal_due_and_an_invented_one_gets_nothing() {
    let mut network = Network::new();
    let office = network.admit("office");
    network.policy.channels = vec![name("voice"), name("data")];
    network.maintain(b"second");
    assert_eq!(office.load().unwrap().renew_at(&network.policy.channels, network.now), network.now);

    network.policy.channels.push(name("invented"));
    let renewed = network.renew(&office).unwrap();
    let held = ["voice", "ops", "invented"].map(|channel| renewed.channel_certificate(channel).is_some());
    assert_eq!(held, [true, true, false], "ops stays for peers that are still on the old table");
    assert_eq!(renewed.table().unwrap().body(&Features::default()).unwrap(), b"second");
}

#[test]
fn an_expired_site_may_only_renew_and_only_within_the_grace() {
    let mut network = Network::new();
    let [office, north, south] = ["office", "north", "south"].map(|site| network.admit(site));
    network.pass(120 * DAY);
    network.link(&office, "cloud", &network.cloud).unwrap();
    assert!(matches!(network.identify(&network.cloud, &office), Ok(Caller::Lapsed(_))));
    assert!(matches!(network.identify(&north, &office), Err(Refusal::Expired(_))), "only the authority is lenient");
    let old = [office.load().unwrap().channel_certificate("ops").unwrap().der().clone()];
    let verdict = network.cloud.load().unwrap().verify(Some(&old), "office", Some("ops"), network.now);
    assert!(matches!(verdict, Err(Refusal::Expired(_))));

    network.renew(&office).unwrap();
    assert!(matches!(network.identify(&north, &office), Ok(Caller::Member(_))));
    network.revoke("north", None);
    assert_eq!(refusal(network.renew(&north)), Refusal::Revoked(name("north")));
    network.pass(SECOND);
    assert!(matches!(refusal(network.renew(&south)), Refusal::Expired(_)));
}

#[test]
fn an_expired_certificate_of_another_network_earns_no_grace() {
    let mut network = Network::new();
    let other = Network::new();
    network.pass(100 * DAY);
    assert_eq!(network.identify(&network.cloud, &other.admit("office")).unwrap_err(), Refusal::OtherNetwork);
}

#[test]
fn renewal_needs_the_key_that_the_name_is_bound_to() {
    let network = Network::new();
    let (office, north) = (network.admit("office"), network.admit("north"));
    let Ok(Caller::Member(member)) = network.identify(&network.cloud, &office) else { panic!("not a member") };
    let renew = |request| network.cloud.authority().renew(&member.proof(), &request, network.now);
    assert_eq!(refusal(renew(north.request(["ops"]).unwrap())), Refusal::OtherKey(name("office")));

    let grant = renew(office.request(["ops"]).unwrap()).unwrap();
    assert!(matches!(refusal(north.install(&grant, network.now)), Refusal::WrongName { .. }));
    network.link(&north, "cloud", &network.cloud).unwrap();
}

#[test]
fn a_clock_that_was_wrong_and_is_corrected_locks_nobody_out() {
    for wrong in [SystemTime::UNIX_EPOCH, start() + 3000 * DAY] {
        let mut network = Network::new();
        let office = network.admit("office");
        network.now = wrong;
        network.maintain(b"second");
        let north = network.admit("north");

        network.now = start() + DAY;
        network.maintain(b"third");
        assert_eq!(network.renew(&office).unwrap().table().unwrap().body(&Features::default()).unwrap(), b"third");
        if wrong > start() {
            assert_eq!(north.load().unwrap().renew_at(["ops"], network.now), network.now);
            assert_eq!(network.renew(&north).unwrap().table().unwrap().body(&Features::default()).unwrap(), b"third");
            network.link(&north, "office", &office).unwrap();
        }
    }
}

#[test]
fn an_authority_whose_clock_cannot_be_right_starts_and_changes_nothing() {
    let mut network = Network::new();
    let (office, token) = (network.admit("office"), network.invite("north", false).unwrap());
    let contents = |store: &Store| Vec::from_iter(files(store.folder()).iter().map(|path| fs::read(path).unwrap()));
    let before = contents(&network.cloud);
    for wrong in [start() + 30_000 * DAY, SystemTime::UNIX_EPOCH + 30 * SECOND] {
        network.now = wrong;
        assert!(!network.maintain(b"first") && contents(&network.cloud) == before);
    }
    assert!(matches!(refusal(network.enrol(&network.store("north"), &token)), Refusal::TokenNotYetValid(_)));
    network.now = start();
    network.link(&office, "cloud", &network.cloud).unwrap();
}

#[test]
fn no_certificate_outlives_the_ca() {
    let mut network = Network::new();
    let end = network.cloud.load().unwrap().ca_expires();
    assert_eq!(end.duration_since(network.now).unwrap(), 7305 * DAY);
    // With no upkeep, which would start another.
    network.now += 7300 * DAY;
    assert_eq!(network.admit("office").load().unwrap().certificate().expires(), end);
    let office = network.store("office");
    network.pass(6 * DAY);
    assert!(matches!(network.renew(&office), Err(Error::CaExpired(_))));
}
