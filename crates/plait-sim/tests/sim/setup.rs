//! The networks that the tests of traffic share.

use std::{fmt::Debug, panic};

use plait_control::settings::PathSettings;
use plait_core::units::Rate;
use plait_sim::{CLOUD, OFFICE, Shape, Stats, Traffic, World, path};

pub const DNS: u16 = 53;
pub const SYNC: u16 = 5432;
pub const DATA: u16 = 5201;
pub const FIBRE: Shape = Shape::new().delay_ms(10).mbit(50).buffer_ms(200);
pub const LTE: Shape = Shape::new().delay_ms(30).mbit(30);
/// TCP's payload in a full outer IP packet.
pub const GOODPUT: f64 = 1398.0 / 1500.0;

/// The channels that `plait init` writes, in short, with further keys for `sync` and `data`.
pub fn channels(sync: &str, data: &str) -> String {
    let ops = r#"{"name": "ops", "priority": 0, "priority_rate": "10%", "match": ["udp/53", "tcp/22"]}"#;
    let comma = |keys: &str| if keys.is_empty() { "" } else { "," };
    let priority = if sync.contains("priority") { "" } else { r#""priority": 1,"# };
    format!(
        r#"[{ops}, {{"name": "sync", {priority} "match": ["tcp/5432"] {} {sync}}}, {{"name": "data" {} {data}}}]"#,
        comma(sync),
        comma(data)
    )
}

/// The office dials the cloud on `main`, and on `lte` if there is a second shape. Neither runs yet.
pub fn linked(shapes: &[Shape]) -> World {
    let mut world = World::new(&["office"]);
    world.set_table(&channels("", ""));
    paths(&mut world).clear();
    for (name, shape) in ["main", "lte"].into_iter().zip(shapes) {
        world.link(OFFICE, name).shapes = [*shape; 2];
        paths(&mut world).push(path(name, CLOUD));
    }
    world
}

pub fn paths(world: &mut World) -> &mut Vec<PathSettings> {
    &mut world.sites[OFFICE].settings.peers[0].paths
}

/// States each path's rate.
pub fn with_rates(mut world: World, mbit: &[u64]) -> World {
    for (path, mbit) in paths(&mut world).iter_mut().zip(mbit) {
        (path.up, path.down) = (Some(Rate(mbit * 1_000_000)), Some(Rate(mbit * 1_000_000)));
    }
    world
}

/// Starts the sites with further keys for `data`, and runs until they have settled.
pub fn started(mut world: World, data: &str) -> World {
    world.set_table(&channels("", data));
    let mut world = world.running();
    world.run(2.0);
    world
}

/// The paths that the office uses for a channel, if the cloud uses the same.
pub fn in_use(world: &World, channel: &str) -> Option<Vec<String>> {
    let [office, cloud] = [OFFICE, CLOUD].map(|end| world.channel(end, 1 - end, channel).active_paths);
    (office == cloud).then_some(office)
}

pub fn uses(world: &World, channel: &str, paths: &[&str]) -> bool {
    in_use(world, channel).is_some_and(|active| active == paths)
}

#[track_caller]
pub fn assert_within(value: f64, least: f64, most: f64) {
    assert!((least..=most).contains(&value), "{value} is not within {least} and {most}");
}

pub fn total(flows: &[Stats]) -> f64 {
    flows.iter().map(Stats::mbit).sum()
}

/// Tries every case, and names all that fail.
#[track_caller]
pub fn each<T: Copy + Debug>(cases: impl IntoIterator<Item = T>, test: impl Fn(T)) {
    let fails = |case: &T| panic::catch_unwind(panic::AssertUnwindSafe(|| test(*case))).is_err();
    let failed: Vec<_> = cases.into_iter().enumerate().filter(|(_, case)| fails(case)).collect();
    assert!(failed.is_empty(), "failed: {failed:?}");
}

/// For a figure that chance spoils on about one seed in seven. Any change to the control plane deals the seeds anew.
#[track_caller]
pub fn on_most_seeds(test: impl Fn(u64)) {
    let holds = |seed: &u64| panic::catch_unwind(panic::AssertUnwindSafe(|| test(*seed))).is_ok();
    assert_eq!((0..3).filter(holds).take(2).count(), 2, "it failed on two seeds of three");
}

/// One flow of `sync` against four of `data`, beside small exchanges on `ops`.
#[derive(Debug)]
pub struct Race {
    pub mbit: f64,
    /// That of `sync`.
    pub share: f64,
    pub p95_ms: f64,
    pub lost: usize,
}

impl Race {
    pub fn run(world: &mut World, settle: f64, seconds: f64) -> Self {
        let [sync, a, b, c, d] =
            [SYNC, DATA, DATA, DATA, DATA].map(|port| world.send(OFFICE, CLOUD, Traffic::tcp(port)));
        world.run(settle);
        let ops = world.send(OFFICE, CLOUD, Traffic::echo(DNS));
        let [trips, bulk @ ..] = world.measure([ops, sync, a, b, c, d], seconds);
        Self {
            mbit: total(&bulk),
            share: bulk[0].mbit() / total(&bulk),
            p95_ms: trips.delay_ms(95),
            lost: world.lost(ops),
        }
    }
}
