//! Keys change, and no packet is lost.

use std::{collections::BTreeSet, time::Duration};

use plait_control::failure::RefusalKind;
use plait_core::api::{Event, Features};
use plait_crypto::Cipher;

use plait_sim::{CLOUD, OFFICE, World, path};

const NONE: [u16; 0] = [];
const WITH_VOICE: &str =
    r#"[{"name": "voice", "match": ["udp/5060"]}, {"name": "ops", "match": ["udp/53"]}, {"name": "data"}]"#;

fn rekeys(world: &World, channel: &str) -> u64 {
    world.channel(OFFICE, CLOUD, channel).rekeys
}

fn rekey_due(world: &mut World, site: usize) {
    world.event(site, Event::RekeyDue { peer: world.id(site, 1 - site), channel: "data".into() });
}

#[test]
fn every_lane_has_a_key_of_its_own_in_each_direction() {
    let mut world = World::pair();
    world.reload(OFFICE, |office| office.settings.peers[0].paths.push(path("lte", CLOUD)));
    world.set_table(r#"[{"name": "ops", "match": ["udp/53"], "paths": ["lte"]}, {"name": "data", "lanes": 3}]"#);
    world.run(1.0);
    let ends = [world.ledger(OFFICE), world.ledger(CLOUD)];
    let keys = ends.iter().flat_map(|end| end.sending.values().flatten()).map(|lane| lane.secret.to_vec());
    assert_eq!(keys.collect::<BTreeSet<_>>().len(), 2 * (1 + 2 * 3));
    assert!(world.carries(CLOUD, OFFICE));
}

#[test]
fn a_peers_channels_are_received_by_different_workers_and_stay_there() {
    let mut world = World::pair();
    world.set_table(WITH_VOICE);
    let workers = |world: &mut World| {
        world.run(1.0);
        let sending = &world.ledger(OFFICE).sending;
        sending.values().map(|lanes| (lanes[0].spi >> 3) % 32 % 3).collect::<Vec<_>>()
    };
    let before = workers(&mut world);
    assert_eq!(BTreeSet::from_iter(&before).len(), 3);
    rekey_due(&mut world, CLOUD);
    assert_eq!(workers(&mut world), before);
}

#[test]
fn either_side_alone_keeps_keys_fresh_and_old_ones_go() {
    for site in [CLOUD, OFFICE] {
        let mut world = World::pair();
        world.reload(site, |site| site.settings.rekey_after = Duration::from_secs(1));
        assert_eq!(world.losses(CLOUD, OFFICE, 8.0), NONE);
        assert!((7..=10).contains(&rekeys(&world, "data")), "{}", rekeys(&world, "data"));
        world.reload(site, |site| site.settings.rekey_after = Duration::from_secs(600));
        world.run(7.0);
        assert_eq!([world.peer(OFFICE, CLOUD), world.peer(CLOUD, OFFICE)].map(|end| end.inbound_keys), [2, 2]);
    }
}

#[test]
fn requests_that_cross_make_one_round_for_the_one_channel() {
    let mut world = World::pair();
    rekey_due(&mut world, CLOUD);
    rekey_due(&mut world, OFFICE);
    assert_eq!(world.losses(CLOUD, OFFICE, 1.0), NONE);
    assert_eq!((rekeys(&world, "data"), rekeys(&world, "ops")), (1, 0));
}

#[test]
fn a_link_may_break_at_any_step_and_stay_broken() {
    for step in ["rekey", "offer", "answer", "finish", "done", "switched"] {
        let mut world = World::pair();
        world.break_at = Some(step);
        rekey_due(&mut world, CLOUD);
        while world.break_at.is_some() {
            world.run(0.001);
        }
        world.link(OFFICE, "main").blocks_tcp = true;
        assert_eq!(world.losses(CLOUD, OFFICE, 7.0), NONE, "broken at {step}");
        world.link(OFFICE, "main").blocks_tcp = false;
        assert_eq!(world.losses(CLOUD, OFFICE, 12.0), NONE, "mended after {step}");
        assert_eq!(world.peer(CLOUD, OFFICE).inbound_keys, 2, "after {step}");
    }
}

#[test]
fn a_table_may_change_at_any_moment_of_a_round() {
    for milliseconds in (0..=100).step_by(20) {
        let mut world = World::pair();
        rekey_due(&mut world, OFFICE);
        world.run(f64::from(milliseconds) / 1000.0);
        world.set_table(
            r#"[{"name": "ops", "match": ["udp/53", "udp/123"]}, {"name": "data", "cipher": "aes-128-gcm"}]"#,
        );
        assert_eq!(world.losses(CLOUD, OFFICE, 0.5), NONE, "at {milliseconds} ms");
        assert_eq!(world.channel(OFFICE, CLOUD, "data").cipher, Cipher::Aes128Gcm);
    }
}

#[test]
fn a_new_channel_waits_for_its_certificate_even_if_the_link_breaks() {
    for step in [None, Some("table"), Some("renew"), Some("granted"), Some("done")] {
        let mut world = World::pair();
        world.break_at = step;
        world.set_table(WITH_VOICE);
        assert_eq!(world.losses(CLOUD, OFFICE, 2.0), NONE, "{step:?}");
        assert!(world.channel(OFFICE, CLOUD, "voice").keyed, "{step:?}");
    }
}

#[test]
fn a_removed_channel_loses_its_keys_and_its_streams() {
    let mut world = World::pair();
    let id = world.id(OFFICE, CLOUD);
    let [ops, data] = ["ops", "data"].map(|channel| world.node(OFFICE).admit(id, channel).unwrap().cancelled);
    world.set_table(r#"[{"name": "data"}]"#);
    assert_eq!(world.losses(CLOUD, OFFICE, 6.0), NONE);
    assert_eq!(world.peer(CLOUD, OFFICE).inbound_keys, 1);
    assert_eq!((ops.is_cancelled(), data.is_cancelled()), (true, false));
}

#[test]
fn the_only_path_can_be_replaced_under_traffic() {
    let mut world = World::pair();
    rekey_due(&mut world, OFFICE);
    world.reload(OFFICE, |office| office.settings.peers[0].paths = vec![path("fibre", CLOUD)]);
    assert_eq!(world.losses(CLOUD, OFFICE, 5.0), NONE);
    let paths = world.peer(CLOUD, OFFICE).paths;
    assert_eq!(paths.iter().map(|path| path.name.as_str()).collect::<Vec<_>>(), ["fibre"]);
}

#[test]
fn a_channel_below_either_floor_is_down_and_the_rest_serve() {
    for site in [CLOUD, OFFICE] {
        let mut world = World::pair();
        world.set_table(r#"[{"name": "ops", "match": ["udp/53"]}, {"name": "data", "cipher": "aes-128-gcm"}]"#);
        world.run(1.0);
        world.reload(site, |site| site.settings.min_cipher = Cipher::Aes256Gcm);
        assert_eq!(world.losses(CLOUD, OFFICE, 1.0), [5060, 9]);
        for end in [CLOUD, OFFICE] {
            assert_eq!(world.report(end, 1 - end).refused["data"].kind, RefusalKind::BelowMinCipher);
        }
        assert!(!world.channel(1 - site, site, "data").keyed);
        world.reload(site, |site| site.settings.min_cipher = Cipher::Aes128Gcm);
        world.run(1.0);
        assert!(world.carries(CLOUD, OFFICE));
    }
}

#[test]
fn keys_die_an_hour_after_a_missed_rekey() {
    let mut world = World::pair();
    world.link(OFFICE, "main").blocks_tcp = true;
    world.run(600.0 + 3590.0);
    assert!(world.carries(CLOUD, OFFICE));
    world.run(15.0);
    assert!([world.peer(OFFICE, CLOUD), world.peer(CLOUD, OFFICE)].iter().all(|end| end.inbound_keys == 0));
    world.link(OFFICE, "main").blocks_tcp = false;
    world.run(7.0);
    assert!(world.carries(CLOUD, OFFICE));
}

#[test]
fn a_member_that_does_not_take_a_new_table_loses_its_keys_within_seconds() {
    for cut_off in [true, false] {
        let mut world = World::pair();
        world.link(OFFICE, "main").blocks_tcp = cut_off;
        // The office is linked, and will not obey.
        let feature = Features(["teleport".to_owned()].into());
        if !cut_off {
            world.kill(CLOUD);
            world.sites[CLOUD].features = feature.clone();
            world.start(CLOUD);
            world.run(2.0);
            world.sites[CLOUD].network.as_mut().unwrap().requires = feature.clone();
        }
        let set_table = |world: &mut World, table| {
            let (authority, now) = (world.sites[CLOUD].store.authority(), world.now(CLOUD).wall);
            assert!(cut_off || authority.record_features("office", feature.clone(), now).is_ok());
            world.set_table(table);
        };
        let stream = world.node(CLOUD).admit(world.id(CLOUD, OFFICE), "data").unwrap().cancelled;
        set_table(&mut world, WITH_VOICE);
        assert_eq!(world.losses(CLOUD, OFFICE, 10.0), NONE);
        set_table(&mut world, r#"[{"name": "data"}]"#);
        world.run(10.1);
        assert!(world.peer(CLOUD, OFFICE).inbound_keys == 0 && stream.is_cancelled(), "a further table buys no time");
        assert!(world.report(CLOUD, OFFICE).last_error.unwrap().message.contains("new channel table"));
    }
}

#[test]
fn any_mix_of_changes_and_breaks_loses_nothing() {
    for seed in 0..40 {
        let (mut random, mut world) =
            (fastrand::Rng::with_seed(seed), World::seeded(seed, &["office"], 9, 60).running());
        for _ in 0..25 {
            match random.u8(..5) {
                0 => rekey_due(&mut world, random.usize(..2)),
                1 => {
                    world.break_at =
                        random.choice(["offer", "answer", "finish", "done", "switched", "stance", "granted"])
                }
                2 => world.set_table(WITH_VOICE),
                3 => world.set_table(&format!(r#"[{{"name": "data", "lanes": {}}}]"#, random.u8(1..4))),
                _ => world.reload(OFFICE, |office| office.settings.peers[0].paths[0].metered ^= true),
            }
            assert_eq!(world.losses(CLOUD, OFFICE, random.f64() * 0.3), NONE, "seed {seed} at {:?}", world.elapsed());
        }
    }
}
