//! What a release has stored or sent must open in every later one. Never change the samples: add new ones.
//!
//! Their keys were made for this test, and protect nothing.

use std::fs;
use std::path::Path;

use plait_core::api::Features;
use plait_pki::{Error, Grant, JoinRequest, MemberState, Refusal, Token};

use crate::network::{DAY, Network, copy, name, net};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/v1");

fn sample(name: &str) -> String {
    fs::read_to_string(Path::new(SAMPLES).join(name)).unwrap()
}

fn first_release() -> Network {
    let network = Network::new();
    fs::remove_dir_all(network.cloud.folder()).unwrap();
    for site in ["cloud", "office", "revoked"] {
        copy(&Path::new(SAMPLES).join(site), network.store(site).folder());
    }
    network
}

#[test]
fn the_first_releases_folders_still_work() {
    let mut network = first_release();
    let office = network.store("office");
    network.link(&office, "cloud", &network.cloud).unwrap();
    assert_eq!(network.identify(&office, &network.store("revoked")).unwrap_err(), Refusal::Revoked(name("revoked")));
    let members = network.cloud.authority().members(network.now).unwrap();
    let states: Vec<_> = members.iter().map(|member| member.state).collect();
    assert_eq!(states, [MemberState::Invited, MemberState::Active, MemberState::Revoked]);
    assert_eq!(members[1].revoked_channels, [name("data")]);
    assert_eq!(office.load().unwrap().table().unwrap().body(&Features::default()).unwrap(), b"first");

    network.pass(100 * DAY);
    assert_eq!(network.renew(&office).unwrap().certificate().issued(), network.now);
}

#[test]
fn the_first_releases_token_and_messages_still_work() {
    let network = first_release();
    let token: Token = sample("token.txt").parse().unwrap();
    assert_eq!(
        [token.site.as_deref().unwrap(), &*token.authority, &token.endpoints[0]],
        ["invited", "cloud", "cloud.example.com:7443"]
    );
    let join: JoinRequest = serde_json::from_str(&sample("join.json")).unwrap();
    assert_eq!(network.cloud.authority().enrol(&join, network.now).unwrap().0, token.site.unwrap());
    let grant: Grant = serde_json::from_str(&sample("grant.json")).unwrap();
    network.store("office").install(&grant, network.now).unwrap();
}

#[test]
fn a_later_format_is_refused_by_name() {
    let network = Network::new();
    fs::write(network.cloud.folder().join("members.json"), r#"{"version": 2, "members": "elsewhere"}"#).unwrap();
    assert!(matches!(network.cloud.load(), Err(Error::TooNew { version: 2, .. })));
}

#[test]
fn the_first_releases_folders_gain_a_directory_and_can_change_their_ca() {
    let mut network = first_release();
    let (office, authority) = (network.store("office"), network.cloud.clone());
    assert_eq!(office.load().unwrap().documents().access(), None);
    authority.authority().record_features("office", Features::supported(), network.now).unwrap();
    assert!(authority.authority().rotate(network.now).unwrap());
    network.pass(DAY);
    network.link(&office, "cloud", &authority).unwrap();
    assert!(network.update(&authority, &office).unwrap());
    assert_eq!(network.renew(&office).unwrap().directory().get("cloud").unwrap().routes, [net("10.20.0.0/16")]);
    assert!(authority.authority().record_move(&network.proof(&office).unwrap(), network.now).unwrap());
}

/// Half-way through a second change of CA, with a rule, a reusable token and a site that has used it.
#[test]
fn folders_with_a_directory_still_work() {
    let (mut network, samples) = (Network::new(), Path::new(SAMPLES).with_file_name("directory"));
    fs::remove_dir_all(network.cloud.folder()).unwrap();
    ["cloud", "office"].into_iter().for_each(|site| copy(&samples.join(site), network.store(site).folder()));
    network.now += 4 * DAY;
    let office = network.store("office");
    network.link(&office, "cloud", &network.cloud).unwrap();
    assert!(network.update(&network.cloud, &office).unwrap());
    let credentials = office.load().unwrap();
    let worker = credentials.directory().get("worker").unwrap();
    assert_eq!((&worker.routes, worker.ephemeral), (&vec![net("10.64.7.0/24")], Some(600)));
    assert_eq!(credentials.documents().access().unwrap()[0].allow[0].to_string(), "tcp/5432");
    assert_eq!(network.cloud.load().unwrap().self_enrolled().count(), 1);
    assert!(network.cloud.authority().retire(network.now).unwrap().unwrap().is_complete());
    let token: Token = fs::read_to_string(samples.join("token.txt")).unwrap().parse().unwrap();
    assert!(token.site.is_none() && credentials.shares_network_with(&token));
}

/// Half-way from one company's CA to the next.
#[test]
fn folders_under_a_companys_ca_still_work() {
    let (network, samples) = (Network::new(), Path::new(SAMPLES).with_file_name("company"));
    fs::remove_dir_all(network.cloud.folder()).unwrap();
    ["cloud", "office"].into_iter().for_each(|site| copy(&samples.join(site), network.store(site).folder()));
    let office = network.store("office");
    crate::rotation::meet(&network, &office);
    let token: Token = fs::read_to_string(samples.join("token.txt")).unwrap().parse().unwrap();
    assert!(office.load().unwrap().shares_network_with(&token));

    let uri = fs::read_to_string(samples.join("key-in-token.txt")).unwrap();
    let keys = fs::read_dir(network.cloud.folder().join("keys")).unwrap().map(|entry| entry.unwrap().path());
    keys.filter(|path| path.is_file()).for_each(|path| fs::write(path, &uri).unwrap());
    let status = network.cloud.authority().ca_status(network.now).unwrap();
    assert_eq!((status.company.as_deref(), status.key), (Some("CN=second"), uri.parse().ok()));
    assert!(status.rotation.unwrap().is_complete());
}
