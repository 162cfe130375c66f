//! Access rules, from the authority's file to every site's packets.

use plait_core::api::Features;
use plait_sim::{CLOUD, OFFICE, Traffic, World};
use serde_json::{Value, json};

use crate::fleet::{NORTH, SOUTH, triangle};

fn set_rules(world: &mut World, rules: Value) {
    world.declare(|declared| declared.access = serde_json::from_value(rules).unwrap());
    world.run(0.2);
}

fn set_tags(world: &mut World, site: &str, tags: &[&str]) {
    let tags = tags.iter().map(|tag| tag.parse().unwrap()).collect();
    world.declare(|declared| declared.sites.0.get_mut(site).unwrap().tags = tags);
    world.run(0.2);
}

/// Whether a request gets through, and its reply back.
fn answers(world: &mut World, from: usize, to: usize, port: u16) -> bool {
    let client_port = world.random.u16(40_000..);
    let flow = world.send(from, to, Traffic { client_port, ..Traffic::echo(port) });
    let [trips] = world.measure([flow], 0.3);
    world.stop(flow);
    trips.packets > 0
}

#[test]
fn direct_peers_obey_rules_and_tags_with_no_rekey_and_after_a_restart_without_the_hub() {
    let mut world = triangle();
    let rounds = world.count("offer");
    set_rules(&mut world, json!([{"from": ["tag:branch"], "to": ["site:south"], "allow": ["udp/9"]}]));
    assert!(!answers(&mut world, NORTH, SOUTH, 9));
    set_tags(&mut world, "north", &["branch"]);
    assert_eq!(world.count("offer"), rounds);
    world.kill(CLOUD);
    for site in [NORTH, SOUTH] {
        world.kill(site);
        world.start(site);
    }
    world.run(2.0);
    let tried = [(NORTH, SOUTH, 9), (NORTH, SOUTH, 10), (SOUTH, NORTH, 9)];
    assert_eq!(tried.map(|(from, to, port)| answers(&mut world, from, to, port)), [true, false, false]);

    world.start(CLOUD);
    world.run(2.0);
    set_tags(&mut world, "north", &[]);
    assert!(!answers(&mut world, NORTH, SOUTH, 9));
    set_rules(&mut world, json!([]));
    assert!(answers(&mut world, SOUTH, NORTH, 10));
}

#[test]
fn the_hub_enforces_them_for_a_member_that_cannot_and_no_channel_opens_them() {
    let mut world = World::new(&["office"]);
    world.sites[OFFICE].features = Features::default();
    let mut world = world.running();
    set_rules(&mut world, json!([{"from": ["site:office"], "to": ["site:cloud"], "allow": ["udp/9"]}]));
    world.set_table(r#"[{"name": "wide", "match": ["udp"]}, {"name": "data"}]"#);
    world.run(2.0);
    let tried = [(OFFICE, CLOUD, 9), (OFFICE, CLOUD, 10), (CLOUD, OFFICE, 9)];
    assert_eq!(tried.map(|(from, to, port)| answers(&mut world, from, to, port)), [true, false, false]);
}
