//! Changing the CA, and being killed meanwhile.

use std::fs;
use std::path::PathBuf;

use plait_pki::{Error, Refusal, Store, Terms, Tls, Token, join_client};

use crate::network::{Network, SECOND, copy, handshake, name, refusal};

fn rotate(network: &mut Network) {
    network.cloud.authority().rotate(network.now).unwrap();
    network.pass(SECOND);
}

/// What a member and the authority do when they link.
pub fn meet(network: &Network, member: &Store) {
    network.link(member, "cloud", &network.cloud).unwrap();
    network.update(&network.cloud, member).unwrap();
    network.renew(member).unwrap();
    network.cloud.authority().record_move(&network.proof(member).unwrap(), network.now).unwrap();
}

pub fn retire(network: &mut Network) -> bool {
    let rotation = network.cloud.authority().retire(network.now).unwrap();
    network.pass(SECOND);
    rotation.is_none_or(|rotation| rotation.is_complete())
}

pub fn ca_keys(store: &Store) -> usize {
    let names = fs::read_dir(store.folder().join("keys")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with("ca")).count()
}

#[test]
fn once_the_old_ca_is_retired_neither_its_certificates_nor_its_signature_count() {
    let mut network = Network::new();
    let (office, old) = (network.admit("office"), network.store("old"));
    copy(network.cloud.folder(), old.folder());
    rotate(&mut network);
    assert!(!retire(&mut network));
    meet(&network, &office);
    assert!(retire(&mut network) && ca_keys(&network.cloud) == 1);
    meet(&network, &office);
    assert_eq!(network.identify(&office, &old).unwrap_err(), Refusal::OtherNetwork);

    let later = network.now + 100 * SECOND;
    network.declared.sites.0.insert(name("intruder"), Default::default());
    old.authority().publish(&network.declared, later).unwrap();
    old.authority().revoke("office", None, later).unwrap();
    assert_eq!(refusal(network.update(&old, &office)), Refusal::RetiredSigner);
    assert!(!network.gossip(&old, &office) && !network.gossip(&old, &network.cloud));
}

#[test]
fn a_token_from_before_works_until_the_end_and_holds_that_back() {
    let mut network = Network::new();
    let (early, group) = (network.invite("early", false).unwrap(), network.invite_group(Terms::default()));
    rotate(&mut network);
    let late = network.invite("late", false).unwrap();
    let admit = |network: &Network, token: &Token| {
        let server = Tls::new(&network.cloud.load().unwrap(), network.clock()).listen().unwrap();
        handshake(join_client(token, network.clock()).unwrap(), server).unwrap();
        network.enrol(&network.store(token.site.as_ref().unwrap()), token).unwrap();
    };
    admit(&network, &early);
    let rotation = network.cloud.authority().retire(network.now).unwrap().unwrap();
    assert_eq!((rotation.sites, rotation.tokens), (vec![], vec![group.id()]));
    network.cloud.authority().revoke_token(&group.id(), network.now).unwrap();
    assert!(retire(&mut network));
    admit(&network, &late);
    network.link(&network.store("early"), "late", &network.store("late")).unwrap();
}

#[test]
fn a_gateway_that_missed_it_all_can_be_replaced_in_its_folder() {
    let mut network = Network::new();
    let office = network.admit("office");
    network.revoke("office", None);
    rotate(&mut network);
    assert!(retire(&mut network));
    network.replace("office", "office");
    network.link(&office, "cloud", &network.cloud).unwrap();
}

/// Makes the write of one file fail, which leaves the folder as a kill just before it would.
fn block(store: &Store, file: &str) -> PathBuf {
    let draft = store.folder().join(format!("{file}.draft"));
    fs::create_dir(&draft).unwrap();
    draft
}

/// The authority takes the even steps, and the member the odd ones.
fn take(step: usize, network: &Network, member: &Store) -> Result<(), Error> {
    let authority = network.cloud.authority();
    match step {
        0 => drop(authority.rotate(network.now)?),
        2 => drop(authority.retire(network.now)?),
        _ => drop((network.update(&network.cloud, member)?, network.renew(member)?)),
    }
    authority.maintain(&network.policy, b"first", &Default::default(), network.now)?;
    authority.publish(&network.declared, network.now).map(drop)
}

#[test]
fn a_kill_at_any_write_leaves_both_sites_able_to_start_link_and_finish() {
    let files = ["retired.pem", "trust.pem", "revoked.json", "table.json", "documents.json", "site.json"];
    let mut kills = 0;
    for (killed_in, file) in (0..4).flat_map(|step| files.map(|file| (step, file))) {
        let mut network = Network::new();
        let office = network.admit("office");
        for step in 0..4 {
            if step == killed_in {
                let draft = block(if step % 2 == 1 { &office } else { &network.cloud }, file);
                kills += usize::from(take(step, &network, &office).is_err());
                fs::remove_dir(draft).unwrap();
                network.pass(SECOND);
                network.link(&office, "cloud", &network.cloud).unwrap();
            }
            take(step, &network, &office).unwrap();
            network.cloud.authority().record_move(&network.proof(&office).unwrap(), network.now).unwrap();
            network.pass(SECOND);
        }
        let bundle = |store: &Store| fs::read_to_string(store.folder().join("trust.pem")).unwrap();
        assert_eq!((bundle(&office), ca_keys(&network.cloud)), (bundle(&network.cloud), 1), "{killed_in} {file}");
        assert_eq!(bundle(&office).matches("BEGIN").count(), 1, "{killed_in} {file}");
    }
    assert!(kills >= 16, "only {kills} writes were cut short");
}
