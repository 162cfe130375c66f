//! What matters goes first. The link is so slow, and its buffer so deep, that a loaded machine cannot blur the outcome.

use std::time::Duration;

use anyhow::Result;
use plait_lab::{CLOUD, Echo, Probe, Shape, eventually};

use crate::fixtures::*;

const LINK: Shape = Shape::new().mbit(10).delay_ms(5).buffer_ms(2000);

#[test]
#[ignore = "needs root"]
fn ops_passes_a_flood_at_a_stated_rate() -> Result<()> {
    [1, 16].into_iter().try_for_each(ops_passes_a_flood)
}

fn ops_passes_a_flood(workers: usize) -> Result<()> {
    let (mut pair, _link) = linked(LINK)?;
    pair.set_both(&format!("workers = {workers}"))?;
    pair.office.set("peer.cloud.path.main", "rate = '9mbit'")?;
    pair.up()?;
    let _echo = Echo::start(&pair.cloud.host, DNS)?;
    let _flood = Probe::start_with(&pair.office.host, (CLOUD, 9), Duration::from_micros(500), 1250)?;
    until(&pair.office, "the flood queues in Plait", |peer| {
        let data = peer.channel("data")?;
        Ok(data.limited_by == "path" && data.queue_ms > 0.0 && peer.drops("queue") > 0)
    })?;
    // Behind the flood it would wait for a second.
    let trips = Probe::start(&pair.office.host, (CLOUD, DNS))?.finish_after(4 * MOMENT)?;
    assert!(trips.percentile(90)? < Duration::from_millis(150), "{trips:?}");
    trips.ensure_whole()
}

#[test]
#[ignore = "needs root"]
fn a_channels_outer_packets_carry_its_dscp() -> Result<()> {
    let mut pair = cabled()?;
    pair.cloud.set("channel.ops", "dscp = 46")?;
    pair.up()?;
    for (port, dscp) in [(DNS, 46), (ECHO, 0)] {
        let (_echo, mut capture) = (Echo::start(&pair.cloud.host, port)?, Capture::start(&pair.cloud.host)?);
        eventually("an answer", || Probe::once(&pair.office.host, (CLOUD, port), 777))?;
        let marks = capture.take().into_iter().filter(|datagram| (830..850).contains(&datagram.payload.len()));
        assert_eq!(marks.map(|datagram| datagram.dscp).next_back(), Some(dscp));
    }
    Ok(())
}
