//! What is enforced and what is stored, when a disk or a command fails.

use std::fs;

use plait_pki::MemberState;
use plait_sim::{CLOUD, DAY, OFFICE, World};

use crate::fleet::{NORTH, SOUTH, triangle};

const WITH_VOICE: &str = r#"[{"name": "voice", "match": ["udp/5060"]}, {"name": "data"}]"#;

#[test]
fn a_member_with_a_full_disk_obeys_says_so_and_stores_it_later() {
    let mut world = triangle();
    world.sites[SOUTH].set_disk_full(true);
    world.link(NORTH, "main").blocks_tcp = true;
    world.revoke("north", None);
    world.set_table(WITH_VOICE);
    world.run(1.0);
    assert!(world.peer(SOUTH, NORTH).inbound_keys == 0 && world.channel(SOUTH, CLOUD, "voice").keyed);
    assert!(world.node(SOUTH).report().unsaved.unwrap().contains("revoked.json"));

    world.sites[SOUTH].set_disk_full(false);
    world.run(2.1);
    assert_eq!(world.node(SOUTH).report().unsaved, None);
    let stored = world.sites[SOUTH].store.load().unwrap();
    assert!(stored.channel_certificate("voice").is_some());
    assert!(stored.is_revoked(world.node(NORTH).credentials().certificate(), "data"));
}

#[test]
fn an_authority_with_a_full_disk_starts_and_renews_everyone() {
    let mut world = World::with_lifetime(&["office"], 9, DAY);
    world.sites.iter().for_each(|site| site.set_disk_full(true));
    world.run(5.0);
    let mut world = world.running();
    assert!(world.losses(CLOUD, OFFICE, 20.0).is_empty() && world.node(CLOUD).report().unsaved.is_some());
}

#[test]
fn a_revocation_whose_command_was_killed_is_enforced_within_seconds() {
    let mut world = triangle();
    world.run(5.0);
    world.sites[CLOUD].store.authority().revoke("north", None, world.now(CLOUD).wall).unwrap();
    world.until(2.2, |world| [CLOUD, SOUTH].iter().all(|site| world.peer(*site, NORTH).inbound_keys == 0));
}

#[test]
fn a_store_that_cannot_be_read_is_reported_and_traffic_goes_on() {
    let mut world = World::pair();
    let path = world.sites[OFFICE].store.folder().join("revoked.json");
    let good = fs::read(&path).unwrap();
    fs::write(&path, "{").unwrap();
    assert!(world.losses(CLOUD, OFFICE, 2.1).is_empty());
    assert!(world.node(OFFICE).report().unreadable.unwrap().contains("revoked.json is damaged"));
    fs::write(&path, good).unwrap();
    world.run(2.1);
    assert_eq!(world.node(OFFICE).report().unreadable, None);
}

#[test]
fn a_restored_authority_records_a_member_that_it_never_knew_as_soon_as_that_dials() {
    for listed in [true, false] {
        let mut world = World::new(&[]);
        let path = world.sites[CLOUD].store.folder().join("members.json");
        let backup = fs::read(&path).unwrap();
        world.enrol("office", false);
        fs::write(&path, backup).unwrap();
        world.sites[CLOUD].settings.peers.retain(|_| listed);
        let world = world.running();
        let members = world.sites[CLOUD].store.authority().members(world.now(CLOUD).wall).unwrap();
        assert_eq!(members[0].key, Some(world.node(OFFICE).credentials().certificate().site_key()));
        assert_eq!((members[0].state, &members[0].features), (MemberState::Active, &world.sites[OFFICE].features));
    }
}
