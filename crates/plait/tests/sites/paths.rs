//! Several paths to one peer, and how channels use them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use plait_lab::{Link, Pair, Shape, eventually};

use crate::fixtures::*;

const FIBRE: Shape = Shape::new().delay_ms(5).mbit(20);
const LTE: Shape = Shape::new().delay_ms(20).mbit(10);

struct TwoPaths {
    pair: Pair,
    main: Link,
    _lte: Link,
}

impl TwoPaths {
    /// Running sites whose paths `main` and `lte` are both up.
    fn new(multipath: &str) -> Result<Self> {
        let (mut pair, main) = linked(FIBRE)?;
        let lte = pair.add_path("lte", LTE)?;
        pair.set_both("failback_after = '1s'")?;
        pair.cloud.set("channel.data", &format!("multipath = '{multipath}'"))?;
        pair.up()?;
        for site in [&pair.office, &pair.cloud] {
            until(site, "both paths are up", |peer| Ok(peer.paths.iter().filter(|path| path.up).count() == 2))?;
        }
        Ok(Self { pair, main, _lte: lte })
    }

    fn both_ends_use(&self, channel: &str, paths: &[&str]) -> Result<()> {
        for site in [&self.pair.office, &self.pair.cloud] {
            until(site, &format!("{channel} uses {paths:?}"), |peer| Ok(peer.channel(channel)?.active_paths == paths))?;
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs root"]
fn a_transfer_survives_a_cut_and_returns_afterwards() -> Result<()> {
    let paths = TwoPaths::new("failover")?;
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
#[ignore = "needs root"]
fn bond_spreads_one_flow_over_both_paths_and_outlives_one() -> Result<()> {
    let paths = TwoPaths::new("bond")?;
    paths.both_ends_use("data", &["main", "lte"])?;
    let bulk = upload(&paths.pair, DATA, 1)?;
    let sent = |interface| paths.pair.office.host.sent_bytes(interface);
    eventually("both links carry traffic", || Ok(sent("wan0")?.min(sent("wan1")?) > MEGABYTE))?;
    paths.main.cut();
    bulk.wait_for(MEGABYTE)?;
    bulk.finish().map(drop)
}

#[test]
#[ignore = "needs root"]
fn each_lane_has_a_source_port_of_its_own() -> Result<()> {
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
