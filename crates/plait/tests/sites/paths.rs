//! Several paths to one peer, and how channels use them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use plait_lab::{CLOUD, Echo, Link, Pair, Probe, Shape, eventually};

use crate::fixtures::*;

const FIBRE: Shape = Shape::new().delay_ms(5).mbit(20);
const LTE: Shape = Shape::new().delay_ms(20).mbit(10);

struct TwoPaths {
    pair: Pair,
    main: Link,
    _lte: Link,
}

impl TwoPaths {
    /// Running sites whose paths `main` and `lte` are both up. `prepare` edits their files first.
    fn new(main: Shape, prepare: impl FnOnce(&Pair) -> Result<()>) -> Result<Self> {
        let (mut pair, main) = linked(main)?;
        let lte = pair.add_path("lte", LTE)?;
        pair.set_both("failback_after = '1s'")?;
        prepare(&pair)?;
        pair.up()?;
        for site in [&pair.office, &pair.cloud] {
            until(site, "both paths are up", |peer| Ok(peer.paths.iter().filter(|path| path.up).count() == 2))?;
        }
        Ok(Self { pair, main, _lte: lte })
    }

    fn multipath(mode: &str) -> Result<Self> {
        let paths = Self::new(FIBRE, |pair| pair.cloud.set("channel.data", &format!("multipath = '{mode}'")))?;
        paths.both_ends_use("data", &["main", "lte"])?;
        Ok(paths)
    }

    fn both_ends_use(&self, channel: &str, paths: &[&str]) -> Result<()> {
        for site in [&self.pair.office, &self.pair.cloud] {
            until(site, &format!("{channel} uses {paths:?}"), |peer| Ok(peer.channel(channel)?.active_paths == paths))?;
        }
        Ok(())
    }

    /// Waits until each link has carried a megabyte from the office.
    fn both_links_fill(&self) -> Result<()> {
        let sent = |interface| self.pair.office.host.sent_bytes(interface);
        eventually("both links carry traffic", || Ok(sent("wan0")?.min(sent("wan1")?) > MEGABYTE))
    }
}

#[test]
fn a_transfer_survives_a_cut_and_returns_afterwards() -> Result<()> {
    require!(root);
    let paths = TwoPaths::new(FIBRE, |_| Ok(()))?;
    let bulk = upload(&paths.pair, DATA, 1)?;
    paths.both_ends_use("data", &["main"])?;
    paths.main.cut();
    paths.both_ends_use("data", &["lte"])?;
    bulk.wait_for(MEGABYTE / 2)?;

    let mended = Instant::now();
    paths.main.mend();
    paths.both_ends_use("data", &["main"])?;
    assert!(mended.elapsed() >= Duration::from_secs(1), "traffic returned before failback_after");
    bulk.finish().map(drop)
}

#[test]
fn a_path_that_works_one_way_is_dead_at_both_ends() -> Result<()> {
    require!(root);
    let paths = TwoPaths::new(FIBRE, |_| Ok(()))?;
    let _echo = Echo::start(&paths.pair.cloud.host, DNS)?;
    let _traffic = Probe::start(&paths.pair.office.host, (CLOUD, DNS))?;
    for cut in [Link::set_forward, Link::set_backward] {
        cut(&paths.main, (|shape| shape.loss = 1.0) as fn(&mut Shape));
        paths.both_ends_use("data", &["lte"])?;
        tunnel_carries(&paths.pair)?;
        paths.main.mend();
        paths.both_ends_use("data", &["main"])?;
    }
    Ok(())
}

#[test]
fn a_deep_queue_is_not_a_dead_path() -> Result<()> {
    require!(root);
    let too_fast = |pair: &Pair| pair.office.set("peer.cloud.path.main", "rate = '50mbit'");
    let paths = TwoPaths::new(Shape::new().delay_ms(20).mbit(5).buffer_ms(3000), too_fast)?;
    let _flood = Probe::start_with(&paths.pair.office.host, (CLOUD, 9), Duration::from_millis(1), 1250)?;
    until(&paths.pair.office, "a queue of a second and a half", |peer| {
        let main = peer.path("main")?;
        assert!(main.up, "{main:?}");
        Ok(main.rtt_ms > Some(1500.0))
    })
    .map(drop)
}

#[test]
fn duplicate_loses_nothing_when_a_path_dies() -> Result<()> {
    require!(root);
    let paths = TwoPaths::multipath("duplicate")?;
    let cut = || {
        paths.main.cut();
        paths.both_ends_use("data", &["lte"])
    };
    trips_across(&paths.pair.office.host, &paths.pair.cloud.host, ECHO, cut)?.ensure_whole()
}

#[test]
fn bond_spreads_one_flow_over_both_paths_and_outlives_one() -> Result<()> {
    require!(root);
    let paths = TwoPaths::multipath("bond")?;
    let bulk = upload(&paths.pair, DATA, 1)?;
    paths.both_links_fill()?;
    paths.main.cut();
    bulk.wait_for(MEGABYTE)?;
    bulk.finish().map(drop)
}

#[test]
fn bond_puts_a_flow_back_in_order() -> Result<()> {
    require!(root);
    let paths = TwoPaths::new(FIBRE, |pair| {
        pair.office.set("peer.cloud.path.main", "rate = '4mbit'")?;
        pair.office.set("peer.cloud.path.lte", "rate = '4mbit'")?;
        pair.cloud.set("channel.data", "multipath = 'bond'")
    })?;
    let (office, cloud) = (&paths.pair.office.host, &paths.pair.cloud.host);
    let _echo = Echo::start(cloud, ECHO)?;
    // The reorder buffer waits only so long, which a loaded machine may exceed now and then.
    eventually("a second of traffic that needs both paths arrives in order", || {
        let before = office.sent_bytes("wan1")?;
        let trips =
            Probe::start_with(office, (CLOUD, ECHO), Duration::from_millis(2), 1400)?.finish_after(2 * MOMENT)?;
        Ok(trips.lost + trips.reordered == 0 && office.sent_bytes("wan1")? - before > MEGABYTE / 10)
    })
}

#[test]
fn balance_spreads_flows_over_both_paths() -> Result<()> {
    require!(root);
    let paths = TwoPaths::multipath("balance")?;
    let bulk = upload(&paths.pair, DATA, 32)?;
    paths.both_links_fill()?;
    drop(bulk);
    Ok(())
}

#[test]
fn each_lane_has_a_source_port_of_its_own() -> Result<()> {
    require!(root);
    let (mut pair, _link) = linked(Shape::new().delay_ms(5).flow_mbit(5))?;
    pair.cloud.set("channel.data", "multipath = 'bond'\nlanes = 5")?;
    pair.up()?;
    let (bulk, mut capture, mut ports) = (upload(&pair, DATA, 1)?, Capture::start(&pair.cloud.host)?, BTreeSet::new());
    eventually("five ports carry the flow", || {
        let inner = capture.take().into_iter().filter(|datagram| datagram.payload.len() > 1000);
        ports.extend(inner.map(|datagram| datagram.source_port));
        Ok(ports.len() >= 5)
    })?;
    bulk.finish().map(drop)
}

#[test]
fn a_channel_prefers_the_paths_it_names() -> Result<()> {
    require!(root);
    let paths = TwoPaths::new(FIBRE, |pair| pair.cloud.set("channel.sync", "paths = ['lte', 'main']"))?;
    paths.both_ends_use("sync", &["lte"])?;
    paths.both_ends_use("data", &["main"])
}

#[test]
fn a_metered_path_is_a_last_resort_for_the_channels_it_admits() -> Result<()> {
    require!(root);
    let paths = TwoPaths::new(FIBRE, |pair| {
        pair.office.set("peer.cloud.path.lte", "metered = true\nchannels = ['ops', 'sync']")?;
        pair.cloud.set("channel.ops", "multipath = 'duplicate'")
    })?;
    paths.both_ends_use("ops", &["main"])?;
    paths.main.cut();
    let (office, cloud) = (&paths.pair.office.host, &paths.pair.cloud.host);
    let _echoes = (Echo::start(cloud, DNS)?, Echo::start(cloud, ECHO)?);
    eventually("ops moves", || Probe::once(office, (CLOUD, DNS), 100))?;
    assert!(!Probe::once(office, (CLOUD, ECHO), 100)?);
    until(&paths.pair.office, "the drop is counted", |peer| Ok(peer.drops("no_path") > 0)).map(drop)
}
